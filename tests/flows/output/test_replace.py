"""A finished output stays whole until its replacement is finished, and earlier versions stay for their readers."""

import itertools
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from kills import Killed, killed_at
from support import WORDS, files_under, flat, ids_in, read_rows, shard_bytes, write_jsonl

import tokenmill
from tokenmill import InputError
from tokenmill.tasks.dataset.check import find_problems, read_status
from tokenmill.tasks.dataset.history import GUARD
from tokenmill.tasks.dataset.manifest import read_manifest
from tokenmill.tasks.io.folder import Folder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:The documents have no separator", "ignore:.*left out"),
]


@pytest.fixture
def corpus(tmp_path):
    """Two files of five records, whose ids are 10 to 14 and 30 to 34."""
    (folder := tmp_path / "corpus").mkdir()
    for number in (1, 3):
        add(folder, number)
    return folder


def add(corpus, number):
    records = [{"id": 10 * number + n, "text": f"{WORDS[number]} {WORDS[n]} w99"} for n in range(5)]
    return write_jsonl(corpus / f"{number}.jsonl", records)


def ids_of(*numbers):
    return [10 * number + n for number in numbers for n in range(5)]


def test_an_overwrite_that_meets_a_bad_record_leaves_the_old_dataset(run, corpus, out):
    run(corpus, keep="id")
    before = shard_bytes(out)
    (corpus / "4.jsonl").write_text('{"text": "w1"}\n{"text": \n')
    with pytest.raises(InputError, match="4.jsonl, line 2"):
        run(corpus, max_length=1, overwrite=True)
    assert shard_bytes(out) == before
    assert tokenmill.open(out)["id"] == pq.read_table(out)["id"].to_pylist() == ids_of(1, 3)
    assert read_status(Folder(str(out)))["is_being_replaced"]


@pytest.mark.parametrize(("settings", "reused", "length"), [({"max_length": 1}, 2, 1), ({}, 2, 3)], ids=["new", "old"])
def test_a_stopped_overwrite_is_resumed_or_given_up_by_the_settings(run, client, corpus, out, settings, reused, length):
    run(corpus)
    with pytest.raises(Killed), killed_at(client, lambda method, name: name.endswith("obsolete.txt")):
        run(corpus, max_length=1, overwrite=True)
    with pytest.raises(InputError, match="`max_length`: was not given, now 2"):
        run(corpus, max_length=2)
    data = run(corpus, **settings)
    assert (data.summary["partitions_reused"], len(data[0]["input_ids"])) == (reused, length)
    assert not (out / ".tokenmill/next").exists()


def test_an_overwrite_from_the_wrong_input_does_not_bind_the_next_run(run, client, corpus, tmp_path):
    run(corpus, keep="id")
    with pytest.raises(Killed), killed_at(client, lambda method, name: name.endswith("obsolete.txt")):
        run(add(tmp_path, 9), keep="id", overwrite=True)
    assert run(corpus, keep="id")["id"] == ids_of(1, 3)


def test_a_dataset_can_be_overwritten_from_its_own_rows(run, corpus):
    bag = run(corpus, keep="id").to_bag().map(lambda row: {"text": f"w{row['id']}"})
    assert run(bag, overwrite=True)["input_ids"] == [[4 + number] for number in ids_of(1, 3)]


def test_a_kill_at_any_write_of_a_replacement_leaves_one_version_whole(run, client, corpus, out, tmp_path):
    settings = {"keep": "id", "keep_versions": 1, "prune": True}
    run(corpus, **settings)
    shutil.copytree(out, tmp_path / "old")
    add(corpus, 0)  # it renames the others
    (corpus / "3.jsonl").unlink()
    run(corpus, **settings)
    wanted, seen = files_under(out), set()
    for step in itertools.count(0, 2):
        shutil.rmtree(out)
        shutil.copytree(tmp_path / "old", out)
        steps = itertools.count()
        try:
            with killed_at(client, lambda *_: next(steps) == step):  # noqa: B023
                run(corpus, **settings)
            break
        except Killed:
            pass
        ids, is_guarded = tokenmill.open(out)["id"], (out / GUARD).exists()
        assert ids in (ids_of(1, 3), ids_of(0, 1))
        assert tokenmill.open(out, version=1)["id"] == ids_of(1, 3)
        if is_guarded:
            with pytest.raises(pa.ArrowInvalid, match="being-replaced"):
                pq.read_table(out)
        else:
            assert pq.read_table(out)["id"].to_pylist() in (ids_of(1, 3), ids_of(0, 1))
        seen.add((ids[0], is_guarded))
        assert run(corpus, **settings).version == 2
        assert files_under(out) == wanted
    assert seen == {(10, False), (0, True), (0, False)}


@pytest.mark.parametrize(
    ("command", "first", "second"),
    [
        ("shuffle", {"seed": 1}, {"seed": 2}),
        ("pack", {"length": 4}, {"length": 5}),
        ("export", {"to": "megatron"}, {"to": "datatrove"}),
        ("split", {"fraction": {"test": 0.5}}, {"fraction": {"dev": 0.3}}),
        # The default word table follows from the memory that is free.
        ("train", {"vocab_size": 260}, {"vocab_size": 261, "text": "name", "word_table": "1MB"}),
    ],
)
def test_every_command_keeps_its_output_until_the_next_is_written(client, numbered, tmp_path, command, first, second):
    def call(output, **settings):
        source = numbered.text if command == "train" else numbered.data
        getattr(tokenmill, command)(source, output=tmp_path / output, client=client, quiet=True, **settings)
        files = files_under(tmp_path / output)
        return {name: data.replace(output.encode(), b"") for name, data in files.items() if "manifest" not in name}

    call("live", **first)
    before = files_under(tmp_path / "live")
    with pytest.raises(Killed), killed_at(client, lambda method, name: name.endswith("manifest.json")):
        call("live", overwrite=True, **second)
    assert files_under(tmp_path / "live").items() >= before.items()
    assert call("live", **second) == call("anew", **second)


def test_no_split_changes_before_all_are_ready(client, numbered, out):
    settings = {"output": out, "fraction": {"test": 0.5}, "client": client, "quiet": True}
    before = {name: data["id"] for name, data in tokenmill.split(numbered.data, **settings).items()}
    with pytest.raises(Killed), killed_at(client, lambda method, name: "/test/" in name and "obsolete" in name):
        tokenmill.split(numbered.data, seed=2, overwrite=True, **settings)
    assert {name: tokenmill.open(out / name)["id"] for name in before} == before
    assert {name: data["id"] for name, data in tokenmill.split(numbered.data, **settings).items()} == before


def test_the_tokenizer_of_a_killed_run_is_not_published_by_the_next(client, numbered, out):
    settings = {"output": out, "client": client, "quiet": True}
    tokenmill.train(numbered.text, vocab_size=260, **settings)
    with pytest.raises(Killed), killed_at(client, lambda method, name: name.endswith("obsolete.txt")):
        tokenmill.train(numbered.text, vocab_size=261, **settings)
    assert tokenmill.train(numbered.text, vocab_size=260, **settings).get_vocab_size() == 260


def test_a_dataset_never_gives_the_rows_of_another_version(run, corpus, out):
    data = run(corpus, keep="id")
    (corpus / "5.jsonl").write_text('{"text": ""}')
    assert run(corpus, keep="id").summary["records"] == 11
    assert data["id"] == ids_of(1, 3)
    data, pinned = tokenmill.open(out), tokenmill.open(out, version=1)
    (corpus / "1.jsonl").write_text((corpus / "1.jsonl").read_text().replace("w99", "w98"))
    run(corpus, keep="id")
    with pytest.raises(InputError, match="A run has changed"):
        data[0]
    with pytest.raises(InputError, match="has no version 1"):
        tokenmill.load(pinned)


def test_a_damaged_record_of_the_last_run_costs_no_version(run, corpus, out):
    for number in (4, 5, 6):
        add(corpus, number)
        run(corpus, keep_versions=2)
    (out / ".tokenmill/run.json").write_text("{")
    run(corpus)
    assert read_status(Folder(str(out)))["versions"] == [1, 2, 3]


def test_the_last_versions_are_kept_and_share_their_shards(run, corpus, out):
    run(corpus, keep="id", keep_versions=2)
    for number in (4, 5, 0):
        add(corpus, number)
        run(corpus, keep="id")  # the number is remembered
    assert read_status(Folder(str(out)))["versions"] == [2, 3, 4]
    for version, numbers in {2: (1, 3, 4), 3: (1, 3, 4, 5), 4: (0, 1, 3, 4, 5)}.items():
        data = tokenmill.open(out, version=version)
        assert data["id"] == [row["id"] for row in read_rows(data)] == ids_of(*numbers)
        assert flat(ids_in(tokenmill.load(out, version=version, keep="id"))) == ids_of(*numbers)
    assert pq.read_table(out)["id"].to_pylist() == ids_of(0, 1, 3, 4, 5)
    assert len({path.stat().st_ino for path in out.rglob("*.parquet")}) == 5
    assert list(find_problems(Folder(str(out)), read_manifest(Folder(str(out))))) == []
    with pytest.raises(InputError, match="has no version 1. It has: 2, 3, 4"):
        tokenmill.open(out, version=1)
    run(corpus, keep="id", keep_versions=0)
    assert not (out / ".tokenmill/versions").exists()


def test_a_rerun_that_changes_no_row_makes_no_version(run, corpus):
    run(corpus, keep_versions=1)
    os.utime(corpus / "1.jsonl", ns=(1, 1))
    summary = run(corpus).summary
    assert (summary["version"], summary["partitions_reused"]) == (1, 2)
    assert run(corpus, overwrite=True).version == 1


def test_a_loader_and_its_state_stay_on_their_version_while_a_job_is_rerun(client, corpus, words_json, tmp_path, out):
    (job := tmp_path / "job.yaml").write_text(
        f"keep_versions: 1\nsteps:\n"
        f"- tokenize: {{input: {corpus}, output: {tmp_path / 'ids'}, tokenizer: {words_json}, keep: id}}\n"
        f"- shuffle: {{output: {out}, partition_size: 40}}\n"
    )

    def load(**settings):
        return tokenmill.load(out, batch_size=1, keep="id", **settings)

    tokenmill.run(job, client=client, quiet=True)
    wanted, data, loader = flat(ids_in(load())), tokenmill.open(out), load()
    batches = iter(loader)
    first, state, old_shards = ids_in([next(batches)]), loader.state_dict(), set(shard_bytes(out))
    add(corpus, 0)
    tokenmill.run(job, client=client, quiet=True)
    assert len(old_shards - set(shard_bytes(out))) > 3
    assert flat(first + ids_in(batches)) == data["id"] == wanted

    resumed = load()
    assert (resumed.version, len(resumed)) == (2, 15)
    resumed.load_state_dict(state)
    assert (resumed.version, flat(ids_in(resumed))) == (1, wanted[1:])
    with pytest.raises(InputError, match="dataset: was 10 rows"):
        load(version=2).load_state_dict(state)
    copy = tokenmill.shuffle(data, output=tmp_path / "copy", client=client, quiet=True)
    assert sorted(copy["id"]) == ids_of(1, 3)


@pytest.mark.parametrize(
    ("mixes", "settings"),
    [(False, {"batch_size": 1}), (False, {"global_batch_size": 2}), (True, {"batch_size": 1}), (True, {"steps": 3})],
)
def test_a_state_never_takes_a_loader_off_the_version_that_was_named(run, corpus, out, mixes, settings):
    def load(dataset):
        return tokenmill.load({"d": dataset, "other": other} if mixes else dataset, **settings)

    other = run(corpus, output=out.with_name("other"))
    state = load(run(corpus, keep_versions=1)).state_dict()
    (corpus / "3.jsonl").unlink()
    run(corpus, prune=True)
    with pytest.raises(InputError, match="(?s)dataset.*: was .*10 rows.*no version="):
        load(tokenmill.open(out, version=2)).load_state_dict(state)
    for dataset in (out, tokenmill.open(out), tokenmill.open(out, version=1)):
        (loader := load(dataset)).load_state_dict(state)
        assert loader.state_dict() == state


def test_a_loader_whose_version_is_not_kept_names_the_flag(run, corpus, out):
    loader = tokenmill.load(run(corpus))
    run(corpus, overwrite=True, max_length=1)
    with pytest.raises(InputError, match="keep_versions="):
        list(loader)


def test_a_name_with_brackets_is_no_pattern(run, corpus, tmp_path):
    run(corpus, output=tmp_path / "ob1")
    (tmp_path / "ob1/.tokenmill/tmp").mkdir()
    (tmp_path / "ob1/.tokenmill/tmp/spooled").write_text("of a running job")
    before = files_under(tmp_path / "ob1")
    for _ in range(2):
        data = run(corpus, output=tmp_path / "ob[1]", keep="id", overwrite=True)
    assert files_under(tmp_path / "ob1") == before
    assert list(data.to_hf()["id"]) == data.to_dask()["id"].compute(scheduler="sync").tolist() == ids_of(1, 3)
