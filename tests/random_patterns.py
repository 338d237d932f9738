"""Seeded random patterns of the kind that tokenizers use, and texts that they match in many ways."""

SETS = [
    *("a", "b", "'", " ", "é", "中", r"\.", r"\n", ".", "[ab]", r"[^a\s]", r"\s", r"\S", r"\d", r"\w"),
    *(r"\p{L}", r"\p{N}", r"\p{Lu}", r"[\r\n]", r"[^\s\p{L}\p{N}]", r"[\p{L}&&[^\p{Han}]]", "(?i:s)", "(?i:[ak])"),
]
QUANTIFIERS = ["", "", "", "?", "*", "+", "+", "{1,3}", "{2}", "{2,}", "{,2}", "??", "*?", "+?", "{1,3}?"]
POSSESSIVE = ["?+", "*+", "++"]
UNITS = [*"aaabb'  \n\r.,!é中文AsSſkK1２²\t", "  ", "ab", "😀", "\u0301", "。"]


def random_pattern(rng, depth=0):
    def part():
        # A loop around a choice or another loop could take the reference exponential time.
        if depth < 2 and rng.random() < 0.12:
            return f"({random_pattern(rng, depth + 1)}){rng.choice(['', '?', '??'])}"
        if rng.random() < 0.1:
            return f"(?:{rng.choice(SETS)}{rng.choice(SETS)}){rng.choice(QUANTIFIERS)}"
        return rng.choice(SETS) + rng.choice(QUANTIFIERS + POSSESSIVE)

    def series():
        parts = [part() for _ in range(rng.randint(0, 2))]
        parts.insert(rng.randint(0, len(parts)), rng.choice(SETS) + rng.choice(["", "+"]))
        if rng.random() < 0.25:
            test = rng.choice([f"(?!{rng.choice(SETS)})", f"(?={rng.choice(SETS)})", "$", r"\z"])
            parts.insert(rng.randint(1, len(parts)), test)
        return "".join(parts)

    return "|".join(series() for _ in range(rng.randint(1, 2 if depth else 4)))


def random_texts(rng, count=30):
    """Those of few units have runs that are long enough to pass the matcher's checkpoints."""
    alphabets = [rng.sample(UNITS, rng.choice([1, 2, 4, len(UNITS)])) for _ in range(count)]
    return ["".join(rng.choices(units, k=rng.choice([3, 30, 150]))) for units in alphabets]
