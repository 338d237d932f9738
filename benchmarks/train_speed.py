"""200,261 tokens from `prose` and `multilingual` by line, beside the stock trainer and gigabpe."""

import json
import sys

import training
from harness import DATA, Verdicts, fresh, measure, peer_python

SAMPLE_SECONDS = 0.25
GIGABPE = (
    "import gigabpe, sys; _, i, n, o = sys.argv; gigabpe.train_tokenizer([i], int(n), o, pretokenizer='bytelevel')"
)


def main() -> None:
    lines, gigabpe = training.lines_file(), peer_python("gigabpe", "gigabpe==0.1.0")
    with Verdicts() as verdict:
        for name in (training.JOB_2, training.BYTE_LEVEL):
            runs, models = {}, {}
            for who in ("tokenmill", "tokenmill", "stock"):  # the first fills the cache of kernels
                command = [sys.executable, training.__file__, who, name, lines, fresh("tok"), "1.5GB"]
                runs[who] = measure(command, sample_seconds=SAMPLE_SECONDS)
                models[who] = json.loads((DATA / "tok/tokenizer.json").read_bytes())["model"]
            if name == training.BYTE_LEVEL:
                command = [gigabpe, "-c", GIGABPE, lines, training.VOCAB_SIZE, DATA / "tok/gigabpe.json"]
                runs["gigabpe"] = measure(command, sample_seconds=SAMPLE_SECONDS)
            print(f"       {name}: " + "   ".join(f"{who} {run}" for who, run in runs.items()))
            ratio = runs["stock"].seconds / runs["tokenmill"].seconds
            verdict("the vocabulary and the merges are the stock trainer's", models["tokenmill"] == models["stock"])
            verdict("under 1.5 GB", runs["tokenmill"].peak_bytes <= 1.5e9)
            verdict(f"{ratio:.1f} times as fast as the stock trainer", ratio >= 4)
            if "gigabpe" in runs:
                ratio = runs["gigabpe"].seconds / runs["tokenmill"].seconds
                verdict(f"{ratio:.2f} times as fast as gigabpe", ratio >= 1.5)


if __name__ == "__main__":
    main()
