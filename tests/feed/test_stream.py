import json
import pickle
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from support import GPT2, PROSE, backend, flat, ids_in, numbered_text, slow, word_tokenizer

import tokenmill
from tokenmill import InputError
from tokenmill.feed import from_text


@pytest.fixture
def stream(numbered, monkeypatch):
    # The tokenizer is tiny, so it need not be loaded in a process of its own for each of these many streams.
    monkeypatch.setattr("tokenmill.flows.planning.tokenizer.run_in_child", lambda why, scratch, run, say: run.args[0]())
    defaults = {"tokenizer": word_tokenizer(), "batch_size": 4, "keep": "id", "append_eos": True}
    return lambda source=numbered.text, **settings: tokenmill.stream(source, **defaults | settings)


@pytest.fixture(params=[*slow("few partitions"), "many partitions"])
def fine(request, monkeypatch):
    if request.param == "many partitions":
        monkeypatch.setattr(from_text, "PARTITION_BYTES", 150)
    monkeypatch.setattr(from_text, "BLOCK_BYTES", 600)


def database(path, rows):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE documents (id INTEGER PRIMARY KEY, title, text)")
        db.executemany("INSERT INTO documents VALUES (?, ?, ?)", rows)
    return path


def test_it_gives_the_batches_of_tokenize_and_load(run, tmp_path):
    path = database(
        tmp_path / "docs.sqlite", [(n, None if n % 3 else f"Title {n}", text) for n, text in enumerate(PROSE[:20])]
    )
    settings = {"text": "{title} {text}", "tokenizer": backend(GPT2), "max_length": 64, "overflow": "window"}
    settings |= {"emit": ["length", "labels"], "keep": "id"}
    streamed = tokenmill.stream(path, batch_size=7, **settings)
    assert list(tmp_path.iterdir()) == [path]
    loaded = tokenmill.load(run(path, **settings), batch_size=7, keep="id")
    for ours, theirs in zip(pickle.loads(pickle.dumps(streamed)), loaded, strict=True):
        np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("ids", [range(-40, 3000, 3), [-(2**63), 1, 2**63 - 1], [5], []])
def test_every_row_of_a_table_comes_once(stream, tmp_path, ids, monkeypatch):
    monkeypatch.setattr(from_text, "PARTITION_BYTES", 1000)
    path = database(tmp_path / "docs.sqlite", [(n, None, "w1") for n in ids])
    assert sorted(flat(ids_in(stream(path, shuffle=True)))) == list(ids)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("world_size", [1, 3])
def test_ranks_share_out_every_row(stream, fine, world_size, shuffle):
    ranks = [stream(rank=rank, world_size=world_size, shuffle=shuffle) for rank in range(world_size)]
    epochs = [[flat(ids_in(rank)) for rank in ranks] for _ in range(2)]
    assert sorted(flat(epochs[0])) == sorted(flat(epochs[1])) == list(range(103))
    assert min(map(len, epochs[0])) > 103 / world_size * 0.75
    assert (epochs[0] != epochs[1]) == shuffle


@pytest.mark.parametrize("shuffle", [False, True])
def test_steps_go_round_the_input_evenly(stream, fine, shuffle):
    ranks = [stream(rank=rank, world_size=2, steps=40, shuffle=shuffle) for rank in range(2)]
    batches = list(map(ids_in, ranks))
    assert {*map(len, ranks), *map(len, batches)} == {40}
    assert set(map(len, flat(batches))) == {4}
    assert not set(flat(batches[0])) & set(flat(batches[1]))
    counts = Counter(flat(flat(batches)))
    assert (len(counts), set(counts.values()) <= {2, 3, 4}) == (103, True)


def test_steps_with_fewer_records_than_ranks_or_with_none(stream):
    assert ids_in(stream({"id": [7], "text": ["w1"]}, steps=2, rank=1, world_size=2)) == [[7] * 4] * 2
    with pytest.raises(InputError, match="gives no rows"):
        list(stream({"id": [7], "text": [""]}, steps=2, on_empty="skip"))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shuffle": True, "max_length": 3, "overflow": "window", "batch_size": 11},
        {"shuffle": True, "steps": 30, "world_size": 2},
    ],
)
def test_it_resumes_from_every_position(stream, fine, settings):
    unbroken = stream(**settings)
    epochs = [ids_in(unbroken) for _ in range(2)]
    for taken in range(len(epochs[0]) + 1):
        first, second = stream(**settings), stream(**settings)
        before = ids_in(islice(first, taken))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert before + ids_in(second) == epochs[0]
    assert ids_in(second) == epochs[1]
    with pytest.raises(InputError, match="stride: was 0, now 1"):
        stream(**settings | {"max_length": 3, "overflow": "window", "stride": 1}).load_state_dict(first.state_dict())


def test_an_endless_generator_is_read_only_a_little_ahead_and_only_once(stream):
    drawn = []

    def records():
        for number in range(10**9):
            drawn.append(number)
            yield {"id": number, "text": numbered_text(number) + " " * 1000}

    loader = stream(records())
    assert ids_in(islice(loader, 2)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert len(drawn) < 10_000
    assert loader.counts["records"] >= 8
    with pytest.raises(InputError, match="Pass a fresh one"):
        list(loader)


def test_labels_limits_and_the_last_short_batch(stream, numbered):
    loader = stream({"text": ["w0", "w1", "w2"], "kind": ["b", "a", "b"]}, label="kind", keep=(), batch_size=2)
    assert ([batch["labels"].tolist() for batch in loader], loader.classes) == ([[1, 0], [1]], ["a", "b"])
    assert sorted(flat(ids_in(stream(limit=55, shuffle=True)))) == list(range(55))
    assert len(flat(ids_in(stream(drop_last=True)))) == 100


def test_a_bad_record_stops_it_or_is_counted(stream, tmp_path, caplog):
    (path := tmp_path / "in.jsonl").write_text('{"id": 1, "text": "w1"}\n{broken\n{"id": 3, "text": "w1 w2 w3"}\n')
    with pytest.raises(InputError, match="in.jsonl, line 2"):
        list(stream(path))
    loader = stream(path, on_bad_record="skip", max_length=3)
    assert ids_in(loader) == [[1, 3]]
    assert loader.counts.items() >= {"records": 3, "bad_record": 1, "truncated_tokens": 1}.items()
    assert "skips bad records" in caplog.text
    with pytest.raises(InputError, match="no setting 'workers'"):
        stream(path, workers=2)


def test_a_state_follows_the_input_and_not_its_place(stream, numbered, tmp_path):
    state, copy = stream().state_dict(), shutil.copytree(numbered.text, tmp_path / "copy", copy_function=shutil.copy)
    stream(copy).load_state_dict(state)
    (copy / "c.jsonl").write_text((copy / "c.jsonl").read_text().replace("w1", "w2"))
    with pytest.raises(InputError, match="input: was 3 files"):
        stream(copy).load_state_dict(state)
    with pytest.raises(InputError, match="was 2 records in memory, now 1 record"):
        stream({"text": ["w1"]}, keep=()).load_state_dict(stream({"text": ["w1", "w2"]}, keep=()).state_dict())


def test_a_place_among_small_files_is_the_one_that_earlier_releases_stored(stream, tmp_path):
    for number in range(400):
        (tmp_path / f"{number:03}.jsonl").write_text(json.dumps({"id": number, "text": "w1 " * 3000}) + "\n")
    batches = stream(tmp_path, append_eos=False, max_length=8)
    assert ids_in(islice(batches, 65))[-1] == [256, 257, 258, 259]
    assert batches.state_dict()["cursors"] == [[0, 100, 1, 0, 43]]  # from 0bbe286
