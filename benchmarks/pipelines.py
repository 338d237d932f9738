"""The whole command beside datatrove, with GPT-2 and two workers.

For `code`, each of datatrove's workers takes 13 GB, and on 24 GB the kernel kills one, for which the run then waits
for ever. So there it is stopped when its first half is written, after a quarter of an hour, and the ratio is a floor.
"""

from pathlib import Path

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


def main() -> None:
    datatrove = peer_python("datatrove", "datatrove==0.10.1", "tokenizers<0.24", "orjson", "regex")
    ours(corpus("prose"), rounds=1)  # fills the caches of the Hub and of the kernels
    with Verdicts() as verdict:
        for name, paths, wanted in (("prose and multilingual", both_corpora(), 5), ("code", [corpus("code")], 20)):
            run, is_whole = ours(source := halves(paths)), name != "code"
            theirs = measure(
                [datatrove, "-c", DATATROVE, source, tokenizer_file("GPT-2"), fresh("peer")],
                sample_seconds=2,
                until=lambda is_whole=is_whole: not is_whole and any(DATA.glob("peer/*.metadata")),
            )
            print(f"       {name}: tokenmill {run}   datatrove {theirs}{'' if is_whole else ' for one half'}")
            if is_whole:
                tokens = sum(path.stat().st_size for path in DATA.glob("peer/*.ds")) // 2
                verdict(f"both wrote {tokens:,} tokens", tokens == run.summary["tokens"])
            verdict(
                f"{theirs.seconds / run.seconds:.1f} times as fast, under 1.5 GB",
                theirs.seconds >= wanted * run.seconds and run.peak_bytes <= 1.5e9,
            )


if __name__ == "__main__":
    main()
