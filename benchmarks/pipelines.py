"""The whole command with GPT-2 and two workers, beside datatrove and beside tokenmill's first release.

datatrove gets only `prose` and `multilingual`. For `code`, each of its workers takes 13 GB.
"""

import sys
from pathlib import Path

from harness import DATA, GPT2, Run, Verdicts, both_corpora, corpus, fresh, measure, peer_python
from tokenizer_files import tokenizer_file

RELEASE = "0bbe286"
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


def tokenized_by(python: object, source: Path) -> Run:
    words = [source, "--tokenizer", GPT2, "--append-eos", "--workers", 2, "--memory", "1.5GB", "--json"]
    program = Path(str(python)).with_name("tokenmill")
    return measure([program, "tokenize", *words, "--output", fresh("out")], sample_seconds=SAMPLE_SECONDS)


def middle(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def check_datatrove(verdict: Verdicts) -> None:
    datatrove = peer_python("datatrove", "datatrove==0.10.1", "tokenizers<0.24", "orjson", "regex")
    source = halves(both_corpora())
    ours = middle([tokenized_by(sys.executable, source) for _ in range(ROUNDS)])
    theirs = measure([datatrove, "-c", DATATROVE, source, tokenizer_file("GPT-2"), fresh("peer")], sample_seconds=2)
    tokens = sum(path.stat().st_size for path in DATA.glob("peer/*.ds")) // 2
    verdict(f"both wrote {tokens:,} tokens", tokens == ours.summary["tokens"])
    ratio = theirs.seconds / ours.seconds
    verdict(f"prose and multilingual: tokenmill {ours}, datatrove {theirs}: {ratio:.1f} times as fast", ratio >= 15)


def check_release(verdict: Verdicts) -> None:
    release = peer_python(RELEASE, f"git+{Path(__file__).resolve().parents[1].as_uri()}@{RELEASE}")
    tokenized_by(release, corpus("prose"))  # fills its cache of kernels
    rounds = [[tokenized_by(python, corpus("code")) for python in (sys.executable, release)] for _ in range(ROUNDS)]
    now, then = (middle(list(runs)) for runs in zip(*rounds, strict=True))
    ratio = now.seconds / then.seconds
    verdict(f"code: now {now}, at {RELEASE} {then}: {ratio:.2f} of its time", ratio <= 0.7)


def main() -> None:
    tokenized_by(sys.executable, corpus("prose"))  # fills the caches of the Hub and of the kernels
    with Verdicts() as verdict:
        check_datatrove(verdict)
        check_release(verdict)


if __name__ == "__main__":
    main()
