"""`clean` beside datatrove: its decisions, speed and memory. And how well it finds languages and test items.

    cleaning.py [filters] [crawl] [pages] [memory] [items] [languages]

datatrove takes about a quarter of an hour for the first three. Its WARC reader needs Debian's libmagic1.
"""

import html
import io
import os
import random
import re
import string
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path

import orjson
from corpus import files, read, unpack
from harness import DATA, Run, Verdicts, command, corpus, documents, fresh, measure, peer_python, rows_of
from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter

from tokenmill.tasks.encode.unicode import UNSPACED_SCRIPTS

FILTERS = ("--filter", "gopher,c4,fineweb")
PEER = ("datatrove[io]==0.10.1", "spacy", "trafilatura", "lxml_html_clean", "regex", "faust-cchardet", "python-magic")
ONE_CORE = ("taskset", "-c", min(os.sched_getaffinity(0)))
TWO_WORKERS = ("--workers", 2, "--memory", "1GB")
LANGUAGES = "en-US ar-MA ca-ES de-DE es-ES fa-IR fr-FR id-ID it-IT ja-JP nb-NO pt-BR ru-RU zh-CN"
PLANTED, ITEMS = 1000, 100_000


@cache
def crawl(copies: int = 1) -> Path:
    """The corpus `pages` as a crawler would have saved it."""
    if not (path := DATA / f"crawl-{copies}.warc.gz").exists():
        writer = WARCWriter(once := io.BytesIO())
        for number, page in enumerate(documents(corpus("pages"))):
            headers = StatusAndHeaders("200 OK", [("Content-Type", "text/html; charset=utf-8")], "HTTP/1.1")
            body, kind = io.BytesIO(page.encode()), {"WARC-Identified-Payload-Type": "text/html"}
            url = f"https://example.org/{number}"
            writer.write_record(
                writer.create_warc_record(url, "response", body, warc_headers_dict=kind, http_headers=headers)
            )
        path.write_bytes(once.getvalue() * copies)
    return path


def clean(*words: object, prefix: tuple[object, ...] = ()) -> Run:
    return measure([*prefix, *command("clean", *words, "--output", fresh("cleaned"))])


def clean_with_datatrove(source: Path) -> Run:
    script = Path(__file__).with_name("clean_with_datatrove.py")
    return measure([*ONE_CORE, peer_python("cleaning", *PEER), script, source, fresh("theirs")], sample_seconds=0.5)


def records_in(folder: str) -> Iterator[dict]:
    return (record for rows in rows_of(DATA / folder) for record in rows.to_pylist())


def write_jsonl(name: str, texts: list[str]) -> Path:
    lines = (orjson.dumps({"id": number, "text": text}) + b"\n" for number, text in enumerate(texts))
    with (path := DATA / name).open("wb") as sink:
        sink.writelines(lines)
    return path


def compare_decisions(verdict: Verdicts, source: Path) -> None:
    """After datatrove has run on a file: a decision is the same if both drop a record, or keep the same text."""
    theirs = {
        int(record.get("id", 0)): (record["metadata"].get("filter_reason"), record["text"])  # it leaves out an id of 0
        for path in (DATA / "theirs").glob("[kd]*/**/*.jsonl")
        for record in map(orjson.loads, path.read_bytes().splitlines())
    }
    run = clean(source, *FILTERS, "--keep", "id", "--dropped", fresh("dropped"))
    ours = {one["id"]: (one.get("reason"), one["text"]) for name in ("cleaned", "dropped") for one in records_in(name)}
    differences = Counter(
        (reason, ours[number][0])
        for number, (reason, text) in theirs.items()
        if bool(reason) != bool(ours[number][0]) or (not reason and text != ours[number][1])
    )
    share = 1 - differences.total() / len(theirs)
    print(f"  {run.summary['rows']:,} are kept, and {run.summary['not_english']:,} are in another script.")
    print(*(f"  theirs {pair[0]}, ours {pair[1]}: {count}" for pair, count in differences.most_common()), sep="\n")
    verdict(f"{share:.2%} of {len(theirs):,} decisions on {source.name} are datatrove's", share >= 0.99)


def compare_speed(verdict: Verdicts, source: Path, least: int) -> None:
    clean(source, *FILTERS, "--limit", 1)  # it compiles
    ours, theirs = clean(source, *FILTERS, prefix=ONE_CORE), clean_with_datatrove(source)
    print(f"{source.name} on one core\n  tokenmill {ours}\n  datatrove {theirs}")
    ratio = theirs.seconds / ours.seconds
    verdict(f"{ratio:.1f} times as fast as datatrove, where the aim is {least}", ratio >= least)


def filters(verdict: Verdicts) -> None:
    compare_speed(verdict, corpus("prose"), 30)
    compare_decisions(verdict, corpus("prose"))


def from_crawl(verdict: Verdicts) -> None:
    compare_speed(verdict, crawl(), 5)


def pages(verdict: Verdicts) -> None:
    """Both filter the text that we extract."""
    clean(crawl())
    clean_with_datatrove(source := write_jsonl("extracted.jsonl", [one["text"] for one in records_in("cleaned")]))
    compare_decisions(verdict, source)


def memory(verdict: Verdicts) -> None:
    (prose_10 := DATA / "prose-10.jsonl").write_bytes(corpus("prose").read_bytes() * 10)
    for source in (corpus("prose"), prose_10, crawl(), crawl(10)):
        run = clean(source, *FILTERS, *TWO_WORKERS, *["--language", "en"] * (source.suffix == ".gz"))
        is_sound = run.peak_bytes < 10**9 and run.summary["workers"] == 2 and not run.summary["workers_lost"]
        verdict(f"{source.name:18} {run}, {run.summary['partitions']} partitions", is_sound)
    prose_10.unlink()


def items(verdict: Verdicts) -> None:
    """Items are made of the corpora's words in a random order, so that no record has one by chance."""
    rng, texts = random.Random(0), list(documents(corpus("prose"), corpus("multilingual")))
    # Between two spaces of Chinese lies a whole sentence, and an item made of that would truly be in its record.
    chunks = (word for text in rng.sample(texts, 3000) for word in text.split() if 1 < len(word) < 20)
    words = [
        word
        for word in chunks
        if not any(first <= ord(char) <= last for char in word for first, last in UNSPACED_SCRIPTS)
    ]
    han = re.findall("[\u4e00-\u9fff]", "".join(texts[::10]))

    def make_item() -> str:
        if rng.random() < 0.2:
            return "，".join("".join(rng.choices(han, k=rng.randint(6, 15))) for _ in range(rng.randint(2, 6))) + "？"
        return " ".join(rng.choices(words, k=rng.randint(12, 80)))

    def disguise(item: str) -> str:
        marks = f"{string.punctuation}，？"
        table = str.maketrans(dict.fromkeys(marks, rng.choice(["", " ", ";", "。"])))
        return rng.choice([str.upper, str.lower, str.title, str.swapcase])(item.translate(table))

    made, planted = [make_item() for _ in range(ITEMS)], rng.sample(range(len(texts)), PLANTED)
    for number, item in zip(planted, made, strict=False):
        at = rng.randint(0, len(texts[number]))
        texts[number] = f"{texts[number][:at]} {disguise(item)} {texts[number][at:]}"
    source, benchmark = write_jsonl("planted.jsonl", texts), write_jsonl("items.jsonl", made)
    run = clean(source, "--decontaminate", benchmark, "--keep", "id", "--dropped", fresh("dropped"), *TWO_WORKERS)
    dropped = {record["id"] for record in records_in("dropped")}
    verdict(f"{len(dropped & set(planted)):,} of {PLANTED:,} planted items are found", dropped >= set(planted))
    verdict(
        f"{len(dropped - set(planted)):,} of the other {len(texts) - PLANTED:,} are dropped", dropped <= set(planted)
    )
    verdict(f"{ITEMS:,} items on two workers: {run}", run.peak_bytes < 10**9 and run.summary["workers"] == 2)


def languages(verdict: Verdicts) -> None:
    """The translations of Debian's handbook. A paragraph that shares many phrases with the English was left in that."""

    def phrases(text: str) -> set[tuple[str, ...]]:
        words = text.split()
        return set(pairwise(words)) or {tuple(words)}

    with tempfile.TemporaryDirectory() as work:
        root, paragraphs = unpack(Path(work), "debian-handbook") / "share/doc/debian-handbook/html", {}
        for language in LANGUAGES.split():
            found = re.findall(
                r'<div class="para">(.*?)</div>', "".join(map(read, files(root, f"{language}/*.html"))), re.S
            )
            paragraphs[language] = [" ".join(html.unescape(re.sub("<[^>]+>", "", one)).split()) for one in found]
    english, texts, labels = phrases(" ".join(paragraphs["en-US"])), [], []
    for language, found in paragraphs.items():
        text = ""
        for one in (
            one for one in found if language == "en-US" or len(phrases(one) & english) < 0.3 * len(phrases(one))
        ):
            if len(text := f"{text}\n{one}".strip()) >= 400:
                texts.append(text)
                labels.append(language[:2].replace("nb", "no"))
                text = ""
    clean(write_jsonl("languages.jsonl", texts), "--language", "any", "--keep", "language")
    results = Counter(zip(labels, (record["language"] for record in records_in("cleaned")), strict=True))
    for label, count in Counter(labels).items():
        share = results[label, label] / count
        verdict(f"{label}: {share:.1%} of {count:,} texts", share >= 0.97)


if __name__ == "__main__":
    parts = {"filters": filters, "crawl": from_crawl, "pages": pages, "memory": memory, "items": items}
    with Verdicts() as verdict:
        for name in sys.argv[1:] or [*parts, "languages"]:
            (parts | {"languages": languages})[name](verdict)
