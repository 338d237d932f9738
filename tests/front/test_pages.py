"""The dashboard's page, its metrics and the report, in headless Chromium."""

import json
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import faults
import pytest
from crawls import article, record
from crawls import page as as_page
from processes import wait_for
from prometheus_client.parser import text_string_to_metric_families
from support import GPT2, cli, words

import tokenmill

pytestmark = pytest.mark.services

MARKUP = "</pre><img src=x onerror=alert(1)><script>alert(2)</script>&amp;"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert path, "These tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    page = browser.new_page()
    page.troubles, page.fetched = [], []
    page.on("dialog", lambda dialog: (page.troubles.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: page.troubles.append(message.text))
    page.on("pageerror", lambda error: page.troubles.append(error.message))
    page.on("request", lambda request: page.fetched.append(request.url))
    yield page
    page.close()


def figures(part):
    return dict(zip(part.locator("dt").all_inner_texts(), part.locator("dd").all_inner_texts(), strict=True))


def test_the_dashboard_follows_a_run(run, client, page, tmp_path):
    from playwright.sync_api import expect

    (folder := tmp_path / "in").mkdir()
    for number in range(4):
        (folder / f"{number}.txt").write_text("w1 w2\n\n" * 1000)
    (gate := tmp_path / "gate").touch()
    output, home = tmp_path / "<img src=x onerror=alert(1)>", client.dashboard_link.removesuffix("/status")
    with faults.injected(client, tmp_path, partial(faults.wait_while, gate), partition=3), ThreadPoolExecutor() as pool:
        running = pool.submit(run, folder, output=output)
        try:
            wait_for(lambda: any(output.glob("*.parquet")))
            page.goto(f"{home}/tokenmill")
            step = page.locator(".step").first
            expect(step).to_contain_text("3 partitions", timeout=30_000)
            expect(step.locator("h2")).to_have_text(f"tokenize to {output}")
            expect(step.get_by_role("meter")).to_have_attribute("aria-valuenow", "75.0")
            shown = figures(step)
            assert (shown["Skipped records"], shown["Retries"]) == ("3,000\n3,000 empty", "0\n0 workers lost")
            assert ("6K so far" in shown["Tokens/s"], shown["Time left"][0].isdigit()) == (True, True)
            expect(page.locator("#workers td", has_text="MB of 2 GB")).to_have_count(2)

            with urllib.request.urlopen(f"{home}/metrics") as answer:
                samples = [
                    s for family in text_string_to_metric_families(answer.read().decode()) for s in family.samples
                ]
            ours = {(s.name, s.labels.get("reason")): s.value for s in samples if s.labels.get("output") == str(output)}
            assert ours["tokenmill_progress_ratio", None] == 0.75
            assert ours["tokenmill_tokens_total", None] == 6000
            assert ours["tokenmill_skipped_records_total", "empty"] == 3000
            assert [s.value for s in samples if s.name == "tokenmill_worker_memory_limit_bytes"] == [2e9, 2e9]
        finally:
            gate.unlink()
        running.result()
    expect(step.locator(".stage")).to_contain_text("Complete")
    assert (page.troubles, page.locator("img").count()) == ([], 0)


@pytest.mark.filterwarnings("ignore:The text spells")
def test_the_report_is_one_file_in_which_text_stays_text(run, page, tmp_path, out):
    (source := tmp_path / "<b>in.txt").write_text(f"{MARKUP}\x1b\n" + "hello world\n" * 2 + "word " * 99 + "word\n")
    tokens = run(source, tokenizer=GPT2, max_length=40).summary["tokens"]
    cli("report", out, "--output", path := tmp_path / "report.html", check=True)
    page.goto(path.as_uri())
    totals = figures(page.locator("#totals"))
    assert (totals["Rows"], totals["Tokens"], totals["Truncated records"]) == ("4", str(tokens), "25%\n1 record")
    assert page.locator("#samples pre").all_inner_texts()[:2] == [f"{MARKUP}\\u001b", "hello world"]
    assert page.locator("#inputs td").first.inner_text() == str(source)
    bars = page.locator(".lengths rect")
    tallest = max(bars.all(), key=lambda bar: bar.bounding_box()["height"])
    assert tallest.text_content() == "2 to 3 tokens: 2 rows"
    assert page.locator("#memory polyline").first.bounding_box()["width"] > 100
    assert (page.troubles, page.fetched, page.locator("img, script, b").count()) == ([], [path.as_uri()], 0)


def test_a_crawls_text_stays_text_in_the_funnel_of_a_dataset_and_of_a_job(client, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = [f"{MARKUP} {article(0)}"] * 2 + [MARKUP]
    (tmp_path / "a.warc.gz").write_bytes(b"".join(record(as_page(text), f"http://a/{MARKUP}") for text in texts))
    (tmp_path / "job.yaml").write_text("""
steps:
  - clean: {input: a.warc.gz, filter: fineweb, keep: url, dropped: dropped, output: text}
  - dedup: {output: unique}
""")
    tokenmill.run("job.yaml", client=client, quiet=True)
    for subject, path in (("text", tmp_path / "text-report.html"), ("job.yaml", tmp_path / "job-report.html")):
        assert json.loads(cli("report", subject, "--by", "url", "--json", check=True).stdout)["report"] == str(path)
        page.goto(path.as_uri())
        reason = page.locator(".reason").first
        assert (reason.inner_text().split(), reason.locator("pre").is_visible()) == (
            ["fineweb.unpunctuated_lines", "1"],
            False,
        )
        reason.locator("summary").click()
        assert reason.locator("pre").inner_text() == MARKUP
        assert page.locator(".by").first.locator("td").all_inner_texts()[:2] == [f"http://a/{MARKUP}", "2"]
        assert (page.troubles, page.fetched[-1:], page.locator("img, script").count()) == ([], [path.as_uri()], 0)
    assert page.locator("#steps td:first-child").all_inner_texts() == ["1. clean", "2. dedup"]
    assert page.locator(".pair pre").first.inner_text().startswith(MARKUP)


def test_the_report_gives_the_rate_of_unknown_tokens(run, page, tmp_path, out):
    run({"text": [f"{words(3)} other"]})
    cli("report", out, "--output", path := tmp_path / "report.html", check=True)
    page.goto(path.as_uri())
    totals = figures(page.locator("#totals"))
    assert (totals["Unknown tokens"], totals["Bytes per token"]) == ("25%\n1 token", "3.50\n14 B of text")
