"""A rerun does only what is missing, and ends with the bytes of a fresh run."""

import json
import os
import shutil

import pytest
from kills import Killed, killed_at
from support import WORDS, files_under, read_rows, shard_bytes, word_tokenizer, words, write_jsonl

import tokenmill
from tokenmill import InputError


@pytest.fixture
def corpus(tmp_path):
    folder = tmp_path / "corpus"
    folder.mkdir()
    for number, name in enumerate("bdf"):
        (folder / f"{name}.txt").write_text(f"{words(number + 1)}\n" * 10)
    return folder


@pytest.fixture
def rerun(run, out, tmp_path):
    """Run again, check the result against a fresh run, and return how many partitions were redone."""

    def rerun(source, **settings):
        summary = run(source, **settings).summary
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        run(source, **settings | {"output": tmp_path / "fresh"})
        assert sorted(os.listdir(out / ".tokenmill")) == sorted(os.listdir(tmp_path / "fresh/.tokenmill"))
        assert files_under(out) == files_under(tmp_path / "fresh")
        return summary["partitions"] - summary["partitions_reused"]

    return rerun


def test_an_input_that_sorts_last_leaves_earlier_shards_alone(run, rerun, corpus):
    before = {file: os.stat(file).st_mtime_ns for file in run(corpus).files}
    assert rerun(corpus) == 0
    (corpus / "z.txt").write_text("w9\n")
    assert rerun(corpus) == 1
    assert before == {file: os.stat(file).st_mtime_ns for file in before}


def test_new_changed_and_reordered_inputs_redo_only_their_partitions(run, rerun, corpus):
    run(corpus)
    (corpus / "a.txt").write_text("w9\n")
    (corpus / "d.txt").write_text("w8\n")
    assert rerun(corpus) == 2
    assert rerun(sorted(corpus.iterdir(), reverse=True)) == 0


def test_inputs_with_the_same_content_each_get_a_shard(run, rerun, corpus):
    run(corpus)
    shutil.copy(corpus / "b.txt", corpus / "a.txt")
    assert rerun(corpus) == 0


def test_a_vanished_input_stops_a_rerun_unless_it_is_pruned(run, rerun, corpus, out):
    run(corpus)
    before = shard_bytes(out)
    (corpus / "d.txt").unlink()
    with pytest.raises(InputError, match=r"d.txt.*prune=True"):
        run(corpus)
    assert (shard_bytes(out), len(tokenmill.open(out))) == (before, 30)
    assert rerun(corpus, prune=True) == 0


def test_other_settings_are_refused_with_both_values(run, rerun, corpus):
    run(corpus, max_length=2)
    with pytest.raises(
        InputError, match=r"(?s)`tokenizer`: was.*`max_length`: was 2, now 3.*`partition_size`.*overwrite=True"
    ):
        run(corpus, max_length=3, partition_size=9, tokenizer=word_tokenizer("<s> $A"))
    assert rerun(corpus, max_length=2, engine="reference", text="text") == 0
    assert rerun(corpus, max_length=3, overwrite=True) == 3


def test_an_overwrite_that_fails_its_checks_leaves_the_dataset_whole(run, corpus, out):
    run(corpus)
    with pytest.raises(InputError):
        run(corpus, overwrite=True, max_length=4, pad=True, pad_token="missing")
    assert len(read_rows(tokenmill.open(out))) == 30


@pytest.mark.parametrize("damage", ["missing shard", "short shard", "flipped bit", "missing receipt", "torn receipt"])
def test_damage_costs_one_partition(run, rerun, corpus, out, damage):
    run(corpus)
    shard, receipt = next(out.glob("*.parquet")), next(out.glob(".tokenmill/receipts/*"))
    data = shard.read_bytes()
    {
        "missing shard": shard.unlink,
        "short shard": lambda: shard.write_bytes(data[:-1]),
        "flipped bit": lambda: shard.write_bytes(data[:9] + bytes([data[9] ^ 1]) + data[10:]),
        "missing receipt": receipt.unlink,
        "torn receipt": lambda: receipt.write_text("{"),
    }[damage]()
    assert rerun(corpus) == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_finished", [True, False], ids=["finished", "stopped"])
@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("tokenize", {"tokenizer": word_tokenizer()}),
        ("train", {"vocab_size": 280}),
        ("dedup", {"near": 0.8}),
        ("shuffle", {}),
    ],
)
def test_a_part_whose_values_were_changed_is_made_again(
    client, numbered, tmp_path, out, command, settings, is_finished
):
    def run(output):
        source = numbered.text if command in ("tokenize", "train") else numbered.data
        getattr(tokenmill, command)(source, output=output, client=client, quiet=True, **settings)

    def is_last(method, url):
        return "/receipts/" in url if method == "remove" else url.endswith("manifest.json")

    if is_finished:
        run(out)
    else:
        with pytest.raises(Killed), killed_at(client, is_last):
            run(out)
    parts = [path for path in out.glob(".tokenmill/parts/*") if path.stat().st_size]
    assert parts
    for path in parts:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    run(out)
    run(tmp_path / "fresh")
    assert files_under(out) == files_under(tmp_path / "fresh")


def test_a_bad_record_leaves_no_manifest_and_the_mended_input_resumes(run, rerun, corpus, out):
    (corpus / "z.txt").write_bytes(b"w1\n" * 400_000 + b"\xff")
    with pytest.raises(InputError, match=r"z.txt, line 400001"):
        run(corpus)
    with pytest.raises(InputError, match="not complete"):
        tokenmill.open(out)
    (corpus / "z.txt").write_text("w1\n")
    assert rerun(corpus) == 1


def test_a_death_among_the_renames_of_an_unfinished_output_is_mended(run, rerun, client, corpus, out):
    run(corpus)
    (out / ".tokenmill/manifest.json").unlink()
    (corpus / "a.txt").write_text("w9\n")
    with pytest.raises(Killed), killed_at(client, lambda method, name: "part-0000002" in name):
        run(corpus)
    assert rerun(corpus) == 0


@pytest.mark.parametrize("has_checksum", [True, False], ids=["now", "as released"])
@pytest.mark.parametrize("where", ["counts", "shard", "both"])
def test_a_receipt_whose_row_count_was_altered_is_not_trusted(run, rerun, corpus, out, where, has_checksum):
    run(corpus)
    (out / ".tokenmill/manifest.json").unlink()
    path = next(out.glob(".tokenmill/receipts/*"))
    receipt = json.loads(path.read_text())
    receipt["counts"]["rows"] += where != "shard"
    receipt["shards"][0]["rows"] += where != "counts"
    path.write_text(json.dumps({key: value for key, value in receipt.items() if has_checksum or key != "checksum"}))
    assert rerun(corpus) == 1


@pytest.mark.parametrize("settings", [{"label": "y"}, {"limit": 3}, {"label": "y", "limit": 3}], ids=str)
def test_a_rerun_does_not_survey_the_input_again(run, tmp_path, settings, monkeypatch):
    paths = [write_jsonl(tmp_path / f"{y}.jsonl", [{"text": "w1", "y": y}] * 2) for y in ("neg", "pos")]
    wanted = read_rows(run(paths, **settings))
    monkeypatch.setattr("tokenmill.flows.planning.prescan.prescan_partition", lambda *_: 1 / 0)
    assert read_rows(run(paths, **settings)) == wanted


def test_many_small_files_give_few_shards_also_if_the_output_was_begun_with_many(run, tmp_path, out, monkeypatch):
    (corpus := tmp_path / "corpus").mkdir()
    for number in range(388):
        (corpus / f"{number:03}.txt").write_text(f"{WORDS[number % 100]}\n")
    with monkeypatch.context() as as_released:
        as_released.setattr("tokenmill.flows.planning.source.count_ungrouped_files", lambda *_, **__: 100)
        assert run(corpus).summary["shards"] == 102
    (out / ".tokenmill/manifest.json").unlink()
    data = run(corpus)
    assert (data.summary["shards"], data["input_ids"]) == (2, [[4 + number % 100] for number in range(388)])


def test_a_run_and_its_dry_run_say_when_the_count_of_files_regroups_them(run, tmp_path, capsys):
    (corpus := tmp_path / "corpus").mkdir()

    def is_said(count, **settings):
        for path in corpus.iterdir():
            path.unlink() if int(path.stem) >= count else None
        for number in range(len(list(corpus.iterdir())), count):
            (corpus / f"{number:03}.txt").write_text(f"{WORDS[number % 100]}\n")
        run(corpus, **{"quiet": False, "prune": True} | settings)
        return "regroups them" in capsys.readouterr().err

    assert [is_said(99), is_said(100), is_said(101, dry_run=True)] == [False, False, True]
    assert [is_said(101), is_said(102), is_said(100)] == [True, False, True]
    assert [is_said(102, overwrite=True, limit=5), is_said(102, limit=5)] == [False, False]
    assert [is_said(102, overwrite=True, prune=False, keep_missing=True), is_said(100)] == [False, False]


def test_data_in_memory_resumes_by_content(run, rerun):
    texts = [WORDS[n % 100] for n in range(40_000)]
    assert run({"text": texts}, partition_size=1).summary["partitions"] == 3
    assert rerun({"text": [*texts[:-1], "w0"]}, partition_size=1) == 1
    assert rerun({"text": texts[:20_000]}, partition_size=1) == 1


def test_a_new_class_renumbers_the_old_rows(run, rerun, tmp_path):
    first = write_jsonl(tmp_path / "1.jsonl", [{"text": "w1", "y": "pos"}])
    second = write_jsonl(tmp_path / "2.jsonl", [{"text": "w1", "y": "neg"}])
    run(first, label="y")
    assert rerun([first, second], label="y") == 2


def test_files_that_are_not_ours_are_refused_or_left_alone(run, corpus, out):
    out.mkdir()
    (out / "notes.parquet").write_text("mine")
    with pytest.raises(InputError, match="not tokenmill's: 'notes.parquet'"):
        run(corpus, overwrite=True)
    (out / "notes.parquet").unlink()
    run(corpus)
    (out / "notes.parquet").write_text("mine")
    run(corpus, overwrite=True, max_length=1)
    assert (out / "notes.parquet").read_text() == "mine"


def test_a_later_format_is_refused(run, corpus, out):
    run(corpus)
    manifest = out / ".tokenmill/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        tokenmill.open(out)


@pytest.mark.filterwarnings("ignore:Skipped 1 bad record")
def test_a_run_that_stopped_at_a_bad_record_goes_on_by_skipping_it(run, rerun, corpus):
    run(corpus)
    (corpus / "c.txt").write_bytes(b"w1\n\xff")
    with pytest.raises(InputError, match='pass on_bad_record="skip"'):
        run(corpus)
    assert rerun(corpus, on_bad_record="skip") == 1
    with pytest.raises(InputError, match="`on_bad_record`: was skip, now stop"):
        run(corpus)


def test_a_run_that_finished_nothing_does_not_bind_the_settings(run, tmp_path):
    (tmp_path / "in.txt").write_bytes(b"caf\xe9")
    with pytest.raises(InputError, match="`encoding`"):
        run(tmp_path / "in.txt")
    assert len(run(tmp_path / "in.txt", encoding="cp1252")) == 1
