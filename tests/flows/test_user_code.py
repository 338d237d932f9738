"""The user's functions and queries, on real workers."""

import os
import sqlite3
from functools import partial

import pytest
from formats import write
from support import GPT2, PROSE, WORDS, cli, files_under, hub, word_tokenizer, write_jsonl

import tokenmill
from tokenmill import InputError, TokenmillError

RECORDS = [{"id": n, "text": f"{WORDS[n % 100]} w1"} for n in range(600)]


def drop_and_multiply(batch):
    ids = [n for n in batch["id"] for _ in range(n % 3 * (1 + (n > 300)))]
    return {"id": ids, "text": [f"w{n % 100} w{len(batch['id']) % 100}" if n % 50 else "" for n in ids]}


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", RECORDS)


def test_dropped_and_multiplied_rows_give_the_same_bytes_on_one_worker_and_on_two(run, corpus, out, tmp_path):
    settings = {"map": drop_and_multiply, "keep": "id", "where": "id != 7", "partition_size": 2000}
    summary = run(corpus, **settings).summary
    run(corpus, output=tmp_path / "alone", client=None, workers=1, dashboard="off", **settings)
    assert files_under(out) == files_under(tmp_path / "alone")

    made = [n for n in range(600) if n != 7 for _ in range(n % 3 * (1 + (n > 300)))]
    assert tokenmill.open(out)["id"] == [n for n in made if n % 50]
    assert (summary["records"], summary["skipped"]["filtered"]) == (600, 1)
    assert summary["skipped"]["empty"] == sum(n % 50 == 0 for n in made)
    assert summary["records"] + summary["added_by_map"] == summary["rows"] + sum(summary["skipped"].values())


def test_a_function_runs_only_on_workers_and_decides_the_kept_types_and_the_labels(run, client, corpus):
    def describe(batch):
        count = len(batch["id"])
        return {"pid": [os.getpid()] * count, "id": [n / 2 for n in batch["id"]], "kind": ["b", "a"] * (count // 2)}

    data = run(corpus, map=describe, keep=["pid", "id"], label="kind")
    assert set(data["pid"]) <= set(client.run(os.getpid).values())
    assert (data[1]["id"], data.classes, data[1]["labels"]) == (0.5, ["a", "b"], 0)
    sample = run(corpus, map=describe, keep="pid", dry_run=True, overwrite=True)["sample"]
    assert sample["first_rows"][0]["columns"]["pid"] in client.run(os.getpid).values()


def test_a_rerun_reuses_the_same_code_and_refuses_other_code_unless_a_version_stands_in(run, corpus, tmp_path):
    def appending(word):
        return lambda batch: {"text": [f"{text} {word}" for text in batch["text"]]}

    run(corpus, map=appending("w2"))
    assert run(corpus, map=appending("w2")).summary["partitions_reused"] == 1
    with pytest.raises(InputError, match=r"`map`: was <lambda> \(\w+\), now <lambda>"):
        run(corpus, map=appending("w3"))
    versioned = partial(run, corpus, output=tmp_path / "versioned")
    versioned(map=appending("w2"), map_version="1")
    assert versioned(map=drop_and_multiply, map_version=1).summary["partitions_reused"] == 1
    with pytest.raises(InputError, match="`map_version`: was 1, now 2"):
        versioned(map=appending("w2"), map_version="2")


def test_the_command_takes_a_file_and_shows_its_traceback(client, corpus, words_json, out, tmp_path):
    (tmp_path / "clean.py").write_text("def clean(batch):\n    return {'text': [1 / (n - 599) for n in batch['id']]}\n")
    flags = ["--tokenizer", words_json, "--scheduler", client.scheduler.address, "--partition-size", 9000]
    done = cli("tokenize", corpus, "--map", "clean.py:clean", "--output", out, *flags, cwd=tmp_path)
    assert done.returncode == 2
    assert "Error: Partition 1, in the batch" in done.stderr
    assert "1 / (n - 599)" in done.stderr
    assert "site-packages" not in done.stderr


def test_a_job_file_finds_the_function_beside_it_and_train_uses_it_too(client, corpus, tmp_path):
    (tmp_path / "shout.py").write_text("def shout(batch):\n    return {'text': ['HEY'] * len(batch['id'])}\n")
    step = f"input: {corpus}, map: 'shout.py:shout', where: 'id < 5'"
    train = f"train: {{{step}, vocab-size: 259, output: {tmp_path}/tok}}"
    (tmp_path / "job.yaml").write_text(f"steps: [{train}, tokenize: {{{step}, output: {tmp_path}/ids}}]")
    summary = tokenmill.run(tmp_path / "job.yaml", client=client, quiet=True)
    assert [step["rows"] for step in summary["steps"]] == [5, 5]
    assert tokenmill.open(tmp_path / "ids")["input_ids"] == [[258]] * 5


@pytest.mark.slow
def test_a_function_that_outgrows_its_worker_is_named(corpus, out):
    def hoard(batch):
        import time

        held = []
        while len(held) < 100:
            held.append(b"x" * 20_000_000)
            time.sleep(0.01)

    local = {"tokenizer": word_tokenizer(), "memory": "650MB", "dashboard": "off", "quiet": True}
    with pytest.raises(TokenmillError, match=r"partition 0 .*memory limit.*the function hoard"):
        tokenmill.tokenize(corpus, map=hoard, output=out, **local)


def test_a_query_a_factory_and_a_pandas_function_give_the_ids_of_transformers(run, tmp_path):
    records = [{"title": f"Topic {n}", "text": text[:3000]} for n, text in enumerate(PROSE[:30])]
    path = write("sqlite", tmp_path, records)

    def join(frame):
        frame["total_text"] = frame["title"] + " " + frame["text"]
        return frame

    source = tokenmill.sql("SELECT * FROM documents", lambda: sqlite3.connect(path))
    settings = {"map": join, "batch_format": "pandas", "text": "total_text", "tokenizer": hub(GPT2), "keep": "title"}
    settings |= {"max_length": 128, "overflow": "window", "emit": "length,labels"}
    texts = [f"{record['title']} {record['text']}" for record in records]
    wanted = hub(GPT2)(texts, max_length=128, truncation=True, return_overflowing_tokens=True)["input_ids"]

    data = run(source, **settings)
    assert (data["input_ids"], data["labels"], data["length"]) == (wanted, wanted, list(map(len, wanted)))
    assert run(source, **settings).summary["partitions_reused"] == 1
    loader = tokenmill.stream(source, batch_size=None, **settings)
    assert [[row["input_ids"].tolist() for row in loader] for _ in range(2)] == [wanted, wanted]
