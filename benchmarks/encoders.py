"""The engine beside its peers, each in an environment of its own: MB/s on one core, from a cold cache.

It checks everyone's ids, and writes the table and the chart of docs/benchmarks.md.
"""

import subprocess
import sys
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from chart import bar_chart
from harness import DATA, Verdicts, corpus, peer_python
from tokenizer_files import reference_hashes, tokenizer_file

DOCS = Path(__file__).parents[1] / "docs"
START, END = "<!-- encoders -->\n", "<!-- end -->"
OURS, REFERENCE, REWRITE = "tokenmill", "tokenizers 0.23", "tokenizers 1.0.0"
PEERS = {
    REWRITE: "tokenizers_1",
    "gigatoken 0.10.0": "gigatoken",
    "fastokens 0.3.5": "fastokens",
    "snaptokens 0.2.6": "snaptokens",
    "nanotoken 0.1.0": "nanotoken",
    "tokie 0.1.4": "tokie",
}
BYTE_LEVEL, OTHERS = ("GPT-2", "SmolLM2", "Llama 3"), ("multilingual BERT", "XLM-RoBERTa")
CORPORA = ("prose", "multilingual")
ROUNDS = 5  # for those near the lead; one for the rest
REFERENCE_ONE_IN = 20  # documents, since it is slow and has no cache to speak of


class Result(NamedTuple):
    rate: float
    wrong: int  # documents


def run(encoder: str, family: str, name: str) -> Result | None:
    """None if it refuses the tokenizer."""
    path, wanted = corpus(name), reference_hashes(family, name)
    python = (
        peer_python(encoder.replace(" ", "-"), encoder.replace(" ", "=="), "numpy")
        if encoder in PEERS
        else sys.executable
    )
    if encoder == REFERENCE:
        with path.open("rb") as lines:
            (path := DATA / "sample.jsonl").write_bytes(b"".join(islice(lines, None, None, REFERENCE_ONE_IN)))
        wanted = wanted[::REFERENCE_ONE_IN]
    function = {OURS: OURS, REFERENCE: "reference", **PEERS}[encoder]
    words = [
        python,
        Path(__file__).with_name("encode_with.py"),
        function,
        tokenizer_file(family),
        path,
        DATA / "result.npz",
    ]
    if (
        done := subprocess.run(words, capture_output=encoder in PEERS, text=True, check=encoder not in PEERS)
    ).returncode:
        print(f"       {encoder} on {family}: {done.stderr.strip().rpartition(chr(10))[2][:200]}", flush=True)
        return None
    with np.load(DATA / "result.npz") as result:
        return Result(float(result["rate"]), int(np.count_nonzero(result["hashes"] != wanted)))


def contest(family: str, name: str) -> dict[str, Result]:
    runs = {encoder: [result] for encoder in (OURS, *PEERS, REFERENCE) if (result := run(encoder, family, name))}
    close = [encoder for encoder, [first] in runs.items() if not first.wrong and first.rate > 0.6 * runs[OURS][0].rate]
    for _ in range(ROUNDS - 1 if len(close) > 1 else 0):
        for encoder in close:
            runs[encoder].append(run(encoder, family, name))
    return {
        encoder: Result(median(result.rate for result in results), results[0].wrong)
        for encoder, results in runs.items()
    }


def cell(results: list[Result | None]) -> str:
    if not all(results):
        return "refuses"
    wrong = sum(result.wrong for result in results)
    return " / ".join(f"{result.rate:.{int(result.rate < 10)}f}" for result in results) + (
        f" ({wrong:,} wrong)" if wrong else ""
    )


def main() -> None:
    families, encoders = (*BYTE_LEVEL, *OTHERS), (OURS, *PEERS, REFERENCE)
    found = {(family, name): contest(family, name) for family in families for name in CORPORA}
    rows = [["", *families], ["---"] * (len(families) + 1)]
    rows += [
        [who, *(cell([found[family, name].get(who) for name in CORPORA]) for family in families)] for who in encoders
    ]
    table, page = "".join(f"| {' | '.join(row)} |\n" for row in rows), DOCS / "benchmarks.md"
    before, rest = page.read_text().split(START)
    page.write_text(before + START + table + rest[rest.index(END) :])
    panels = {
        f"{family}, {name}": {who: (r.rate, not r.wrong) for who, r in found[family, name].items()}
        for family, name in found
    }
    (DOCS / "encoders.svg").write_text(
        bar_chart(panels, OURS, "MB/s on one core. A hollow bar got some documents wrong.")
    )
    print(table)
    with Verdicts() as verdict:
        for (family, name), results in found.items():
            exact = [who for who, result in results.items() if who != OURS and not result.wrong]
            peer = max(exact, key=lambda who: results[who].rate) if family in BYTE_LEVEL else REWRITE
            ratio = results[OURS].rate / results[peer].rate
            verdict(
                f"{family}, {name}: {ratio:.2f} times {peer}",
                not results[OURS].wrong and ratio >= (1.2 if family in BYTE_LEVEL else 2),
            )


if __name__ == "__main__":
    main()
