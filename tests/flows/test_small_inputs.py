"""A small input is tokenized in the calling process, and a tokenizer is loaded by transformers only once."""

import gzip
import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext

import psutil
import pytest
from support import BERT, GPT2, hub, read_rows, shard_bytes, word_tokenizer

import tokenmill
from tokenmill.flows.commands import tokenize as flow
from tokenmill.flows.planning.tokenizer import find_room_for_reference
from tokenmill.flows.runtime import forking, pool
from tokenmill.tasks import tokenize as task
from tokenmill.tasks.encode import load


class ClusterStarted(Exception):
    pass


@pytest.fixture
def no_cluster(monkeypatch):
    def start(*_, **__):
        raise ClusterStarted

    monkeypatch.setattr(pool, "ClusterHost", start)


@pytest.mark.usefixtures("no_cluster")
@pytest.mark.parametrize("is_file", [True, False])
def test_a_small_input_needs_no_cluster_and_gives_the_clusters_bytes(run, lines_file, tmp_path, out, is_file):
    source = lines_file if is_file else {"text": lines_file.read_text().splitlines()}
    data = tokenmill.tokenize(source, tokenizer=word_tokenizer(), output=tmp_path / "here")
    run(source)
    assert shard_bytes(tmp_path / "here") == shard_bytes(out)
    assert data.summary["workers"] == 1


@pytest.mark.usefixtures("no_cluster")
@pytest.mark.parametrize(
    ("count", "settings"),
    [(1, {"workers": 1}), (1, {"dashboard": 8790}), (1, {"map": lambda batch: batch}), (9000, {})],
)
def test_a_cluster_serves_a_larger_input_the_users_code_and_whoever_asks_for_one(out, count, settings):
    with pytest.raises(ClusterStarted):
        tokenmill.tokenize(iter(["w1 " * 333] * count), tokenizer=word_tokenizer(), output=out, **settings)


def test_the_second_run_does_not_import_transformers(lines_file, tmp_path):
    script = """
import atexit, sys, tokenmill.cli, tokenmill.flows.planning.tokenizer as planning
atexit.register(lambda: print([name for name in ("transformers",) if name in sys.modules]))
if sys.argv[-1].endswith("second"):
    del planning.run_in_child
tokenmill.cli.main()
"""
    for name in ("first", "second"):
        words = [sys.executable, "-c", script, "tokenize", lines_file, "--tokenizer", GPT2, "--output", tmp_path / name]
        assert subprocess.run(words, capture_output=True, text=True, check=True).stdout == "[]\n"
    rows = read_rows(tokenmill.open(tmp_path / "second"))
    assert [row["input_ids"] for row in rows] == hub(GPT2)(lines_file.read_text().splitlines())["input_ids"]


def test_a_folder_is_loaded_again_once_it_has_changed(tmp_path, monkeypatch):
    hub(BERT).save_pretrained(tmp_path)
    assert tokenmill.Encoder(tmp_path).encode(["Hi"]).to_pylist() == hub(BERT)(["Hi"])["input_ids"]
    with monkeypatch.context() as remembering:
        remembering.delattr(load, "_load_auto_tokenizer")
        assert tokenmill.Encoder(tmp_path).encode(["Hi"]).to_pylist() == hub(BERT)(["Hi"])["input_ids"]
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"do_lower_case": False}))
    changed = type(hub(BERT)).from_pretrained(tmp_path)(["Hi"])["input_ids"]
    assert tokenmill.Encoder(tmp_path).encode(["Hi"]).to_pylist() == changed != hub(BERT)(["Hi"])["input_ids"]


def test_a_hub_name_is_loaded_again_after_a_new_commit(monkeypatch):
    tokenmill.Encoder(GPT2)
    assert load.read_cached_tokenizer(GPT2, False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: f"snapshots/another/{file}")
    assert load.read_cached_tokenizer(GPT2, False) is None


def test_a_tokenizer_that_an_earlier_release_remembered_is_loaded_again(tmp_path, monkeypatch):
    hub(BERT).save_pretrained(tmp_path)
    with monkeypatch.context() as earlier:
        earlier.setattr(load, "CACHE_FORMAT", load.CACHE_FORMAT - 1)
        tokenmill.Encoder(tmp_path)
        assert load.read_cached_tokenizer(str(tmp_path), False)
    assert load.read_cached_tokenizer(str(tmp_path), False) is None


def test_the_remembered_tokenizers_have_a_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(load, "MOST_CACHED_BYTES", 2500)
    for name in "abcd":
        load.cache_tokenizer(name, False, "stamp", {"file": bytes(1000)})
    assert len(list((tmp_path / "tokenizers").iterdir())) == 2


def test_a_small_input_is_tried_again_after_a_passing_failure(lines_file, out, monkeypatch):
    failures, write_shards = [OSError("try again")], task.write_shards

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        return write_shards(*arguments)

    monkeypatch.setattr(task, "write_shards", flaky)
    data = tokenmill.tokenize(lines_file, tokenizer=GPT2, output=out, quiet=True)
    assert (len(data), failures) == (len(lines_file.read_text().splitlines()), [])


@pytest.mark.slow
def test_a_function_gets_the_same_hashes_in_every_local_cluster(tmp_path):
    def hashed(batch):
        return {"text": [str(hash(text)) for text in batch["text"]]}

    settings = {"map": hashed, "tokenizer": GPT2, "dashboard": "off", "quiet": True}
    first, second = (tokenmill.tokenize({"text": ["a"]}, output=tmp_path / name, **settings) for name in "12")
    assert read_rows(first) == read_rows(second)


def test_a_small_input_does_not_wait_for_the_kernels_and_gives_their_bytes(run, lines_file, tmp_path, out):
    flags = ["--tokenizer", GPT2, "--output", tmp_path / "cold", "--json"]
    words = [sys.executable, "-m", "tokenmill", "tokenize", lines_file, *flags]
    done = subprocess.run(
        words, capture_output=True, check=True, env=os.environ | {"TOKENMILL_CACHE": tmp_path / "new"}
    )
    assert json.loads(done.stdout)["engine"] == "reference"
    assert not list(tmp_path.glob("new/**/*.nbc"))
    assert run(lines_file, tokenizer=GPT2).summary["engine"] == "compiled"
    assert shard_bytes(tmp_path / "cold") == shard_bytes(out)


@pytest.mark.parametrize(
    ("size", "settings", "has_room"),
    [
        (10**6, {}, True),
        (10**6, {"memory": "450MB"}, False),
        (10**6, {"workers": 8}, False),
        (10**6, {"engine": "compiled"}, False),
        (9 * 10**6, {"memory": "8GB"}, False),
        (10**6, {"name": "in.txt.gz"}, False),
    ],
)
def test_the_reference_engine_stands_in_only_where_it_fits(monkeypatch, tmp_path, out, size, settings, has_room):
    def stop(*_, reference_room, **__):
        raise ClusterStarted(reference_room > 0)

    monkeypatch.setattr(flow, "find_room_for_reference", find_room_for_reference)
    monkeypatch.setattr(flow, "load_tokenizer", stop)
    monkeypatch.setattr(pool, "ClusterHost", lambda *_, **__: None)
    path, text = tmp_path / settings.pop("name", "in.txt"), b"w1 w2\n" * (size // 6)
    path.write_bytes(gzip.compress(text, 0) if path.suffix == ".gz" else text)
    with pytest.raises(ClusterStarted, match=str(has_room)):
        tokenmill.tokenize(path, tokenizer=GPT2, output=out, **{"memory": "1GB"} | settings)


@pytest.mark.parametrize(
    ("words", "has_kernels"),
    [
        ("tokenize big/in.txt --output big", True),
        ("dedup big --near=0.8", True),
        ("mix a=big b=small.txt", False),
        ("tokenize small.txt --output big", None),
        ("tokenize missing.txt", None),
        ("pack big --spill-dir=here", None),
        ("pack big --help", None),
    ],
)
def test_the_command_starts_its_cluster_early_only_for_a_large_input(monkeypatch, tmp_path, words, has_kernels):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(forking, "ClusterHost", lambda scratch, has_kernels: nullcontext(has_kernels))
    (tmp_path / "big").mkdir()
    (tmp_path / "big/in.txt").write_bytes(bytes(9 * 10**6))
    (tmp_path / "small.txt").write_text("w1")
    with forking.start_host_early(words.split()) as host:
        assert host is has_kernels


@pytest.mark.parametrize("seconds", [0, 0.5])
def test_a_host_that_is_not_needed_ends_with_its_fork_server(tmp_path, seconds):
    with forking.ClusterHost(tmp_path, has_kernels=False) as host:
        while seconds and len(psutil.Process(host.pid).children()) < 2:
            time.sleep(seconds)
        children = psutil.Process(host.pid).children()
        host.close()
    assert not any(map(psutil.pid_exists, [host.pid, *(child.pid for child in children)]))
