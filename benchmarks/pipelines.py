"""The whole command beside datatrove, with GPT-2 and two workers; a second worker's gain; and the time to start.

datatrove needs over a quarter of an hour and 14 GB for `code`, so it is stopped once it has taken too long to matter.
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from harness import DATA, GPT2, Run, Verdicts, both_corpora, corpus, fresh, measure, peer_python, tokenize
from tokenizer_files import tokenizer_file

SAMPLE_SECONDS = 0.5  # sampling takes from the two cores that are being timed
MOST_RATIO = 21
ENCODE = """
import sys, time, orjson, tokenmill
encoder, lines = tokenmill.Encoder(sys.argv[1]), open(sys.argv[2], "rb")
started = time.perf_counter()
for _ in range(200):
    encoder.encode([orjson.loads(line)["text"] for line in lines.readlines(2**20)])
print(time.perf_counter() - started)
"""
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
source, tokenizer, output = sys.argv[1:]
writer = DocumentTokenizer(output, tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>",
                           batch_size=100, shuffle_documents=False)
LocalPipelineExecutor([JsonlReader(source), writer], tasks=2, workers=2, logging_dir=f"{output}/logs").run()
"""


def halves(paths: list[Path]) -> Path:
    """datatrove gives each worker whole files, so it gets two of the same size.

    Each has half of each corpus, in one stretch. If both held the longest files of `code`, it would pass 24 GB.
    """
    (folder := fresh("halves")).mkdir()
    with (folder / "a.jsonl").open("wb") as first, (folder / "b.jsonl").open("wb") as second:
        for path in paths:
            with path.open("rb") as lines:
                first.writelines(lines.readlines(path.stat().st_size // 2))
                second.writelines(lines)
    return folder


def ours(source: Path, workers: int = 2, rounds: int = 3) -> Run:
    words = [source, "--tokenizer", GPT2, "--append-eos", "--workers", workers, "--memory", "1.5GB"]
    runs = [measure(tokenize(*words, "--output", fresh("out")), sample_seconds=SAMPLE_SECONDS) for _ in range(rounds)]
    return sorted(runs, key=lambda run: run.seconds)[rounds // 2]


def machine_gain(source: Path) -> float:
    """The most that a second worker could give here: two cores of a virtual machine may be one real one."""
    command = [sys.executable, "-c", ENCODE, tokenizer_file("GPT-2"), source / "a.jsonl"]

    def pace(processes: int) -> float:
        running = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(processes)]
        return sum(1 / float(process.communicate()[0]) for process in running)

    return median(pace(2) / pace(1) for _ in range(3))


def seconds_to_help() -> float:
    started = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("tokenmill"), "--help"], capture_output=True, check=True)
    return time.perf_counter() - started


def main() -> None:
    datatrove = peer_python("datatrove", "datatrove==0.10.1", "tokenizers<0.24", "orjson", "regex")
    with corpus("prose").open("rb") as lines:
        (small := DATA / "one-megabyte.jsonl").write_bytes(b"".join(lines.readlines(10**6)))
    with Verdicts() as verdict:
        ours(small, 1, rounds=1)  # fills the caches of the Hub and of the kernels
        start = ours(small, 1).seconds
        verdict(f"1 MB takes {start:.1f} s", start <= 8)
        verdict(f"--help takes {(seconds := median(seconds_to_help() for _ in range(9))):.2f} s", seconds <= 0.3)
        for name, paths, wanted in (("prose and multilingual", both_corpora(), 5), ("code", [corpus("code")], 20)):
            run = ours(source := halves(paths))
            if name == "code":
                one = ours(source, 1)
                gain = (one.seconds - start) / (run.seconds - start)
                print(
                    f"       two processes that share nothing get {machine_gain(source):.2f} times the work of one done"
                )
                verdict(f"one worker {one}: less the start, two are {gain:.2f} times as fast", gain >= 1.7)
            peer = [datatrove, "-c", DATATROVE, source, tokenizer_file("GPT-2"), fresh("peer")]
            theirs = measure(peer, sample_seconds=2, most_seconds=MOST_RATIO * run.seconds)
            print(f"       {name}: tokenmill {run}   datatrove {theirs}")
            tokens, ratio = (
                sum(path.stat().st_size for path in DATA.glob("peer/*.ds")) // 2,
                theirs.seconds / run.seconds,
            )
            if theirs.code:
                share, newest = (
                    tokens / run.summary["tokens"],
                    max(path.stat().st_mtime for path in DATA.glob("peer/*.ds")),
                )
                verdict(
                    f"datatrove was stopped at {share:.0%} of the tokens, and still writing", time.time() - newest < 120
                )
            else:
                verdict(f"both wrote {tokens:,} tokens", tokens == run.summary["tokens"])
            verdict(f"at least {ratio:.1f} times as fast, under 1.5 GB", ratio >= wanted and run.peak_bytes <= 1.5e9)


if __name__ == "__main__":
    main()
