"""Folders as other tools leave them."""

import glob
import gzip
import os
import shutil

import datasets
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from crawls import GERMAN, write_crawl
from support import read, write_jsonl

from tokenmill import InputError
from tokenmill.tasks.config.formats import FORMATS

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def texts(count):
    return datasets.Dataset.from_dict({"text": [f"{n} of {count}" for n in range(count)]})


@pytest.mark.parametrize("pattern", ["**/*.txt", "*/*.txt", "**", "*/**/[12].txt", "?ink/*", "**/deep/*.txt"])
def test_a_glob_follows_linked_folders_as_pythons_does(tmp_path, pattern):
    make(tmp_path, "far/1.txt", "far/deep/2.txt", "snap/own/3.txt")
    (tmp_path / "snap/link").symlink_to(tmp_path / "far")
    paths = glob.glob(f"{tmp_path}/snap/{pattern}", recursive=True)
    paths += glob.glob(f"{tmp_path}/snap/link/deep/*") if pattern == "?ink/*" else []  # a matched folder is read whole
    found = read(f"{tmp_path}/snap/{pattern}")
    assert [partition.paths[0] for partition in found.partitions] == sorted(filter(os.path.isfile, paths))


def test_a_glob_does_not_go_round_a_loop_of_links(tmp_path):
    make(tmp_path, "a/1.txt")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert read(f"{tmp_path}/**/*.txt").texts == ["a/1.txt"]
    with pytest.raises(InputError, match="no valid glob"):
        read(f"{tmp_path}/**.txt")


@pytest.mark.parametrize("pattern", ["x/[set A]/*.txt", "x/[set A]/**/*.txt", "*/[set A]/?.txt", "x/[set A]"])
def test_a_folder_whose_name_looks_like_a_pattern_stands_for_itself(tmp_path, pattern):
    make(tmp_path, "x/[set A]/1.txt", "x/A/2.txt")
    assert read(f"{tmp_path}/{pattern}").texts == ["x/[set A]/1.txt"]


@pytest.mark.parametrize("pattern", ["", "*.arrow"])
def test_only_the_shards_of_the_latest_save_to_disk_are_read(tmp_path, pattern):
    texts(9).save_to_disk(tmp_path, num_shards=3)
    texts(2).save_to_disk(tmp_path, num_shards=1)
    found = read(f"{tmp_path}/{pattern}")
    assert found.texts == list(datasets.load_from_disk(tmp_path)["text"])
    assert "data-00000-of-00003.arrow" in found.notes[0]


def test_a_saved_split_that_is_stale_is_left_out_and_a_missing_shard_stops(tmp_path):
    datasets.DatasetDict(train=texts(3), test=texts(2)).save_to_disk(tmp_path)
    datasets.DatasetDict(train=texts(4)).save_to_disk(tmp_path, num_shards={"train": 2})
    assert read(tmp_path).texts == list(texts(4)["text"])
    (tmp_path / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match="state.json lists 'data-00001-of-00002.arrow', which is not there"):
        read(tmp_path)


def test_dataset_infos_is_left_out_as_a_readme_is(tmp_path):
    write_jsonl(tmp_path / "data.jsonl", [{"text": "a"}])
    (tmp_path / "dataset_infos.json").write_text('{"default": {"description": ""}}')
    found = read(tmp_path)
    assert (found.texts, "'dataset_infos.json'" in found.notes[0]) == (["a"], True)


@pytest.mark.parametrize("names", [("train/a.txt", "test/a.txt"), ("data/train-00000.txt", "data/test-00000.txt")])
def test_splits_are_not_merged_in_silence(tmp_path, names):
    make(tmp_path, *names, "contest.txt")
    [note] = read(tmp_path).notes
    assert "'test', 'train'" in note
    assert "--splits" in note
    assert read([tmp_path / name for name in names]).notes == []


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "test.txt"),
        ("Train/test_a.txt", "valid/b.txt"),
        ("corpus.dev.txt", "corpus.test.txt"),
        tuple(f"data/{split}-00000-of-00001.txt" for split in ("test", "train", "unsupervised")),
    ],
)
def test_an_input_that_is_all_splits_stops_unless_each_part_is_named(tmp_path, names):
    make(folder := tmp_path / "in", *names)
    for source in (folder, f"{folder}/**/*.txt", shutil.make_archive(tmp_path / "in", "zip", folder)):
        with pytest.raises(InputError, match="holds the splits.*splits=True.*name each"):
            read(source)
    assert len(read([folder / name for name in names]).texts) == len(names)


def test_the_files_of_one_split_are_read_whatever_their_names(tmp_path):
    make(tmp_path, "train/test_a.txt", "train/dev.txt")
    found = read(tmp_path)
    assert (len(found.texts), found.notes) == (2, [])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.warc.wat.gz", "WAT"),
        ("a.arc.gz", "WARC"),
        ("A.XLS", "sheet"),
        ("a.pdf", "doc"),
    ],
)
@pytest.mark.parametrize("format", ["auto", "text"])
def test_a_file_that_no_format_reads_is_called_what_it_is(tmp_path, name, kind, format):
    (tmp_path / name).write_bytes(b"some bytes")
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match=f"{name}'? is (a|the) .*{kind}.*does not read") as refusal:
            read(source, format=format)
        assert "`format`" not in str(refusal.value)


@pytest.mark.parametrize("name", ["A.XLSX", "a.conll.gz"])
def test_a_workbook_or_a_conll_file_is_not_read_as_text(tmp_path, name):
    (tmp_path / name).write_text("a O")
    with pytest.raises(InputError, match=f"{name} is no plain text.*Drop `format`"):
        read(tmp_path, format="text")


def test_a_file_that_lies_beside_its_conversion_is_left_out(tmp_path):
    for name in ("a.xlsx", "b.conll", "c.conll", "~$c.xlsx"):
        (tmp_path / name).write_text("original O")
    (tmp_path / "a.csv").write_text("text\nfirst")
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'{"text": "second"}'))
    found = read(tmp_path)
    assert found.texts == ["first", "second", "original"]
    assert "another format: 'a.xlsx', 'b.conll'" in found.notes[1]
    assert read([tmp_path / "a.csv", tmp_path / "b.conll"]).texts == ["first", "original"]


def test_a_web_archive_is_known_by_its_start(tmp_path):
    write_crawl(tmp_path / "crawl.gz", [GERMAN])
    assert read(tmp_path / "crawl.gz").texts == [GERMAN]


@pytest.mark.parametrize("suffix", [*(kind.suffixes[0] for kind in FORMATS.values()), ".jsonl.zst", ""])
def test_a_git_lfs_pointer_is_no_data(tmp_path, suffix):
    (tmp_path / f"a{suffix}").write_text(POINTER)
    with pytest.raises(InputError, match="Git LFS pointer.*git lfs pull"):
        read(tmp_path / f"a{suffix}", on_bad_record="skip")


def test_a_pointer_is_found_among_many_files(tmp_path):
    make(tmp_path, *(f"{number:03}.txt" for number in range(110)))
    (tmp_path / "late.txt").write_text(POINTER)
    with pytest.raises(InputError, match="late.txt is a Git LFS pointer"):
        read(tmp_path)


def test_lz4_is_read_unless_it_would_double_its_unpacked_copy(tmp_path):
    (tmp_path / "a.txt").write_text("plain")
    (tmp_path / "a.txt.lz4").write_bytes(pa.compress(b"packed", "lz4"))
    found = read(tmp_path)
    assert (found.texts, "unpacked copy: 'a.txt.lz4'" in found.notes[0]) == (["plain"], True)
    assert read(f"{tmp_path}/*").texts == ["plain"]
    assert read(f"{tmp_path}/*.lz4").texts == read(tmp_path / "a.txt.lz4").texts == ["packed"]
    assert read(tmp_path, format="text").texts == ["plain", "packed"]
    (tmp_path / "a.txt").unlink()
    assert read(tmp_path).texts == ["packed"]


@pytest.mark.parametrize("pattern", ["*/*.txt", "**/*.txt", "**"])
def test_a_glob_stops_at_a_folder_that_may_not_be_listed(tmp_path, monkeypatch, pattern):
    def listdir(folder, original=os.listdir):  # root, who runs the tests in CI, may list any folder
        if os.path.basename(folder) in closed:
            raise PermissionError
        return original(folder)

    for name in ("open", "private", "lost+found", ".Trash"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    monkeypatch.setattr(os, "listdir", listdir)
    closed = {"lost+found", ".Trash"}
    assert read(f"{tmp_path}/{pattern}").texts == ["open", "private"]
    closed.add("private")
    with pytest.raises(InputError, match="private may hold files of .*you may not list it"):
        read(f"{tmp_path}/{pattern}")


@pytest.mark.parametrize("size", [1, 10**6])
@pytest.mark.parametrize("format", ["parquet", "csv", "arrow"])
def test_hive_folders_give_their_columns(tmp_path, format, size):
    table = pa.table({"text": ["a", "b", "c", "d"], "lang": ["en", "en", "pt/BR é", None], "year": [9, 10, 10, 11]})
    pa.dataset.write_dataset(table, tmp_path, format=format, partitioning=["lang", "year"], partitioning_flavor="hive")
    found = read(tmp_path, keep="lang", partition_size=size)
    assert sorted(zip(found.texts, found.kept("lang"), strict=True)) == [
        (row["text"], row["lang"]) for row in table.to_pylist()
    ]
    assert read(tmp_path / "lang=en", text="{lang}: {text}", where="year > 9").texts == ["en: b"]


def test_a_column_that_the_files_have_is_not_taken_from_their_folders(tmp_path):
    (folder := tmp_path / "lang=en").mkdir()
    write_jsonl(folder / "a.jsonl", [{"text": "a"}])
    assert read(tmp_path, keep="lang").kept("lang") == ["en"]
    write_jsonl(folder / "b.jsonl", [{"text": "b", "lang": "fr"}])
    assert read(tmp_path, keep="lang").kept("lang") == [None, "fr"]


@pytest.mark.parametrize("wrap", [lambda cell: cell, lambda cell: [cell], lambda cell: {"inner": cell}])
def test_a_kept_struct_has_the_fields_of_all_files(tmp_path, wrap):
    tables = [pa.table({"text": ["a"], "meta": [wrap(meta)]}) for meta in ({"a": 1}, {"b": "x", "a": 2}, {"a": 0.5})]
    for number, table in enumerate(tables):
        pq.write_table(table, tmp_path / f"{number}.parquet")
    wanted = pa.concat_tables(tables, promote_options="permissive")["meta"].to_pylist()
    assert read(tmp_path, keep="meta").kept("meta") == wanted


def test_a_field_that_only_a_late_file_has_is_not_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.tasks.sources.plan.CHECKED_FILES", 1)
    for number, meta in enumerate([{"a": 1}, {"a": 1, "b": 2}]):
        pq.write_table(pa.table({"text": ["a"], "meta": [meta]}), tmp_path / f"{number}.parquet")
    with pytest.raises(InputError, match="1.parquet, row 1: 'meta' holds"):
        read(tmp_path, keep="meta")
