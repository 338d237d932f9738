"""A text encoded in pieces gets the ids that the reference gives the whole."""

import functools

import numpy as np
import orjson
import pyarrow as pa
import pytest
from random_tokenizers import compare_in_pieces
from support import BERT, GPT2, PROSE, ROBERTA, T5, XLMR, backend, id_lists, slow, tricky_texts
from tokenizers import AddedToken, Regex, Tokenizer, models, trainers
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p

from tokenmill.tasks.common.memory import OutOfMemory, TaskMemory
from tokenmill.tasks.encode.config import SPLIT_PATTERNS
from tokenmill.tasks.encode.cutter import LONGEST_STRETCH_BYTES, TextCutter
from tokenmill.tasks.encode.encoder import TextEncoder


def split_then_bytes(name):
    return p.Sequence([p.Split(Regex(SPLIT_PATTERNS[name]), "isolated"), p.ByteLevel(False, use_regex=False)])


RECIPES = {
    "llama3": (None, split_then_bytes("llama3")),
    "qwen": (n.NFC(), split_then_bytes("qwen")),
    "o200k": (None, split_then_bytes("o200k")),
    "llama2": (n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")]), None),
    "mistral": (None, p.Metaspace(prepend_scheme="first", split=False)),
    "metaspace": (n.Sequence([n.Lowercase(), n.NFKC(), n.StripAccents()]), p.Sequence([p.Metaspace(), p.ByteLevel()])),
    "strip": (n.Sequence([n.Strip(), n.Replace(Regex(" {2,}"), " "), n.Replace("``", '"')]), p.Metaspace()),
    "digits": (None, p.Sequence([p.Digits(True), p.Punctuation("contiguous"), p.ByteLevel(add_prefix_space=True)])),
    "whitespace": (n.NFKC(), p.Whitespace()),
    "bare": (None, None),
}


@functools.cache
def tokenizer_of(name):
    if name not in RECIPES:
        return backend(name)
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = RECIPES[name]
    # Trained on the very fragments, so that many of its tokens would span a careless cut.
    trainer = trainers.BpeTrainer(vocab_size=2500, special_tokens=["<unk>", "<s>"], show_progress=False)
    tokenizer.train_from_iterator(tricky_texts("training", 1500), trainer)
    tokenizer.add_tokens([AddedToken("<mask>", lstrip=True, rstrip=True), "o W", AddedToken("the", single_word=True)])
    return tokenizer


def assert_pieces_change_nothing(name, texts, sizes, engine="reference"):
    reference = tokenizer_of(name)
    whole = [encoding.ids for encoding in reference.encode_batch_fast(texts, add_special_tokens=False)]
    encoder = TextEncoder(reference.to_str().encode(), engine)
    for size in sizes:
        encoder._cutter.piece_bytes = encoder._group_bytes = size
        for text, ids, wanted in zip(texts, id_lists(encoder.encode(pa.array(texts)).tokens), whole, strict=True):
            assert ids == wanted, (size, ascii(text[:500]))


def cuts_of(name, text, size):
    tokenizer = tokenizer_of(name)
    return TextCutter(orjson.loads(tokenizer.to_str()), tokenizer, size).find_cuts(memoryview(text.encode()))


@pytest.mark.parametrize("name", [GPT2, ROBERTA, BERT, T5, *slow(XLMR), *RECIPES])
def test_tricky_texts_in_pieces(name):
    texts = tricky_texts(name, 100, longest=120, extra=["o W", "hello World"])
    assert sum(len(cuts_of(name, text, 4)) for text in texts[:5]) > 10
    assert_pieces_change_nothing(name, texts, [1, 4, 23])


@pytest.mark.parametrize(
    ("name", "engine"),
    [(GPT2, "compiled"), (BERT, "compiled"), (GPT2, "reference"), (T5, "reference"), ("metaspace", "reference")],
)
def test_runs_of_whitespace_in_pieces_of_many_sizes(name, engine):
    assert_pieces_change_nothing(name, ["ab\n\n\n  cd" * 60, PROSE[0]], range(16, 65, 3), engine)


@pytest.mark.parametrize("name", [GPT2, BERT, "llama3", *slow(XLMR)])
@pytest.mark.parametrize("unit", ["some words ", "一行中文，没有空格。\n", "word\n", "12 34 "])
def test_ordinary_text_has_cuts(name, unit):
    assert len(cuts_of(name, unit * 1000, 200)) >= len((unit * 1000).encode()) // 250


@pytest.mark.parametrize("engine", ["compiled", "reference"])
def test_a_prefix_space_after_a_split_is_kept_at_every_cut(engine):
    reference, text = backend(GPT2), "文……" * 60_000
    split = p.Split(Regex(SPLIT_PATTERNS["llama3"]), "isolated")
    reference.pre_tokenizer = p.Sequence([split, p.ByteLevel(add_prefix_space=True)])
    encoder = TextEncoder(reference.to_str().encode(), engine)
    assert len(encoder._cutter.find_cuts(memoryview(text.encode()))) == 8
    assert np.array_equal(encoder.encode(pa.array([text])).tokens.ids, reference.encode_batch_fast([text])[0].ids)


@pytest.mark.parametrize("seed", [8, 19, 38, 88, 124, 1243, 1427, 1773])
def test_a_random_tokenizer_in_pieces_of_16_bytes(seed):
    """`benchmarks/random_pieces.py` runs thousands of seeds. These ones have found faults."""
    assert compare_in_pieces(seed).differences == []


def test_a_step_that_can_see_far_forbids_every_cut():
    tokenizer = backend(GPT2)
    tokenizer.normalizer = n.Replace(Regex(r"\(.*\)"), "")
    assert TextCutter(orjson.loads(tokenizer.to_str()), tokenizer, 16).find_cuts(memoryview(b"(a b c) " * 50)) == []


@pytest.mark.parametrize("engine", ["compiled", "reference"])
def test_a_word_of_50_mb_is_refused_and_its_neighbours_are_not(engine):
    encoder = TextEncoder(backend(GPT2).to_str().encode(), engine)
    tokens, refused = encoder.encode(pa.array(["a", "x" * 50_000_000, "b"]))
    assert (id_lists(tokens), list(refused)) == ([[64], [], [65]], [1])


def test_a_long_stretch_under_the_limit_asks_for_room():
    encoder = TextEncoder(backend(GPT2).to_str().encode(), "reference")
    with pytest.raises(OutOfMemory, match="no safe cut"):
        encoder.encode(pa.array(["x" * (LONGEST_STRETCH_BYTES // 2)]), memory=TaskMemory(300e6))
