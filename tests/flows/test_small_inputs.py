"""A small input is tokenized in the calling process, and a tokenizer is loaded by transformers only once."""

import json
import subprocess
import sys

import pytest
from support import BERT, GPT2, hub, read_rows, shard_bytes, word_tokenizer

import tokenmill
from tokenmill.flows.runtime import pool
from tokenmill.tasks import tokenize as task
from tokenmill.tasks.encode import load


class ClusterStarted(Exception):
    pass


@pytest.fixture
def no_cluster(monkeypatch):
    def start(*_):
        raise ClusterStarted

    monkeypatch.setattr(pool, "ChildProcess", start)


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
