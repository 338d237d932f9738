"""For each family, the compiled engine against the reference: every document, every code point, and random texts.

same_ids.py [FAMILY...]
"""

import random
import sys
from collections.abc import Iterator
from itertools import chain, islice

from harness import Verdicts, corpus, documents
from tokenizer_files import FAMILIES, hash_of, reference, reference_hashes, tokenizer_file

import tokenmill

CHARS = [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000]
# Alone; and between letters, between marks that could be reordered, and between spaces.
SETTINGS = ("{}", "a{0}b e\u0301{0}\u0323 {0} ")
RANDOM_TEXTS, BATCH = 150_000, 20_000


def random_texts(family: str) -> Iterator[str]:
    """The tests' hard fragments, among characters that are drawn from the blocks in use."""
    from support import tricky_texts

    rng = random.Random(family)
    for seed in range(RANDOM_TEXTS // 100):
        blocks = [rng.randrange(rng.choice([0x3400, 0x3400, 0x1F800])) for _ in range(3)]
        extra = [CHARS[block + rng.randrange(128)] for block in blocks for _ in range(rng.choice([1, 30, 200]))]
        yield from tricky_texts(f"{family} {seed}", 100, longest=rng.choice([4, 12, 40]), extra=extra)


def differing(encoder: tokenmill.Encoder, family: str, texts: Iterator[str]) -> list[str]:
    encode, found = reference(family).encode_batch_fast, []
    for batch in iter(lambda: list(islice(texts, BATCH)), []):
        both = zip(batch, encoder.encode(batch).to_pylist(), encode(batch, add_special_tokens=False), strict=True)
        found += (text for text, ours, theirs in both if ours != theirs.ids)
    return found


def main(families: list[str]) -> None:
    with Verdicts() as verdict:
        for family in families:
            encoder = tokenmill.Encoder(tokenizer_file(family), special_tokens=False, engine="compiled")
            for name in ("prose", "multilingual"):
                rows = zip(encoder.encode(documents(corpus(name))), reference_hashes(family, name), strict=True)
                wrong = [hash_of(row.values.to_numpy()) != wanted for row, wanted in rows]
                verdict(f"{family}: {sum(wrong)} of {len(wrong):,} documents of {name} differ", not any(wrong))
            points = chain.from_iterable(map(setting.format, CHARS) for setting in SETTINGS)
            for what, texts in (("code points", points), ("random texts", random_texts(family))):
                found = differing(encoder, family, texts)
                verdict(
                    f"{family}: {len(found)} {what} differ{f': {min(found, key=len)!a}' if found else ''}", not found
                )


if __name__ == "__main__":
    main(sys.argv[1:] or FAMILIES)
