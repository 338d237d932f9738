"""`dedup` on a real cluster. The oracles are Python's sets."""

import json
import random
import shutil
from pathlib import Path

import pytest
from support import BERT, GPT2, PROSE, T5, WORDS, cli, files_under, hub, read_rows, word_tokenizer, words, write_jsonl

import tokenmill
from tokenmill import InputError


def ids(data):
    return [row["id"] for row in read_rows(data)]


def listed(folder):
    return list(map(json.loads, Path(folder, ".tokenmill/duplicates.jsonl").read_text().splitlines()))


def numbered_texts(texts):
    return {"text": list(texts), "id": range(len(texts))}


def jaccard(one, other):
    ones, others = ({tuple(text[n : n + 5]) for n in range(len(text) - 4)} for text in (one, other))
    return len(ones & others) / len(ones | others)


def test_exact_duplicates_are_those_of_a_set_and_the_first_of_each_stays(run, derive, tmp_path):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS[:6], k=rng.randint(1, 5))) for _ in range(3000)]
    source = write_jsonl(tmp_path / "a.jsonl", [{"id": n, "text": text} for n, text in enumerate(texts)])
    data = run(source, keep="id", partition_size="20KB")
    unique = derive("dedup", data, partition_size="8KB")
    firsts = {text: n for n, text in reversed(list(enumerate(texts)))}
    assert read_rows(unique) == [row for row in read_rows(data) if firsts[texts[row["id"]]] == row["id"]]
    expected = [{"row": n, "duplicate_of": firsts[text]} for n, text in enumerate(texts) if firsts[text] != n]
    assert listed(tmp_path / "dedup") == expected
    summary = unique.summary
    assert (summary["records"], summary["skipped"], len(data.files) > 3) == (3000, {"duplicate": len(expected)}, True)


def test_texts_whose_stored_checksums_collide_both_stay(run, derive):
    assert len(derive("dedup", run({"text": ["plumless", "buckeroo"]}, tokenizer=hub(GPT2)))) == 2


@pytest.mark.parametrize("name", [GPT2, BERT, T5])
def test_near_finds_edited_and_recased_copies_and_leaves_texts_that_share_a_part(run, derive, tmp_path, name):
    rng, running = random.Random(1), " ".join(PROSE).split()
    originals = [rng.choices(running, k=400) for _ in range(40)]
    edited = [[*text[:150], "changed", *text[151:]] for text in originals[:20]]
    halves = [text[:220] + rng.choices(running, k=180) for text in originals[20:]]
    assert min(map(jaccard, originals, edited)) > 0.9 > 0.5 > max(map(jaccard, originals[20:], halves))
    texts = [*map(" ".join, originals + edited + halves), "\n".join(originals[39]).upper()]
    data = run(numbered_texts(texts), tokenizer=hub(name), keep="id")
    assert ids(derive("dedup", data, near=0.8)) == [*range(40), *range(60, 80)]
    assert [line["duplicate_of"] for line in listed(tmp_path / "dedup")] == [*range(20), 39]


def test_near_compares_chinese_by_characters(run, derive):
    rng = random.Random(2)
    one, other = ("".join(chr(rng.randint(0x4E00, 0x9F00)) for _ in range(500)) for _ in range(2))
    data = run(numbered_texts([one, other, one[:250] + "改" + one[251:]]), tokenizer=hub(GPT2), keep="id")
    assert ids(derive("dedup", data, near=0.8)) == [0, 1]


def test_short_and_empty_texts_are_duplicates_only_of_their_equals(run, derive):
    data = run(numbered_texts(["", "w1", "w2", "w1 w2", "", "w2 w1", "w1 w2"]), keep="id")
    assert ids(derive("dedup", data, near=0.5)) == [0, 1, 2, 3, 5]


def test_a_chain_of_near_duplicates_is_thinned_and_many_copies_leave_one(run, derive, tmp_path):
    running = random.Random(3).choices(WORDS, k=700)
    chain = [" ".join(running[start : start + 200]) for start in range(0, 500, 2)]
    data = run(numbered_texts(chain + [words(50)] * 3000), keep="id", partition_size="100KB")
    # A slice is at 0.8 or more to those that start within 21 words of it.
    assert ids(derive("dedup", data, near=0.8, partition_size="20KB")) == [*range(0, 250, 11), 250]
    derive("dedup", data, "coarse", near=0.8)
    assert listed(tmp_path / "dedup") == listed(tmp_path / "coarse")


@pytest.mark.parametrize("near", [None, 0.8])
def test_the_windows_of_a_record_stay_or_go_together(run, derive, near):
    texts = [words(60), words(20) + " " + " ".join(WORDS[60:]), words(60), words(20)]
    data = run(numbered_texts(texts), keep="id", max_length=10, overflow="window", stride=3)
    unique = derive("dedup", data, near=near)
    assert read_rows(unique) == [row for row in read_rows(data) if row["id"] != 2]
    assert (unique.summary["records"], unique.summary["skipped"]) == (4, {"duplicate": 1})
    with pytest.raises(InputError, match="windows in a random order. Deduplicate before you shuffle"):
        derive("dedup", derive("shuffle", data), "late")


@pytest.mark.parametrize("near", [None, 0.8])
def test_against_removes_what_other_datasets_have_however_they_are_shaped(run, derive, tmp_path, near):
    test = run({"text": ["w9", words(30)]}, output=tmp_path / "test", max_length=40, pad=True)
    valid = run({"text": ["w7 w8"]}, output=tmp_path / "valid")
    data = run(numbered_texts(["w1", words(30), "w1", "w7 w8", "w2"]), keep="id", append_eos=True)
    before = files_under(tmp_path / "test")
    clean = derive("dedup", data, against=[test, tmp_path / "valid"], near=near)
    assert (ids(clean), clean.summary["found_in_against"], files_under(tmp_path / "test")) == ([0, 4], 2, before)
    assert listed(tmp_path / "dedup") == [
        {"row": 1, "duplicate_of": 1, "against": str(tmp_path / "test")},
        {"row": 2, "duplicate_of": 0},
        {"row": 3, "duplicate_of": 0, "against": str(tmp_path / "valid")},
    ]
    with pytest.raises(InputError, match="`against`: was"):
        derive("dedup", data, against=valid, near=near)


def test_rows_with_several_texts_are_duplicates_only_if_all_are_equal(run, derive):
    columns = {"a": ["w1 w2", "w1", "w1 w2"], "b": ["w3", "w2 w3", "w3"], "id": range(3)}
    assert ids(derive("dedup", run(columns, text=["a", "b"], keep="id"))) == [0, 1]


def test_a_rerun_resumes_to_the_same_bytes_and_follows_its_source(run, derive, tmp_path):
    (tmp_path / "in").mkdir()
    for name, start in (("a", 0), ("b", 30)):
        write_jsonl(tmp_path / f"in/{name}.jsonl", [{"text": words(n)} for n in range(start + 1, start + 50)])
    data, folder = run(tmp_path / "in", partition_size=4000), tmp_path / "dedup"
    first = derive("dedup", data, near=0.9)
    clean, again = files_under(folder), derive("dedup", data, near=0.9).summary
    assert (again["partitions_reused"], files_under(folder)) == (again["partitions"], clean)
    kept = {".records", ".lineage", ".duplicates", ".arrow", ".samples", ".heads"}
    assert {path.suffix for path in folder.glob(".tokenmill/parts/*")} == kept
    shutil.move(first.files[0], tmp_path / "gone")
    assert derive("dedup", data, near=0.9).summary["partitions_reused"] == again["partitions"] - 1
    assert files_under(folder) == clean

    write_jsonl(tmp_path / "in/0.jsonl", [{"text": words(40)}, {"text": "w99"}])
    grown = run(tmp_path / "in", partition_size=4000)
    assert read_rows(derive("dedup", grown, near=0.9)) == read_rows(derive("dedup", grown, "fresh", near=0.9))
    assert listed(folder) == listed(tmp_path / "fresh")


def test_a_split_is_the_same_before_and_after_dedup(derive, numbered):
    before = derive("split", numbered.data, fraction={"test": 0.3})["test"]
    after = derive("split", derive("dedup", numbered.data), "after", fraction={"test": 0.3})["test"]
    assert ids(after) == ids(before)


def test_a_dataset_with_no_rows_gives_one_with_none(run, derive):
    with pytest.warns(UserWarning, match="no rows"):
        assert len(derive("dedup", run({"text": ["w1"]}, min_length=5), near=0.8)) == 0


@pytest.mark.filterwarnings("ignore:A packed row")
def test_what_cannot_be_compared_is_refused_before_anything_is_written(run, derive, numbered, tmp_path):
    other = run({"text": ["w1"]}, tokenizer=word_tokenizer("<s> $A"))
    for source, settings, message in [
        (derive("pack", numbered.data, length=16), {}, "is packed.*Deduplicate before you pack"),
        (numbered.data, {"against": other}, "their ids mean different things"),
        (numbered.data, {"against": numbered.data}, "is the dataset itself"),
        (numbered.data, {"against": numbered.text}, "is not a tokenmill dataset"),
        (numbered.data, {"near": 80}, "near=80: input should be less than or equal to 1"),
    ]:
        with pytest.raises(InputError, match=message):
            derive("dedup", source, **settings)
    with pytest.raises(InputError, match="is, or is inside, the dataset that is being read"):
        derive(
            "dedup",
            other,
            against=tmp_path / "pack/../copy",
            output=shutil.copytree(tmp_path / "out", tmp_path / "copy"),
        )
    assert not (tmp_path / "dedup").exists()


def test_the_command_says_what_it_removed_and_the_report_shows_pairs(run, client, tmp_path):
    run({"text": ["<b>bold</b> claim", "other", "<b>bold</b> claim"]}, tokenizer=hub(GPT2))
    flags = ["--output", tmp_path / "unique", "--scheduler", client.scheduler.address]
    said = cli("dedup", tmp_path / "out", *flags).stderr
    assert "3 (skipped: 1 duplicate)" in said
    assert f"{tmp_path}/unique/.tokenmill/duplicates.jsonl" in said
    cli("report", tmp_path / "unique", "--output", tmp_path / "report.html")
    pairs = (tmp_path / "report.html").read_text().split('id="duplicates"')[1].split("</section>")[0]
    assert ("Removed: row 2" in pairs, pairs.count("&lt;b&gt;bold&lt;/b&gt; claim")) == (True, 2)
    assert len(tokenmill.open(tmp_path / "unique")) == 2


def test_a_test_set_with_other_windows_is_compared_by_its_words_or_not_at_all(run, derive, tmp_path):
    test = run({"text": [words(30)]}, output=tmp_path / "test")
    data = run(numbered_texts(["w1", words(30)]), keep="id", max_length=10, overflow="window", stride=2)
    with pytest.raises(InputError, match="differ in their windows.*near=1"):
        derive("dedup", data, against=test)
    assert ids(derive("dedup", data, against=test, near=1)) == [0]


@pytest.mark.parametrize("separator", [" ", " </s> "])
@pytest.mark.filterwarnings("ignore:.*special token")
def test_a_text_that_is_hashed_in_pieces_is_compared_whole(run, derive, separator):
    one, other = (random.Random(seed).choices(WORDS, k=150_000) for seed in range(2))
    texts = [one, other, [*one[:9], *one[500:]], [*one[:90_000], *other[90_000:]]]
    data = run(numbered_texts([f"w1{separator}{' '.join(text)}" for text in texts]), keep="id")
    assert ids(derive("dedup", data, near=0.8)) == [0, 1, 3]
