"""An input is known by its content: one that is moved, copied or compressed is not tokenized again."""

import bz2
import gzip
import json
import os
import random
import shutil
import sqlite3
from contextlib import closing

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from kills import Killed, killed_at
from support import WORDS, files_under, read_rows, write_jsonl

import tokenmill
from tokenmill import InputError, TokenmillError
from tokenmill.flows.output.ledger import Ledger

pytestmark = pytest.mark.slow

SUFFIXES = [".txt", ".jsonl", ".csv", ".jsonl.gz", ".parquet", ".arrow", ".db"]
COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".zst": lambda data: pa.compress(data, "zstd", asbytes=True)}


def write(path, word="w10", rows=3000):
    """About 300 KB in the format of its suffix. Its size does not depend on the word, which is in one late row."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS[10:], k=25)) for _ in range(rows)]
    texts[-2] = word + texts[-2][3:]
    table, kind = pa.table({"text": texts}), path.suffixes[0]
    path.parent.mkdir(exist_ok=True)
    if kind == ".parquet":
        pq.write_table(table, path, row_group_size=500, compression="none", write_statistics=False)
    elif kind == ".arrow":
        pa.feather.write_feather(table, path, chunksize=500, compression="uncompressed")
    elif kind == ".db":
        path.unlink(missing_ok=True)
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("CREATE TABLE t (text)").executemany("INSERT INTO t VALUES (?)", zip(texts))
    else:
        lines = {".txt": texts, ".csv": ["\ufefftext", *texts], ".jsonl": map(json.dumps, table.to_pylist())}[kind]
        data = "".join(f"{line}\n" for line in lines).encode()
        path.write_bytes(gzip.compress(data, 0, mtime=0) if path.suffix == ".gz" else data)
    return path


def compress(path, suffix=".gz"):
    path.with_name(path.name + suffix).write_bytes(COMPRESSORS[suffix](path.read_bytes()))
    path.unlink()


def rewrite_in_secret(path, rewrite):
    before = path.stat()
    rewrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus").mkdir()
    return tmp_path / "corpus"


@pytest.fixture
def rerun(run, tmp_path):
    """Run again, check the rows against a fresh run's, and return how many partitions were redone."""

    def rerun(source, **settings):
        settings = {"partition_size": "100KB"} | settings
        data = run(source, **settings)
        fresh = run(source, **settings | {"output": tmp_path / "fresh", "overwrite": True})
        assert read_rows(data) == read_rows(fresh) != []
        assert data.summary["records"] == fresh.summary["records"]
        return data.summary["partitions"] - data.summary["partitions_reused"]

    return rerun


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_is_known_by_its_content_whatever_its_path_and_times(rerun, corpus, out, tmp_path, suffix):
    path = write(corpus / f"a{suffix}")
    assert rerun(corpus) > 1
    path = path.rename(corpus / f"b{suffix}")
    assert rerun(corpus) == 0
    for folder in (corpus, out):
        shutil.copytree(folder, tmp_path / "copy" / folder.name, copy_function=shutil.copy)
    assert rerun(tmp_path / "copy/corpus", output=tmp_path / "copy/out") == 0
    assert files_under(tmp_path / "copy/out") == files_under(tmp_path / "fresh")
    rewrite_in_secret(path, lambda path: write(path, "w11"))
    assert rerun(corpus) > 0


@pytest.mark.parametrize(("suffix", "packing"), [(".txt", ".gz"), (".csv", ".zst"), (".jsonl", ".bz2")])
def test_a_compressed_file_keeps_its_shards_on_later_runs_too(rerun, corpus, suffix, packing):
    write(corpus / "a.txt", rows=10)
    path = write(corpus / f"b{suffix}")
    rerun(corpus)
    compress(path, packing)
    assert rerun(corpus) == 0
    write(corpus / "c.txt", rows=5)
    assert rerun(corpus) == 1


def test_a_decompressed_or_archived_file_is_known(rerun, corpus, tmp_path):
    packed = write(corpus / "a.jsonl.gz")
    rerun(corpus)
    (corpus / "a.jsonl").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    assert rerun(corpus) == 0
    for format in ("tar", "zip", "gztar"):
        assert rerun(shutil.make_archive(tmp_path / "packed", format, corpus)) == 0


def test_small_files_keep_their_groups(rerun, corpus):
    for number in range(150):
        (corpus / f"{number:03}.txt").write_text(f"{WORDS[number % 100]} {WORDS[number // 100]}\n")
    assert 3 < rerun(corpus, partition_size=200) < 50
    for path in list(corpus.iterdir())[::2]:
        compress(path)
    assert rerun(corpus, partition_size=200) == 0
    for path in list(corpus.iterdir()):
        path.rename(path.with_name(f"x{path.name}"))
    assert rerun(corpus, partition_size=200) == 0
    (corpus / "x075a.txt").write_text("w1\n")
    assert 0 < rerun(corpus, partition_size=200) <= 3


@pytest.mark.parametrize("suffix", [".txt", ".jsonl.gz", ".parquet"])
def test_a_stopped_run_resumes_after_its_input_was_moved(run, rerun, client, corpus, out, suffix):
    path = write(corpus / f"a{suffix}", rows=30_000)
    with pytest.raises(Killed), killed_at(client, lambda method, name: name.endswith("manifest.json")):
        run(corpus, partition_size="1MB")
    receipts = {receipt: json.loads(receipt.read_text()) for receipt in out.glob(".tokenmill/receipts/*")}
    max(receipts, key=lambda receipt: receipts[receipt]["pieces"][0]["range"][0]).unlink()
    path.rename(corpus / f"b{suffix}")
    assert (rerun(corpus, partition_size="1MB"), len(receipts) > 2) == (1, True)


@pytest.mark.parametrize("settings", [{"limit": 1500}, {"label": "text", "limit": 5}, {"label": "text"}], ids=str)
def test_a_first_pass_does_not_keep_a_moved_file_from_being_known(rerun, corpus, settings):
    rows = 3000 if "limit" in settings else 20
    path = write(corpus / "a.jsonl", rows=rows)
    rerun(corpus, **settings)
    path = path.rename(corpus / "b.jsonl")
    assert rerun(corpus, **settings) == 0
    rewrite_in_secret(path, lambda path: path.write_text(path.read_text().replace("w2", "w3", 9)))
    assert rerun(corpus, **settings) > 0


@pytest.mark.filterwarnings("ignore:Skipped 1 bad record")
def test_what_comes_from_a_path_is_brought_up_to_date(rerun, corpus, out, tmp_path):
    (corpus / "lang=en").mkdir()
    write_jsonl(corpus / "lang=en/a.jsonl", [{"text": "w1"}, {"text": ["bad"]}])
    for name, keep in enumerate([(), "_source", "lang"]):
        settings = {"keep": keep, "on_bad_record": "skip", "output": tmp_path / str(name)}
        rerun(corpus, **settings)
        folder = next(corpus.iterdir()).rename(corpus / f"lang=x{name}")
        assert rerun(corpus, **settings) == bool(keep)
        assert f"{folder}/a.jsonl" in (tmp_path / f"{name}/.tokenmill/skipped.jsonl").read_text()


def test_word_counts_follow_their_file_and_its_weight(client, corpus, out):
    def train(**settings):
        settings = {"vocab_size": 270, "output": out, "client": client, "quiet": True, "weight": "b*=9"} | settings
        vocabulary = tokenmill.train(corpus, **settings).get_vocab()
        return vocabulary, json.loads((settings["output"] / ".tokenmill/run.json").read_text())["partitions_reused"]

    (corpus / "a.txt").write_text("one one two\n")
    (corpus / "b.txt").write_text("three four\n")
    vocabulary, _ = train()
    compress(corpus / "a.txt")
    assert train() == (vocabulary, 2)
    (corpus / "a.txt.gz").rename(corpus / "b2.txt.gz")
    assert train() == (train(output=out.with_name("fresh"))[0], 1)


def test_another_pyarrow_redoes_nothing(run, derive, corpus, monkeypatch):
    write(corpus / "a.txt", rows=10)
    for is_rerun in (False, True):
        data = run(corpus, append_eos=True)
        derived = [derive("pack", data, length=8), derive("shuffle", data), derive("dedup", data)]
        assert all(one.summary["partitions_reused"] == is_rerun * one.summary["partitions"] for one in [data, *derived])
        monkeypatch.setattr(pa, "__version__", "99.0.0")


def test_a_derived_dataset_follows_its_source(run, derive, corpus, tmp_path):
    write(corpus / "a.txt", rows=10)
    derive("shuffle", run(corpus, output=tmp_path / "old/ids"), "old/shuffled")
    (tmp_path / "old/ids").rename(tmp_path / "old/tokens")
    assert derive("shuffle", tmp_path / "old/tokens", "old/shuffled").summary["partitions_reused"] == 1
    (tmp_path / "old").rename(tmp_path / "new")
    write(corpus / "b.txt", rows=5)
    assert len(derive("shuffle", run(corpus, output=tmp_path / "new/tokens"), "new/shuffled")) == 15
    with pytest.raises(InputError, match="was made from .*new/tokens"):
        derive("shuffle", run(corpus / "b.txt"), "new/shuffled")


@pytest.mark.parametrize("word", ["w10", "w11"])
def test_a_file_that_is_written_during_the_run_stops_it_only_if_it_differs(run, corpus, monkeypatch, word):
    def check_and_rewrite(ledger, **options):
        check_lease(ledger, **options)
        if any(ledger.output.scan(".tokenmill/receipts")) and not written:
            written.append(rewrite_in_secret(path, lambda path: write(path, word, rows=10)))

    path, written, check_lease = write(corpus / "a.txt", rows=10), [], Ledger.check_lease
    monkeypatch.setattr(Ledger, "check_lease", check_and_rewrite)
    if word != "w10":
        with pytest.raises(TokenmillError, match="a.txt changed during the run"):
            run(corpus)
    assert (run(corpus)[-2]["input_ids"][0], len(written)) == (4 + WORDS.index(word), 1)
