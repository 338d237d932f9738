"""Texts on which a careless engine is quadratic. Eight times the size should take about eight times as long."""

import random
import time

from harness import Verdicts
from tokenizer_files import FAMILIES, tokenizer_file

import tokenmill

SMALL, FACTOR, SLACK = 500_000, 8, 2.5  # a heap adds a logarithm, and the larger text misses the processor's caches
ALPHABETS = {"one word": "etaoinshrdlu", "spaces": " ", "Chinese": [chr(point) for point in range(0x4E00, 0x5600)]}


def seconds(encoder: tokenmill.Encoder, letters: object, size: int) -> float:
    times = []
    for seed in range(3):  # each text is new to the cache
        text = "".join(random.Random(seed).choices(letters, k=size // len(letters[0].encode()) + seed))
        started = time.perf_counter()
        encoder.encode([text])
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    with Verdicts() as verdict:
        for family in FAMILIES:
            encoder = tokenmill.Encoder(tokenizer_file(family), engine="compiled")
            for name, letters in ALPHABETS.items():
                small, large = (seconds(encoder, letters, size) for size in (SMALL, SMALL * FACTOR))
                verdict(
                    f"{family}, {name}: {large:.2f} s for 4 MB, {large / small:.1f} times that for 0.5",
                    large <= FACTOR * SLACK * small,
                )


if __name__ == "__main__":
    main()
