"""A SQLite table of 0.5 and of 5 GB, joined and cut into windows under 1 GB. Memory should not follow the size."""

import itertools
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pyarrow.compute as pc
from harness import DATA, GPT2, Verdicts, both_corpora, documents, fresh, measure, rows_of, tokenize

CEILING, LENGTH = 10**9, 1024
EVERY = 499  # one record in this many is compared


def make_database(size: int) -> Path:
    path = DATA / f"documents-{size // 10**6}MB.sqlite"
    if path.exists():
        return path
    partial, texts = path.with_suffix(".partial"), itertools.cycle(enumerate(documents(*both_corpora())))
    partial.unlink(missing_ok=True)
    with closing(sqlite3.connect(partial)) as db:
        db.executescript("PRAGMA synchronous = OFF; CREATE TABLE documents (id INTEGER PRIMARY KEY, title, text)")
        while partial.stat().st_size < size:
            rows = [
                (text[:40] if n % 7 else None, text if n % 101 else None) for n, text in itertools.islice(texts, 2000)
            ]
            with db:
                db.executemany("INSERT INTO documents (title, text) VALUES (?, ?)", rows)
    return partial.rename(path)


def windows_match(path: Path, output: Path) -> bool:
    from transformers import AutoTokenizer

    tokenizer, ours = AutoTokenizer.from_pretrained(GPT2), defaultdict(list)
    for batch in rows_of(output):
        for row in batch.filter(pc.equal(pc.multiply(pc.divide(batch["id"], EVERY), EVERY), batch["id"])).to_pylist():
            ours[row["id"]].append((row["input_ids"], row["labels"], row["length"]))
    theirs = {}
    with closing(sqlite3.connect(path)) as db:
        for key, title, text in db.execute(f"SELECT * FROM documents WHERE id % {EVERY} = 0"):
            if title or text:
                joined = f"{title or ''} {text or ''}"
                found = tokenizer([joined], max_length=LENGTH, truncation=True, return_overflowing_tokens=True)
                theirs[key] = [(ids, ids, len(ids)) for ids in found["input_ids"]]
    print(f"       compared {sum(map(len, theirs.values())):,} windows of {len(theirs):,} records")
    return ours == theirs


def main() -> None:
    flags = ["--table", "documents", "--text", "{title} {text}", "--tokenizer", GPT2, "--max-length", LENGTH]
    flags += ["--overflow", "window", "--emit", "length,labels", "--keep", "id", "--memory", CEILING]
    peaks = []
    with Verdicts() as verdict:
        for size in (5 * 10**8, 5 * 10**9):
            path, output = make_database(size), fresh("out")
            run = measure(tokenize(path, *flags, "--output", output))
            peaks.append(run.peak_bytes)
            verdict(f"{size / 1e9} GB: {run}, {run.summary['tokens']:,} tokens, under 1 GB", run.peak_bytes <= CEILING)
            verdict("the windows equal return_overflowing_tokens", windows_match(path, output))
        verdict(f"ten times the input takes {peaks[1] / peaks[0]:.2f} times the memory", peaks[1] <= 1.15 * peaks[0])


if __name__ == "__main__":
    main()
