"""shuffle, split, pack and export, on a real cluster."""

import random
import shutil
import struct
from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import EOS, WORDS, cli, flat, read_rows, shard_bytes, word_tokenizer, write_jsonl

import tokenmill
from tokenmill import InputError
from tokenmill.tasks.dataset.check import find_problems
from tokenmill.tasks.dataset.manifest import read_manifest
from tokenmill.tasks.derive import export
from tokenmill.tasks.derive.export import plan_export_files
from tokenmill.tasks.io.folder import Folder


def write_documents(path, numbers, longest=30):
    texts = {n: " ".join((rng := random.Random(n)).choices(WORDS, k=rng.randint(3, longest))) for n in numbers}
    path.parent.mkdir(exist_ok=True)
    write_jsonl(path, [{"id": n, "text": text} for n, text in texts.items()])
    return path.parent


def ids(data):
    return [row["id"] for row in read_rows(data)]


def test_shuffle_conserves_rows_and_forgets_their_order(run, derive, tmp_path):
    data = run(
        write_documents(tmp_path / "in/a.jsonl", range(3000)),
        keep="id",
        max_length=32,
        pad=True,
        partition_size="150KB",
    )
    shuffled = derive("shuffle", data, seed=1, partition_size="90KB")
    order = ids(shuffled)
    assert sorted(read_rows(shuffled), key=lambda row: row["id"]) == read_rows(data)
    assert (shuffled.summary["tokens"], len(shuffled.files) > 3) == (data.summary["tokens"], True)
    assert abs(np.corrcoef(order, range(3000))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.05
    assert ids(derive("shuffle", data, "one pile", seed=1)) == order != ids(derive("shuffle", data, "other", seed=2))


NARROW = pa.dictionary(pa.int8(), pa.string())


@pytest.mark.parametrize("form", ["parquet", "arrows", "table"])
@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (pa.list_(NARROW), lambda tag: [tag]),
        (pa.large_list(pa.struct({"tag": NARROW})), lambda tag: [{"tag": tag}]),
        (pa.map_(pa.string(), NARROW), lambda tag: [("tag", tag)]),
    ],
)
def test_a_kept_column_holds_more_values_than_one_batchs_dictionary_can(run, derive, tmp_path, form, kind, wrap):
    cells = [wrap(f"tag {number}") for number in range(300)]
    parts = [pa.table({"text": WORDS, "tags": pa.array(cells[at : at + 100], kind)}) for at in (0, 100, 200)]
    source = pa.concat_tables(parts)
    if form != "table":
        source = tmp_path / f"in.{form.removesuffix('s')}"
        with (pq.ParquetWriter if form == "parquet" else pa.ipc.new_stream)(source, parts[0].schema) as writer:
            for part in parts:
                writer.write_table(part)
    data = run(source, keep="tags")
    assert [row["tags"] for row in read_rows(data)] == cells
    assert sorted(map(str, (row["tags"] for row in read_rows(derive("shuffle", data))))) == sorted(map(str, cells))


@pytest.mark.slow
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
    with pytest.raises(InputError, match="`seed`: was 0, now 1"):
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


@pytest.mark.parametrize("made_by", ["concat", "best-fit", "mixed windows", "mixed with packed rows"])
def test_split_refuses_rows_that_would_put_one_record_on_both_sides(run, derive, tmp_path, made_by):
    windows = {"max_length": 8, "overflow": "window"} if made_by == "mixed windows" else {}
    data = run(write_documents(tmp_path / "in/a.jsonl", range(20)), append_eos=True, **windows)
    if windows:
        source = derive("mix", {"a": data})
    else:
        source = derive("pack", data, length=8, strategy="best-fit" if made_by == "best-fit" else "concat")
        source = derive("mix", {"plain": data, "packed": source}) if "mixed" in made_by else source
    with pytest.raises(InputError, match="could land in several splits. Split the datasets? that it was made from"):
        derive("split", source, fraction={"test": 0.5})


def test_other_fractions_leave_no_old_split_behind(derive, numbered, tmp_path):
    derive("split", numbered.data, fraction={"test": 0.5})
    with pytest.raises(InputError, match="`fraction`: was test=0.5, now dev=0.3"):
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


def test_another_source_needs_prune_once_and_a_moved_one_does_not(derive, numbered, tmp_path):
    derive("shuffle", derive("shuffle", numbered.data, "other", seed=1))
    with pytest.raises(InputError, match="was made from .* Pass prune=True"):
        derive("shuffle", numbered.data)
    derive("shuffle", numbered.data, prune=True)
    moved = shutil.copytree(numbered.data, tmp_path / "moved")
    assert derive("shuffle", moved).summary["partitions_reused"] == 1
    next(moved.glob(".tokenmill/parts/*")).unlink()
    assert ".records is missing" in cli("verify", moved).stderr


@pytest.mark.parametrize("length", [1, 7, 200, 5000])
def test_concat_fills_every_row_across_shards(derive, run, numbered, length):
    data = run(numbered.text, append_eos=True, emit="labels", partition_size=400)
    documents = [row["input_ids"] for row in read_rows(data)]
    rows, tokens = read_rows(derive("pack", data, length=length)), flat(documents)
    assert [row["input_ids"] for row in rows] == [tokens[at : at + length] for at in range(0, len(tokens), length)]
    for row in rows:
        later_starts = np.cumsum(row["document_lengths"])[:-1]
        assert row["labels"] == [-100 if at in later_starts else token for at, token in enumerate(row["input_ids"])]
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


@pytest.fixture
def one_a_shard(run, tmp_path):
    """Tokenize each text to a shard of its own."""

    def tokenize(*texts):
        write_jsonl(path := tmp_path / "texts.jsonl", [{"text": text} for text in texts])
        data = run(path, append_eos=True, partition_size=1)
        assert len(data.files) == len(texts)
        return data

    return tokenize


@pytest.mark.parametrize("strategy", ["concat", "best-fit"])
def test_no_document_is_trained_from_the_one_before_it(run, derive, strategy):
    data = run({"text": ["w1 w2", "w3", "w4 w5 w6 w7 w8 w9"]}, append_eos=True, emit="labels")
    rows = read_rows(derive("pack", data, length=6, strategy=strategy))
    assert rows[0]["input_ids"] == [5, 6, EOS, 7, EOS, 8 if strategy == "concat" else EOS]
    assert [row["labels"] for row in rows] == [[5, 6, EOS, -100, EOS, -100], rows[1]["input_ids"]]


@pytest.mark.slow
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


def test_an_export_has_megatrons_layout_and_joins_small_shards(one_a_shard, derive, tmp_path):
    data = one_a_shard("w0 w1", "w2")
    derive("export", data, to="megatron")
    [ids_file], [index] = tmp_path.glob("export/*.bin"), tmp_path.glob("export/*.idx")
    assert ids_file.read_bytes() == struct.pack("<5H", 4, 5, EOS, 6, EOS)
    assert index.read_bytes() == b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 2, 0, 6, 0, 1, 2)
    assert (tmp_path / "export/data-path.txt").read_text() == f"{ids_file.with_suffix('')}\n"
    folder = Folder(str(tmp_path / "export"))
    assert not list(find_problems(folder, read_manifest(folder, any_kind=True)))
    derive("export", data, to="datatrove", overwrite=True)
    assert {path.name.partition(".")[2] for path in tmp_path.glob("export/[!.]*")} == {"ds", "ds.index", "ds.metadata"}


def test_several_pairs_have_weights_and_a_rerun_writes_only_the_last(one_a_shard, derive, tmp_path, monkeypatch):
    monkeypatch.setitem(export.FILE_TOKENS, "megatron", 4)
    monkeypatch.setattr(export, "FILE_ROWS", 2)

    def exported(texts):
        summary = derive("export", one_a_shard(*texts), to="megatron")
        files = sorted(tmp_path.glob("export/*.bin"))
        lines = [f"{file.stat().st_size // 2} {file.with_suffix('')}" for file in files]
        assert (tmp_path / "export/data-path.txt").read_text().splitlines() == lines
        return summary["partitions_reused"], [np.fromfile(file, "<u2").tolist() for file in files]

    texts, first = ["w0 w1 w2", "w3", "w4", "w5"], [4, 5, 6, EOS, 7, EOS]
    assert exported(texts) == (0, [first, [8, EOS, 9, EOS]])
    assert exported([*texts, "w6"]) == (1, [first, [8, EOS, 9, EOS, 10, EOS]])


def test_an_export_with_a_pair_for_each_shard_becomes_a_fresh_one(one_a_shard, derive, tmp_path, monkeypatch):
    data = one_a_shard("w0 w1", "w2")
    with monkeypatch.context() as as_released:
        as_released.setattr(
            "tokenmill.flows.commands.export.plan_export_files",
            lambda _, shards: plan_export_files("datatrove", shards),
        )
        assert derive("export", data, to="megatron")["partitions"] == 2
    derive("export", data, to="megatron")
    derive("export", data, "fresh", to="megatron")
    again, fresh = ({path.name for path in (tmp_path / name).glob("part-*")} for name in ("export", "fresh"))
    assert again == fresh
    assert (tmp_path / "export/data-path.txt").read_text().split() == [str(tmp_path / "export" / min(fresh)[:-4])]


def test_an_export_names_the_columns_that_it_leaves_out(run, derive):
    data = run({"text": ["w1"], "id": [7]}, append_eos=True, keep="id", emit="labels,length,attention_mask")
    with pytest.warns(UserWarning, match="these columns are left out: 'labels', 'id'\\.$"):
        derive("export", data, to="datatrove")


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ("split", {"fraction": {"a": 0.6, "b": 0.4}}, "add up to 1"),
        ("split", {"fraction": {"../x": 0.1}}, "name is that of its folder"),
        ("split", {"fraction": 0.1}, "give each name with its number"),
        ("pack", {}, "`length` is needed"),
        ("export", {"to": "npy"}, "'megatron', 'datatrove'"),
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
