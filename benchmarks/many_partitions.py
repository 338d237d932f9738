"""The memory of the driver and of the scheduler through 100,000 partitions, and through a rerun that reuses them.

many_partitions.py [PARTITIONS]
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from harness import DATA, Verdicts, corpus, documents, fresh, tokenize
from tokenizer_files import tokenizer_file

PARTITION_BYTES = 600
FLAT_BYTES = 50e6  # 500 bytes a partition, where one receipt takes over 2,000


def write_lines(path: Path, partitions: int) -> None:
    """One line for each partition."""
    text = " ".join(documents(corpus("prose"))).encode("ascii", "ignore").replace(b"\n", b" ").replace(b"\r", b" ")
    starts = (number * PARTITION_BYTES % (len(text) - PARTITION_BYTES) for number in range(partitions))
    path.write_bytes(b"".join(text[start : start + PARTITION_BYTES - 1] + b"\n" for start in starts))


def own_bytes(process: psutil.Process) -> int:
    """Its anonymous memory, which unlike PSS does not move as other processes come and go."""
    info = process.memory_info()
    return info.rss - info.shared


def watch(command: list[str]) -> tuple[dict, list[tuple[int, int]]]:
    """The summary, and ten times a second the memory of the driver and of the process that hosts the scheduler."""
    samples = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        driver = psutil.Process(run.pid)
        while run.poll() is None:
            with suppress(psutil.Error):
                hosts = [child for child in driver.children() if "distributed" in child.cmdline()]
                samples.append((own_bytes(driver), sum(map(own_bytes, hosts))))
            time.sleep(0.1)
        return json.load(run.stdout), samples


def main(partitions: int = 100_000) -> None:
    write_lines(source := DATA / "many.txt", partitions)
    flags = ["--tokenizer", tokenizer_file("GPT-2"), "--partition-size", PARTITION_BYTES, "--memory", "1.5GB"]
    command = tokenize(source, *flags, "--output", output := fresh("many"))
    with Verdicts() as verdict:
        summary, samples = watch(command)
        shards = sum(name.endswith(".parquet") for name in os.listdir(output))
        pace = summary["partitions"] / summary["seconds"]
        verdict(f"{shards:,} shards in {summary['seconds']:.0f} s, {pace:.0f} a second", shards == partitions)
        tenths = [samples[len(samples) * n // 10 : len(samples) * (n + 1) // 10] for n in range(10)]
        early = {}
        for at, name in enumerate(("driver", "scheduler")):
            peaks = [max(sample[at] for sample in tenth) for tenth in tenths]
            shown, early[name] = " ".join(f"{peak / 1e6:.0f}" for peak in peaks), peaks[0]
            verdict(f"the {name}'s peak in each tenth of the run: {shown} MB", max(peaks) - peaks[0] < FLAT_BYTES)
        verdict(
            f"all processes peaked at {summary['peak_memory_bytes'] / 1e6:.0f} MB", summary["peak_memory_bytes"] < 1.5e9
        )
        summary, samples = watch(command)
        peak = max(driver for driver, _ in samples)
        verdict(
            f"a rerun reused {summary['partitions_reused']:,} in {summary['seconds']:.0f} s, with {peak / 1e6:.0f} MB",
            summary["partitions_reused"] == partitions and peak - early["driver"] < FLAT_BYTES,
        )
    fresh("many")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
