"""Memory as a property: seeded shapes of data, through every command, at about the least ceiling that it accepts.

    shapes.py [COUNT [FIRST_SEED]]

A shape fails if the ceiling is passed, a worker is lost or the command fails. A run that starts, and then names a
larger ceiling for its records, is run again at that ceiling, and must then hold.
"""

import math
import random
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from crawls import page
from crawls import record as warc_record
from distributed import Client
from harness import DATA, Run, Verdicts, command, corpus, documents, fresh, measure
from tokenizer_files import tokenizer_file

import tokenmill

MB = 10**6
SAMPLE_SECONDS = 0.15  # a worker's nanny looks more often, and a worker that it restarts fails the shape
# About the least at which each command starts with one worker, which leaves a task only its working memory.
CEILINGS = {"tokenize": 450, "train": 550, "shuffle": 450, "split": 400, "pack": 400, "export": 400}
CEILINGS |= {"dedup": 400, "mix": 450, "chat": 500, "offsets": 500}
TOKEN_SHAPES, TEXT_SHAPES = 200, 40  # the seeds of the second kind go through `clean`, or through a step after it
TEXT_CEILINGS = {"clean": 400, "shuffle": 450, "split": 400, "dedup": 400, "export": 400}
KINDS_OF_TOKENIZE = ("chat", "offsets")
LABELS_POOL = 200  # MB that best fit asks for on top, with labels
# These keep a shape to some seconds. The ids of its input can still be three times a task's working memory.
MOST_TEXT_BYTES, MOST_CELLS, MOST_ROWS = 80 * MB, 25 * MB, 400_000
MOST_REPEATED_BYTES = 1000 * MB  # of a kept cell, which each window of its record has again
LONGEST_PACKED = 2**20  # the most that --length takes, which a fifth of the draws get
TOKENIZERS = {"GPT-2": "<|endoftext|>", "multilingual BERT": "[SEP]"}  # 16-bit and 32-bit ids, each with an EOS
PER_TOKEN = ["attention_mask", "token_type_ids", "labels"]
ROLES = ("user", "assistant")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LEAST_CEILING = re.compile(r"Use --memory ([\d.]+)([MG])B")
NAMED_CEILING = re.compile(r"Rerun with --memory ([\d.]+)([MG])B")


@dataclass(frozen=True)
class Shape:
    command: str
    records: int
    record_bytes: int
    is_dense: bool  # a token for each byte, and not prose
    kept_bytes: int  # of a second column, in each record
    dropped: float  # the share of the records that `--where` drops
    suffix: str
    tokenizing: dict[str, Any]  # or cleaning, if it has no tokenizer
    settings: dict[str, Any]  # of the command, if it reads a dataset
    ceiling: int


def log_uniform(rng: random.Random, low: float, high: float) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def draw(seed: int) -> Shape:
    rng = random.Random(seed)
    name = list(CEILINGS)[seed % len(CEILINGS)]
    record_bytes = rng.choice([log_uniform(rng, 1, 100), log_uniform(rng, 100, MB), log_uniform(rng, MB, 20 * MB)])
    is_dense = rng.random() < 0.6
    if seed >= TOKEN_SHAPES:
        return draw_text(rng, list(TEXT_CEILINGS)[seed % 2 * (1 + seed // 2 % 4)], record_bytes, is_dense)
    if name in KINDS_OF_TOKENIZE:
        return draw_tokenize(rng, name, record_bytes, is_dense)
    kept_bytes = rng.choice([0, 0, log_uniform(rng, 1, 5 * MB)]) * (name != "train")
    dropped = rng.choice([0, 0, 0.5, 0.99]) * (name in ("tokenize", "train"))
    tokens = record_bytes if is_dense else record_bytes // 3 + 1
    tokenizing, rows, row_tokens = draw_rows(rng, tokens, may_pad=name not in ("pack", "export"))
    kept_bytes = min(kept_bytes, MOST_REPEATED_BYTES // rows)
    tokenizing |= {"keep": "note"} if kept_bytes else {}
    settings = draw_settings(rng, name)

    columns = 1 + len(set(tokenizing["emit"]) & set(PER_TOKEN))
    cells = rows * (row_tokens * columns + kept_bytes / 8) * (1 - dropped)
    packed_rows = rows * row_tokens / settings.get("length", math.inf)
    most = [MOST_TEXT_BYTES / (record_bytes + kept_bytes), MOST_CELLS / cells, MOST_ROWS / rows]
    records = max(int(min(*most, 10 * MOST_ROWS / max(packed_rows, 1))), 2)

    has_pool = settings.get("strategy") == "best-fit" and "labels" in tokenizing["emit"]
    ceiling = (CEILINGS[name] + has_pool * LABELS_POOL) * MB
    suffix = rng.choice(["jsonl", "jsonl.zst", "parquet"])  # a compressed file is one partition
    return Shape(name, records, record_bytes, is_dense, kept_bytes, dropped, suffix, tokenizing, settings, ceiling)


def draw_tokenize(rng: random.Random, kind: str, record_bytes: int, is_dense: bool) -> Shape:
    """Rows that need each token's place in its text."""
    tokenizing: dict[str, Any] = {"tokenizer": str(tokenizer_file("SmolLM2" if kind == "chat" else "GPT-2"))}
    if kind == "chat":
        tokenizing |= {"chat": "messages", "chat_template": DATA / "shape/chat.jinja"}
    else:
        tokenizing["emit"] = rng.sample(["offsets", "word_ids", "special_tokens_mask"], rng.randint(1, 3))
    records = max(min(MOST_CELLS // 2 // (record_bytes + 20), MOST_ROWS // 4), 2)
    suffix = rng.choice(["jsonl", "jsonl.zst", "parquet"])
    return Shape(kind, records, record_bytes, is_dense, 0, 0, suffix, tokenizing, {}, CEILINGS[kind] * MB)


def draw_text(rng: random.Random, name: str, record_bytes: int, is_dense: bool) -> Shape:
    """A shape with no tokenizer."""
    suffix = rng.choice(["jsonl", "jsonl.zst", "parquet", *["warc.gz"] * 3 * (name == "clean")])
    kept_bytes = rng.choice([0, 0, log_uniform(rng, 1, 5 * MB)]) * (suffix != "warc.gz")
    cleaning: dict[str, Any] = {"keep": "note"} if kept_bytes else {}
    settings = {"to": "jsonl"} if name == "export" else draw_settings(rng, name)
    if name == "clean":
        steps = {"language": "any", "filter": rng.choice(["gopher,c4,fineweb", "c4", "fineweb"]), "redact": "email,ip"}
        steps |= {"decontaminate": DATA / "shape/items.txt", "dropped": DATA / "shape/dropped"}
        cleaning |= {flag: value for flag, value in steps.items() if rng.random() < 0.6}
    records = max(min(MOST_TEXT_BYTES // 2 // (record_bytes + kept_bytes), MOST_ROWS // 20), 2)
    ceiling = TEXT_CEILINGS[name] * MB
    return Shape(name, records, record_bytes, is_dense, kept_bytes, 0, suffix, cleaning, settings, ceiling)


def draw_rows(rng: random.Random, tokens: int, *, may_pad: bool) -> tuple[dict[str, Any], int, int]:
    """The keywords of `tokenize`, and about how many rows a record gives, of how many tokens."""
    family = rng.choice(list(TOKENIZERS))
    keywords: dict[str, Any] = {"tokenizer": str(tokenizer_file(family)), "append_eos": True}
    keywords |= dict.fromkeys(["eos_token", "pad_token"], TOKENIZERS[family])
    keywords["emit"] = rng.sample([*PER_TOKEN, "length"], rng.randint(0, 4))
    length = log_uniform(rng, 8, 2 * MB)
    match rng.choice(["whole", "truncate", "window", "pad" if may_pad else "whole"]):
        case "truncate":
            return keywords | {"max_length": length}, 1, min(length, tokens + 2)
        case "pad":
            return keywords | {"max_length": length, "pad": True}, 1, length
        case "window":
            stride = rng.choice([0, length // 2 - 2])
            windows = {"max_length": length, "overflow": "window", "stride": stride}
            return keywords | windows, tokens // (length - 2 - stride) + 1, min(length, tokens + 2)
    return keywords, 1, tokens + 2


def draw_settings(rng: random.Random, name: str) -> dict[str, Any]:
    return {
        "train": {"preset": rng.choice(["gpt2", "bert"]), "vocab_size": 2000},
        "split": {"fraction": f"test={rng.choice([0.001, 0.5, 0.999])}"},
        "pack": {
            "length": min(log_uniform(rng, 1, 30 * MB), LONGEST_PACKED),
            "strategy": rng.choice(["concat", "best-fit"]),
        },
        "export": {"to": rng.choice(["megatron", "datatrove"])},
        "dedup": rng.choice([{}, {"near": 0.5}, {"near": 0.9}]),
        "mix": {"share": f"a={rng.choice([0.001, 0.5])}"},
    }.get(name, {})


def records_of(shape: Shape, prose: str) -> Iterator[dict[str, Any]]:
    text = "a,1." * (len(prose) // 4) if shape.is_dense else prose
    for number in range(shape.records):
        start = number * 7919 % (len(prose) - max(shape.record_bytes, shape.kept_bytes))
        if shape.command == "chat":
            size = max(shape.record_bytes // (turns := 2 * (1 + number % 4) ** 3), 1)
            parts = (text[start + turn * size : start + (turn + 1) * size] for turn in range(turns))
            yield {"messages": [{"role": ROLES[turn % 2], "content": f"{part}."} for turn, part in enumerate(parts)]}
            continue
        yield {
            "text": text[start : start + shape.record_bytes],
            "note": prose[start : start + shape.kept_bytes],
            "draw": number * 37 % 100,
        }


def write_input(shape: Shape, prose: str, folder: Path) -> Path:
    path = folder / f"input.{shape.suffix}"
    if shape.suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(list(records_of(shape, prose))), path, write_batch_size=1)
        return path
    if shape.suffix == "warc.gz":  # a dense page has an element for each four bytes
        texts = (record["text"] for record in records_of(shape, prose))
        pages = (text.replace(",1.", "<p>") if shape.is_dense else page(text) for text in texts)
        path.write_bytes(b"".join(map(warc_record, pages)))
        return path
    with pa.output_stream(path, buffer_size=MB) as file:
        for record in records_of(shape, prose):
            file.write(orjson.dumps(record) + b"\n")
    return path


def flags_of(keywords: dict[str, Any]) -> Iterator[object]:
    for name, value in keywords.items():
        flag = f"--{name.replace('_', '-')}"
        for item in value if isinstance(value, list) else [value]:
            yield from [flag] if item is True else [flag, item]


def words_of(shape: Shape, prose: str, client: Client) -> list[object]:
    """Make the command's input, and return the command with no ceiling."""
    (folder := fresh("shape")).mkdir()
    source, keywords = write_input(shape, prose, folder), shape.settings
    (folder / "chat.jinja").write_text(CHAT_TEMPLATE)
    name = "tokenize" if shape.command in KINDS_OF_TOKENIZE else shape.command
    (folder / "items.txt").write_text("\n".join(prose[at : at + 200].replace("\n", " ") for at in range(0, MB, 1000)))
    if name in ("tokenize", "clean"):
        keywords = shape.tokenizing
    elif "tokenizer" not in shape.tokenizing:
        tokenmill.clean(source, output=folder / "data", client=client, quiet=True, **shape.tokenizing)
        source = folder / "data"
    elif shape.command != "train":
        tokenmill.tokenize(source, output=folder / "data", client=client, quiet=True, **shape.tokenizing)
        source = folder / "data"
    where = ["--where", f"draw < {round(100 - 100 * shape.dropped)}"] if shape.dropped else []
    return [
        name,
        *([f"a={source}", f"b={source}"] if name == "mix" else [source]),
        *flags_of(keywords),
        *where,
        "--output",
        folder / "out",
        "--dashboard",
        "off",
    ]


def run_under(ceiling: int, words: list[object]) -> tuple[Run, bool]:
    """The run, and whether it stayed under the ceiling with all its workers."""
    run = measure(command(*words, "--memory", ceiling), check=False, sample_seconds=SAMPLE_SECONDS)
    has_lost = run.summary["workers_lost"] > 0 if run.code == 0 else "worker died" in run.errors
    return run, run.peak_bytes <= ceiling and not has_lost


def named_bytes(named: re.Match[str]) -> int:
    return round(float(named[1]) * {"M": MB, "G": 1000 * MB}[named[2]])


def main() -> None:
    count, first = [*map(int, sys.argv[1:]), *(TOKEN_SHAPES + TEXT_SHAPES, 0)[len(sys.argv) - 1 :]]
    prose = " ".join(islice(documents(corpus("prose")), 0, None, 2)).encode("ascii", "ignore").decode()
    shares, refusals = dict.fromkeys(CEILINGS | TEXT_CEILINGS, 0.0), Counter[str]()
    warnings.simplefilter("ignore")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": None}
    with Verdicts() as verdict, Client(n_workers=1, threads_per_worker=1, memory_limit=0, **loopback) as client:
        for seed in range(first, first + count):
            shape = draw(seed)
            ceiling, words = shape.ceiling, words_of(shape, prose, client)
            (run, has_held), refusal = run_under(ceiling, words), ""
            if least := LEAST_CEILING.search(run.errors):  # no record has been read yet, so the shape starts here
                shape = replace(shape, ceiling=(ceiling := named_bytes(least)))
                run, has_held = run_under(ceiling, words)
            if has_held and run.code == 2 and (named := NAMED_CEILING.search(run.errors)):
                refusals[shape.command] += 1
                refusal = run.errors[-300:]
                ceiling = named_bytes(named)
                run, has_held = run_under(ceiling, words)
            shares[shape.command] = max(shares[shape.command], run.peak_bytes / ceiling)
            holds = has_held and run.code == 0
            details = "" if holds else f"\n       {shape}\n       {refusal}{run.errors[-600:]}"
            note = ", which its refusal named" * (ceiling != shape.ceiling)
            verdict(f"{seed:3} {shape.command:8} {run} of {ceiling // MB:,}{note}{details}", holds)
        for name, share in shares.items():
            print(f"{name}: at most {share:.0%} of the ceiling, and {refusals[name]} refusals")


if __name__ == "__main__":
    main()
