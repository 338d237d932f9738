"""`mix` on a real cluster."""

import json
import shutil

import numpy as np
import pytest
from support import cli, files_under, read_rows, word_tokenizer, words

import tokenmill
from tokenmill import InputError
from tokenmill.tasks.config.groups import MixSettings

HALVES = {"short": 0.5, "long": 0.5}


def ids_of(rows, name):
    return [row["id"] for row in rows if row["_dataset"] == name]


def test_shares_are_of_tokens_throughout_and_it_ends_when_a_dataset_runs_out(derive, sources):
    mixed = derive("mix", sources, share=HALVES)
    rows, originals = read_rows(mixed), {name: read_rows(data) for name, data in sources.items()}
    assert all(row == originals[row["_dataset"]][row["id"]] | {"_dataset": row["_dataset"]} for row in rows)
    assert sorted(ids_of(rows, "short")) == list(range(6000)) != ids_of(rows, "short")
    assert len(set(ids_of(rows, "long"))) == len(ids_of(rows, "long"))
    lead = np.cumsum([len(row["input_ids"]) * (1 if row["_dataset"] == "long" else -1) for row in rows])
    assert np.abs(lead).max() < 2 * 4000  # two of the longest rows
    for name, taken in mixed.summary["datasets"].items():
        own = [len(row["input_ids"]) for row in rows if row["_dataset"] == name]
        share, epochs = sum(own) / mixed.summary["tokens"], len(own) / len(sources[name])
        assert taken == {"rows": len(own), "tokens": sum(own), "share": share, "epochs": epochs}


def test_without_shares_each_row_of_each_dataset_comes_once(derive, sources):
    rows = read_rows(derive("mix", list(sources.values())))
    assert [sorted(ids_of(rows, name)) for name in sources] == [list(range(6000)), list(range(120))]


def test_a_dataset_that_runs_out_repeats_in_a_new_order_and_a_rare_one_appears(derive, sources, numbered):
    datasets, share = sources | {"rare": numbered.data}, {"short": 0.1, "long": 0.9, "rare": 0.0001}
    with pytest.warns(UserWarning, match=r"leaves them out: 'name'|goes through 'long' 2\.\d+ times") as warned:
        mixed = derive("mix", datasets, share=share, tokens="0.7M")
    rows = read_rows(mixed)
    first, second = ids_of(rows, "long")[:120], ids_of(rows, "long")[120:240]
    assert (sorted(first), sorted(second), first != second) == (list(range(120)), list(range(120)), True)
    assert (len(warned), 5 < len(ids_of(rows, "rare")) < 25) == (2, True)
    assert mixed.summary["tokens"] == pytest.approx(700_000, abs=8000)


def test_the_order_follows_from_the_seed_alone_and_a_rerun_resumes_to_the_same_bytes(derive, sources, tmp_path):
    mixed = derive("mix", sources, share=HALVES, partition_size="40KB")
    rows, clean = read_rows(mixed), files_under(tmp_path / "mix")
    assert rows == read_rows(derive("mix", dict(reversed(sources.items())), "whole", share={"long": 5, "short": 5}))
    assert rows != read_rows(derive("mix", sources, "other", share=HALVES, seed=1))
    shutil.move(mixed.files[2], tmp_path / "gone")
    again = derive("mix", sources, share=HALVES, partition_size="40KB").summary
    assert (again["partitions_reused"], files_under(tmp_path / "mix")) == (again["partitions"] - 1, clean)
    with pytest.raises(InputError, match="`share`: was long=0.5 short=0.5, now short=0.4"):
        derive("mix", sources, share={"short": 0.4}, partition_size="40KB")


@pytest.mark.filterwarnings("ignore:An export holds")
def test_a_mixture_is_a_dataset_like_any_other(derive, sources):
    mixed = derive("mix", sources, share=HALVES, tokens=30_000)
    tokens = mixed.summary["tokens"]
    assert derive("export", mixed, to="megatron")["tokens"] == derive("shuffle", mixed).summary["tokens"] == tokens
    assert sum(split.summary["tokens"] for split in derive("split", mixed, fraction={"test": 0.2}).values()) == tokens
    assert next(iter(tokenmill.load(mixed, keep="_dataset")))["_dataset"].tolist() == mixed[:32]["_dataset"]
    assert set(derive("mix", {"again": mixed}, "nested")[:]["_dataset"]) == {"again"}


@pytest.mark.filterwarnings("ignore:A packed row", "ignore:Not every dataset")
def test_beside_packed_rows_any_other_row_is_one_document(derive, sources):
    packed = derive("pack", sources["long"], length=64)
    rows = read_rows(derive("mix", {"packed": packed, "plain": sources["short"]}, tokens=5000))
    assert all(sum(row["document_lengths"]) == len(row["input_ids"]) for row in rows)
    assert {len(row["document_lengths"]) for row in rows if row["_dataset"] == "plain"} == {1}


@pytest.mark.filterwarnings("ignore:The mixture ends when")
def test_padding_does_not_count_as_tokens(run, derive, tmp_path):
    texts = {"few": [words(2)] * 500, "many": [words(20)] * 500}
    padded = {name: run({"text": texts[name]}, max_length=20, pad=True, output=tmp_path / name) for name in texts}
    taken = derive("mix", padded, share={"few": 0.5}).summary["datasets"]
    assert (taken["few"]["rows"], taken["many"]["rows"]) == (500, 50)


@pytest.mark.filterwarnings("ignore:.*no rows")
def test_datasets_that_do_not_go_together_are_refused_before_anything_is_written(run, derive, sources, tmp_path):
    for number, (settings, message) in enumerate(
        [
            ({"tokenizer": word_tokenizer("<s> $A")}, "their ids mean different things"),
            ({"max_length": 4, "pad": True}, "'other' and 'short' differ in their padding"),
            ({"prompt": "text", "completion": "text", "append_eos": True}, "objective: masked against plain text"),
            ({"min_length": 9}, "has no tokens"),
        ]
    ):
        other = run({"text": ["w1"]}, output=tmp_path / str(number), **settings)
        with pytest.raises(InputError, match=message):
            derive("mix", {"short": sources["short"], "other": other})
    for datasets, message in [({}, "at least one dataset"), ([sources["long"]] * 2, "Two datasets have the name")]:
        with pytest.raises(InputError, match=message):
            derive("mix", datasets)
    assert not (tmp_path / "mix").exists()


def test_a_count_of_tokens_is_read_as_people_write_it():
    counts = ["2B", "2b", "2 G", "2000M", "2_000_000_000", "2,000,000,000", "2e9", 2e9, "0.002T"]
    assert {MixSettings.pick({"tokens": count}).tokens for count in counts} == {2 * 10**9}
    for count in ("2GB", "many", "-1", "0", "1,5B", "9000T"):
        with pytest.raises(InputError, match="tokens="):
            MixSettings.pick({"tokens": count})


def test_the_command_reports_each_datasets_share_and_epochs(client, sources, tmp_path):
    folders = [data.summary["output"] for data in sources.values()]
    flags = ["--share", "web=0.7", "--tokens", "100K", "--scheduler", client.scheduler.address, "--json"]
    done = cli("mix", f"web={folders[0]}", folders[1], "--output", tmp_path / "mixed", *flags)
    taken = json.loads(done.stdout)["datasets"]
    assert (list(taken), round(taken["web"]["share"], 1)) == (["long", "web"], 0.7)
    assert f"{taken['web']['rows']:,} rows, {taken['web']['epochs']:.2f} epochs" in done.stderr


def test_a_mixture_that_a_small_dataset_ends_early_says_what_it_leaves_out(derive, run, sources):
    with pytest.warns(UserWarning, match="ends when 'one' runs out, so it has only 0.02% .* leaves out .* of 'many'"):
        derive(
            "mix",
            {"many": sources["short"], "one": run({"text": ["w1 w2 w3"], "id": [0]}, keep="id")},
            share={"one": 0.1},
        )
