"""The recipe of 200,261 tokens on 15 GB of small files under 2 GB, and what that projects for 115 GB under 16 GB.

Each copy of the real corpus has its letters permuted within their script, so the vocabulary never stops growing.
"""

import sys
import threading
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np
import training
from harness import DATA, Verdicts, disk_bytes, fresh, measure

SIZE, PROJECTED, FILE_BYTES = 15e9, 115e9, 2**20


def permutation(letters: list[str], seed: int) -> np.ndarray:
    rng, table, scripts = np.random.default_rng(seed), np.arange(0x110000, dtype=np.uint32), defaultdict(list)
    for letter in letters:
        scripts[unicodedata.name(letter, "?").split()[0], len(letter.encode())].append(letter)
    for script in scripts.values():
        for old, new in zip(script, rng.permutation(script), strict=True):
            table[ord(old)] = ord(new)
            if old.upper() != old and len(old.upper() + new.upper()) == 2:
                table[ord(old.upper())] = ord(new.upper())
    return table


def permuted_corpus() -> Path:
    if not (folder := DATA / "permuted").exists():
        with training.lines_file().open(encoding="utf-8", newline="\n") as file:
            texts = ["".join(lines) for lines in iter(lambda: file.readlines(FILE_BYTES), [])]
        letters = sorted(char for char in set().union(*texts) if unicodedata.category(char) in ("Ll", "Lo"))
        files, size, copy = [np.frombuffer(text.encode("utf-32-le"), np.uint32) for text in texts], 0, 0
        partial = fresh("permuted.partial")
        while size < SIZE:
            table, copy = permutation(letters, copy), copy + 1
            (partial / f"{copy:03d}").mkdir(parents=True)
            for number, points in enumerate(files):
                text = table[points].tobytes().decode("utf-32-le")
                size += (partial / f"{copy:03d}/{number:03d}.txt").write_bytes(text.encode())
        partial.rename(folder)
    return folder


def main() -> None:
    corpus, work, done, disk = permuted_corpus(), fresh("scale"), threading.Event(), [0]

    def watch_disk() -> None:
        while not done.wait(3):
            disk.append(disk_bytes(work))

    threading.Thread(target=watch_disk, daemon=True).start()
    ours = [sys.executable, training.__file__, "tokenmill", training.JOB_2, corpus, work / "tok", "2GB", work / "spill"]
    run = measure(ours, sample_seconds=0.25)
    done.set()
    summary, scale = run.summary, PROJECTED / run.summary["input_bytes"]
    print(run.errors)
    print(f"       {run}, disk {max(disk) / 1e9:.1f} GB at the peak and {disk_bytes(work) / 1e9:.1f} GB kept")
    print(f"       115 GB would take {run.seconds * scale / 60:.0f} min and {max(disk) * scale / 1e9:.0f} GB")
    with Verdicts() as verdict:
        verdict(f"{summary['vocab_size']:,} tokens", summary["vocab_size"] == training.VOCAB_SIZE)
        verdict("under 2 GB", run.peak_bytes <= 2e9)


if __name__ == "__main__":
    main()
