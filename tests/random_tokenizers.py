"""Seeded random tokenizers, and a comparison of our ids in tiny pieces with the reference's for the whole text."""

import random
from typing import NamedTuple

import orjson
import pyarrow as pa
from families import PATTERNS
from random_patterns import random_pattern, random_texts
from support import FRAGMENTS, id_lists
from tokenizers import AddedToken, Regex, Tokenizer, models
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p

from tokenmill.tasks.common.arrays import string_buffers
from tokenmill.tasks.encode.compiled.recipe import (
    UnsupportedTokenizerError,
    choose_engine,
    plan_encoding_stages,
    plan_word_stages,
)
from tokenmill.tasks.encode.compiled.spans import END
from tokenmill.tasks.encode.compiled.stages import TextToWordStages
from tokenmill.tasks.encode.config import BYTE_TOKENS, SPLIT_PATTERNS
from tokenmill.tasks.encode.encoder import TextEncoder

PIECE_BYTES = 16
ANY_PATTERN_FROM = 2000  # the seed from which a Split may have any pattern and any behavior
SPELLINGS = [
    "<a>",
    "<a>b",
    "a>",
    "Hello",
    "é",
    "中文",
    "x y",
    "zz",
    "[X]",
    "1",
    "\n\n",
    "…",
    ".",
    " ,",
    "the",
    "\u200b",
]
UNITS = ["文……", "文", "中", "a", "b", " ", " ", ".", "..", ",", "/", "\n", "\n/", "。", "—", "’", "1", "'s", "▁"]
BEHAVIORS = ["isolated", "contiguous", "removed", "merged_with_previous", "merged_with_next"]

# The compiled engine probes all of Unicode for each distinct run of these, so there are few.
CHARWISE = [
    lambda: [n.NFC()],
    lambda: [n.NFD()],
    lambda: [n.Lowercase(), n.NFKC(), n.StripAccents()],
    lambda: [n.NFKD(), n.Lowercase()],
    lambda: [n.Nmt(), n.NFKD()],
    lambda: [n.BertNormalizer()],
    lambda: [n.Replace(" ", "▁")],
]


class Outcome(NamedTuple):
    engines: list[str]
    cuts: int
    differences: list[str]


def random_normalizer(rng):
    def edges():
        steps = [
            n.Strip(rng.random() < 0.7, rng.random() < 0.7),
            n.Prepend(rng.choice("▁▁ a")),
            n.Replace(Regex(" {2,}"), rng.choice(" ▁")),
            rng.choice([n.Replace("``", '"'), n.Replace(Regex(r"\s+"), " "), n.Replace("ab", "")]),
        ]
        return rng.choices(steps, [3, 3, 3, 1], k=rng.choice([0, 0, 0, 1, 2]))

    return n.Sequence([*edges(), *(rng.choice(CHARWISE)() if rng.random() < 0.6 else []), *edges()])


def random_pre_tokenizer(rng, has_any_pattern):
    def byte_level():
        return p.ByteLevel(add_prefix_space=rng.random() < 0.5, use_regex=rng.random() < 0.5)

    pattern = Regex(rng.choice(list(SPLIT_PATTERNS.values())))
    weights = {
        lambda: p.Split(pattern, *rng.choice([("isolated", False), ("removed", True)])): 8,
        lambda: p.Metaspace("▁", rng.choice(["always", "always", "first", "never"]), rng.random() < 0.7): 5,
        lambda: p.Digits(rng.random() < 0.5): 2,
        lambda: p.Punctuation(rng.choice(["isolated"] * 4 + BEHAVIORS)): 3,
        lambda: p.Split(" ", rng.choice(BEHAVIORS)): 1,
        lambda: p.CharDelimiterSplit(rng.choice(" .a")): 1,
        p.BertPreTokenizer: 1,
        p.Whitespace: 1,
        p.WhitespaceSplit: 1,
        byte_level: 1,
    }
    if has_any_pattern:
        sources = [source for sources in PATTERNS.values() for source in sources]
        other = Regex(rng.choice([rng.choice(sources), random_pattern(rng), random_pattern(rng, 2)]))
        weights[lambda: p.Split(other, rng.choice(BEHAVIORS), rng.random() < 0.3)] = 25
        weights[byte_level] = 4
    steps = [make() for make in rng.choices(list(weights), weights.values(), k=rng.choice([0, 1, 1, 1, 2, 2, 3]))]
    return p.Sequence(steps + [byte_level()] * (rng.random() < 0.5))


def random_model(rng, words):
    """Its tokens are random parts of these very words, so that many would span a careless cut."""
    letters = sorted(set("".join(words)))
    letters = rng.sample(letters, len(letters) - rng.choice([0, 0, len(letters) // 10]))
    known, merges = set(letters), {}
    for word in rng.choices(words, k=300) if words else ():
        part = word[rng.randrange(len(word)) :][: rng.randint(2, 5)]
        for end in range(1, len(part) if known.issuperset(part) else 0):
            merges.setdefault(part[: end + 1], (part[:end], part[end]))
    has_bytes = rng.random() < 0.2
    tokens = ["<unk>", *letters, *merges, *BYTE_TOKENS * has_bytes]
    kind = rng.choice(["BPE", "BPE", "BPE", "BPE", "Unigram", "WordPiece", "WordLevel"])
    if kind == "Unigram":
        return models.Unigram([(token, -rng.randint(1, 40) / 4) for token in tokens], 0, has_bytes)
    tokens += {"WordPiece": [f"##{token}" for token in tokens], "WordLevel": words[::2]}.get(kind, [])
    vocab = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    if kind != "BPE":
        return getattr(models, kind)(vocab, unk_token="<unk>")
    options = {"fuse_unk": rng.random() < 0.5, "ignore_merges": rng.random() < 0.2, "byte_fallback": has_bytes}
    unknown = {"unk_token": "<unk>"} if rng.random() < 0.8 else {}
    return models.BPE(vocab, list(merges.values()), **options, **unknown)


def random_case(seed):
    """A tokenizer and its texts."""
    rng, tokenizer = random.Random(seed), Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        random_normalizer(rng),
        random_pre_tokenizer(rng, seed >= ANY_PATTERN_FROM),
    )
    added = {}  # by normalized spelling, since tokenmill refuses two tokens with one
    for spelling in rng.sample(SPELLINGS, rng.choice([0, 1, 3])):
        options = {name: rng.random() < 0.3 for name in ("lstrip", "rstrip", "normalized", "special", "single_word")}
        added[tokenizer.normalizer.normalize_str(spelling)] = AddedToken(spelling, **options)
    is_vanishing = "" in added and added[""].normalized
    if is_vanishing:  # tokenmill refuses it beside other normalized tokens
        added = {spelling: token for spelling, token in added.items() if not (spelling and token.normalized)}
    units = [*UNITS, *(token.content for token in added.values())]
    alphabets = [[*FRAGMENTS, *units * 4], units, rng.sample(units, 5), rng.sample(units, 3)]
    texts = ["".join(rng.choices(alphabet, k=150)) for alphabet in alphabets for _ in range(3)]
    if is_vanishing:  # the reference then fails on all but ASCII
        texts = [text.encode("ascii", "ignore").decode() for text in texts]
    normalized = map(tokenizer.normalizer.normalize_str, texts)
    words = [word for text in normalized for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text) if word]
    tokenizer.model = random_model(rng, words)
    tokenizer.add_tokens(list(added.values()))
    tokenizer.encode_special_tokens = rng.random() < 0.2
    return tokenizer, texts


def unless_it_panics(function, *arguments):
    """None if the library panics, as it does on some combinations of steps, and when it backtracks for too long."""
    try:
        return function(*arguments)
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
    return None


def reference_ids(tokenizer, text):
    return unless_it_panics(lambda: tokenizer.encode(text, add_special_tokens=False).ids)


def compare_in_pieces(seed):
    """Encode a random case in tiny pieces, on each engine that covers it."""
    tokenizer, texts = random_case(seed)
    expected = {text: ids for text in texts if (ids := reference_ids(tokenizer, text)) is not None}
    saved = tokenizer.to_str().encode()
    engine, _ = choose_engine(lambda: plan_encoding_stages(orjson.loads(saved)), "auto")
    engines, differences = sorted({"reference", engine}), []
    for engine in engines:
        encoder = TextEncoder(saved, engine, split_special=tokenizer.encode_special_tokens)
        encoder._cutter.piece_bytes = encoder._group_bytes = PIECE_BYTES
        found = id_lists(encoder.encode(pa.array(list(expected), pa.string())).tokens)
        wrong = [text for text, ids in zip(expected, found, strict=True) if ids != expected[text]]
        differences += [f"seed {seed}, {engine} engine: {text!a}" for text in wrong[:1]]
    return Outcome(engines, len(encoder._cutter.find_cuts(memoryview(texts[3].encode()))), differences)


def words_of(pre_tokenizer, texts, normalizer=None):
    """The compiled engine's words for each text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    config, words = orjson.loads(tokenizer.to_str()), [[]]
    text, starts, ends, _ = TextToWordStages(config, plan_word_stages(config)).words(*string_buffers(pa.array(texts)))
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        if start == END:
            words.append([])
        else:
            words[-1].append(text[start:end].tobytes().decode())
    return words[:-1]


def compare_pattern(seed):
    """How a random pattern's words and replacements differ from the reference's. None if it is not compiled."""
    rng = random.Random(seed)
    pattern, texts, behavior = random_pattern(rng), random_texts(rng), rng.choice(BEHAVIORS)
    split = p.Split(Regex(pattern), behavior, rng.random() < 0.5)
    replace = n.Replace(Regex(pattern), rng.choice(["", "x", "▁▁"]))
    try:
        found = zip(words_of(split, texts), map("".join, words_of(None, texts, replace)), strict=True)
    except UnsupportedTokenizerError:
        return None

    def expected(text):
        return [word for word, _ in split.pre_tokenize_str(text)], replace.normalize_str(text)

    wrong = [
        text for text, ours in zip(texts, found, strict=True) if unless_it_panics(expected, text) not in (ours, None)
    ]
    return [f"seed {seed}, {pattern!a}, {behavior}: {text!a}" for text in sorted(wrong, key=len)[:1]]
