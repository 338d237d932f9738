"""Mixtures, stored and loaded: their shares over every stretch, their speed and their memory."""

import os
import random
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import orjson
from harness import DATA, GPT2, Verdicts, command, corpus, documents, fresh, measure, rows_of, tokenize

import tokenmill
from tokenmill.tasks.dataset.row_groups import RowGroupTable

STRETCH, MIXED_TOKENS, TIMED_TOKENS = 10**7, 10**8, 10**8
REAL = {"prose": 0.5, "multilingual": 0.2, "code": 0.3}
UNEVEN = {"short": 0.5, "long": 0.5}


def tokenized(name: str, source: Path) -> None:
    measure(tokenize(source, "--tokenizer", GPT2, "--append-eos", "--output", fresh(f"mix-{name}")))


def make_datasets() -> None:
    for name in REAL:
        tokenized(name, corpus(name))
        measure(command("pack", DATA / f"mix-{name}", "--length", 2048, "--output", fresh(f"mix-packed-{name}")))
    rng, words = random.Random(0), " ".join(documents(corpus("prose"))).split()
    for name, mean_words in (("short", 10), ("long", 1100)):
        rest = iter(words)
        with (path := DATA / "cut.jsonl").open("wb") as file:
            while text := " ".join(islice(rest, 1 + int(rng.expovariate(1 / mean_words)))):
                file.write(orjson.dumps({"text": text}) + b"\n")
        tokenized(name, path)


def folders(shares: Mapping[str, float], prefix: str = "mix") -> dict[str, Path]:
    return {name: DATA / f"{prefix}-{name}" for name in shares}


def worst_error(rows: Iterable[tuple[np.ndarray, np.ndarray]], shares: Mapping[str, float]) -> tuple[float, int]:
    """In points, over the stretch that starts at each row. And the longest row, which no mixture can divide."""
    names, lengths = map(np.concatenate, zip(*rows, strict=True))
    before = np.append(0, np.cumsum(lengths))
    starts = np.flatnonzero(before + STRETCH <= before[-1])
    ends = np.searchsorted(before, before[starts] + STRETCH)
    worst = 0.0
    for name, share in shares.items():
        own = np.append(0, np.cumsum(lengths * (names == name)))
        worst = max(worst, np.abs((own[ends] - own[starts]) / (before[ends] - before[starts]) - share).max())
    return 100 * worst, int(lengths.max())


def check_shares(verdict: Verdicts, title: str, shares: Mapping[str, float], prefix: str = "mix") -> None:
    datasets = folders(shares, prefix)
    words = [f"{name}={folder}" for name, folder in datasets.items()]
    words += [f"--share={name}={share}" for name, share in shares.items()]
    run = measure(command("mix", *words, "--tokens", MIXED_TOKENS, "--memory", "1GB", "--output", fresh("mixed")))
    means = [f"{taken['tokens'] / taken['rows']:,.0f}" for taken in run.summary["datasets"].values()]
    verdict(f"{title}, with rows of {' and '.join(means)} tokens: mix takes {run}", run.peak_bytes <= 1e9)
    batches = rows_of(DATA / "mixed")
    stored = ((np.asarray(rows["_dataset"]), np.asarray(rows["input_ids"].value_lengths())) for rows in batches)
    loader = tokenmill.load(datasets, share=shares, global_batch_size=64, steps=run.summary["rows"] // 64)
    loaded = ((batch["_dataset"], batch["attention_mask"].sum(axis=1)) for batch in loader)
    for kind, rows in (("stored", stored), ("loaded", loaded)):
        error, longest = worst_error(rows, shares)
        verdict(f"{title}, {kind}: off by {error:.3f} points at most; the longest row is {longest:,}", error <= 0.5)


def rate_of(loader: Any) -> float:
    started, tokens = time.perf_counter(), 0
    while tokens < TIMED_TOKENS // 4:
        for batch in loader:
            if (tokens := tokens + int(batch["attention_mask"].sum())) >= TIMED_TOKENS:
                break
    return tokens / (time.perf_counter() - started)


def check_speed(verdict: Verdicts, title: str, shares: Mapping[str, float], prefix: str, batch_size: int) -> None:
    """The plain loader reads the stored mixture, so both give batches of the same kind."""
    loaders = [
        tokenmill.load(DATA / "mixed", batch_size=batch_size, shuffle=True),
        tokenmill.load(folders(shares, prefix), share=shares, batch_size=batch_size),
    ]
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {0})
    plain, mixed = map(median, zip(*([rate_of(loader) for loader in loaders] for _ in range(3)), strict=True))
    os.sched_setaffinity(0, cores)
    rates = f"{mixed / 1e6:.1f}M against {plain / 1e6:.1f}M tokens/s, {mixed / plain:.2f} of a plain loader"
    verdict(f"{title}, batches of {batch_size}: {rates}", 2 * mixed >= plain)


def check_reads(verdict: Verdicts) -> None:
    reads, read = Counter[Any](), RowGroupTable.read
    RowGroupTable.read = lambda table, group, columns: reads.update([group.tolist()]) or read(table, group, columns)
    for rank in range(8):
        for _ in tokenmill.load(DATA / "mix-packed-code", global_batch_size=64, shuffle=True, rank=rank, world_size=8):
            pass
    verdict(f"8 ranks read {len(reads)} row groups {reads.total()} times", reads.total() <= 1.1 * len(reads))


def feed() -> None:
    loader = tokenmill.load(folders(REAL, "mix-packed"), share=REAL, batch_size=32, emit="labels")
    print(rate_of(loader))


def main() -> None:
    make_datasets()
    with Verdicts() as verdict:
        for title, shares, prefix in (("uneven", UNEVEN, "mix"), ("packed", REAL, "mix-packed")):
            check_shares(verdict, title, shares, prefix)
            check_speed(verdict, title, shares, prefix, 8 if title == "packed" else 64)
        check_reads(verdict)
        peak = measure([sys.executable, __file__, "feed"]).peak_bytes
        verdict(f"a loader of three datasets peaks at {peak / 1e6:.0f} MB", peak <= 512e6)


if __name__ == "__main__":
    feed() if sys.argv[1:] else main()
