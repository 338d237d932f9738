"""The merge loop, with the stock trainer as the oracle, and a plain version for counts that it cannot hold."""

import json
import random
from collections import Counter
from itertools import pairwise

import pyarrow as pa
import pytest
from support import PROSE, slow
from tokenizers import Tokenizer, models, trainers

from tokenmill.tasks.vocab.bpe import build_alphabet, deduplicate_merges, merged_id_pairs
from tokenmill.tasks.vocab.compiled.cells import lay_out_words
from tokenmill.tasks.vocab.compiled.merge import train_merges
from tokenmill.tasks.vocab.select import count_histogram, select_words
from tokenmill.tasks.vocab.trainer_config import BpeRules
from tokenmill.tasks.vocab.word_files import SCHEMA


def ours(counts, rules, most_pairs=0):
    table = pa.table([[word.encode() for word in counts], list(counts.values())], schema=SCHEMA)
    histogram = count_histogram(False, table)
    alphabet = build_alphabet(rules, histogram.chars, histogram.char_counts, as_bytes=False)
    cells = lay_out_words([select_words(1, table)], table.nbytes, alphabet.ids, as_bytes=False)
    tokens, made = train_merges(cells, alphabet.tokens, rules, 1, lambda _: None, most_pairs)
    merges = merged_id_pairs(deduplicate_merges(made))
    return alphabet.tokens, tokens, [[tokens[left], tokens[right]] for left, right in merges]


def stock(counts, first_tokens, **options):
    tokenizer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(special_tokens=list(first_tokens), show_progress=False, **options)
    tokenizer.train_from_iterator(Counter(counts).elements(), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), model["merges"]


def plain(counts, most):
    """BPE, as slowly and as simply as it can be written."""
    ids = {char: number for number, char in enumerate(sorted(set().union(*counts)))}
    words, merges = {tuple(word): count for word, count in counts.items()}, []
    while len(merges) < most:
        pairs = Counter()
        for word, count in words.items():
            for pair in pairwise(word):
                pairs[pair] += count
        if not pairs:
            break
        left, right = min(pairs, key=lambda pair: (-pairs[pair], ids[pair[0]], ids[pair[1]]))
        ids[left + right] = len(ids)
        merges.append([left, right])
        words = {joined(word, left, right): count for word, count in words.items()}
    return merges


def joined(word, left, right):
    out = []
    for token in word:
        out.append(out.pop() + token if out[-1:] == [left] and token == right else token)
    return tuple(out)


def random_counts(rng, letters, most_count=6):
    words = ("".join(rng.choices(letters, k=rng.randint(1, 12))) for _ in range(rng.randint(1, 60)))
    return {word: rng.randint(1, most_count) for word in words}


def has_tie_at_the_limit(counts, options):
    weights = Counter("".join(Counter(counts).elements()))
    weights.update(dict.fromkeys(options.get("initial_alphabet", ()), 10**9))
    ranked, limit = sorted((min(weight, 10**9) for weight in weights.values()), reverse=True), options["limit_alphabet"]
    return 0 < limit < len(ranked) and ranked[limit - 1] == ranked[limit]


@pytest.mark.parametrize("seed", [0, 1, 2, *slow(*range(3, 10))])
def test_any_options_give_the_stock_result(seed):
    rng = random.Random(seed)
    for _ in range(100):
        counts = random_counts(rng, rng.choice(["ab", "abc", "aaab", "abcdé中😀", "ab#", "a#"]))
        choices = {
            "min_frequency": rng.randint(0, 8),
            "max_token_length": rng.randint(0, 7),
            "limit_alphabet": rng.randint(0, 5),
            "initial_alphabet": rng.sample("azé", 2),
            "continuing_subword_prefix": rng.choice(["##", "@"]),
            "end_of_word_suffix": "</w>",
        }
        options = {name: value for name, value in choices.items() if rng.random() < 0.3}
        if "limit_alphabet" in options and has_tie_at_the_limit(counts, options):
            del options["limit_alphabet"]  # the stock trainer would choose at random
        if "#" in "".join(counts) and options.get("continuing_subword_prefix") == "##":
            options["continuing_subword_prefix"] = "@"  # see the next test
        options["vocab_size"], specials = (
            rng.randint(1, 150),
            tuple(rng.sample(["<s>", "ab", "b", "aab"], rng.randint(0, 3))),
        )
        rules = BpeRules(
            first_tokens=specials, **options | {"initial_alphabet": "".join(options.get("initial_alphabet", ""))}
        )
        first, *result = ours(counts, rules, most_pairs=rng.choice([0, 0, 4, 12, 40]))
        if {"continuing_subword_prefix", "end_of_word_suffix"} & set(options):
            specials = first  # the stock trainer numbers characters with affixes at random
        assert tuple(result) == stock(counts, specials, **options), (counts, options)


def test_a_token_that_is_spelled_in_two_ways_keeps_its_id_and_its_pairs_merge_again():
    counts = {"xab": 9, "##ab": 3, "##a": 4, "##": 2}
    first, tokens, merges = ours(counts, BpeRules(100, (), continuing_subword_prefix="##"))
    assert ["##", "##a"] in merges
    assert (tokens, merges) == stock(counts, first, vocab_size=100, continuing_subword_prefix="##")


@pytest.mark.parametrize("most_pairs", [0, 300])
def test_prose_gives_the_stock_result_however_few_pairs_are_held(most_pairs):
    counts = Counter(" ".join(PROSE).split())
    assert ours(counts, BpeRules(5000, ()), most_pairs)[1:] == stock(counts, (), vocab_size=5000)


def test_counts_beyond_32_bits():
    assert ours({"ab": 3 * 10**9, "cd": 10**9, "ef": 5 * 10**9}, BpeRules(9, ()))[2] == [
        ["e", "f"],
        ["a", "b"],
        ["c", "d"],
    ]
    rng = random.Random(0)
    for _ in range(20):
        counts = random_counts(rng, "abc", most_count=2**50)
        assert ours(counts, BpeRules(43, ()))[2] == plain(counts, 43 - len(set().union(*counts)))
