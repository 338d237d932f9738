"""Runs that start their own cluster, watched from outside."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress

import psutil
import pytest
from processes import is_gone, midway, wait_for
from support import GPT2, PROSE, backend, cli, command, heavy, read_rows, shard_bytes, word_tokenizer, write_jsonl

import tokenmill
from tokenmill import InputError
from tokenmill.flows.runtime.forking import WORKER_NAME


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A command that takes the reference engine several seconds, and the bytes that it should give."""
    folder = tmp_path_factory.mktemp("job")
    backend(GPT2).save(str(folder / "gpt2.json"))
    write_jsonl(folder / "in.jsonl", [{"text": f"{n} {text}"} for n in range(16) for text in PROSE])
    words = [
        "tokenize",
        folder / "in.jsonl",
        "--tokenizer",
        folder / "gpt2.json",
        "--partition-size",
        "400KB",
        "--json",
    ]
    summary = json.loads(cli(*words, "--output", folder / "clean", "--workers", 1, check=True).stdout)
    assert (summary["engine"], summary["workers"]) == ("compiled", 1)
    return [*words, "--engine", "reference", "--workers", 2], shard_bytes(folder / "clean")


def test_a_run_listens_on_loopback_serves_its_dashboard_and_leaves_nothing_behind(job, out, tmp_path):
    words, clean = job
    with midway([*words, "--memory", "1.5GB", "--spill-dir", tmp_path / "spill"], out) as (driver, family):
        sockets = [socket for process in family for socket in process.net_connections() if socket.status == "LISTEN"]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        link = next(match[0] for line in driver.stderr if (match := re.search(r"http://127.0.0.1:\d+/tokenmill", line)))
        with urllib.request.urlopen(link) as page:
            assert b"2 workers" in page.read()
        assert driver.wait() == 0
    assert not any(process.is_running() for process in family)
    assert not os.listdir(tmp_path / "spill")
    assert shard_bytes(out) == clean


@pytest.mark.parametrize("how", [signal.SIGINT, *heavy(signal.SIGTERM, signal.SIGKILL)])
def test_a_stopped_run_leaves_no_process_and_resumes_to_the_same_bytes(job, out, tmp_path, how):
    words, clean = job
    with midway([*words, "--spill-dir", tmp_path / "spill"], out) as (driver, family):
        os.killpg(driver.pid, how)
        _, errors = driver.communicate()
    wait_for(lambda: all(map(is_gone, family)), seconds=10)
    assert not os.listdir(tmp_path / "spill")
    if how != signal.SIGKILL:
        assert (driver.returncode, errors.splitlines()[-1]) == (1, "Stopped. Rerun the command to resume.")
        assert "Traceback" not in errors
    status = cli("status", out, "--json")
    assert (status.returncode, json.loads(status.stdout)["complete"]) == (1, False)

    summary = json.loads(cli(*words, "--output", out, check=True).stdout)
    assert 0 < summary["partitions_reused"] < summary["partitions"]
    assert shard_bytes(out) == clean
    assert not (out / ".tokenmill/tmp").exists()


def test_a_killed_worker_is_replaced(job, out):
    words, clean = job
    with midway(words, out) as (driver, family):
        next(process for process in family if process.name() == WORKER_NAME).kill()
        assert driver.wait() == 0
    assert shard_bytes(out) == clean


@pytest.mark.heavy
def test_a_worker_that_is_killed_as_it_starts_is_replaced(lines_file, words_json, out):
    def workers():
        with suppress(psutil.Error):
            return [child for child in driver.children(recursive=True) if child.name() == WORKER_NAME]

    words = command("tokenize", lines_file, "--tokenizer", words_json, "--output", out, "--workers", 1, "--quiet")
    with psutil.Popen(words) as driver:
        wait_for(workers)
        workers()[0].kill()
        assert driver.wait() == 0


def test_a_script_needs_no_main_guard_and_may_have_any_neighbours(tmp_path, words_json, lines_file):
    (tmp_path / "tasks.py").write_text("raise SystemExit('the tasks.py of the user')")
    (tmp_path / "script.py").write_text(
        "import tokenmill\n"
        "print('once')\n"
        f"print(len(tokenmill.tokenize('lines.txt', tokenizer='{words_json.name}', output='out', workers=1)))\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "once\n1000\n"


@pytest.mark.parametrize("workers", [None, 1])
def test_it_works_inside_a_running_event_loop_and_leaves_the_process_as_it_was(out, workers):
    async def cell():
        return tokenmill.tokenize(
            {"text": ["w0 w1"]}, tokenizer=word_tokenizer(), output=out, dashboard="off", workers=workers
        )

    before = set(psutil.Process().children(recursive=True)), dict(os.environ)
    assert read_rows(asyncio.run(cell())) == [{"input_ids": [4, 5]}]
    assert (set(psutil.Process().children(recursive=True)), dict(os.environ)) == before


@pytest.mark.heavy
def test_a_long_record_gets_all_the_memory_or_a_ceiling_that_works(tmp_path, out, capsys):
    path = tmp_path / "in.txt"
    path.write_text("w0\n" * 10 + ("w1" + " " * 998) * 40_000 + "\n" + "w2\n" * 10)
    settings = {"tokenizer": word_tokenizer(), "output": out, "partition_size": 20, "dashboard": "off"}
    with pytest.raises(InputError, match="too small for a record of 40 MB.*Rerun with --memory") as refusal:
        tokenmill.tokenize(path, memory="420MB", **settings)
    figure = re.search(r"--memory (\S+)\.", str(refusal.value))[1]
    assert tokenmill.tokenize(path, memory=figure, **settings).summary["partitions_reused"] == 3

    capsys.readouterr()
    data = tokenmill.tokenize(path, memory="650MB", workers=2, overwrite=True, **settings)
    assert re.findall(r"\d workers? of", capsys.readouterr().err) == ["2 workers of", "1 worker of"]
    assert [row["input_ids"] for row in read_rows(data)] == [[4]] * 10 + [[5] * 40_000] + [[6]] * 10
