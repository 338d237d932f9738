"""The whole command beside datatrove, with GPT-2 and two workers; a second worker's gain; and the time to start.

datatrove takes a quarter of an hour and 14 GB for `code`.
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from harness import DATA, GPT2, Run, Verdicts, both_corpora, corpus, fresh, measure, peer_python, tokenize
from tokenizer_files import tokenizer_file

SAMPLE_SECONDS = 0.5  # sampling takes from the two cores that are being timed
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
    """datatrove gives each worker whole files, so it gets two of the same size."""
    (folder := fresh("halves")).mkdir()
    with (folder / "a.jsonl").open("wb") as first, (folder / "b.jsonl").open("wb") as second:
        for path in paths:
            with path.open("rb") as lines:
                for line in lines:
                    min(first, second, key=lambda file: file.tell()).write(line)
    return folder


def ours(source: Path, workers: int = 2, rounds: int = 3) -> Run:
    words = [source, "--tokenizer", GPT2, "--append-eos", "--workers", workers, "--memory", "1.5GB"]
    runs = [measure(tokenize(*words, "--output", fresh("out")), sample_seconds=SAMPLE_SECONDS) for _ in range(rounds)]
    return sorted(runs, key=lambda run: run.seconds)[rounds // 2]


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
                verdict(f"one worker {one}: less the start, two are {gain:.2f} times as fast", gain >= 1.7)
            theirs = measure(
                [datatrove, "-c", DATATROVE, source, tokenizer_file("GPT-2"), fresh("peer")], sample_seconds=2
            )
            print(f"       {name}: tokenmill {run}   datatrove {theirs}")
            tokens = sum(path.stat().st_size for path in DATA.glob("peer/*.ds")) // 2
            verdict(f"both wrote {tokens:,} tokens", tokens == run.summary["tokens"])
            verdict(
                f"{theirs.seconds / run.seconds:.1f} times as fast, under 1.5 GB",
                theirs.seconds >= wanted * run.seconds and run.peak_bytes <= 1.5e9,
            )


if __name__ == "__main__":
    main()
