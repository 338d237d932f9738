"""The processes that a user's function starts: they work, the ceiling covers them, and none outlives the run."""

import subprocess
import sys

import psutil
import pytest
from processes import is_gone, wait_for
from support import cli

import tokenmill

pytestmark = pytest.mark.slow

POOLS = {
    "Pool": "with multiprocessing.Pool(2) as pool: texts = pool.map(first, batch['text'])",
    "joined": "pool = multiprocessing.Pool(2); texts = pool.map(first, batch['text']); pool.close(); pool.join()",
    "executor": "with ProcessPoolExecutor(2) as pool: texts = list(pool.map(first, batch['text'], chunksize=500))",
    "spawned": "with multiprocessing.get_context('spawn').Pool(1) as pool: texts = pool.map(first, batch['text'])",
}
POOLED = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

def first(text):
    return text.split()[0]

def clean(batch):
    {}
    return {{"text": texts}}
"""
FIRST_IDS = [[4 + n % 50] for n in range(1000)]

# It writes down its id, and takes 20 MB at a time.
HOARD = """
import os, sys, time

def hoard(most):
    open(f"{os.path.dirname(__file__)}/pids/{os.getpid()}", "w").close()
    held = []
    while len(held) * 20 < most:
        held.append(b"x" * 20_000_000)
        time.sleep(0.02)
    time.sleep(5)

if __name__ == "__main__":
    hoard(1500)
"""
HOARDERS = {
    "a program": "subprocess.run([sys.executable, hoard.__file__])",
    "in a session of its own": "subprocess.run([sys.executable, hoard.__file__], start_new_session=True)",
    "whose parent has gone": "os.system(f'{sys.executable} {hoard.__file__} &'); time.sleep(20)",
    "a pool of small ones": "multiprocessing.Pool(4).map(hoard.hoard, [250] * 4, 1)",
}


@pytest.mark.parametrize("pool", POOLS)
def test_a_pool_works_even_on_workers_that_are_daemons(run, lines_file, tmp_path, pool):
    (tmp_path / "pooled.py").write_text(POOLED.format(POOLS[pool]))
    assert run(lines_file, map=f"{tmp_path}/pooled.py:clean")["input_ids"] == FIRST_IDS


def test_a_pool_works_in_a_script_with_no_main_guard(lines_file, words_json, tmp_path):
    call = "tokenmill.tokenize('lines.txt', tokenizer='words.json', map=clean, output='out', memory='800MB')"
    (tmp_path / "script.py").write_text(f"{POOLED.format(POOLS['Pool'])}\nimport tokenmill\nprint('once')\n{call}\n")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (done.stdout, tokenmill.open(tmp_path / "out")["input_ids"]) == ("once\n", FIRST_IDS)


def run_function(line, folder, lines_file, words_json):
    """The finished command, once every process that has left its id is gone."""
    (folder / "pids").mkdir()
    (folder / "hoard.py").write_text(HOARD)
    imports = "import hoard, multiprocessing, os, subprocess, sys, time"
    (folder / "greedy.py").write_text(f"{imports}\ndef take(batch):\n    {line}\n    return batch\n")
    flags = ["--map", "greedy.py:take", "--memory", "800MB", "--dashboard", "off", "--output", "out"]
    done = cli("tokenize", lines_file, "--tokenizer", words_json, *flags, cwd=folder)
    pids = [int(path.name) for path in (folder / "pids").iterdir()]
    assert pids
    wait_for(lambda: all(is_gone(process) for process in psutil.process_iter() if process.pid in pids), seconds=2)
    return done


@pytest.mark.parametrize("how", HOARDERS)
def test_subprocesses_that_pass_the_ceiling_stop_the_run(lines_file, words_json, tmp_path, how):
    done = run_function(HOARDERS[how], tmp_path, lines_file, words_json)
    assert done.returncode == 2
    assert "the function greedy.py:take and its subprocesses" in done.stderr


def test_a_subprocess_that_is_left_running_ends_with_the_run(lines_file, words_json, tmp_path):
    line = f"os.system('sleep 60 > /dev/null 2>&1 & touch {tmp_path}/pids/$!')"
    assert run_function(line, tmp_path, lines_file, words_json).returncode == 0
