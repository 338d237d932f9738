"""The way that tokenmill takes on a system other than Linux, taken here."""

import os
import re
from pathlib import Path

import psutil
from support import cli, shard_bytes

from tokenmill.tasks.common import system

ROOT = Path(__file__).parents[2]
ELSEWHERE = "import tokenmill.tasks.common.system as system; system.IS_LINUX = False"


def test_only_one_module_knows_about_linux():
    sources = [path for folder in ("flows", "tasks", "tokenmill") for path in (ROOT / folder).rglob("*.py")]
    pattern = re.compile(r"[\"']/?(proc|sys)/|LINUX|sys\.platform|memory_full_info|memory_maps")
    assert {path.name for path in sources if pattern.search(path.read_text())} == {"system.py"}


def test_the_portable_figures(monkeypatch, tmp_path):
    monkeypatch.setattr(system, "IS_LINUX", False)
    assert system.measure_memory(psutil.Process()) >= psutil.Process().memory_full_info().pss
    assert system.process_start_time(os.getpid()) == int(psutil.Process().create_time())
    assert 0.5 < system.available_memory(tmp_path) / psutil.virtual_memory().available < 2


def test_a_run_with_spawned_workers_gives_the_same_bytes(tmp_path, lines_file, words_json, run, out):
    (tmp_path / "sitecustomize.py").write_text(ELSEWHERE)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *os.environ.get("PYTHONPATH", "").split()])}
    flags = ["--tokenizer", words_json, "--workers", 1, "--output", tmp_path / "spawned"]
    cli("tokenize", lines_file, *flags, env=env, check=True)
    run(lines_file, tokenizer=words_json)
    assert shard_bytes(tmp_path / "spawned") == shard_bytes(out) != {}
