"""`--keep-missing`: the rows of inputs that have been rotated away stay."""

import gzip
import os
import shutil
from functools import partial

import pytest
from kills import Killed, killed_at
from support import WORDS, files_under, flat, shard_bytes, write_jsonl

import tokenmill
from tokenmill import InputError

pytestmark = pytest.mark.slow


@pytest.fixture
def days(tmp_path):
    """Writes the file of a day, with one record whose id is that day."""
    (folder := tmp_path / "days").mkdir()

    def write(*numbers, **fields):
        for number in numbers:
            record = {"id": number, "text": WORDS[number % 100], **fields}
            write_jsonl(folder / f"{number:03}.jsonl", [record])
        return folder

    write.remove = lambda *numbers: [(folder / f"{number:03}.jsonl").unlink() for number in numbers]
    write.folder = folder
    return write


@pytest.fixture
def nightly(run, days):
    return lambda **settings: run(days.folder, **{"keep": "id", "keep_missing": True} | settings)


def test_rotated_rows_stay_in_their_place_night_after_night(nightly, days, out, tmp_path):
    days(1, 2, 3)
    nightly()
    for gone, new in [(1, 4), (3, 5), (2, 6)]:
        days.remove(gone)
        days(new)
        summary = nightly().summary
    assert (summary["missing_inputs"], summary["partitions"], summary["partitions_reused"]) == (3, 6, 5)
    assert (nightly()["id"], nightly().version) == ([1, 2, 3, 4, 5, 6], 4)

    with pytest.raises(InputError, match=r"3 inputs that this run does not have.*prune=True.*keep_missing=True"):
        nightly(keep_missing=False)
    with pytest.raises(InputError, match=r"only rows of .*001.jsonl.*overwrite=True would drop"):
        nightly(overwrite=True)
    days(1, 2, 3)
    nightly(output=tmp_path / "fresh")
    assert shard_bytes(out) == shard_bytes(tmp_path / "fresh")
    nightly()
    assert files_under(out) == files_under(tmp_path / "fresh")


def test_a_file_that_has_moved_is_not_there_twice(nightly, days):
    days(1, 2)
    nightly()
    (days.folder / "archive").mkdir()
    (days.folder / "001.jsonl").rename(days.folder / "archive/001.jsonl")
    assert nightly()["id"] == [2, 1]
    (days.folder / "002.jsonl").rename(days.folder / "renamed.jsonl")
    data = nightly()
    assert (data["id"], "missing_inputs" in data.summary) == ([1, 2], False)


def test_another_file_of_the_same_name_size_and_time_is_no_move(nightly, days):
    def arrive(day):
        (folder := days.folder / f"day{day}").mkdir()
        os.utime(write_jsonl(folder / "part.jsonl", [{"id": day, "text": "w1"}]), (1, 1))

    arrive(1)
    nightly()
    (days.folder / "day1/part.jsonl").unlink()
    arrive(2)
    assert nightly()["id"] == [1, 2]


def gzip_file(path):
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


def append(path, number):
    path.write_text(path.read_text() + f'{{"id": {number}, "text": "w1"}}\n')


@pytest.mark.parametrize("change", ["copy", "gzip", "tar", "move and grow"])
def test_an_input_in_another_form_is_there_once(run, nightly, days, out, tmp_path, change):
    days(1, 2, 3)
    nightly()
    days.remove(1)
    nightly()
    source, wanted = days.folder, [1, 2, 3]
    if change == "copy":
        source, out = (shutil.copytree(one, f"{one}2", copy_function=shutil.copy) for one in (source, out))
    elif change == "gzip":
        gzip_file(source / "002.jsonl")
    elif change == "tar":
        source = shutil.make_archive(tmp_path / "days", "gztar", source)
    else:
        append((source / "003.jsonl").rename(source / "last.jsonl"), 4)
        wanted.append(4)
    for redone in (len(wanted) - 3, 0):
        data = run(source, keep="id", keep_missing=True, output=out)
        assert (data["id"], data.summary["missing_inputs"]) == (wanted, 1)
        assert data.summary["partitions_reused"] == 3 - redone


@pytest.mark.parametrize("style", ["rename", "copy and truncate", "compress", "late lines"])
def test_a_log_that_is_rotated_keeps_every_day(nightly, days, style):
    log, last, wanted = days.folder / "app.jsonl", days.folder / "app.1.jsonl", []
    for day in range(1, 5):
        if log.exists():
            if style == "late lines":
                append(log, -day)
                wanted.append(-day)
            (shutil.copy if style == "copy and truncate" else shutil.move)(log, last)
            if style == "compress":
                gzip_file(last)
        log.write_text("")
        append(log, day)
        wanted.append(day)
        assert nightly()["id"] == wanted
    with pytest.raises(InputError, match=r"2 inputs that this run does not have: .*app.1.jsonl(.gz)? as it was"):
        nightly(keep_missing=False)


@pytest.mark.parametrize("new", [[{"id": 7, "text": "w1"}], [{"id": 3, "text": "w3"}], [], [{"id": 2, "text": "w2"}]])
def test_a_file_whose_old_content_is_gone_stops_the_run_until_it_is_explained(nightly, days, new):
    days(1, 9)
    path = write_jsonl(days.folder / "002.jsonl", [{"id": 2, "text": "w2"}, {"id": 3, "text": "w3"}])
    nightly()
    days.remove(1)
    write_jsonl(path, new)
    with pytest.raises(InputError, match="002.jsonl has other content.*another name.*rewritten=.*002.jsonl"):
        nightly()
    assert nightly(rewritten=path)["id"] == [1, *(record["id"] for record in new), 9]


def test_one_of_several_inputs_may_be_empty(run, days, tmp_path):
    inputs = [days(1), write_jsonl(tmp_path / "other.jsonl", [{"id": 9, "text": "w1"}])]
    run(inputs, keep="id")
    days.remove(1)
    with pytest.warns(UserWarning, match="days: nothing to read"):
        assert run(inputs, keep="id", keep_missing=True)["id"] == [1, 9]


def test_a_file_that_only_a_killed_run_has_read_is_named(nightly, days, client):
    days(1)
    nightly()
    days(2)
    with pytest.raises(Killed), killed_at(client, lambda method, name: name.endswith("obsolete.txt")):
        nightly()
    days.remove(2)
    with pytest.warns(UserWarning, match="did not finish had read '.*002.jsonl'"):
        assert nightly()["id"] == [1]


def test_files_that_shared_a_partition_are_kept_together(nightly, days):
    days(*range(110))
    assert nightly(keep_missing=False).summary["shards"] == 1
    days.remove(0)
    days(110)
    assert nightly()["id"] == list(range(111))
    (days.folder / "001.jsonl").rename(moved := days.folder / "moved.jsonl")
    assert nightly()["id"] == nightly()["id"] == list(range(111))
    moved.unlink()
    days(5, text="w1 w2")
    with pytest.raises(InputError, match=r"005.jsonl has other content"):
        nightly()
    with pytest.raises(InputError, match=r"005.jsonl has changed.*share a partition with those of '.*000.jsonl'"):
        nightly(rewritten=days.folder)


def test_a_new_class_does_not_renumber_the_kept_rows(nightly, days):
    days(1, y="pos")
    days(2, y="so-so")
    nightly(label="y")
    days.remove(1)
    days(3, y="neg")
    data = nightly(label="y")
    assert (data.classes, data["labels"]) == (["pos", "so-so", "neg"], [0, 1, 2])


@pytest.mark.parametrize("change", ["columns", "classes", "shard", "receipt"])
def test_rows_that_cannot_be_kept_stop_the_run(nightly, days, out, change):
    days(1, 2, y=0)
    first = nightly(label="y").files[0]
    days.remove(1)
    days(3, y={"columns": 0.5, "classes": "pos"}.get(change, 0))
    if change == "shard":
        (out / first).write_bytes(b"")
    for receipt in out.glob(".tokenmill/receipts/*") if change == "receipt" else ():
        receipt.write_text(receipt.read_text().replace("001.jsonl", ""))
    before = shard_bytes(out)
    with pytest.raises(InputError, match=rf"(?=.*{change})(?=.*001.jsonl).*prune=True"):
        nightly(label="y")
    assert shard_bytes(out) == before


def test_a_retrained_tokenizer_cannot_keep_rows(client, days, tmp_path):
    (job := tmp_path / "job.yaml").write_text(
        "keep_missing: true\nsteps:\n"
        f"- train: {{input: {days.folder}, output: {tmp_path / 'tok'}, vocab_size: 258, weight: 001*=1}}\n"
        f"- tokenize: {{input: {days.folder}, output: {tmp_path / 'ids'}}}\n"
    )
    days(1, 2, text="ab ab")
    tokenmill.run(job, client=client, quiet=True)
    days.remove(1, 2)
    days(3, text="cd cd")
    summary = tokenmill.run(job, client=client, quiet=True)  # only the kept counts make "ab" the most frequent
    assert [step["missing_inputs"] for step in summary["steps"]] == [2, 2]
    days(4, text="cd cd cd")
    with pytest.raises(InputError, match="changes the tokenizer of the dataset"):
        tokenmill.run(job, client=client, quiet=True)


@pytest.mark.parametrize(("settings", "cause"), [({"prune": True}, "prune=True"), ({"limit": 1}, "`limit`")])
def test_flags_that_contradict_it_are_refused(nightly, days, settings, cause):
    days(1)
    with pytest.raises(InputError, match=f"{cause}.*Give one of them"):
        nightly(**settings)


def test_data_in_memory_is_neither_kept_nor_dropped(run, nightly, days):
    run({"text": ["w1"], "id": [0]}, keep="id")
    days(1)
    with pytest.raises(InputError, match="1 input that this run does not have: '<memory>'"):
        nightly()
    with pytest.raises(InputError, match="this input is no file"):
        run({"text": ["w1"], "id": [0]}, keep="id", keep_missing=True)


def test_a_file_that_is_rewritten_in_a_folder_that_has_moved_stops_the_run(run, nightly, days):
    days(1, 2)
    nightly()
    write_jsonl((moved := days.folder.rename(f"{days.folder}2")) / "002.jsonl", [{"id": 7, "text": "w1"}])
    with pytest.raises(InputError, match="days2/002.jsonl has other content"):
        run(moved, keep="id", keep_missing=True)
    assert run(moved, keep="id", keep_missing=True, rewritten=moved)["id"] == [1, 7]


def test_an_overwrite_that_is_resumed_does_not_drop_what_is_to_be_kept(nightly, days, client):
    days(1, 2)
    nightly()
    with pytest.raises(Killed), killed_at(client, lambda method, name: name.endswith("obsolete.txt")):
        nightly(overwrite=True, max_length=1)
    days.remove(1)
    with pytest.raises(InputError, match="only rows of .*001.jsonl"):
        nightly(max_length=1)


@pytest.mark.parametrize(("split_by", "old"), [("file", "w1"), ("file", "w1\n"), ("line", "w1"), ("paragraph", "w1")])
def test_another_file_that_begins_with_the_same_letters_does_not_replace_a_kept_one(run, days, split_by, old):
    (days.folder / "0.txt").write_text("w0")
    (days.folder / "1.txt").write_text(old)
    run(days.folder, keep_missing=True, split_by=split_by)
    (days.folder / "1.txt").unlink()
    (days.folder / "9.txt").write_text(f"{old}2" if old == "w1" else f"{old}w12")
    assert [ids[0] for ids in run(days.folder, keep_missing=True, split_by=split_by)["input_ids"]][:2] == [4, 5]
    assert len(run(days.folder, keep_missing=True, split_by=split_by)) == 3


@pytest.mark.parametrize("blank", ["id,text\n", "id,text\n\n", "id,text", ""])
def test_a_file_with_no_records_does_not_explain_a_corrected_one(nightly, days, blank):
    (days.folder / "0.csv").write_text(blank)
    (days.folder / "1.csv").write_text("id,text\n\n1,w1\n2,w2\n")
    nightly()
    (days.folder / "1.csv").write_text("id,text\n\n1,w1\n2,w3\n")
    with pytest.raises(InputError, match="cannot tell new records from a correction"):
        nightly()


def test_the_remedy_for_doubtful_quotes_needs_no_overwrite(nightly, days):
    (days.folder / "0.csv").write_text("id,text\n0,w0\n")
    nightly()
    (days.folder / "0.csv").unlink()
    (days.folder / "1.csv").write_text('id,text\n1,"w1\n2,w2\n3,w3"\n')
    with pytest.raises(InputError, match='quote_escape="double"'):
        nightly()
    assert nightly(quote_escape="double")["id"] == ["0", "1"]


@pytest.mark.parametrize("new", ["test-1.txt", "test-1.txt.gz", "dev.txt"])
def test_a_file_that_moves_to_another_split_is_not_kept_in_the_first(run, days, new):
    splits = partial(run, days.folder, splits=True, keep_missing=True)
    for word, name in enumerate(["train-0.txt", "train-1.txt", "test-0.txt"]):
        (days.folder / name).write_text(f"w{word}\n")
    splits()
    (old := days.folder / "train-1.txt").unlink()
    (days.folder / new).write_bytes(gzip.compress(b"w1\n") if new.endswith(".gz") else b"w1\n")
    with pytest.raises(InputError, match=f"{new} holds the records of .*train-1.txt, which the split train would"):
        splits()
    found = {name: data["input_ids"] for name, data in splits(rewritten=old).items()}
    assert (found.pop("train"), sorted(flat(found.values()))) == ([[4]], [[5], [6]])


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_split_whose_inputs_are_all_gone_is_not_dropped(run, days, out, overwrite):
    for word, name in enumerate(["train.txt", "dev.txt"]):
        (days.folder / name).write_text(f"w{word}\n")
    run(days.folder, splits=True, keep_missing=True)
    (days.folder / "dev.txt").unlink()
    with pytest.raises(InputError, match="No input is left of the split .*validation"):
        run(days.folder, splits=True, keep_missing=True, overwrite=overwrite)
    assert tokenmill.open(out / "validation")["input_ids"] == [[5]]


def test_the_rows_of_a_file_that_was_merged_into_another_can_be_dropped(nightly, days):
    parts = sorted(days(1, 2, 3).iterdir())
    nightly()
    (days.folder / "all.jsonl").write_text(parts[1].read_text() + parts[2].read_text())
    days.remove(1, 2, 3)
    assert nightly(rewritten=parts[2])["id"] == [1, 2, 3]
