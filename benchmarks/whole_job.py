"""The whole job on `code`, from raw text to an export, in turns with the release and beside a plain copy.

    whole_job.py [ROUNDS]

Each step reads what the step before it wrote. The copy is pyarrow reading a step's dataset and writing it again, on
one core. For `tokenize` and `export`, it is that of the dataset which they write and read.
"""

import sys
import time
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq
from harness import DATA, GPT2, ROOT, Run, Verdicts, command, corpus, fresh, in_tree, measure, release_tree

RUN = ["--workers", 2, "--memory", "1.5GB"]
STEPS = {
    "tokenize": ["--tokenizer", GPT2, "--append-eos"],
    "dedup": ["--near", 0.8],
    "split": ["--fraction", "validation=0.01"],
    "pack": ["--length", 2048],
    "shuffle": [],
    "export": ["--to", "datatrove"],
}


def dataset_of(step: str) -> Path:
    return DATA / "job" / step / ("train" if step == "split" else "")


def run_job(tree: Path, source: Path) -> dict[str, Run]:
    runs, work = {}, fresh("job")
    for step, flags in STEPS.items():
        words = command(step, source, *flags, *RUN, "--output", work / step)
        runs[step], source = measure(in_tree(tree, words), sample_seconds=0.5), dataset_of(step)
    return runs


def seconds_to_copy(dataset: Path) -> float:
    started, options = time.perf_counter(), {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
    for shard in map(pq.ParquetFile, sorted(dataset.glob("*.parquet"))):
        with pq.ParquetWriter(DATA / "copy.parquet", shard.schema_arrow, **options) as writer:
            for number in range(shard.num_row_groups):
                writer.write_table(shard.read_row_group(number, use_threads=False))
    return time.perf_counter() - started


def main(rounds: str = "3") -> None:
    trees = release_tree(), ROOT
    for tree in trees:  # fills the caches of the Hub and of the kernels
        run_job(tree, corpus("prose"))
    turns = [[run_job(tree, corpus("code")) for tree in trees] for _ in range(int(rounds))]
    then, now = ({step: median(jobs[side][step].seconds for jobs in turns) for step in STEPS} for side in (0, 1))
    with Verdicts() as verdict:
        for step, read in zip(STEPS, ["tokenize", *STEPS], strict=False):
            peak, copy = max(jobs[1][step].peak_bytes for jobs in turns), seconds_to_copy(dataset_of(read))
            figures = (
                f"{now[step]:5.1f} s and {peak / 1e6:,.0f} MB, the release {then[step]:5.1f} s, a copy {copy:.1f} s"
            )
            verdict(f"{step:8} {figures}: {now[step] / then[step]:.2f} of the release's time", now[step] <= then[step])
        total, before = sum(now.values()), sum(then.values())
        verdict(
            f"in all {total:.1f} s, the release {before:.1f} s: {total / before:.2f} of its time", total <= before / 2
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
