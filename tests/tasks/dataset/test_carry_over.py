"""`--keep-missing`: the rows of inputs that have been rotated away stay."""

import os

import pytest
from kills import Killed, killed_at
from support import WORDS, files_under, shard_bytes, write_jsonl

import tokenmill
from tokenmill import InputError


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

    with pytest.raises(InputError, match=r"3 inputs that this run does not have.*--prune.*--keep-missing"):
        nightly(keep_missing=False)
    with pytest.raises(InputError, match=r"only rows of .*001.jsonl.*--overwrite would drop"):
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
    with pytest.warns(UserWarning, match="day2/part.jsonl has the size and the stamp of .*day1/part.jsonl"):
        assert nightly()["id"] == [1, 2]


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
    with pytest.raises(InputError, match=r"moved.jsonl has the size and the stamp of .*001.jsonl.*double"):
        nightly()
    moved.unlink()
    days(5, text="w1 w2")
    with pytest.raises(InputError, match=r"005.jsonl has changed.*share a partition with those of '.*000.jsonl'"):
        nightly()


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
    with pytest.raises(InputError, match=rf"(?=.*{change})(?=.*001.jsonl).*--prune"):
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


@pytest.mark.parametrize(("settings", "cause"), [({"prune": True}, "--prune"), ({"limit": 1}, "--limit")])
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
