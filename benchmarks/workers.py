"""The time to start, and what a second worker gains, beside what this machine's second core can give."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from harness import DATA, Verdicts, corpus
from pipelines import ours
from tokenizer_files import tokenizer_file

ENCODE = """
import sys, time, orjson, tokenmill
encoder, lines = tokenmill.Encoder(sys.argv[1]), open(sys.argv[2], "rb")
started = time.perf_counter()
for _ in range(200):
    encoder.encode([orjson.loads(line)["text"] for line in lines.readlines(2**20)])
print(time.perf_counter() - started)
"""


def seconds_to_help() -> float:
    started = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("tokenmill"), "--help"], capture_output=True, check=True)
    return time.perf_counter() - started


def pace_of(processes: int) -> float:
    """Of processes that share nothing. Two cores of a virtual machine may be one real one."""
    command = [sys.executable, "-c", ENCODE, tokenizer_file("GPT-2"), corpus("code")]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(processes)]
    return sum(1 / float(process.communicate()[0]) for process in running)


def main() -> None:
    with corpus("prose").open("rb") as lines:
        (small := DATA / "one-megabyte.jsonl").write_bytes(b"".join(lines.readlines(10**6)))
    with Verdicts() as verdict:
        ours(small, 1, rounds=1)  # fills the caches of the Hub and of the kernels
        start = ours(small, 1).seconds
        verdict(f"1 MB takes {start:.1f} s", start <= 8)
        verdict(f"--help takes {(seconds := median(seconds_to_help() for _ in range(9))):.2f} s", seconds <= 0.3)
        print(f"       two processes do {median(pace_of(2) / pace_of(1) for _ in range(3)):.2f} times the work of one")
        one, two = ours(corpus("code"), 1), ours(corpus("code"), 2)
        gain = (one.seconds - start) / (two.seconds - start)
        verdict(f"one worker {one}, two {two}: less the start, {gain:.2f} times as fast", gain >= 1.7)


if __name__ == "__main__":
    main()
