"""What a second worker gains, beside what this machine's second core can give, and the least memory for each."""

import gzip
import subprocess
import sys
from statistics import median

from harness import DATA, GPT2, Verdicts, both_corpora, corpus, fresh, measure, tokenize
from tokenizer_files import DOWNLOADED, tokenizer_file

ROUNDS = 3
ENCODE = """
import sys, time, orjson, tokenmill
encoder, lines = tokenmill.Encoder(sys.argv[1]), open(sys.argv[2], "rb")
started = time.perf_counter()
for _ in range(200):
    encoder.encode([orjson.loads(line)["text"] for line in lines.readlines(2**20)])
print(time.perf_counter() - started)
"""


def pace_of(processes: int) -> float:
    """Of processes that share nothing. Two cores of a virtual machine may be one real one."""
    command = [sys.executable, "-c", ENCODE, tokenizer_file("GPT-2"), corpus("code")]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(processes)]
    return sum(1 / float(process.communicate()[0]) for process in running)


def check_code(verdict: Verdicts) -> None:
    for workers, ceiling in ((1, 450 * 10**6), (2, 750 * 10**6)):
        words = [corpus("code"), "--tokenizer", GPT2, "--memory", ceiling, "--workers", workers]
        run = measure(tokenize(*words, "--output", fresh("out")))
        verdict(f"code on {workers} under {ceiling // 10**6} MB: {run}", run.peak_bytes <= ceiling)


def check_gzip(verdict: Verdicts) -> None:
    with gzip.open(path := DATA / "both.jsonl.gz", "wb", 6) as file:
        file.writelines(corpus.read_bytes() for corpus in both_corpora())
    seconds: dict[int, list[float]] = {1: [], 2: []}
    for workers in (1, 2) * (1 + ROUNDS):
        words = [path, "--tokenizer", DOWNLOADED["XLM-RoBERTa"], "--workers", workers, "--output", fresh("out")]
        seconds[workers].append(measure(tokenize(*words), sample_seconds=1).seconds)
    one, two = (median(times[1:]) for times in seconds.values())  # the first round fills the caches
    verdict(f"one gzip file: {one:.1f} s on one worker, {two:.1f} s on two, {one / two:.2f} times", one >= 1.5 * two)


def main() -> None:
    print(f"       two processes do {median(pace_of(2) / pace_of(1) for _ in range(3)):.2f} times the work of one")
    with Verdicts() as verdict:
        check_code(verdict)
        check_gzip(verdict)


if __name__ == "__main__":
    main()
