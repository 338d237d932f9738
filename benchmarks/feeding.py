"""`shuffle`, `pack` and `load` on the tokenized `code` corpus, best fit on `prose`, and `stream` on 5 GB of SQLite.

feeding.py [steps] [load] [stream]
"""

import os
import sys
import time
import zlib
from itertools import islice
from pathlib import Path

import numpy as np
from harness import DATA, GPT2, Verdicts, command, corpus, fresh, measure, rows_of, tokenize

LENGTH, BATCH_SIZE, PEER_BATCHES, STREAM_BATCHES = 2048, 32, 300, 6000


def feed(who: str, source: str) -> None:
    """In a process of its own, on one core. Prints the seconds to the first batch, and the tokens a second."""
    started = time.perf_counter()
    if who == "datasets":
        import datasets

        data = datasets.load_dataset("parquet", data_dir=source, split="train", streaming=True).shuffle(seed=0)
        batches = islice(data.select_columns("input_ids").with_format("numpy").iter(BATCH_SIZE), PEER_BATCHES)
    else:
        import tokenmill

        windows = {"text": "{title} {text}", "max_length": 1024, "overflow": "window", "emit": ["length", "labels"]}
        batches = (
            tokenmill.load(source, batch_size=BATCH_SIZE, shuffle=True)
            if who == "load"
            else tokenmill.stream(source, tokenizer=GPT2, **windows, shuffle=who == "shuffled", steps=STREAM_BATCHES)
        )
    os.sched_setaffinity(0, {0}) if who in ("load", "datasets") else None
    begun, first, tokens = time.perf_counter(), 0.0, 0
    for batch in batches:
        first = first or time.perf_counter() - started
        tokens += batch["attention_mask"].sum() if who != "datasets" else sum(map(len, batch["input_ids"]))
    print(first, tokens / (time.perf_counter() - begun))


def fed(who: str, source: Path) -> tuple[float, float, int]:
    run = measure([sys.executable, __file__, "feed", who, source], sample_seconds=0.1)
    first, rate = map(float, run.output.split())
    print(f"       {who:<9}{rate / 1e6:6.1f}M tokens/s, first batch after {first:.1f} s, {run.peak_bytes / 1e6:.0f} MB")
    return first, rate, run.peak_bytes


def contents(folder: Path) -> tuple[list[int], np.ndarray]:
    """A hash of each row, and how often each id occurs."""
    hashes, counts = [], np.zeros(2**16, np.int64)
    for batch in rows_of(folder):
        hashes += (zlib.crc32(row.values.to_numpy().data) for row in batch["input_ids"])
        counts += np.bincount(batch["input_ids"].flatten().to_numpy(), minlength=len(counts))
    return hashes, counts


def derived(verdict: Verdicts, name: str, *words: object) -> Path:
    run = measure(command(*words, "--output", fresh(name), "--memory", "1GB"))
    verdict(f"{name}: {run}, {run.summary['rows']:,} rows, under 1 GB", run.peak_bytes <= 1e9)
    return DATA / name


def tokenized(name: str) -> Path:
    measure(
        tokenize(corpus(name), "--tokenizer", GPT2, "--append-eos", "--keep", "id", "--output", fresh(f"{name}-ids"))
    )
    return DATA / f"{name}-ids"


def steps(verdict: Verdicts) -> None:
    best_fit = ["--length", LENGTH, "--strategy", "best-fit"]
    fitted = measure(command("pack", tokenized("prose"), *best_fit, "--output", fresh("out")))
    verdict(f"best fit wastes {fitted.summary['waste']:.2%} on prose", fitted.summary["waste"] < 0.01)

    rows, counts = contents(ids := tokenized("code"))
    shuffled = derived(verdict, "shuffled", "shuffle", ids)
    verdict(f"the same {len(rows):,} rows, of {counts.sum():,} tokens", sorted(contents(shuffled)[0]) == sorted(rows))
    order = np.concatenate([batch["id"] for batch in rows_of(shuffled)])
    correlation = np.corrcoef(order, np.arange(len(order)))[0, 1]
    verdict(f"old and new position correlate by {correlation:.4f}", abs(correlation) < 3 / len(order) ** 0.5)
    for strategy in ("best-fit", "concat"):
        packed = derived(verdict, strategy, "pack", ids, "--length", LENGTH, "--strategy", strategy)
        verdict("each id occurs as often as before", np.array_equal(contents(packed)[1], counts))


def load(verdict: Verdicts) -> None:
    packed = derived(verdict, "concat", "pack", tokenized("code"), "--length", LENGTH)
    ready = derived(verdict, "shuffled", "shuffle", packed)
    (_, ours, peak), (_, theirs, _) = fed("load", ready), fed("datasets", ready)
    verdict(f"load is {ours / theirs:.1f} times as fast as datasets", ours >= 5 * theirs)
    verdict("load gives 30 million tokens a second", ours >= 30e6)
    verdict("load stays under 512 MB", peak <= 512e6)


def stream(verdict: Verdicts) -> None:
    from sqlite_windows import make_database

    for who in ("stream", "shuffled"):
        first, _, peak = fed(who, make_database(5 * 10**9))
        verdict("its first batch comes within 8 s, and it stays under 512 MB", first <= 8 and peak <= 512e6)


if __name__ == "__main__":
    if sys.argv[1:2] == ["feed"]:
        feed(*sys.argv[2:])
        sys.exit()
    with Verdicts() as verdicts:
        for part in (steps, load, stream):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(verdicts)
