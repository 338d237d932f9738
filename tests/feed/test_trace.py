"""From a step or a row to the input's records, and on without them."""

import gzip
import json
import random
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import dask.bag
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import BERT, EOS, GPT2, WORDS, cli, flat, hub, read_rows, word_tokenizer, write_jsonl
from xxhash import xxh3_64_hexdigest

import tokenmill
from tokenmill import InputError

pytestmark = pytest.mark.filterwarnings("ignore:A packed row holds", "ignore:.*test has no rows")


def text_at(source):
    path, _, position = source.rpartition(":byte ")
    return json.loads(Path(path).read_bytes()[int(position) :].partition(b"\n")[0])["text"]


def ids_of_text(text):
    return [*word_tokenizer().encode(text).ids, EOS]


def documents_in(batch):
    return [batch["input_ids"][0, start:end].tolist() for start, end in pairwise(batch["cu_seq_lens_q"])]


@pytest.fixture(scope="module")
def mixed(client, tmp_path_factory):
    """Two corpora with duplicates, through every step. One is packed by each strategy."""
    folder, rng, texts, run = (
        tmp_path_factory.mktemp("mixed"),
        random.Random(0),
        set(),
        {"client": client, "quiet": True},
    )
    for name, strategy in (("a", "concat"), ("b", "best-fit")):
        own = [" ".join(rng.choices(WORDS, k=rng.choice([3, 9, 20, 70]))) for _ in range(150)]
        (inputs := folder / f"{name}-in").mkdir()
        for file in range(3):
            write_jsonl(inputs / f"{file}.jsonl", [{"text": text} for text in own[file * 50 : file * 50 + 60]])
        texts.update(own)
        settings = {"tokenizer": word_tokenizer(), "append_eos": True, "emit": "labels,length"}
        data = tokenmill.tokenize(inputs, output=folder / f"{name}-ids", **settings, **run)
        data = tokenmill.dedup(data, output=folder / f"{name}-unique", **run)
        data = tokenmill.split(data, fraction={"test": 1e-9}, output=folder / f"{name}-split", **run)["train"]
        data = tokenmill.pack(data, length=32, strategy=strategy, output=folder / f"{name}-packed", **run)
        tokenmill.shuffle(data, output=folder / name, **run)
    parts = {name: folder / name for name in "ab"}
    return SimpleNamespace(data=tokenmill.mix(parts, output=folder / "mixed", **run), parts=parts, texts=texts)


def is_within(piece, whole):
    return any(whole[start : start + len(piece)] == piece for start in range(len(whole)))


@pytest.mark.parametrize("is_stored", [True, False])
def test_the_texts_at_the_traced_places_give_the_tokens_of_the_step(mixed, is_stored):
    settings = {"global_batch_size": 6, "world_size": 2, "shuffle": True, "padding_free": True}
    loaders = [tokenmill.load(mixed.data if is_stored else mixed.parts, rank=rank, **settings) for rank in range(2)]
    for step in (0, 17, 1_000_000):
        documents, records = flat(documents_in(loader.batch_at(step)) for loader in loaders), loaders[1].trace(step)
        for piece, record in zip(documents, records, strict=True):
            assert is_within(piece, ids_of_text(text := text_at(record["source"])))
            assert record["id"] == xxh3_64_hexdigest(text.encode())
            data = mixed.data if is_stored else tokenmill.open(mixed.parts[record["dataset"]])
            assert is_within(piece, data[record["row"]]["input_ids"])


@pytest.mark.parametrize("batching", [{"batch_size": 4}, {"batch_size": 4, "shuffle": True}, {"batch_tokens": 100}])
def test_no_token_of_an_excluded_record_is_served_and_every_other_is(mixed, batching):
    bad = tokenmill.load(mixed.data, batch_size=30, shuffle=True).trace(1)
    loader = tokenmill.load(mixed.data, exclude=bad, padding_free=True, **batching)
    batches, served = list(loader), {}
    for step, batch in enumerate(batches):
        for piece, record in zip(documents_in(batch), loader.trace(step), strict=True):
            served.setdefault(text_at(record["source"]), Counter()).update(piece)
        assert batch["length"].sum() == batch["input_ids"].size
        assert (batch["labels"] == np.where(batch["position_ids"], batch["input_ids"], -100)).all()
    kept = mixed.texts - {text_at(record["source"]) for record in bad}
    assert served == {text: Counter(ids_of_text(text)) for text in kept}
    assert "batch_size" not in batching or {len(batch["length"]) for batch in batches[:-1]} == {4}


def test_the_commands_give_lines_that_exclude_takes(mixed, tmp_path):
    text = max(sorted(mixed.texts), key=len)
    found = cli("find", mixed.data.summary["output"], text, check=True).stdout
    [record] = map(json.loads, found.splitlines())
    assert text_at(record["source"]) == text
    traced = cli("trace", mixed.data.summary["output"], "--row", record["row"], check=True).stdout
    assert record in map(json.loads, traced.splitlines())
    (path := tmp_path / "bad.jsonl").write_text(f"\ufeff{found}\n", newline="\r\n")
    served = sum(batch["attention_mask"].sum() for batch in tokenmill.load(mixed.data, exclude=path))
    assert served == mixed.data.summary["tokens"] - len(ids_of_text(text))
    done = cli("trace", mixed.data.summary["output"], "--row", 9999)
    assert (done.returncode, "has no row 9,999" in done.stderr) == (2, True)


def test_find_gives_just_the_records_that_hold_a_text_wherever_rows_cut_it(mixed):
    rng = random.Random(0)
    for text in rng.sample(sorted(mixed.texts), 25):
        words = text.split()
        wanted = " ".join(words[(start := rng.randrange(len(words))) : start + rng.choice([1, 2, 9, 40])])
        found = [text_at(record["source"]) for record in mixed.data.find(wanted)]
        assert sorted(found) == sorted(text for text in mixed.texts if wanted in text)


@pytest.mark.parametrize("name", [GPT2, BERT])
@pytest.mark.parametrize(
    "shape", [{}, {"max_length": 8, "overflow": "window", "stride": 2, "pad": True, "pad_token": "!"}]
)
def test_find_goes_by_the_tokenizers_spelling(run, name, shape):
    texts = ["It's 5 o'clock, and the 日本語 class begins\nat once, unbelievably.", "Another text about nothing."]
    data = run({"text": texts}, tokenizer=hub(name), **shape)
    for wanted in (texts[0], "o'clock, and the 日本語 class", "believ", "begins\nat"):
        assert [record["source"] for record in data.find(wanted)] == ["<memory>:row 1"]
    assert len(list(data.find("ANOTHER"))) == (name == BERT)
    with pytest.raises(InputError, match="no token for some" if name == BERT else "no text to find"):
        data.find("\U0001fbf1" if name == BERT else " ")


def test_the_source_is_spelt_as_the_kept_column_is(run, tmp_path, client):
    (inputs := tmp_path / "in").mkdir()
    texts = [f"{first} {second}" for first in WORDS[:20] for second in WORDS[:20]]
    lines = write_jsonl(inputs / "a.jsonl", [{"text": text} for text in ["", *texts]]).read_bytes()
    (inputs / "copy.jsonl").write_bytes(lines)
    (inputs / "b.jsonl.gz").write_bytes(gzip.compress(lines))
    (inputs / "c.csv").write_text("\n".join(["text", *texts]))
    pq.write_table(pa.table({"text": texts}), inputs / "d.parquet", row_group_size=100)
    with closing(sqlite3.connect(inputs / "e.sqlite")) as db, db:
        db.execute("CREATE TABLE docs (text)")
        db.executemany("INSERT INTO docs VALUES (?)", zip(texts))
    for number in range(120):  # these share partitions
        (inputs / f"small-{number}.txt").write_text(texts[number])
    bag = dask.bag.from_sequence([{"text": text} for text in texts], npartitions=3)
    for source in (inputs, {"text": texts}, bag):
        data = run(source, keep="_source", partition_size=3000, on_empty="skip", overwrite=True)
        traced = tokenmill.load(data, batch_size=len(data)).trace(0)
        assert [record["source"] for record in traced] == data["_source"]


def test_sources_follow_a_moved_input_and_nothing_is_redone(run, derive, tmp_path):
    (inputs := tmp_path / "in").mkdir()
    write_jsonl(inputs / "b.jsonl", [{"text": "w1 w2"}, {"text": "w3"}])
    derive("pack", run(inputs, append_eos=True), length=8)
    moved = inputs.rename(tmp_path / "moved")
    packed = derive("pack", data := run(moved, append_eos=True), length=8)
    assert [one.summary["partitions_reused"] for one in (data, packed)] == [1, 1]
    assert [record["source"] for record in packed.trace(0)] == [f"{moved}/b.jsonl:byte {at}" for at in (0, 18)]


def test_an_earlier_version_keeps_its_lineage(run, tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": "w1"}])
    before = run(path, keep_versions=1).trace(0)
    data = run(write_jsonl(path, [{"text": "w22"}]))
    assert tokenmill.open(tmp_path / "out", version=1).trace(0) == before != data.trace(0)


def test_a_function_that_drops_rows_leaves_the_position_of_their_batch(run):
    data = run({"text": ["w1", "w2", "w3"]}, map=lambda batch: {"text": batch["text"][1:]})
    assert (data.trace(1)[0]["source"], read_rows(data)[1]["input_ids"]) == ("<memory>:row 1 or later", [7])


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        (["12ab"], r"exclude\[0\]: '12ab' is no record's id"),
        ([5], "5 is no record's id"),
        ([{"row": 1}], "it has no `id`"),
        (7, "exclude: 7 is no record's id"),
        ("missing.jsonl", "missing.jsonl': it is neither a file nor"),
        (".", "it is neither a file nor"),
        (b'{"id": "00ff00ff00ff00ff"}\n\n{"id": "0xff00ff00ff00ff"}', "bad.jsonl, line 3: '0xff.*no record's id"),
        (b"00ff00ff00ff00ff", "line 1: the line is no JSON"),
        ('{"id": "00ff00ff00ff00ff"}'.encode("utf-16"), "line 1: the file is not UTF-8"),
    ],
)
def test_a_malformed_id_is_refused(numbered, tmp_path, exclude, message):
    if isinstance(exclude, bytes):
        (path := tmp_path / "bad.jsonl").write_bytes(exclude)
        exclude = path
    with pytest.raises(InputError, match=message):
        tokenmill.load(numbered.data, exclude=exclude)


def test_an_id_that_no_record_has_is_reported(numbered, caplog):
    known = tokenmill.open(numbered.data).trace(5)[0]["id"]
    assert len(tokenmill.load(numbered.data, batch_size=1, exclude=[known.upper(), "0" * 16])) == 102
    assert caplog.messages == ["No record has 1 of the ids in exclude=, such as 0000000000000000."]


def test_a_damaged_lineage_is_named(run, out):
    data = run({"text": ["w1"]})
    next(out.glob(".tokenmill/parts/*.lineage")).write_bytes(b"damaged")
    with pytest.raises(InputError, match="lineage is damaged"):
        data.trace(0)


def test_what_is_cut_from_packed_rows_does_not_count_towards_a_share(mixed):
    bad = tokenmill.load(mixed.parts["a"], batch_size=999).trace(0)[::4]
    tokens = Counter()
    for batch in tokenmill.load(mixed.parts, share={"a": 0.5}, exclude=bad, steps=30):
        tokens.update({name: batch["length"][batch["_dataset"] == name].sum() for name in "ab"})
    assert tokens["a"] / tokens.total() == pytest.approx(0.5, abs=0.02)
