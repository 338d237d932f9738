"""The whole command with GPT-2 and two workers, beside datatrove.

datatrove gets only `prose` and `multilingual`. For `code`, each of its workers takes 13 GB.
"""

from pathlib import Path

from harness import DATA, GPT2, Run, Verdicts, both_corpora, corpus, fresh, measure, peer_python, tokenize
from tokenizer_files import tokenizer_file

ROUNDS = 3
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


def tokenized(source: Path) -> Run:
    words = [source, "--tokenizer", GPT2, "--append-eos", "--workers", 2, "--memory", "1.5GB"]
    return measure(tokenize(*words, "--output", fresh("out")), sample_seconds=SAMPLE_SECONDS)


def middle(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def check_datatrove(verdict: Verdicts) -> None:
    datatrove = peer_python("datatrove", "datatrove==0.10.1", "tokenizers<0.24", "orjson", "regex")
    source = halves(both_corpora())
    ours = middle([tokenized(source) for _ in range(ROUNDS)])
    theirs = measure([datatrove, "-c", DATATROVE, source, tokenizer_file("GPT-2"), fresh("peer")], sample_seconds=2)
    tokens = sum(path.stat().st_size for path in DATA.glob("peer/*.ds")) // 2
    verdict(f"both wrote {tokens:,} tokens", tokens == ours.summary["tokens"])
    ratio = theirs.seconds / ours.seconds
    verdict(f"prose and multilingual: tokenmill {ours}, datatrove {theirs}: {ratio:.1f} times as fast", ratio >= 15)


def main() -> None:
    tokenized(corpus("prose"))  # fills the caches of the Hub and of the kernels
    with Verdicts() as verdict:
        check_datatrove(verdict)


if __name__ == "__main__":
    main()
