"""What was stored in format version 1 opens in every later release. Never make tests/stored/1 anew."""

import json
import shutil
from pathlib import Path

import pytest
from support import cli, read_rows
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import tokenmill
from tokenmill.tasks.store.check import problems_of
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.manifest import read_manifest

STORED = Path(__file__).parents[2] / "stored/1"
COLUMNS = json.loads((STORED / "columns.json").read_text())  # what both folders were made from, in memory


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def expected_ids():
    tokenizer = Tokenizer.from_file(str(STORED / "counts/tokenizer.json"))
    return [[*tokenizer.encode(text).ids, 0] for text in COLUMNS["text"]]


@pytest.mark.parametrize("name", ["dataset", "counts"])
def test_both_folders_verify_and_have_a_report(stored, tmp_path, name):
    folder = Folder(str(stored / name))
    manifest = read_manifest(folder, any_kind=True)
    assert (manifest["format_version"], list(problems_of(folder, manifest))) == (1, [])
    cli("report", stored / name, "--output", tmp_path / "page.html", check=True)
    assert "Records" in (tmp_path / "page.html").read_text()


def test_the_dataset_opens_loads_and_splits(stored, client, out):
    data = tokenmill.open(stored / "dataset")
    assert [(row["id"], row["input_ids"]) for row in read_rows(data)] == list(enumerate(expected_ids()))
    assert [row["input_ids"].tolist() for row in tokenmill.load(data, batch_size=None)] == expected_ids()
    splits = tokenmill.split(data, fraction={"test": 0.5}, output=out, client=client, quiet=True)
    assert sorted(row["id"] for split in splits.values() for row in read_rows(split)) == COLUMNS["id"]


def test_the_dataset_resumes(stored, client):
    settings = {"tokenizer": stored / "counts", "keep": "id", "append_eos": True, "client": client, "quiet": True}
    data = tokenmill.tokenize(COLUMNS, output=stored / "dataset", **settings)
    assert [row["input_ids"] for row in read_rows(data)] == expected_ids()


def test_the_counts_give_another_vocabulary_with_no_new_count(stored, client):
    settings = {"output": stored / "counts", "vocab_size": 290, "word_table": "1MB", "client": client, "quiet": True}
    trained = tokenmill.train(COLUMNS, **settings)
    assert json.loads((stored / "counts/.tokenmill/run.json").read_text())["partitions_reused"] == 1
    stock = Tokenizer(models.BPE())
    stock.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    options = {"special_tokens": ["<|endoftext|>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    stock.train_from_iterator(COLUMNS["text"], trainers.BpeTrainer(vocab_size=290, show_progress=False, **options))
    assert trained.get_vocab() == stock.get_vocab()
