"""The words that are counted, with those that the stock trainer sees as the oracle."""

import json
import random
from collections import Counter
from itertools import product

import numpy as np
import pyarrow as pa
import pytest
from families import TRAINED, family
from support import BERT, GPT2, PROSE, tricky_texts
from tokenizers import Tokenizer, trainers

from tokenmill.tasks.common.arrays import string_buffers
from tokenmill.tasks.encode.config import bytes_to_byte_level
from tokenmill.tasks.encode.encoder import GROUP_BYTES
from tokenmill.tasks.encode.reference import EMPTY_MODEL
from tokenmill.tasks.vocab.compiled.splitter import WordSplitter
from tokenmill.tasks.vocab.compiled.word_counts import WordCounts
from tokenmill.tasks.vocab.trainer_config import words_are_bytes
from tokenmill.tasks.vocab.word_files import LONGEST_WORD_BYTES

pytestmark = pytest.mark.slow

ENGINES = ["compiled", "reference"]


def splitting_of(name):
    config = json.loads(family(name).to_str())
    added = [token | {"id": number} for number, token in enumerate(config["added_tokens"])]
    return {"model": EMPTY_MODEL, "added_tokens": added} | {key: config[key] for key in ("normalizer", "pre_tokenizer")}


def counted(splitting, engine, texts, weights=None):
    splitter, table = WordSplitter(splitting, engine), WordCounts(500_000, 10**7)
    for words in splitter.split_words(*string_buffers(pa.array(texts)), np.array(weights or [1] * len(texts))):
        table.add(*words)
    for words in splitter.flush():
        table.add(*words)
    spell = bytes_to_byte_level if words_are_bytes(splitting) else bytes.decode
    return {spell(row["word"]): row["count"] for row in table.as_batch().to_pylist()}, splitter.cut_words


def stock_words(splitting, texts):
    trainer = trainers.BpeTrainer(vocab_size=1, show_progress=False)
    Tokenizer.from_str(
        json.dumps(splitting | {"model": {"type": "BPE", "vocab": {}, "merges": []}})
    ).train_from_iterator(texts, trainer)
    return json.loads(trainer.__getstate__())["BpeTrainer"]["words"]


# Falcon splits within characters, so its words are counted by the reference alone.
CASES = [case for case in product([GPT2, BERT, *TRAINED], ENGINES) if case != ("falcon", "compiled")]


@pytest.mark.parametrize(("name", "engine"), CASES)
def test_weighted_texts_give_the_stock_trainers_words(name, engine):
    texts, splitting = tricky_texts(name, 1000), splitting_of(name)
    weights = random.Random(0).choices(range(4), k=len(texts))
    repeated = [text for text, weight in zip(texts, weights, strict=True) for _ in range(weight)]
    assert counted(splitting, engine, texts, weights) == (stock_words(splitting, repeated), 0)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", [GPT2, BERT, "job 2", "llama3"])
def test_a_long_document_gives_the_words_of_the_whole(name, engine):
    texts, splitting = ["short", "\n\n".join(PROSE + tricky_texts(1, 4000))], splitting_of(name)
    assert counted(splitting, engine, texts) == (stock_words(splitting, texts), 0)


def test_pieces_that_overflow_their_table_give_the_same_words(monkeypatch):
    monkeypatch.setattr("tokenmill.tasks.vocab.compiled.splitter.TABLE_PIECES", 1)
    monkeypatch.setitem(GROUP_BYTES, "reference", 2000)
    texts, splitting = [*tricky_texts(2, 1000), "\n\n".join(PROSE)], splitting_of("job 2")
    assert counted(splitting, "compiled", texts) == (stock_words(splitting, texts), 0)


@pytest.mark.parametrize("engine", ENGINES)
def test_long_words_are_cut_between_characters_and_nothing_is_lost(engine):
    texts = ["a b", "中" * 20_000, "c", "é" * 400_000]
    words, cut = counted(splitting_of("wordpiece") | {"normalizer": None}, engine, texts, [1, 2, 1, 1])
    assert max(len(word.encode()) for word in words) <= LONGEST_WORD_BYTES
    assert Counter("".join(Counter(words).elements())) == {"a": 1, "b": 1, "c": 1, "中": 40_000, "é": 400_000}
    assert cut >= 3
