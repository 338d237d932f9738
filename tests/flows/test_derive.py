"""shuffle, split, pack and export, on a real cluster."""

import random
import shutil
import struct
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from support import EOS, WORDS, cli, flat, read_rows, shard_bytes, word_tokenizer, write_jsonl

import tokenmill
from tokenmill import InputError
from tokenmill.tasks.dataset.check import problems_of
from tokenmill.tasks.derive.best_fit import best_fit, place


@pytest.fixture
def derive(client, tmp_path):
    def derive(command, source, output=None, **settings):
        settings = {"client": client, "quiet": True, "output": tmp_path / (output or command)} | settings
        result = getattr(tokenmill, command)(source, **settings)
        for data in result.values() if command == "split" else [result] if command != "export" else []:
            assert not list(problems_of(data._folder, data._manifest))
        return result

    return derive


def write_documents(path, numbers, longest=30):
    texts = {n: " ".join((rng := random.Random(n)).choices(WORDS, k=rng.randint(3, longest))) for n in numbers}
    path.parent.mkdir(exist_ok=True)
    write_jsonl(path, [{"id": n, "text": text} for n, text in texts.items()])
    return path.parent


def ids(data):
    return [row["id"] for row in read_rows(data)]


def test_shuffle_conserves_rows_and_forgets_their_order(run, derive, tmp_path):
    data = run(
        write_documents(tmp_path / "in/a.jsonl", range(3000)), keep="id", max_length=32, pad=True, partition_size="50KB"
    )
    shuffled = derive("shuffle", data, seed=1, partition_size="60KB")
    order = ids(shuffled)
    assert sorted(read_rows(shuffled), key=lambda row: row["id"]) == read_rows(data)
    assert (shuffled.summary["tokens"], len(shuffled.files) > 3) == (data.summary["tokens"], True)
    assert abs(np.corrcoef(order, range(3000))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.05
    assert ids(derive("shuffle", data, "one pile", seed=1)) == order != ids(derive("shuffle", data, "other", seed=2))


def test_a_shuffle_of_more_piles_than_buckets_gives_the_same_order(run, derive):
    data = run({"text": ["w1"] * 300, "id": range(300)}, keep="id")
    assert ids(derive("shuffle", data, "two rounds", partition_size=40)) == ids(derive("shuffle", data))


def test_shuffle_resumes_to_the_same_bytes_and_keeps_no_spreads(derive, numbered, tmp_path):
    files, folder = derive("shuffle", numbered.data, partition_size=1000).files, tmp_path / "shuffle"
    clean, again = shard_bytes(folder), derive("shuffle", numbered.data, partition_size=1000).summary
    assert again["partitions_reused"] == again["partitions"] > 2
    shutil.move(files[1], tmp_path / "gone")
    assert derive("shuffle", numbered.data, partition_size=1000).summary["partitions_reused"] == again["partitions"] - 1
    assert (shard_bytes(folder), list(folder.glob(".tokenmill/parts/*.arrow"))) == (clean, [])
    with pytest.raises(InputError, match="--seed: was 0, now 1"):
        derive("shuffle", numbered.data, partition_size=1000, seed=1)


@pytest.mark.parametrize("shape", [{}, {"max_length": 6, "overflow": "window", "stride": 1}], ids=["whole", "windows"])
def test_split_keeps_a_record_together_and_on_its_side(run, derive, tmp_path, shape):
    fraction, corpus = {"validation": 0.2, "test": 0.1}, write_documents(tmp_path / "in/b.jsonl", range(1000))
    data = run(corpus, keep="id", **shape)
    splits = derive("split", data, fraction=fraction)
    sides = {name: set(ids(split)) for name, split in splits.items()}
    assert sorted(flat(map(ids, splits.values()))) == ids(data)
    assert sum(map(len, sides.values())) == 1000
    assert {name: round(len(side), -2) for name, side in sides.items()} == {
        "train": 700,
        "validation": 200,
        "test": 100,
    }

    grown = run(write_documents(corpus / "a.jsonl", range(1000, 1500)), keep="id", **shape)
    assert derive("split", grown, fraction=fraction)["test"].summary["partitions_reused"] == 1
    for name, split in derive("split", derive("shuffle", grown), "late", fraction=fraction).items():
        assert set(ids(split)) == set(ids(tokenmill.open(tmp_path / "split" / name)))
        assert set(ids(split)) & set(range(1000)) == sides[name]


def test_other_fractions_leave_no_old_split_behind(derive, numbered, tmp_path):
    derive("split", numbered.data, fraction={"test": 0.5})
    with pytest.raises(InputError, match="--fraction: was test=0.5, now dev=0.3"):
        derive("split", numbered.data, fraction={"dev": 0.3})
    derive("split", numbered.data, fraction={"dev": 0.3}, overwrite=True)
    assert sorted(path.name for path in tmp_path.glob("split/*")) == ["dev", "train"]
    with pytest.raises(InputError, match="splits, such as .*split/train"):
        tokenmill.open(tmp_path / "split")


def test_dropping_an_old_split_leaves_the_users_file_in_it(derive, numbered, tmp_path):
    derive("split", numbered.data, fraction={"test": 0.5})
    (notes := tmp_path / "split/test/notes.txt").write_text("mine")
    derive("split", numbered.data, fraction={"dev": 0.3}, overwrite=True)
    assert list(notes.parent.iterdir()) == [notes]


def test_overwrite_never_removes_the_source(derive, numbered, tmp_path):
    source = derive("split", numbered.data, fraction={"test": 0.5})["test"]
    (tmp_path / "link").symlink_to(tmp_path / "split/test")
    for command, output, settings in (("split", "split", {"fraction": {"dev": 0.5}}), ("shuffle", "link", {})):
        with pytest.raises(InputError, match="the dataset that is being read"):
            derive(command, source, output, overwrite=True, **settings)
    assert len(read_rows(source)) + len(tokenmill.open(tmp_path / "split/train")) == 103


def test_a_side_outlasts_another_tokenizer_and_another_split_and_can_be_split_again(run, derive, tmp_path):
    corpus = write_documents(tmp_path / "in/a.jsonl", range(1000))
    first = derive("split", run(corpus, keep="id"), fraction={"validation": 0.2})
    data = run(corpus, keep="id", tokenizer=word_tokenizer("<s> $A"), max_length=3, output=tmp_path / "other")
    assert ids(derive("split", data, "b", fraction={"validation": 0.2, "test": 0.1})["validation"]) == ids(
        first["validation"]
    )
    assert 120 < len(derive("split", first["train"], "c", fraction={"validation": 0.2})["validation"]) < 200


def test_another_source_needs_prune_once(derive, numbered, tmp_path):
    derive("shuffle", numbered.data)
    moved = shutil.copytree(numbered.data, tmp_path / "moved")
    with pytest.raises(InputError, match="was made from .* Pass --prune"):
        derive("shuffle", moved)
    derive("shuffle", moved, prune=True)
    assert derive("shuffle", moved).summary["partitions_reused"] == 1
    next(moved.glob(".tokenmill/parts/*")).unlink()
    assert ".records is missing" in cli("verify", moved).stderr


@pytest.mark.parametrize("length", [1, 7, 200, 5000])
def test_concat_fills_every_row_across_shards(derive, run, numbered, length):
    data = run(numbered.text, append_eos=True, emit="labels", partition_size=400)
    documents = [row["input_ids"] for row in read_rows(data)]
    rows, tokens = read_rows(derive("pack", data, length=length)), flat(documents)
    assert [row["input_ids"] for row in rows] == [tokens[at : at + length] for at in range(0, len(tokens), length)]
    assert all(row["labels"] == row["input_ids"] for row in rows)
    ends = {*np.cumsum(list(map(len, documents))).tolist(), *range(length, len(tokens), length)}
    assert np.cumsum(flat(row["document_lengths"] for row in rows)).tolist() == sorted(ends)


def test_best_fit_keeps_whole_what_fits_and_the_loader_restarts_positions(derive, run, tmp_path):
    data = run(write_documents(tmp_path / "in/a.jsonl", range(500), longest=50), append_eos=True, partition_size="5KB")
    packed = derive("pack", data, length=40, strategy="best-fit")
    rows, pieces = read_rows(packed), []
    for row, batch in zip(rows, tokenmill.load(packed, batch_size=1), strict=True):
        pieces += [tuple(row["input_ids"][a:b]) for a, b in pairwise(np.cumsum([0, *row["document_lengths"]]))]
        assert batch["position_ids"][0].tolist() == flat(map(range, row["document_lengths"]))
    documents = [row["input_ids"] for row in read_rows(data)]
    assert Counter(pieces) == Counter(tuple(ids[at : at + 40]) for ids in documents for at in range(0, len(ids), 40))
    assert max(len(row["input_ids"]) for row in rows) == 40
    assert packed.summary["waste"] == 1 - data.summary["tokens"] / (40 * len(rows)) < 0.05


def test_best_fit_fills_rows_as_the_plain_method_does():
    rng = random.Random(0)
    for _ in range(200):
        lengths, filled = rng.choices(range(1, 21), k=rng.randint(1, 60)), []
        for length in sorted(lengths, reverse=True):
            best = max((size for size in filled if size + length <= 20), default=0)
            filled.remove(best) if best else None
            filled.append(best + length)
        assert sorted(np.bincount(best_fit(np.array(lengths), 20), lengths)) == sorted(filled)


def test_only_documents_that_are_too_long_are_cut_to_fill_gaps():
    rng = random.Random(0)
    lengths = [
        rng.choice([0, 100, rng.randint(101, 900), 1000, *rng.choices(range(35, 46), k=12)]) for _ in range(5000)
    ]
    offsets = np.cumsum([0, *lengths])
    starts, sizes, rows = place(offsets, 100)
    order, filled = np.argsort(starts), np.bincount(rows, sizes)
    assert np.cumsum(sizes[order]).tolist() == [*starts[order][1:], offsets[-1]]
    assert set(zip(starts, sizes, strict=True)) >= {
        (at, n) for at, n in zip(offsets, lengths, strict=False) if 0 < n <= 100
    }
    assert set(starts) >= set(offsets) - {offsets[-1]}
    assert (filled.max(), filled[filled > 0].mean() > 99) == (100, True)


def test_a_row_of_millions_of_tokens_passes_through_every_flow(run, derive):
    data = run({"text": ["w1", "w2 w3 " * 600_000, "w4"]}, append_eos=True)
    rows = sorted(row["input_ids"] for row in read_rows(data))
    assert sorted(row["input_ids"] for row in read_rows(derive("shuffle", data))) == rows
    for strategy in ("concat", "best-fit"):
        packed = derive("pack", data, strategy, length=1000, strategy=strategy)
        assert Counter(flat(row["input_ids"] for row in read_rows(packed))) == Counter(flat(rows))


@pytest.mark.parametrize(("command", "settings"), [("pack", {"length": 8}), ("export", {"to": "megatron"})])
def test_padding_is_refused_and_no_separator_is_warned_of(run, derive, command, settings):
    with pytest.raises(InputError, match="takes no padded data"):
        derive(command, run({"text": ["w1"]}, pad=True, max_length=4), **settings)
    with pytest.warns(UserWarning, match="no separator.*--append-eos"):
        derive(command, run({"text": ["w1"]}, overwrite=True), **settings)


def test_an_export_has_megatrons_layout_and_a_rerun_adds_only_what_is_new(run, derive, tmp_path):
    (corpus := tmp_path / "in").mkdir()
    (corpus / "b.txt").write_text("w0 w1\nw2\n")
    derive("export", run(corpus, append_eos=True), to="megatron")
    [ids_file], [index] = tmp_path.glob("export/*.bin"), tmp_path.glob("export/*.idx")
    assert ids_file.read_bytes() == struct.pack("<5H", 4, 5, EOS, 6, EOS)
    assert index.read_bytes() == b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 2, 0, 6, 0, 1, 2)

    written = ids_file.stat().st_mtime_ns
    (corpus / "a.txt").write_text("w9\n")
    data = run(corpus, append_eos=True)
    assert derive("export", data, to="megatron")["partitions_reused"] == 1
    files = sorted(tmp_path.glob("export/*.bin"))
    assert (tmp_path / "export/data-path.txt").read_text().split() == [str(file)[:-4] for file in files]
    assert files[1].stat().st_mtime_ns == written
    assert "is sound" in cli("verify", tmp_path / "export", check=True).stdout
    derive("export", data, to="datatrove", overwrite=True)
    assert {path.name.partition(".")[2] for path in tmp_path.glob("export/[!.]*")} == {"ds", "ds.index", "ds.metadata"}


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ("split", {"fraction": {"a": 0.6, "b": 0.4}}, "add up to 1"),
        ("split", {"fraction": {"../x": 0.1}}, "name is that of its folder"),
        ("split", {"fraction": 0.1}, "give a name and a number"),
        ("pack", {}, "--length is needed"),
        ("export", {"to": "npy"}, "'megatron' or 'datatrove'"),
    ],
)
def test_wrong_calls_write_nothing(derive, numbered, tmp_path, command, settings, message):
    with pytest.raises(InputError, match=message):
        derive(command, numbered.data, **settings)
    assert not list(tmp_path.iterdir())


def test_an_output_cannot_replace_its_source_or_another_kind(run, derive, out):
    data = run({"text": ["w1"]}, append_eos=True)
    with pytest.raises(InputError, match="is inside, the dataset that is being read"):
        derive("shuffle", data, "out", overwrite=True)
    derive("shuffle", data)
    with pytest.raises(InputError, match="holds the output of tokenmill shuffle"):
        derive("pack", data, "shuffle", length=4)
