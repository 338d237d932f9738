"""What `tokenmill report` says. tests/front/test_pages.py looks at it in a browser."""

import json
import re
from collections import Counter

import pytest
from support import WORDS, cli, words

from tokenmill.flows.monitor.progress import MOST_SPANS, _MemoryHistory
from tokenmill.flows.monitor.report import length_histogram, memory_chart
from tokenmill.tasks.dataset import profile
from tokenmill.tasks.dataset.manifest import read_manifest
from tokenmill.tasks.io.folder import Folder

ESCAPES = "\x1b]0;title\x07\x9b31m\u202e"


def sample_of(out):
    return profile.sample_dataset(Folder(str(out)), read_manifest(Folder(str(out))))


def test_lengths_leave_out_padding_and_are_by_column(run, out):
    run({"q": [words(n) for n in (1, 3, 3)], "a": [words(9)] * 3}, text=["q", "a"], max_length=8, pad=True)
    sample = sample_of(out)
    assert sample.lengths == {"q_input_ids": {1: 1, 3: 2}, "a_input_ids": {8: 3}}
    assert [excerpt.passages[0].text for excerpt in sample.excerpts if excerpt.row == 1] == [words(3), words(8)]


def test_a_large_dataset_is_sampled_evenly(run, tmp_path, out, monkeypatch):
    (tmp_path / "in").mkdir()
    for number in range(9):
        (tmp_path / f"in/{number}.txt").write_text(words(number + 1))
    run(tmp_path / "in")
    monkeypatch.setattr(profile, "SAMPLED_GROUPS", 3)
    assert sample_of(out).lengths == {"input_ids": {1: 1, 4: 1, 7: 1}}
    assert [excerpt.row for excerpt in sample_of(out).excerpts] == [0, 3, 6]


def test_inputs_are_listed_by_file_and_then_by_folder(run, tmp_path, out, monkeypatch):
    for name, word in (("en/a", "w1"), ("en/b", "w2"), ("de/a", "w10"), ("de/b", "w11")):
        (path := tmp_path / f"in/{name}.txt").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(word)
    run(tmp_path / "in")
    assert len(profile.counts_by_input(Folder(str(out)))) == 4
    monkeypatch.setattr(profile, "MOST_INPUTS", 3)
    found = {
        place: (n["text_bytes"], n["text_tokens"]) for place, n in profile.counts_by_input(Folder(str(out))).items()
    }
    assert found == {f"{tmp_path}/in/de/*": (6, 2), f"{tmp_path}/in/en/*": (4, 2)}


@pytest.mark.parametrize("lengths", [[0], [1], [128] * 9 + [3], [1, 2, 3, 10**8], [0, 0, 0, 64], list(range(2049))])
def test_the_histogram_holds_every_row(lengths):
    bars = length_histogram(Counter(lengths)).bars
    assert sum(int(re.search(r": ([\d,]+) rows", bar.title)[1].replace(",", "")) for bar in bars) == len(lengths)
    assert len(bars) < 60


def test_the_history_of_memory_is_bounded_and_keeps_its_peaks():
    history = _MemoryHistory(0)
    for second in range(100_000):
        history.add(second, 7 if second == 12_345 else 1, 0)
    assert len(history.peaks) <= MOST_SPANS
    assert max(history.peaks.values()) == (7, 0)


@pytest.mark.filterwarnings("ignore:.*has no rows")
def test_the_page_goes_to_the_working_folder_and_never_among_the_shards(run, tmp_path, out):
    run({"text": [""]}, on_empty="skip")
    assert json.loads(cli("report", out, "--json", cwd=tmp_path, check=True).stdout)["report"] == f"{out}-report.html"
    assert "1 empty" in (tmp_path / "out-report.html").read_text()
    (corpus := tmp_path / "corpus.jsonl").write_text("mine")
    for flags in ([], ["--output", out / "report.html"], ["--output", corpus]):
        refusal = cli("report", out, *flags, cwd=out)
        assert (refusal.returncode, "--output" in refusal.stderr) == (2, True)
    assert corpus.read_text() == "mine"


def test_a_rerun_with_nothing_to_do_keeps_the_memory_of_the_real_run(run, lines_file, out):
    run(lines_file)
    before = (out / ".tokenmill/memory.json").read_bytes()
    run(lines_file)
    assert (out / ".tokenmill/memory.json").read_bytes() == before


def test_names_and_text_cannot_drive_the_terminal(run, tmp_path, out, words_json):
    (source := tmp_path / f"{ESCAPES}.jsonl").write_text(json.dumps({"text": WORDS[0], ESCAPES: ESCAPES}))
    run(source, keep=ESCAPES)
    shown = [cli(*words, out) for words in (["inspect"], ["inspect", "--json"], ["status"])]
    shown.append(cli("tokenize", source, "--text", "missing", "--tokenizer", words_json, "--output", tmp_path / "new"))
    for text in (done.stdout + done.stderr for done in shown):
        assert "title" in text
        assert not set(text) & set("\x1b\x07\x9b\u202e")
    assert json.loads(shown[1].stdout)["rows"][0]["columns"][ESCAPES] == ESCAPES


def test_one_sample_of_memory_is_a_line_across_the_chart():
    chart = memory_chart({"seconds": [0.0], "local": [10**8]}, ["local"], None)
    assert chart.lines == [f"{chart.x(0)},{chart.y(10**8)} {chart.x(chart.most_x)},{chart.y(10**8)}"]
