"""The compiled engine, with the reference as the oracle."""

import random

import numpy as np
import orjson
import pyarrow as pa
import pytest
from families import TRAINED, family
from support import (
    ALBERT,
    BERT,
    CASED_BERT,
    GPT2,
    MINILM,
    PROSE,
    ROBERTA,
    SMOL,
    T5,
    XLMR,
    backend,
    id_lists,
    slow,
    tricky_texts,
)
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from tokenmill import TokenmillError
from tokenmill.tasks.common.arrays import string_buffers
from tokenmill.tasks.encode.compiled import engine
from tokenmill.tasks.encode.compiled.recipe import UnsupportedTokenizerError, plan_encoding_stages
from tokenmill.tasks.encode.compiled.stages import TextToWordStages
from tokenmill.tasks.encode.config import bytes_to_byte_level
from tokenmill.tasks.encode.encoder import TextEncoder
from tokenmill.tasks.encode.unicode import iterate_all_chars

COVERED = [GPT2, SMOL, BERT, XLMR, *TRAINED, *slow(ROBERTA, CASED_BERT, MINILM, T5, ALBERT)]


def assert_same_ids(reference, texts, split_special=False):
    encoder = TextEncoder(reference.to_str().encode(), "compiled", split_special=split_special)
    reference.encode_special_tokens = split_special
    for text in texts[:: max(len(texts) // 20, 1)]:
        encoder._check_against_reference(np.frombuffer(text[:200].encode(), np.uint8))  # against the lean reference
    ours = id_lists(encoder.encode(pa.array(texts, pa.string())).tokens)
    for text, ids, theirs in zip(
        texts, ours, reference.encode_batch_fast(texts, add_special_tokens=False), strict=True
    ):
        assert ids == theirs.ids, ascii(text[:300])


@pytest.mark.parametrize("split_special", [False, *slow(True)])
@pytest.mark.parametrize("name", COVERED)
def test_tricky_texts_get_the_reference_ids(name, split_special):
    assert_same_ids(family(name), tricky_texts(name, 4000), split_special)


@pytest.mark.parametrize("name", COVERED)
def test_prose_and_characters_that_tables_disagree_on(name):
    hard = ["a\u07fd\u0323", "\u32ff", "\U0001fbf1", "\U000323b0", "\ua7ce", "\u1112\u1161\u11ab", "ΟΔΟΣ ΟΔΟΣ."]
    assert_same_ids(family(name), [*PROSE, *hard, *(f"a{text}1 {text}" for text in hard), "", " "])


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, BERT, T5, "o200k", "job 2"])
def test_every_assigned_plane_between_letters(name):
    runs = [run for run in iterate_all_chars() if run[0] < "\U00020000" or "\U000e0000" <= run[0] < "\U000e0800"]
    assert_same_ids(family(name), ["a".join(run[at : at + 32]) for run in runs for at in range(0, len(run), 32)])


@pytest.mark.parametrize("seed", [*range(6), *slow(*range(6, 18))])
def test_added_tokens_with_any_options(seed):
    rng = random.Random(seed)
    reference = family([GPT2, BERT, T5, "llama2", "mistral", "qwen"][seed % 6])
    spellings = rng.sample(["<a>", "<a>b", "a>", "Hello", "é", "中文", "x y", "zz", "[X]", "1", "\n\n"], 6)
    for spelling in spellings:
        options = {
            option: rng.random() < 0.4 for option in ("lstrip", "rstrip", "normalized", "special", "single_word")
        }
        options["lstrip"] &= not spelling.isspace()
        reference.add_tokens([AddedToken(spelling, **options)])
    texts = tricky_texts(seed, 600, extra=[*spellings, "hello", "E\u0301"] * 6)
    assert_same_ids(reference, texts, split_special=seed % 5 == 0)


def test_a_prefix_space_starts_each_stretch_between_added_tokens():
    reference = backend(ROBERTA)
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    assert_same_ids(reference, tricky_texts(1, 2000))


def test_a_bpe_that_normalizes_and_lacks_some_bytes():
    reference = Tokenizer(models.BPE())
    reference.normalizer = normalizers.Sequence([normalizers.NFKD(), normalizers.Lowercase()])
    reference.pre_tokenizer = pre_tokenizers.ByteLevel()
    reference.train_from_iterator(PROSE + tricky_texts(0, 20), trainers.BpeTrainer(vocab_size=900, show_progress=False))
    assert_same_ids(reference, [*tricky_texts(2, 2000), "\ufdfa" * 500])


@pytest.mark.parametrize("name", [GPT2, "llama3", "qwen"])
def test_ordinary_text_across_the_borders_of_vectors(name):
    rng, parts = random.Random(0), [*"ab é中１.,(—" + " " * 6, "  ", "\t", "word", "слово", "😀"]
    texts = ["".join(rng.choices(parts + [*"\n'1\xa0"] * (n % 2), k=rng.randint(0, 150))) for n in range(3000)]
    assert_same_ids(family(name), texts)
    assert_same_words(family(name), texts)


@pytest.mark.parametrize("name", ["llama3", "qwen", "o200k", "digits", "deepseek", "bloom", "falcon"])
def test_words_are_the_references_even_where_no_merge_would_show_it(name):
    assert_same_words(family(name), tricky_texts(name, 4000))


def assert_same_words(reference, texts):
    config = orjson.loads(reference.to_str()) | {"added_tokens": [], "normalizer": None}
    text, starts, ends, _ = TextToWordStages(config, plan_encoding_stages(config)).words(
        *string_buffers(pa.array(texts))
    )
    ours = [
        bytes_to_byte_level(text[start:end].tobytes()) for start, end in zip(starts, ends, strict=True) if start >= 0
    ]
    assert ours == [word for text in texts for word, _ in reference.pre_tokenizer.pre_tokenize_str(text)]


def test_the_neighbours_of_a_dropped_character_merge_across_it():
    reference = Tokenizer(models.BPE({"a": 0, "▁": 1, "a▁": 2, "b": 3}, [("a", "▁")]))
    reference.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    assert_same_ids(reference, ["a? b", "a b", "b? a"])


def test_long_words_merge_as_short_ones_do():
    rng = random.Random(0)
    alphabets = ["ab", "ACGT", "etaoinshr", "=-", "中文日本", " ", "\n "]
    texts = ["".join(rng.choices(letters, k=size)) for letters in alphabets for size in (60, 61, 62, 63, 300, 20_000)]
    assert_same_ids(backend(GPT2), texts)
    assert_same_ids(backend(BERT), [*texts, "a" * 100, "a" * 101, "я" * 100, "я" * 101])


def test_words_that_differ_only_late_are_told_apart():
    texts = ["q" * size + last + "q" * rest for size in range(30) for last in "ab" for rest in (0, 3, 300)]
    assert_same_ids(backend(GPT2), [*texts, "\0", "\0\0", "\0" * 13, "\0" * 256, "\0" * 257])


@pytest.mark.parametrize("name", [GPT2, BERT])
def test_a_full_cache_starts_over(name, monkeypatch):
    monkeypatch.setattr(engine, "LARGE_CACHE", (64, 1000))
    reference = family(name)
    encoder = TextEncoder(reference.to_str().encode(), "compiled")
    for text in tricky_texts(3, 500):
        assert encoder.encode(pa.array([text])).tokens.ids.tolist() == reference.encode(text, None, False, False).ids


def test_a_disagreement_with_the_reference_fails_the_run(monkeypatch):
    encode = engine.CompiledEngine.encode
    monkeypatch.setattr(
        engine.CompiledEngine, "encode", lambda *args: (t := encode(*args))._replace(ids=np.flip(t.ids))
    )
    with pytest.raises(TokenmillError, match='engine="reference"'):
        TextEncoder(backend(GPT2).to_str().encode(), "compiled").encode(pa.array(PROSE[:3]))


@pytest.mark.parametrize(
    ("name", "change", "gap"),
    [
        (T5, lambda config: config["model"].update(unk_id=None), "Unigram"),
        (GPT2, lambda config: config["model"].update(continuing_subword_prefix="##"), "continuing_subword_prefix"),
        (
            GPT2,
            lambda config: config.update(normalizer={"type": "Replace", "pattern": {"Regex": "a*"}, "content": ""}),
            "an empty match",
        ),
        ("llama3", lambda config: config["pre_tokenizer"]["pretokenizers"][0]["pattern"].update(Regex="^."), "'\\^'"),
        ("mistral", lambda config: config.update(normalizer={"type": "NFC"}), "first word"),
    ],
)
def test_a_near_miss_is_left_to_the_reference(name, change, gap):
    config = orjson.loads(family(name).to_str())
    change(config)
    with pytest.raises(UnsupportedTokenizerError, match=gap):
        plan_encoding_stages(config)
