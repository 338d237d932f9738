"""The three jobs in turns with the release, at the ceilings of their own scripts.

    three_jobs.py [1] [2] [3]

Jobs 1 and 3 have their full size. Job 2 has 10 GB, and a table that holds only a part of its words, so that it merges
in rounds as it does at 115 GB.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from harness import BERT, GPT2, ROOT, Verdicts, corpus, fresh, in_tree, measure, release_tree, tokenize
from sql_function import TOKENIZE
from sqlite_windows import make_database
from three_columns import make_csv, tokenize_csv

Words = Sequence[object]


class Job(NamedTuple):
    warm_up: Callable[[], Words]  # fills the caches of the Hub and of the kernels
    run: Callable[[], Words]
    most: float  # of the release's time


def tokenize_prose(tokenizer: str) -> Words:
    return tokenize(corpus("prose"), "--tokenizer", tokenizer, "--output", fresh("out"))


def train(gigabytes: float) -> Words:
    return [sys.executable, Path(__file__).resolve().with_name("train_scale.py"), gigabytes, fresh("scale"), "40MB"]


JOBS = {
    "1": Job(lambda: tokenize_prose(BERT), lambda: tokenize_csv(make_csv(), fresh("out")), 0.7),
    "2": Job(lambda: train(0.001), lambda: train(10), 0.6),
    "3": Job(
        lambda: tokenize_prose(GPT2),
        lambda: [sys.executable, "-c", TOKENIZE, make_database(5 * 10**9), fresh("out")],
        0.7,
    ),
}


def main(names: Sequence[str]) -> None:
    with Verdicts() as verdict:
        for name in names:
            job, trees = JOBS[name], (release_tree(), ROOT)
            for tree in trees:
                measure(in_tree(tree, job.warm_up()))
            then, now = (measure(in_tree(tree, job.run()), sample_seconds=1) for tree in trees)
            ratio = now.seconds / then.seconds
            verdict(f"job {name}: now {now}, the release {then}: {ratio:.2f} of its time", ratio <= job.most)
            verdict(
                f"job {name}: both have {now.summary['tokens']:,} tokens",
                now.summary["tokens"] == then.summary["tokens"],
            )


if __name__ == "__main__":
    main(sys.argv[1:] or list(JOBS))
