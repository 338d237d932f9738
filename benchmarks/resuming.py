"""What a long training run asks of `load`: any step at once, many datasets, little padding, and the cost of tracing.

    resuming.py [RELEASE]

RELEASE is a git revision whose `load` and `tokenize` take turns with today's. The default is release 0.1.0.
"""

import os
import sys
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import orjson
from harness import (
    DATA,
    GPT2,
    RELEASE,
    ROOT,
    Run,
    Verdicts,
    command,
    corpus,
    documents,
    fresh,
    in_tree,
    measure,
    release_tree,
    tokenize,
)

ROUNDS, TIMED_TOKENS = 5, 10**8
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOADERS = {
    "packed rows in order": ("packed-code", {"batch_size": 32}),
    "packed rows, shuffled": ("packed-code", {"batch_size": 32, "shuffle": True}),
    "packed rows, one rank of 8": ("packed-code", {"global_batch_size": 256, "shuffle": True, "world_size": 8}),
    "lines, shuffled": ("lines", {"batch_size": 256, "shuffle": True}),
    "a mixture of two": ({"a": "packed-code", "b": "packed-prose"}, {"batch_size": 32, "share": {"a": 0.8}}),
}


def folder(name: str) -> Path:
    return DATA / f"resuming-{name}"


def write_inputs() -> dict[str, list[object]]:
    """The input and the flags of each dataset. The chats are paragraphs of `prose`, in one to four exchanges."""
    texts = list(documents(corpus("prose")))
    lines = (line for text in texts for line in text.splitlines() if line.strip())
    (DATA / "lines.jsonl").write_bytes(b"".join(orjson.dumps({"text": line}) + b"\n" for line in lines))
    turns = (part[:4000] for text in texts for part in text.split("\n\n") if part.strip())
    with (DATA / "turns.jsonl").open("wb") as file:
        for number in range(20_000):
            pairs = zip(("user", "assistant") * (1 + number % 4), turns, strict=False)
            file.write(orjson.dumps({"messages": [{"role": role, "content": text} for role, text in pairs]}) + b"\n")
    plain = ["--tokenizer", GPT2, "--append-eos"]
    inputs = {name: [corpus(name), *plain] for name in ("prose", "code")}
    chats = [DATA / "turns.jsonl", "--tokenizer", SMOL, "--chat", "messages"]
    return inputs | {"lines": [DATA / "lines.jsonl", *plain], "chats": chats}


def run_in(tree: Path, words: list[object]) -> Run:
    return measure(in_tree(tree, words), sample_seconds=0.1)


def take_turns(trees: list[Path], figure: Callable[[Path], float]) -> float:
    """The median of today's figure over the release's. The first round fills the caches."""
    rounds = [list(map(figure, trees)) for _ in range(1 + ROUNDS)]
    return median(today / before for today, before in rounds[1:])


def check_cost(verdict: Verdicts, trees: list[Path], name: str, words: list[object], most: float) -> None:
    ratio = take_turns(trees, lambda tree: run_in(tree, tokenize(*words, "--output", fresh("out"))).seconds)
    files = [path for path in folder(name).rglob("*") if path.is_file()]
    lineage = sum(path.stat().st_size for path in files if path.suffix == ".lineage")
    others = sum(path.stat().st_size for path in files if path.suffix in (".parquet", ".records"))
    verdict(f"{name}: ids and sources add {lineage / others:.1%} to the size", lineage <= most * others)
    verdict(f"{name}: tokenize takes {ratio:.2f} times as long as in the release", ratio <= 1 + most)


def feed(title: str) -> None:
    """In a process of its own, on one core. Prints the tokens a second."""
    import tokenmill

    os.sched_setaffinity(0, {0})
    names, settings = LOADERS[title]
    data = folder(names) if isinstance(names, str) else {name: folder(one) for name, one in names.items()}
    started, tokens = time.perf_counter(), 0
    for batch in tokenmill.load(data, **settings):
        if (tokens := tokens + int(batch["attention_mask"].sum())) >= TIMED_TOKENS:
            break
    print(tokens / (time.perf_counter() - started))


def start_fifty() -> None:
    """In a process of its own. Prints the seconds to the first batch, with the imports, and reads on."""
    started = time.perf_counter()
    import tokenmill

    batches = iter(tokenmill.load({f"d{n}": folder("packed-code") for n in range(50)}, global_batch_size=256))
    next(batches)
    print(time.perf_counter() - started)
    for _ in islice(batches, 300):
        pass


def check_far_step(verdict: Verdicts, title: str, data: Any, **settings: Any) -> None:
    import tokenmill

    for method in ("batch_at", "trace"):
        started = time.perf_counter()
        getattr(tokenmill.load(data, global_batch_size=64, shuffle=True, **settings), method)(1_000_000)
        seconds = time.perf_counter() - started
        verdict(f"{title}: {method}(1_000_000) answers {seconds:.2f} s after load is called", seconds <= 2)


def check_padding(verdict: Verdicts, name: str) -> None:
    import tokenmill

    def real_part(**settings: Any) -> tuple[float, float]:
        sums = [
            (batch["attention_mask"].sum(), batch["attention_mask"].size)
            for batch in tokenmill.load(folder(name), shuffle=True, **settings)
        ]
        real, served = map(sum, zip(*sums, strict=True))
        return real / served, served / len(sums)

    (part, size), (plain, _) = real_part(batch_tokens=16_384), real_part(batch_size=32)
    claim = f"{name}: {part:.1%} of the positions are tokens in batches of {size:,.0f}, and {plain:.1%} with 32 rows"
    verdict(claim, part > 0.9)


def main(release: str = RELEASE) -> None:
    inputs, trees = write_inputs(), [ROOT, release_tree(release)]
    for name, words in inputs.items():
        measure(tokenize(*words, "--output", fresh(folder(name).name)))
    for name in ("prose", "code"):
        measure(command("pack", folder(name), "--length", 2048, "--output", fresh(folder(f"packed-{name}").name)))
    with Verdicts() as verdict:
        mixture = {name: folder(f"packed-{name}") for name in ("prose", "code")} | {"lines": folder("lines")}
        check_far_step(verdict, "packed code", folder("packed-code"))
        check_far_step(verdict, "lines", folder("lines"))
        check_far_step(verdict, "a ramp", mixture, share={0: {"code": 0.2}, 900_000: {"code": 0.8}}, ramp=True)
        run = measure([sys.executable, __file__, "--fifty"])
        claim = f"50 datasets: the first batch after {float(run.output):.1f} s, and {run.peak_bytes / 1e6:.0f} MB"
        verdict(claim, float(run.output) <= 3 and run.peak_bytes <= 600e6)
        for name in ("chats", "lines"):
            check_padding(verdict, name)
        for title in LOADERS:
            words = [sys.executable, Path(__file__).resolve(), "--feed", title]
            ratio = take_turns(trees, lambda tree, words=words: float(run_in(tree, words).output))
            verdict(f"{title}: load gives {ratio:.2f} times the tokens a second of the release", ratio >= 1.5)
        check_cost(verdict, trees, "prose", inputs["prose"], 0.05)
        check_cost(verdict, trees, "lines", inputs["lines"], float("inf"))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--feed", title]:
            feed(title)
        case ["--fifty"]:
            start_fifty()
        case arguments:
            main(*arguments)
