"""The manual's pages as blocks to run, and the small inputs that their examples name."""

import csv
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from chats import assistant, user
from crawls import GERMAN, article, write_crawl
from support import PROSE, write_jsonl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?P<skip><!-- not run: .+ -->\n)?```(?P<language>\w*)\n(?P<code>(?s:.*?))```\n")
OUTPUT = re.compile(r"\n```text\n(?P<text>(?s:.*?))```\n")
FILE_NAME = re.compile(r"# (\w+\.(?:py|yaml))\n")
JOB = """steps:
  - tokenize: {input: corpus, tokenizer: openai-community/gpt2, append-eos: true, output: job-ids}
  - pack: {length: 64, output: job-packed}
"""


class Block(NamedTuple):
    language: str
    code: str
    file: str | None  # to save it as, in place of running it
    output: str | None


def blocks_of(page):
    text = page.read_text()
    for match in BLOCK.finditer(text):
        if not match["skip"] and match["language"] in ("sh", "python", "yaml"):
            name, output = FILE_NAME.match(match["code"]), OUTPUT.match(text, match.end())
            yield Block(match["language"], match["code"], name and name[1], output and output["text"])


def write_inputs(folder):
    paragraphs = [text for topic in PROSE for text in topic.split("\n\n") if len(text) > 200]
    texts = [f"{first}\n\n{second}" for first, second in zip(paragraphs[:200], paragraphs[200:400], strict=True)]
    records = [
        {"id": n, "title": f"Topic {n}", "text": texts[n], "lang": "de" if n % 5 == 4 else "en"} for n in range(200)
    ]
    (folder / "corpus").mkdir()
    for number in range(2):
        write_jsonl(folder / f"corpus/{number}.jsonl", records[100 * number : 100 * number + 100])
    with closing(sqlite3.connect(folder / "docs.sqlite")) as db, db:
        db.execute("CREATE TABLE documents (id, title, text)")
        db.executemany("INSERT INTO documents VALUES (:id, :title, :text)", records)
    tables = {
        "reviews.csv": [("text", "mood"), *((text, ["good", "bad"][n % 2]) for n, text in enumerate(texts))],
        "qa.csv": [("question", "answer1", "answer2"), *((text[:50], text[50:150], text[150:]) for text in texts)],
    }
    for name, rows in tables.items():
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    chats = [[user(f"What is {n} + 1?"), assistant(f"It is {n + 1}.")] for n in range(20)]
    write_jsonl(folder / "chats.jsonl", [{"messages": messages} for messages in chats])
    write_jsonl(folder / "alpaca.jsonl", [{"instruction": "Add 1.", "input": "2", "output": "3"}])
    write_jsonl(folder / "pairs.jsonl", [{"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}])
    write_jsonl(folder / "qa.jsonl", [{"id": 1, "question": "What is it about?", "context": texts[0] * 3}])
    (folder / "ner").mkdir()
    for split in ("train", "test"):
        write_jsonl(folder / f"ner/{split}.jsonl", [{"tokens": ["Anna", "sings"], "tags": ["B-PER", "O"]}])
    (folder / "crawl").mkdir()
    pages = [*map(article, range(40)), article(0), f"{article(40)} Write to jo@a.org.", GERMAN, "Sign in to go on."]
    write_crawl(folder / "crawl/pages.warc.gz", pages)
    write_jsonl(folder / "bench.jsonl", [{"question": article(3)}])
    (folder / "job.yaml").write_text(JOB)
