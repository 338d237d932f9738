"""A file of 1 MB beside a plain script with transformers and with an empty cache, compiling, and `--help`."""

import sys
from pathlib import Path
from statistics import median

from harness import BERT, DATA, GPT2, Verdicts, corpus, fresh, measure, rows_of, tokenize

ROUNDS = 5
PLAIN_SCRIPT = """
import json, sys
import pyarrow as pa, pyarrow.parquet as pq
from transformers import AutoTokenizer
source, name, output = sys.argv[1:]
texts = [json.loads(line)["text"] for line in open(source, encoding="utf-8")]
pq.write_table(pa.table({"input_ids": AutoTokenizer.from_pretrained(name)(texts)["input_ids"]}), output)
"""
# transformers would import PyTorch if it were installed, which would slow the script by seconds.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None"


def with_empty_cache(words: list[str]) -> list[str]:
    return ["env", f"TOKENMILL_CACHE={fresh('cache')}", *words]


def main() -> None:
    with corpus("prose").open("rb") as lines:
        (small := DATA / "one-megabyte.jsonl").write_bytes(b"".join(lines.readlines(10**6)))
    with Verdicts() as verdict:
        for name in (GPT2, BERT):
            compiled = [small, "--tokenizer", name, "--engine", "compiled", "--output"]
            measure(tokenize(*compiled, fresh("out")))
            compiling = measure(with_empty_cache(tokenize(*compiled, fresh("out"))))
            verdict(f"{name}: a run that compiles {compiling}", compiling.seconds < 30)
            ours, theirs, firsts = [], [], []
            for _ in range(1 + ROUNDS):
                ours.append(measure(tokenize(small, "--tokenizer", name, "--output", fresh("out"))))
                firsts.append(
                    measure(with_empty_cache(tokenize(small, "--tokenizer", name, "--output", fresh("first"))))
                )
                script = [sys.executable, "-c", WITHOUT_TORCH + PLAIN_SCRIPT, small, name, DATA / "plain.parquet"]
                theirs.append(measure(script))
            # The first round fills the caches.
            our, their, first = (
                sorted(runs[1:], key=lambda run: run.seconds)[ROUNDS // 2] for runs in (ours, theirs, firsts)
            )
            claim = f"{name}: tokenmill {our}, script {their}: {our.seconds / their.seconds:.2f} of its time"
            verdict(claim, our.seconds < their.seconds)
            ratio = first.seconds / our.seconds
            verdict(f"{name}: with an empty cache {first}: {ratio:.2f} times as long", ratio <= 2)
            verdict(f"{name}: and the same rows", list(rows_of(DATA / "first")) == list(rows_of(DATA / "out")))
        program = Path(sys.executable).with_name("tokenmill")
        seconds = median(measure([program, "--help"]).seconds for _ in range(9))
        verdict(f"--help takes {seconds:.2f} s", seconds <= 0.5)


if __name__ == "__main__":
    main()
