"""5,023,194 rows of a question and two answers, padded to 128, 64 and 64, under 450 MB: from a CSV and a DataFrame."""

import csv
import random
import re
import sys
from pathlib import Path

import psutil
from harness import BERT, DATA, Verdicts, both_corpora, documents, fresh, measure, memory_held, rows_of, tokenize

ROWS = 5_023_194
LENGTHS = {"q": 128, "a1": 64, "a2": 64}
CEILING = 450 * 10**6


def make_csv() -> Path:
    path = DATA / "three_columns.csv"
    if not path.exists():
        parts = (part for text in documents(*both_corpora()) for part in re.split(r"(?<=[.?!。])\s+", text))
        sentences, rng = [part for part in parts if 20 <= len(part) <= 600], random.Random(0)
        with path.with_suffix(".partial").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(LENGTHS)
            writer.writerows(rng.choices(sentences, k=3) for _ in range(ROWS))
        path.with_suffix(".partial").rename(path)
    return path


def tokenize_csv(path: Path, output: Path) -> list[str]:
    flags = [word for name, length in LENGTHS.items() for word in ("--text", name, "--max-length", f"{name}={length}")]
    return tokenize(path, "--tokenizer", BERT, "--output", output, *flags, "--pad", "--memory", CEILING)


def from_frame(path: str, output: str) -> None:
    """Runs in the measured process, and prints what it held before the call."""
    import pandas

    # Python strings are the harder case: they must be converted, and converting them can make them grow.
    frame = pandas.read_csv(path, dtype=object, na_filter=False)
    print(memory_held(psutil.Process()), flush=True)
    import tokenmill

    tokenmill.tokenize(
        frame, tokenizer=BERT, output=output, text=list(LENGTHS), max_length=LENGTHS, pad=True, memory=CEILING
    )


def sample_matches(path: Path, output: Path) -> tuple[int, int]:
    """How many rows there are, and how many of the sample differ from what transformers returns."""
    from transformers import AutoTokenizer

    tokenizer, ours, count = AutoTokenizer.from_pretrained(BERT), {}, 0
    for batch in rows_of(output):
        ours[count] = batch.slice(0, 1).to_pylist()[0]
        count += len(batch)
    wrong = 0
    with path.open(newline="", encoding="utf-8") as file:
        for number, record in enumerate(csv.DictReader(file)):
            for name, length in LENGTHS.items() if number in ours else ():
                theirs = tokenizer(record[name], max_length=length, truncation=True, padding="max_length")
                wrong += any(ours[number][f"{name}_{key}"] != theirs[key] for key in ("input_ids", "attention_mask"))
    print(f"       compared {len(ours):,} rows")
    return count, wrong


def main() -> None:
    path, output = make_csv(), fresh("out")
    print(f"{ROWS:,} rows, {path.stat().st_size / 1e9:.2f} GB of CSV")
    with Verdicts() as verdict:
        run = measure(tokenize_csv(path, output))
        verdict(f"from a CSV: {run}, under 450 MB", run.peak_bytes <= CEILING)
        verdict("every row is there, and the sample equals transformers", sample_matches(path, output) == (ROWS, 0))

        run = measure([sys.executable, __file__, path, fresh("out")], sample_seconds=0.2, after_output=True)
        frame = int(run.output)
        added = run.peak_bytes - frame
        verdict(f"from a DataFrame: {run}, which is {added / 1e6:,.0f} MB on top of the frame", added <= CEILING)
        verdict("every row is there, and the sample equals transformers", sample_matches(path, output) == (ROWS, 0))


if __name__ == "__main__":
    from_frame(*sys.argv[1:]) if sys.argv[1:] else main()
