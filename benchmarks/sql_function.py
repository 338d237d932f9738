"""A query, a connection factory and a pandas function, through `tokenize` and through `stream`, under 1 GB.

sql_function.py [BYTES]
"""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from harness import GPT2, Verdicts, fresh, measure
from sqlite_windows import CEILING, EVERY, LENGTH, make_database, windows_match

SETUP = f"""
import json, sqlite3, sys, tokenmill

def create_connection():
    return sqlite3.connect(sys.argv[1])

def join(frame):
    frame = frame.dropna(subset=["title", "text"], how="all")
    return frame.assign(total_text=frame["title"].fillna("") + " " + frame["text"].fillna(""))

source = tokenmill.sql("SELECT * FROM documents", create_connection)
settings = dict(map=join, batch_format="pandas", text="total_text", tokenizer={GPT2!r}, keep="id",
                max_length={LENGTH}, overflow="window", emit=["length", "labels"])
"""
TOKENIZE = f"{SETUP}\ntokenmill.tokenize(source, output=sys.argv[2], memory={CEILING}, json=True, **settings)"
STREAM = f"""{SETUP}
tokens, compared = 0, []
for batch in tokenmill.stream(source, batch_size=32, **settings):
    tokens += int(batch["length"].sum())
    for row in (batch["id"] % {10 * EVERY} == 0).nonzero()[0]:
        compared.append(batch["input_ids"][row, : batch["length"][row]].tolist())
print(json.dumps(dict(tokens=tokens, compared=compared)))
"""


def reference_windows(path: Path) -> list[list[int]]:
    from transformers import AutoTokenizer

    with closing(sqlite3.connect(path)) as db:
        rows = db.execute(f"SELECT title, text FROM documents WHERE id % {10 * EVERY} = 0").fetchall()
    texts = [f"{title or ''} {text or ''}" for title, text in rows if title is not None or text is not None]
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    return tokenizer(texts, max_length=LENGTH, truncation=True, return_overflowing_tokens=True)["input_ids"]


def main(size: int = 5 * 10**9) -> None:
    path, output = make_database(size), fresh("out")
    with Verdicts() as verdict:
        run = measure([sys.executable, "-c", TOKENIZE, path, output])
        tokens = run.summary["tokens"]
        verdict(f"tokenize, {size / 1e9} GB: {run}, {tokens:,} tokens, under 1 GB", run.peak_bytes <= CEILING)
        verdict("its windows equal return_overflowing_tokens", windows_match(path, output))
        run = measure([sys.executable, "-c", STREAM, path])
        streamed = json.loads(run.output)
        verdict(f"stream, to the end: {run}, under 1 GB", run.peak_bytes <= CEILING)
        verdict("it gave as many tokens", streamed["tokens"] == tokens)
        same = streamed["compared"] == reference_windows(path)
        verdict(f"{len(streamed['compared']):,} of its windows equal return_overflowing_tokens", same)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
