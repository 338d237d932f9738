"""What was stored in format version 1 opens in every later release. Never make tests/stored/1 anew.

`dataset` and `counts` were written by commit acfd5a7. `masked`, `unique`, `mixture`, `unfinished-rounds`,
`unfinished-unigram`, `traced`, `cleaned` and the states of global batches and of the sampler were written by the commit
that added them, `days`, `tagged`, `unspaced`, `translated`, `tuning`, `feeding` and the three `rotated` by 7c3c57e,
and the rest by 0bbe286, all under /data.
"""

import gzip
import json
import os
import shutil
import time
from functools import partial
from pathlib import Path

import pytest
from steps import global_steps, ids_of
from support import cli, flat, ids_in, read_rows, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import tokenmill
from tokenmill import InputError
from tokenmill.flows.monitor.progress import Progress
from tokenmill.tasks.dataset.check import find_problems
from tokenmill.tasks.dataset.manifest import read_manifest
from tokenmill.tasks.io.folder import Folder

pytestmark = pytest.mark.filterwarnings(
    "ignore:Skipped 1 bad record", "ignore:A packed row holds", "ignore:The mixture goes through"
)

STORED = Path(__file__).parents[2] / "stored/1"
COLUMNS = json.loads((STORED / "columns.json").read_text())  # what both folders were made from, in memory
STATES = [line for path in sorted(STORED.glob("*loader-states.jsonl")) for line in path.read_text().splitlines()]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.fixture
def as_then(stored, monkeypatch):
    """The copy has the paths and times that its files had, since receipts go by those."""
    (stored / "many").mkdir()
    for number in range(1, 101):  # what `rotated-group` was made from, less the first file
        write_jsonl(stored / f"many/{number:03}.jsonl", [numbered_record(number)])
    for path in (*stored.glob("corpus/*"), *stored.glob("days/*"), *stored.glob("tagged/*"), *stored.glob("many/*")):
        os.utime(path, ns=(10**18, 10**18))
    time.sleep(0.02)  # the clock of a file system has coarse ticks
    for path in stored.glob("*/.tokenmill/receipts/*"):  # they were written after the inputs' last ctime
        path.touch()
    monkeypatch.setattr(
        "tokenmill.tasks.sources.find.redact_credentials", lambda url: url.replace(str(stored), "/data")
    )
    monkeypatch.chdir(stored)


def numbered_record(number):
    return {"id": number, "text": f"{number} {COLUMNS['text'][number % len(COLUMNS['text'])]}"}


def expected_ids():
    tokenizer = Tokenizer.from_file(str(STORED / "counts/tokenizer.json"))
    return [[*tokenizer.encode(text).ids, 0] for text in COLUMNS["text"]]


@pytest.mark.parametrize("name", ["dataset", "counts"])
def test_both_folders_verify_and_have_a_report(stored, tmp_path, name):
    folder = Folder(str(stored / name))
    manifest = read_manifest(folder, any_kind=True)
    assert (manifest["format_version"], list(find_problems(folder, manifest))) == (1, [])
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


@pytest.mark.parametrize(
    "name",
    [
        *("labelled", "packed", "best-fit", "shuffled", "splits/train", "splits/test", "masked", "unique", "mixture"),
        *("rotated", "rotated-group", "unspaced", "translated", "traced/ids", "traced/packed"),
    ],
)
def test_each_dataset_verifies_and_loads(stored, name):
    folder = Folder(str(stored / name))
    assert list(find_problems(folder, read_manifest(folder))) == []
    data = tokenmill.open(stored / name)
    loaded = [row["input_ids"].tolist() for row in tokenmill.load(data, batch_size=None)]
    assert loaded == [row["input_ids"] for row in read_rows(data)] != []


def test_the_packed_and_the_split_dataset_hold_every_id(stored):
    def ids(name):
        return [row["input_ids"] for row in read_rows(tokenmill.open(stored / name))]

    assert flat(ids("packed")) == flat(expected_ids())
    assert sorted(ids("splits/train") + ids("splits/test")) == sorted(expected_ids())


def test_the_unfinished_run_resumes(as_then, client):
    settings = {"keep": "id", "append_eos": True, "emit": "labels,length", "on_bad_record": "skip", "quiet": True}
    data = tokenmill.tokenize("corpus", tokenizer="counts", output="unfinished", client=client, **settings)
    assert data.summary["partitions_reused"] == 2
    assert [row["input_ids"] for row in read_rows(data)] == expected_ids()
    assert read_rows(data) == read_rows(tokenmill.open("labelled"))


def test_the_unfinished_count_resumes(as_then, client):
    settings = {"vocab_size": 280, "word_table": "1MB", "on_bad_record": "skip", "client": client, "quiet": True}
    trained = tokenmill.train("corpus", output="unfinished-counts", **settings)
    assert json.loads(Path("unfinished-counts/.tokenmill/run.json").read_text())["partitions_reused"] == 2
    assert trained.get_vocab() == Tokenizer.from_file("counts/tokenizer.json").get_vocab()


@pytest.mark.parametrize(
    ("name", "settings", "done"),
    [
        ("unfinished-rounds", {"vocab_size": 300, "merge_table": "1KB"}, "Pairing in round 2"),
        ("unfinished-unigram", {"vocab_size": 60, "preset": "unigram"}, "Seeding"),
    ],
)
def test_unfinished_training_goes_on_from_its_last_step(as_then, client, monkeypatch, name, settings, done):
    fresh, stages = tokenmill.train(COLUMNS, output="fresh", client=client, quiet=True, **settings), []
    begin = Progress.begin

    def noting(progress, stage, *sizes, **more):
        stages.append(stage)
        begin(progress, stage, *sizes, **more)

    monkeypatch.setattr(Progress, "begin", noting)
    assert tokenmill.train(COLUMNS, output=name, client=client, quiet=True, **settings).to_str() == fresh.to_str()
    assert any(stage.startswith(("Pairing in round 3", "Weighing")) for stage in stages)
    assert done not in stages


def test_the_job_file_finds_its_work_done(as_then, client):
    summary = tokenmill.run("job.yaml", client=client, prune=True, quiet=True)
    assert (summary["partitions_reused"], summary["partitions"]) == (3, 6)  # the packed labels were wrong


@pytest.mark.parametrize(
    ("command", "source", "name", "settings"),
    [
        ("pack", "labelled", "packed", {"length": 32}),
        ("pack", "labelled", "best-fit", {"length": 64, "strategy": "best-fit"}),
        ("shuffle", "dataset", "shuffled", {"seed": 1}),
    ],
)
def test_a_derived_dataset_is_reused_and_is_what_a_fresh_run_writes(as_then, client, command, source, name, settings):
    settings = settings | {"client": client, "quiet": True}
    summary = getattr(tokenmill, command)(source, output=name, prune=True, **settings).summary
    # The release packed labels that trained each document from the one before, so those rows are redone.
    assert summary["partitions_reused"] == (0 if command == "pack" else summary["partitions"])
    fresh = getattr(tokenmill, command)(source, output="fresh", **settings)
    assert read_rows(fresh) == read_rows(tokenmill.open(name))


def test_the_splits_are_reused(as_then, client):
    splits = tokenmill.split("dataset", output="splits", fraction={"test": 0.5}, prune=True, client=client, quiet=True)
    assert [split.summary["partitions_reused"] for split in splits.values()] == [1, 1]


def test_masks_duplicates_and_a_mixture_are_what_a_fresh_run_writes(as_then, client):
    settings, texts = {"client": client, "quiet": True}, COLUMNS["text"]
    pairs, splits = {"q": texts, "a": texts[::-1]}, {"a": "splits/train", "b": "splits/test"}
    calls = {
        "masked": partial(tokenmill.tokenize, pairs, prompt="q", completion="a", append_eos=True, tokenizer="counts"),
        "unique": partial(tokenmill.dedup, "dataset", near=0.8, against="splits/test"),
        "mixture": partial(tokenmill.mix, splits, share={"a": 0.7, "b": 0.3}, tokens=2000),
    }
    for name, call in calls.items():
        assert read_rows(call(output=f"fresh-{name}", **settings)) == read_rows(tokenmill.open(name))


@pytest.mark.parametrize("line", STATES, ids=range(len(STATES)))
def test_a_loader_goes_on_from_its_state(as_then, line):
    saved = json.loads(line)
    loader = getattr(tokenmill, saved["function"])(saved["source"], **saved["keywords"])
    loader.load_state_dict(saved["state"])
    rest = [{name: array.tolist() for name, array in batch.items()} for batch in loader]
    if saved["function"] == "stream" or saved["state"]["version"] > 1:
        assert rest == saved["rest"] != []
    elif "datasets" not in saved["state"]:  # the order has changed since, but not which rows are left
        assert sorted(unpadded_rows(rest)) == sorted(unpadded_rows(saved["rest"])) != []
    else:
        assert len(rest) == len(saved["rest"])


def unpadded_rows(batches):
    for batch in batches:
        for number, length in enumerate(map(sum, batch["attention_mask"])):
            cells = ((name, column[number]) for name, column in sorted(batch.items()))
            yield [(name, cell[:length] if isinstance(cell, list) else cell) for name, cell in cells]


@pytest.mark.parametrize("line", (STORED / "feeding/states.jsonl").read_text().splitlines(), ids=lambda line: line[:0])
def test_a_state_of_several_ranks_resumes_with_no_row_repeated_or_skipped(as_then, line):
    saved = json.loads(line)
    state, settings, is_mixture = json.dumps(saved["state"]), saved["keywords"], "datasets" in saved["state"]
    if not is_mixture:
        rest, _ = global_steps(saved["source"], 1, state, shuffle=settings["shuffle"], batch_size=7)
        assert sorted(saved["given"][""] + ids_of(rest, "")) == list(range(300))
    for name, given in saved["given"].items() if is_mixture else ():
        rows, shares = len(tokenmill.open(saved["source"][name])), {"a": 0, "b": 0, name: 1}
        epochs = len(given) // rows + 2
        rest, _ = global_steps(saved["source"], 1, state, epochs * rows - len(given), share=shares, batch_size=1)
        assert sorted(given + ids_of(rest, name)) == sorted(list(range(rows)) * epochs)


def test_stored_lineage_names_the_same_records(stored):
    data, expected = tokenmill.open(stored / "traced/packed"), json.loads((stored / "traced/records.json").read_text())
    traced = [[record | {"dataset": "/data/traced/packed"} for record in data.trace(row)] for row in range(len(data))]
    assert traced == expected != []


def test_the_text_dataset_and_its_dropped_records_open_and_are_reused(stored, client, monkeypatch):
    monkeypatch.chdir(stored / "cleaned")
    text, dropped = tokenmill.open("text"), tokenmill.open("dropped")
    rows = list(text), list(dropped)
    assert not [problem for data in (text, dropped) for problem in find_problems(data._folder, data._manifest)]
    assert [row["url"][-1] for row in rows[0] + rows[1]] == ["0", "2", "1"]
    assert (rows[0][0]["text"].endswith("email@example.com to visit it."), dropped["reason"]) == (True, ["language"])
    assert text.trace(1)[0]["source"].startswith("/data/cleaned/pages.warc.gz:byte ")
    settings = {"language": "en", "redact": "email", "keep": "url", "client": client, "quiet": True}
    again = tokenmill.clean("pages.warc.gz", output="text", dropped="dropped", **settings)
    assert (again.summary["partitions_reused"], list(again), list(tokenmill.open("dropped"))) == (1, *rows)


def test_a_dataset_with_no_lineage_says_how_to_get_it(as_then, client):
    data, remedy = tokenmill.open("dataset"), "an earlier release made it.*again with overwrite=True"
    shuffled = tokenmill.shuffle(data, output="fresh", client=client, quiet=True)
    for call in (
        lambda: data.trace(0),
        lambda: data.find("the"),
        lambda: shuffled.trace(0),
        lambda: tokenmill.load(data).trace(0),
        lambda: tokenmill.load(data, exclude=["0" * 16]),
    ):
        with pytest.raises(InputError, match=remedy):
            call()
    assert sorted(flat(ids_in(tokenmill.load(data, batch_tokens=90, keep="id")))) == COLUMNS["id"]
    settings = {"tokenizer": "counts", "keep": "id", "append_eos": True, "client": client, "quiet": True}
    data = tokenmill.tokenize(COLUMNS, output="dataset", overwrite=True, **settings)
    shuffled = tokenmill.shuffle(data, output="fresh", client=client, quiet=True)
    assert shuffled.trace(0)[0]["source"] == f"<memory>:row {shuffled[0]['id'] + 1}"


@pytest.fixture
def nightly(as_then, client):
    settings = {"tokenizer": "counts", "keep": "id", "keep_missing": True, "client": client, "quiet": True}
    return lambda source="days", output="rotated", **more: tokenmill.tokenize(source, output=output, **settings | more)


def change_days(change):
    """Returns the ids that the dataset is then to have. Day 1, which is gone, had 2 and 3."""
    second, third = Path("days/2.jsonl"), Path("days/3.jsonl")
    if change == "copy":
        shutil.copytree(Path("days").rename("old"), "days", copy_function=shutil.copy)
    elif change == "gzip":
        Path("days/2.jsonl.gz").write_bytes(gzip.compress(second.read_bytes()))
        second.unlink()
    elif change == "rotate":
        third.rename(second)
        write_jsonl(third, [numbered_record(8)])
    elif change == "append":
        write_jsonl(third, map(numbered_record, (6, 7, 8)))
    return list(range(2, 9 if change in ("rotate", "append") else 8))


@pytest.mark.parametrize("change", ["none", "copy", "gzip", "rotate", "append"])
def test_rows_that_were_kept_with_no_hash_stay_and_are_there_once(nightly, monkeypatch, change):
    monkeypatch.setattr("tokenmill.flows.output.migrations.installed_versions", lambda: {"pyarrow": "99.0.0"})
    wanted, data = change_days(change), nightly()
    assert data["id"] == wanted
    assert change != "none" or data.summary["partitions_reused"] == 3
    data = nightly(Path("days").rename("moved"))
    assert (data["id"], data.summary["partitions_reused"]) == (wanted, data.summary["partitions"])


@pytest.mark.parametrize("change", ["none", "copy", "gzip"])
def test_counts_that_were_kept_with_no_hash_stay_and_are_there_once(as_then, client, change):
    before = Tokenizer.from_file("rotated-counts/tokenizer.json").get_vocab()
    change_days(change)
    settings = {"output": "rotated-counts", "keep_missing": True, "vocab_size": 270, "client": client, "quiet": True}
    assert tokenmill.train("days", **settings).get_vocab() == before
    assert read_manifest(Folder(os.path.abspath("rotated-counts")), any_kind=True)["totals"]["records"] == 6


def test_a_file_with_no_hash_is_not_trusted_if_it_was_written_since(nightly):
    time.sleep(0.02)
    path = Path("days/2.jsonl")
    path.write_text(path.read_text().replace('"id": 4', '"id": 9'))
    os.utime(path, ns=(10**18, 10**18))
    assert nightly()["id"] == [2, 3, 9, 5, 6, 7]


def test_a_file_with_no_hash_whose_old_rows_are_gone_stops_the_run(nightly):
    write_jsonl(Path("days/2.jsonl"), [numbered_record(9)])
    with pytest.raises(InputError, match="2.jsonl has other content"):
        nightly()
    assert tokenmill.open("rotated")["id"] == list(range(2, 8))


def test_a_group_that_was_kept_with_no_hash_stays(nightly):
    write_jsonl(Path("many/101.jsonl"), [numbered_record(101)])
    assert nightly("many", "rotated-group")["id"] == nightly("many", "rotated-group")["id"] == list(range(102))
    Path("many/005.jsonl").rename("many/moved.jsonl")
    with pytest.raises(InputError, match="moved.jsonl looks like .*005.jsonl"):
        nightly("many", "rotated-group")


TAGGED = [["the", "cat"], ["saw", "Oslo"]]  # the words of tagged/1.jsonl and 2.jsonl. `unspaced` has both.


@pytest.fixture
def tag(as_then, client):
    settings = {"tokenizer": "counts", "words": "tokens", "word_labels": "tags", "client": client, "quiet": True}
    return partial(tokenmill.tokenize, "tagged", output="unspaced", **settings)


def decoded(data):
    tokenizer = Tokenizer.from_file(str(STORED / "counts/tokenizer.json"))
    return [tokenizer.decode(row["input_ids"]) for row in read_rows(data)]


@pytest.mark.parametrize("state", ["finished", "unfinished", "keep_missing"])
def test_words_that_were_encoded_with_no_spaces_are_redone(tag, state):
    assert decoded(tokenmill.open("unspaced")) == ["".join(words) for words in TAGGED]
    if state == "unfinished":
        Path("unspaced/.tokenmill/manifest.json").unlink()
    data = tag(keep_missing=state == "keep_missing")
    assert (decoded(data), data.summary["partitions_reused"]) == ([" the cat", " saw Oslo"], 0)
    assert len(list(Path("unspaced").glob("*.parquet"))) == 2
    assert tag().summary["partitions_reused"] == 2


def test_words_with_no_spaces_whose_input_is_gone_stop_the_run(tag):
    Path("tagged/1.jsonl").unlink()
    with pytest.raises(InputError, match="the words of .*1.jsonl.* with no spaces.*Bring it back"):
        tag(keep_missing=True)
    assert decoded(tokenmill.open("unspaced")) == ["thecat", "sawOslo"]
    assert decoded(tag(prune=True)) == [" saw Oslo"]


def test_words_with_no_spaces_are_not_redone_with_other_settings(tag):
    with pytest.raises(InputError, match="other settings:\n  `max_length`: [^\n]*\nUse"):
        tag(max_length=8)
    with pytest.raises(InputError, match="other settings:\n  `tokenizer`"):
        tag(tokenizer="rotated-counts")


TUNING = {
    "completions": {"prompt": "prompt", "completion": "completion"},
    "chats": {"chat": "messages", "chat_template": "tuning/chat.jinja"},
}


@pytest.fixture
def tune(as_then, run, stored):
    """Rerun the command of an output whose records have `<|endoftext|>` in their prompts. That is id 0."""
    for path in stored.glob("tuning/days/*"):
        os.utime(path, ns=(10**18, 10**18))
    time.sleep(0.02)
    for path in stored.glob("tuning/*/.tokenmill/receipts/*"):
        path.touch()

    def tune(name, **settings):
        data = run(
            "tuning/days", tokenizer="counts", output=f"tuning/{name}", keep_missing=True, **TUNING[name] | settings
        )
        return [row["input_ids"].count(0) for row in read_rows(data)]

    return tune


@pytest.mark.filterwarnings("ignore:The (text|records) spell")
@pytest.mark.parametrize(("name", "old", "new"), [("completions", 1, 2), ("chats", 3, 2)])
def test_an_output_of_the_old_defaults_opens_and_is_redone(tune, name, old, new):
    assert [row["input_ids"].count(0) for row in read_rows(tokenmill.open(f"tuning/{name}"))] == [old] * 2
    assert tune(name) == [new] * 2
    with pytest.raises(InputError, match="trust_special_tokens=True: was not given"):
        tune(name, trust_special_tokens=True)


@pytest.mark.filterwarnings("ignore:The text spells")
@pytest.mark.parametrize(
    ("name", "old", "flags"), [("completions", 1, "no_append_eos=True and trust"), ("chats", 3, "trust")]
)
def test_kept_rows_of_the_old_defaults_get_no_others_beside_them(tune, name, old, flags):
    Path("tuning/days/1.jsonl").rename("gone.jsonl")
    with pytest.raises(InputError, match=f"1.jsonl' with other defaults.*pass {flags}_special_tokens=True"):
        tune(name)
    assert tune(name, no_append_eos=True, trust_special_tokens=True) == [old] * 2
    with pytest.raises(InputError, match="no_append_eos=True: was given"):
        tune(name)


def test_a_stream_of_completions_goes_on_from_a_state_of_the_old_defaults(as_then):
    for settings, count in (({}, 2), ({"no_append_eos": True}, 1)):
        loader = tokenmill.stream("tuning/days", tokenizer="counts", batch_size=1, **TUNING["completions"] | settings)
        loader.load_state_dict(json.loads(Path("tuning/stream-state.json").read_text()))
        assert [batch["input_ids"][0].tolist().count(0) for batch in loader] == [count]
