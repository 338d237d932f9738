"""Job 2 at its full size: 200,261 tokens from 115 GB that a generator yields as lists of lines, under 2 GB.

train_scale.py [GIGABYTES]

The generator reads the real corpus again and again. In one list of every eight it permutes the letters within their
scripts, in a new way for each pass, so the vocabulary never stops growing. The generator counts towards the time and
the memory.
"""

import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import count

import numpy as np
import training
from harness import Verdicts, disk_bytes, fresh, measure, watch_disk

GIGABYTES, LIST_BYTES, PERMUTED_ONE_IN = 115, 2**20, 8


def blocks() -> Iterator[bytes]:
    with training.lines_file().open("rb") as file:
        while block := file.read(LIST_BYTES):
            yield block + file.readline()


def letters_by_script() -> list[list[str]]:
    scripts = defaultdict(list)
    for char in sorted(set().union(*(set(block.decode()) for block in blocks()))):
        if unicodedata.category(char) in ("Ll", "Lo"):
            scripts[unicodedata.name(char, "?").split()[0], len(char.encode())].append(char)
    return list(scripts.values())


def permutation(scripts: list[list[str]], seed: int) -> np.ndarray:
    rng, table = np.random.default_rng(seed), np.arange(0x110000, dtype=np.uint32)
    for script in scripts:
        for old, new in zip(script, rng.permutation(script), strict=True):
            table[ord(old)] = ord(new)
            if old.upper() != old and len(old.upper() + new.upper()) == 2:
                table[ord(old.upper())] = ord(new.upper())
    return table


def lists_of_lines(size: float) -> Iterator[list[str]]:
    scripts = letters_by_script()
    for seed in count():
        table = permutation(scripts, seed)
        for number, block in enumerate(blocks(), seed):
            text = block.decode()
            if number % PERMUTED_ONE_IN == 0:
                text = table[np.frombuffer(text.encode("utf-32-le"), np.uint32)].tobytes().decode("utf-32-le")
            lines = text.split("\n")[:-1]
            yield lines
            size -= len(block) - len(lines)
            if size <= 0:
                return


def train(gigabytes: str, work: str, merge_table: str | None = None) -> None:
    import tokenmill

    tokenizer, trainer = training.recipe(training.JOB_2)
    settings = {"memory": "2GB", "output": f"{work}/tok", "spill_dir": f"{work}/spill", "json": True}
    settings["merge_table"] = merge_table
    tokenmill.train(lists_of_lines(float(gigabytes) * 1e9), tokenizer=tokenizer, trainer=trainer, **settings)


def main(gigabytes: object = GIGABYTES) -> None:
    with watch_disk(work := fresh("scale"), 10) as disk:
        run = measure([sys.executable, __file__, gigabytes, work], sample_seconds=1)
    summary = run.summary
    print(run.errors)
    print(f"       {summary['text_bytes'] / 1e9:.1f} GB of text with {summary['words']:,} distinct words: {run}")
    print(f"       disk {max(disk) / 1e9:.1f} GB at the peak, and {disk_bytes(work) / 1e9:.1f} GB kept")
    with Verdicts() as verdict:
        verdict(f"{summary['vocab_size']:,} tokens", summary["vocab_size"] == training.VOCAB_SIZE)
        verdict("trained on every word", summary["kept_words"] == summary["words"])
        verdict("under 2 GB", run.peak_bytes <= 2e9)


if __name__ == "__main__":
    (train if len(sys.argv) >= 3 else main)(*sys.argv[1:])
