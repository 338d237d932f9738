"""Unigram training. The stock trainer's result is not repeatable, so ours is held to its compression."""

import json
import math
import random
from collections import Counter

import numpy as np
import pytest
from support import PROSE, T5
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

import tokenmill
from tokenmill import InputError
from tokenmill.flows.training import unigram as flow
from tokenmill.tasks.encode.compiled.spans import spans_from_bytes
from tokenmill.tasks.vocab.compiled.lattice import add_expected_counts, build_lattice
from tokenmill.tasks.vocab.unigram import Pieces

LINES = [line for text in PROSE[:40] for line in text.splitlines() if line.strip()]


@pytest.fixture
def train(client, out):
    return lambda **settings: tokenmill.train(
        {"text": LINES}, **{"output": out, "client": client, "quiet": True} | settings
    )


def spellings(word, pieces):
    if not word:
        yield ()
    for piece in filter(word.startswith, pieces):
        yield from ((piece, *rest) for rest in spellings(word[len(piece) :], pieces))


@pytest.mark.parametrize("seed", range(5))
def test_expected_counts_are_those_of_listing_every_path(seed):
    rng = random.Random(seed)
    texts = list(dict.fromkeys(["a", "é", *("".join(rng.choices("aé", k=rng.randint(2, 4))) for _ in range(8))]))
    pieces = Pieces([text.encode() for text in texts], np.array([rng.uniform(1, 99) for _ in texts]), 2)
    chances, wanted = dict(zip(texts, np.exp(pieces.scores()), strict=True)), Counter()
    words = {"".join(rng.choices("aé", k=rng.randint(1, 9))): rng.randint(1, 5) for _ in range(10)}
    for word, count in words.items():
        paths = {path: math.prod(map(chances.get, path)) for path in spellings(word, texts)}
        for path, chance in paths.items():
            for piece in path:
                wanted[piece] += count * chance / sum(paths.values())
    spans, found = spans_from_bytes([word.encode() for word in words]), np.zeros(len(texts))
    add_expected_counts(build_lattice(pieces.spellings, pieces.scores()), spans, np.array(list(words.values())), found)
    assert found.tolist() == pytest.approx([wanted[text] for text in texts], abs=0.005)


def test_a_trainer_gives_no_more_tokens_than_the_stock_one_on_other_text(train):
    def recipe():
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        options = {"special_tokens": ["<s>"], "unk_token": "<unk>", "max_piece_length": 8, "shrinking_factor": 0.5}
        return {
            "tokenizer": tokenizer,
            "trainer": trainers.UnigramTrainer(vocab_size=700, show_progress=False, **options),
        }

    ours, (stock, trainer) = train(**recipe()), recipe().values()
    stock.train_from_iterator(LINES, trainer)
    assert [ours.id_to_token(number) for number in (0, 1)] == [stock.id_to_token(number) for number in (0, 1)]
    assert (ours.get_vocab_size(), max(map(len, ours.get_vocab()))) == (700, 8)
    held_out = " ".join(" ".join(PROSE[40:]).split())
    assert len(ours.encode(held_out)) <= len(stock.encode(held_out))


def test_the_preset_loads_and_is_the_same_bytes_after_a_stop_in_other_partitions(train, out, tmp_path, monkeypatch):
    settings, once, calls = {"preset": "unigram", "vocab_size": 400}, flow._run_once, []
    train(**settings)
    loaded = AutoTokenizer.from_pretrained(out)
    assert loaded.decode(loaded("the  ﬁrst\nline")["input_ids"]) == "the first line</s>"
    assert (loaded.unk_token_id, loaded.pad_token_id, loaded.eos_token_id) == (0, 1, 2)

    def stopping(context, stage, task):
        calls.append(stage)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return once(context, stage, task)

    monkeypatch.setattr(flow, "_run_once", stopping)
    monkeypatch.setattr("tokenmill.flows.training.words.RANGE_BYTES", 100_000)  # so that there are several word files
    settings |= {"output": tmp_path / "other", "partition_size": "30KB"}
    with pytest.raises(KeyboardInterrupt):
        train(**settings)
    train(**settings)
    assert calls.count("Seeding") == 1
    assert (tmp_path / "other/tokenizer.json").read_bytes() == (out / "tokenizer.json").read_bytes()


@pytest.mark.slow
def test_like_t5_keeps_its_steps_and_special_tokens(train):
    tokenizer = train(like=T5, vocab_size=600)
    model = json.loads(tokenizer.to_str())["model"]
    assert (model["vocab"][model["unk_id"]][0], tokenizer.encode("the").tokens) == ("<unk>", ["▁the", "</s>"])


def test_an_option_of_bpe_is_refused(train):
    with pytest.raises(InputError, match="does not apply to a Unigram model"):
        train(preset="unigram", vocab_size=400, min_frequency=2)
