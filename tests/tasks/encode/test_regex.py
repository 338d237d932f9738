"""Patterns as tables, with the reference's own regular expressions as the oracle."""

import random

import pytest
from random_tokenizers import compare_pattern, words_of
from tokenizers import Regex
from tokenizers import pre_tokenizers as p

from tokenmill.tasks.encode.regex.parse import UnsupportedPattern
from tokenmill.tasks.encode.regex.split_rules import Pattern


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_patterns_split_and_replace_as_in_the_reference(first):
    """`benchmarks/random_pieces.py` runs thousands of seeds."""
    outcomes = [outcome for seed in range(first, first + 50) if (outcome := compare_pattern(seed)) is not None]
    assert outcomes == [[]] * len(outcomes)
    assert len(outcomes) > 35


@pytest.mark.parametrize(
    "pattern",
    [
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s",
        r"a(?i)k|s",
        r"(?<name>a|ab)(k|bk)",
        r"[]a]+|[^]a]k",
        r"[[:upper:]]+|\x41|\x{4E2D}|\u00e9",
        r"a{|\{1}|{,}",
        r"\s+$",
    ],
)
def test_each_form_of_syntax(pattern):
    rng, split = random.Random(0), p.Split(Regex(pattern), "isolated")
    units = [*"abkKKsSſ'1 \n]{},中é", "{1}", "{,}", "'LL", " " * 150]
    texts = ["".join(rng.choices(units, k=40)) for _ in range(200)]
    assert words_of(split, texts) == [[word for word, _ in split.pre_tokenize_str(text)] for text in texts]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"\bword", r"'\b'"),
        (r"^a", "'^'"),
        (r"(?<=a)b", "'(?<='"),
        (r"(a)\1", r"'\1'"),
        (r"(?>a+)b", "'(?>a'"),
        (r"\d(?=\d{3})", "a look-ahead of more than one character"),
        (r"a*", "an empty match"),
        (r"(?:a+)+", "a repeat of a repeat"),
        (r"(?:ab)++", "a possessive repeat of a group"),
        (r"(?i:'st)", "'st' where case is ignored"),
        (r"(?i:\p{Ll})", r"'\p{Ll}' where case is ignored"),
        (r"a{1,1000}", "the count {1,1000}"),
        (r"[ab]*a[ab]{12}", "over 256 states"),
        (r"(?:(?:(?:a{50}b){50}c){50}d){50}", "over 256 states"),
        ("(" * 100 + "a" + ")" * 100, "groups that are nested over 20 deep"),
    ],
)
def test_a_pattern_of_another_kind_says_why(pattern, cause):
    with pytest.raises(UnsupportedPattern) as caught:
        Pattern("Regex", pattern).automaton()
    assert str(caught.value).startswith(cause)
