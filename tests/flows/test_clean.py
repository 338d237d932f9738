"""`clean`, text datasets, and promise 8: every dropped record has a reason, and `--dropped` keeps it."""

import gzip
import json
import shutil
from collections import Counter
from itertools import count

import pytest
from crawls import GERMAN, article, extracted, page, record, records, write_crawl
from kills import Killed, killed_at
from support import GPT2, cli, files_under, hub, read_rows, word_tokenizer, words, write_jsonl

import tokenmill
from tokenmill import InputError, display
from tokenmill.job import report_on_job
from tokenmill.tasks.dataset.check import find_problems

ITEM = "A farmer has twelve cows and buys seven more, so how many legs stand in his barn?"
EVERYTHING = {"language": "en", "filter": "gopher,c4,fineweb", "redact": "email,ip", "keep": ["url", "language"]}


@pytest.fixture
def clean(client, out):
    def clean(source, **settings):
        data = tokenmill.clean(source, **{"output": out, "client": client, "quiet": True} | settings)
        assert not list(find_problems(data._folder, data._manifest))
        return data

    return clean


@pytest.fixture
def dropped(tmp_path):
    return tmp_path / "dropped"


@pytest.fixture
def crawl(tmp_path):
    """30 pages that stay, and one for each of five reasons. Its settings name a test set."""
    texts = [f"{article(0)} Ask jo@a.org.", *map(article, range(1, 30))]
    texts += [GERMAN, "This is all that the page says, so just write to me@a.org now.", f"{article(30)} {ITEM}"]
    others = [record(page("Gone."), "http://gone/", status="410 Gone"), record(b"GIF89a", content_type="image/gif")]
    (path := tmp_path / "crawl.warc.gz").write_bytes(b"".join([*records(texts), *others]))
    items = write_jsonl(tmp_path / "bench.jsonl", [{"question": ITEM}, {"question": "Why?"}])
    return path, EVERYTHING | {"decontaminate": f"{items}:question", "partition_size": 30_000}


def test_a_crawl_becomes_text_and_all_that_is_dropped_is_kept_with_its_reason(clean, crawl, dropped, out):
    source, settings = crawl
    data = clean(source, dropped=dropped, **settings)
    summary, gone = data.summary, tokenmill.open(dropped)
    assert data["text"] == [f"{article(0)} Ask email@example.com.", *map(article, range(1, 30))]
    assert (data.columns, gone.columns) == (["text", "url", "language"], ["text", "url", "language", "reason"])
    assert (summary["records"], summary["redacted_emails"], summary["partitions"] > 3) == (35, 1, True)
    assert Counter(gone["reason"]) == summary["skipped"]
    by_reason = {row["reason"]: row for row in gone}
    assert by_reason.keys() == {"http_status", "not_html", "language", "gopher.top_4gram", "contaminated"}
    assert (by_reason["language"]["text"], by_reason["language"]["language"]) == (GERMAN, "de")
    assert by_reason["http_status"]["url"] == "http://gone/"
    steps = [(step["step"], step["records"], step["left"]) for step in summary["funnel"]]
    assert steps == [
        *[("read", 35, 33), ("language", 33, 32), ("gopher", 32, 31)],
        *[("c4", 31, 31), ("fineweb", 31, 31), ("decontaminate", 31, 30)],
    ]
    [sample] = summary["funnel"][1]["samples"]["language"]
    assert (sample["text"], sample["source"]) == (GERMAN[:240], next(gone.find("Nebel"))["source"])
    assert "me@a.org" not in str([summary, gone["text"]])
    shown = display.describe("clean", summary)
    assert "Am frühen Morgen" in shown
    assert "2 (left out: 1 short" in shown


def test_the_bytes_are_the_same_in_the_driver_and_after_a_kill_at_any_write(clean, crawl, client, tmp_path):
    source, settings = crawl
    settings |= {"output": tmp_path / "run/text", "dropped": tmp_path / "run/dropped", "partition_size": 80_000}
    clean(source, **settings)
    expected = files_under(tmp_path / "run")
    for fatal in count(0, 3):
        shutil.rmtree(tmp_path / "run")
        verdicts = iter([*[False] * fatal, True])
        try:
            with killed_at(client, lambda *_, verdicts=verdicts: next(verdicts)):
                clean(source, **settings)
            break
        except Killed:
            clean(source, **settings)
            assert files_under(tmp_path / "run") == expected
    assert fatal > 3
    shutil.rmtree(tmp_path / "run")
    assert clean(source, **settings | {"client": None}).summary["workers"] <= 1
    assert files_under(tmp_path / "run") == expected


def test_a_rerun_reuses_what_it_can_and_follows_its_test_set(clean, crawl, dropped, tmp_path):
    source, settings = crawl
    first = clean(source, dropped=dropped, **settings).summary
    shutil.rmtree(dropped)
    again = clean(source.rename(tmp_path / "moved.warc.gz"), dropped=dropped, **settings).summary
    assert (again["partitions_reused"], len(tokenmill.open(dropped))) == (first["partitions"], 5)
    assert "moved.warc.gz" in tokenmill.open(dropped).trace(0)[0]["source"]
    write_jsonl(tmp_path / "bench.jsonl", [{"question": article(3)}])
    texts = clean(tmp_path / "moved.warc.gz", dropped=dropped, **settings)["text"]
    assert (article(3) in texts, ITEM in texts[-1], extracted(article(3)) in tokenmill.open(dropped)["text"]) == (
        False,
        True,
        True,
    )
    with pytest.raises(InputError, match="`filter`: was c4 fineweb gopher, now c4"):
        clean(tmp_path / "moved.warc.gz", **settings | {"filter": "c4"})


def test_a_crawl_that_is_compressed_as_a_whole_is_split_too(clean, tmp_path):
    texts = list(map(article, range(60)))
    (source := tmp_path / "a.warc.gz").write_bytes(gzip.compress(b"".join(records(texts, gzip=False))))
    data = clean(source, partition_size=20_000)
    assert (data["text"], data.summary["partitions"] > 4) == (list(map(extracted, texts)), True)


def test_damage_is_named_in_a_warning(clean, tmp_path):
    (source := tmp_path / "a.warc.gz").write_bytes(b"".join(records([article(0), article(1)]))[:-400])
    with pytest.warns(UserWarning, match="Skipped 1 damaged or cut-off record in '.*a.warc.gz'"):
        assert len(clean(source)) == 1


def test_the_summary_says_what_was_taken_as_english(clean):
    summary = clean({"text": [article(0), GERMAN, "Это текст."]}, filter="gopher").summary
    assert (summary["taken_as_english"], summary["not_english"]) == (2, 1)
    assert "2 records in Latin script taken as English" in display.describe("clean", summary)


def mark(batch):
    return {"_drop": ["spam" if "w9" in text else None for text in batch["text"]]}


def shorten(batch):
    rows = [row for row, text in enumerate(batch["text"]) if "w8" not in text]
    return {name: [cells[row] for row in rows] for name, cells in batch.items()}


@pytest.mark.filterwarnings("ignore:Skipped 1 bad record", "ignore:The vocabulary")
@pytest.mark.parametrize("command", ["clean", "tokenize", "train"])
def test_every_kind_of_drop_is_kept_by_every_command(client, tmp_path, out, dropped, command):
    texts = [words(3), "w1", "", "w9 w9", "w8 w8", "private", words(5)]
    source = write_jsonl(tmp_path / "a.jsonl", [{"id": n, "text": text} for n, text in enumerate(texts)])
    source.write_text(source.read_text() + "{cut\n")
    own = {"clean": {}, "tokenize": {"tokenizer": word_tokenizer(), "min_length": 2}, "train": {"vocab_size": 300}}
    settings = {"where": "id not in 5,50", "map": [mark, shorten], "on_bad_record": "skip", **own[command]}
    getattr(tokenmill, command)(source, output=out, dropped=dropped, client=client, quiet=True, **settings)
    expected = {"bad_record": "", "filtered": "private", "spam": "w9 w9", "dropped_by_map": "w8 w8", "empty": ""}
    expected |= {"too_short": "w1"} if command == "tokenize" else {}
    assert sorted((row["reason"], row["text"]) for row in tokenmill.open(dropped)) == sorted(expected.items())
    totals = json.loads(manifest := (out / ".tokenmill/manifest.json").read_text())["totals"]
    assert (totals["skipped"], totals["funnel"][-1]["left"]) == (dict.fromkeys(expected, 1), 8 - len(expected))
    assert "private" not in manifest


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: {"text": ["other"]}, "cannot tell which records it left out.*'_drop'"),
        (lambda batch: {"_drop": [0.5] * len(batch["text"])}, "returned 0.5 in '_drop'"),
        (lambda batch: {"_drop": batch["text"]}, "too many reasons"),
    ],
)
def test_a_function_must_say_what_it_drops(clean, dropped, function, message):
    with pytest.raises(InputError, match=message):
        clean({"text": list(map(str, range(300)))}, map=function, dropped=dropped)


def test_dropped_has_a_folder_of_its_own(clean, out, dropped, tmp_path):
    source = {"text": ["a", "b"], "reason": ["c", "d"]}
    clean(source, dropped=dropped)
    assert len(tokenmill.open(dropped)) == 0
    for settings, message in [
        ({"dropped": out / "inner"}, "overlaps the output"),
        ({"dropped": dropped, "output": tmp_path / "other"}, "was made from"),
        ({"dropped": out, "output": tmp_path / "other"}, "holds the output of tokenmill clean.*another `dropped`"),
        ({"dropped": dropped, "keep": "reason"}, "a column 'reason' of its own"),
    ]:
        with pytest.raises(InputError, match=message):
            clean(source, **settings)
    with pytest.raises(InputError, match="no setting 'dropped'"):
        tokenmill.read(source, dropped=dropped)


@pytest.mark.filterwarnings("ignore:The dataset has no rows")
def test_no_input_and_no_test_set_is_replaced_and_no_dropped_record_comes_back(clean, tmp_path):
    text, other = tmp_path / "in/text", {"output": tmp_path / "other", "overwrite": True}
    clean({"text": [ITEM]}, output=text)
    before = files_under(text)
    for source, settings, flag in [
        (list(text.glob("*.parquet")), {"dropped": text}, "dropped"),
        (text, {"dropped": text}, "dropped"),
        ({"text": ["a"]}, {"decontaminate": text, "dropped": text}, "dropped"),
        ({"text": ["a"]}, {"decontaminate": text, "output": text}, "output"),
    ]:
        with pytest.raises(InputError, match=f"Choose another `{flag}`"):
            clean(source, **other | settings)
    assert files_under(text) == before
    for _ in range(2):
        assert len(clean(text.parent, language="de", dropped=text.parent / "dropped", **other)) == 0
    with pytest.raises(InputError, match="holds the records that another run has dropped"):
        clean(text.parent)
    assert clean(text.parent / "dropped")["text"] == [ITEM]


@pytest.mark.filterwarnings("ignore:The dataset has no rows")
def test_a_dropped_record_is_the_right_one_with_its_text_and_no_address(clean, dropped):
    def leave_out_spam(batch):
        return {name: cells[1:] for name, cells in batch.items()}

    russian = "Включите JavaScript в настройках вашего браузера, пожалуйста, чтобы продолжить."
    source = {"title": ["jo@a.org", "good", ""], "text": ["same", "same", russian]}
    settings = {"keep": "title", "dropped": dropped, "overwrite": True}
    clean(source, map=leave_out_spam, **settings)
    assert tokenmill.open(dropped)["title"] == ["jo@a.org"]
    clean(source, text="{title} {text}", filter="c4", redact="email", **settings)
    first, _, last = tokenmill.open(dropped)
    assert (first["title"], first["text"]) == ("email@example.com", "email@example.com same")
    assert (last["reason"], last["text"].strip()) == ("c4.too_few_sentences", russian)


def test_a_function_may_give_any_reason_and_its_counts_follow_a_moved_file(clean, tmp_path):
    texts, reasons = ["a", "b", "c", GERMAN, article(0)], ["too_short", "damaged", "language", None, None]
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    for reused in (0, 1):
        source = source.rename(tmp_path / f"{reused}.jsonl")
        summary = clean(source, map=lambda batch: {"_drop": reasons}, language="en").summary
        assert [(one["step"], one["left"]) for one in summary["funnel"]] == [("read", 5), ("map", 2), ("language", 1)]
        assert summary["partitions_reused"] == reused


def test_the_found_language_never_replaces_a_label(run):
    with pytest.raises(InputError, match="could be the input's own"):
        run({"text": ["a"], "language": ["rust"]}, label="language", language="en")


def test_stream_and_read_clean_too(crawl):
    source, settings = crawl
    settings = {name: value for name, value in settings.items() if name not in ("keep", "partition_size")}
    found = tokenmill.read(source, **settings).compute(scheduler="sync")
    assert (len(found), found[1]["text"], sorted(found[1])) == (30, article(1), ["date", "language", "text", "url"])
    loader = tokenmill.stream(source, tokenizer=GPT2, batch_size=None, **settings)
    assert [row["input_ids"].tolist() for row in loader] == hub(GPT2)([one["text"] for one in found])["input_ids"]
    assert loader.counts["contaminated"] == 1


def test_the_other_commands_take_a_text_dataset(clean, derive, run, tmp_path):
    texts = list(map(article, range(40)))
    copies = [texts[0], f"{texts[1].upper()} More."]
    data = clean({"text": texts + copies, "id": list(range(42))}, keep="id", partition_size=10_000)
    assert derive("dedup", data, "exact").summary["skipped"] == {"duplicate": 1}
    unique = derive("dedup", data, near=0.8)
    assert (unique["text"], unique.trace(39)) == (texts, [data.trace(39)[0] | {"dataset": str(tmp_path / "dedup")}])
    shuffled = derive("shuffle", unique)
    assert sorted(shuffled["text"]) == sorted(texts) != shuffled["text"] != texts
    assert "Tokenizer" not in shuffled._repr_html_()

    ids = run(unique, tokenizer=GPT2, keep="id", output=tmp_path / "ids")
    assert ids["input_ids"] == hub(GPT2)(texts)["input_ids"]
    assert ids.trace(3)[0]["id"] == unique.trace(3)[0]["id"]
    early, late = (
        derive("split", one, name, fraction={"test": 0.3}) for name, one in (("early", unique), ("late", ids))
    )
    assert early["test"]["id"] == late["test"]["id"] != []

    derive("export", unique, to="jsonl")
    lines = [line for path in sorted((tmp_path / "export").glob("*.jsonl")) for line in path.read_bytes().splitlines()]
    assert list(map(json.loads, lines)) == read_rows(unique)
    assert clean(tmp_path / "export", output=tmp_path / "back")["text"] == texts
    with pytest.warns(UserWarning, match="has no rows"):
        assert len(derive("dedup", unique, "none", against=data)) == 0

    for refused in (
        lambda: derive("pack", data, length=8),
        lambda: derive("export", data, "llmc", to="llmc"),
        lambda: derive("mix", {"a": data}),
        lambda: derive("dedup", ids, "mixed", against=data),
        lambda: tokenmill.load(data),
        data.collator,
    ):
        with pytest.raises(InputError, match="is a text dataset"):
            refused()


@pytest.mark.filterwarnings("ignore:The vocabulary")
def test_a_job_goes_on_from_the_text_follows_a_changed_crawl_and_has_a_report(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text("""
steps:
  - clean: {input: crawl, language: [en, no], filter: gopher, keep: language, dropped: crawl/dropped, output: text}
  - dedup: {output: unique}
  - train: {vocab-size: 400, output: tokenizer}
  - tokenize: {keep: language, output: ids}
""")
    (tmp_path / "crawl").mkdir()
    for seeds in ([0, 0, 1], [2, 0, 3, 3]):
        write_crawl(tmp_path / "crawl/a.warc.gz", [GERMAN, *map(article, seeds)])
        assert tokenmill.run("job.yaml", client=client, quiet=True)["rows"] == len(set(seeds))
    steps = report_on_job("job.yaml", {}, None, "language")["steps"]
    assert [[one["left"] for one in step["funnel"]] for step in steps] == [[5, 4, 4], [3], [3], [3]]
    counts = [(one["value"], one["rows"], one["skipped"]) for one in steps[0]["by"]["values"]]
    assert counts == [("en", 4, {}), ("de", 0, {"language": 1})]
    assert steps[3]["by"]["values"][0]["size"] == steps[3]["tokens"]
    assert extracted(article(3)).startswith(steps[1]["duplicates"][0]["text"])
    with pytest.raises(InputError, match="no column 'lang' for --by"):
        report_on_job("job.yaml", {}, None, "lang")
    with pytest.raises(InputError, match="would keep its old rows beside the new"):
        tokenmill.clean("text", output="more", keep_missing=True)

    (tmp_path / "job.yaml").write_text("steps: [clean: {input: crawl, output: a}, pack: {length: 8, output: b}]")
    with pytest.raises(InputError, match="step 2.*is a text dataset"):
        tokenmill.run("job.yaml", client=client, quiet=True)


@pytest.mark.slow
def test_the_command_gives_the_same_bytes_on_one_worker_and_on_two_under_a_ceiling(crawl, tmp_path):
    source, settings = crawl
    bomb = record(gzip.compress(bytes(10**9), 1), content_encoding="gzip")
    source.write_bytes(source.read_bytes() + bomb + record("<p>a" * 199_000))
    flags = ["--language", "en", "--filter", "gopher,c4,fineweb", "--decontaminate", settings["decontaminate"]]
    flags += ["--memory", "1GB", "--partition-size", "30KB", "--dashboard", "off", "--json"]
    flags += ["--output", tmp_path / "run/text", "--dropped", tmp_path / "run/dropped"]
    results = []
    for workers in (1, 2):
        summary = json.loads(cli("clean", source, *flags, "--workers", workers, check=True).stdout)
        assert (summary["workers"], summary["workers_lost"], summary["skipped"]["too_large"]) == (workers, 0, 1)
        assert summary["peak_memory_bytes"] < 10**9
        results.append(files_under(tmp_path / "run"))
        shown = cli("inspect", tmp_path / "run/text", check=True).stdout
        shutil.rmtree(tmp_path / "run")
    assert results[0] == results[1]
    assert article(0)[:50] in shown
