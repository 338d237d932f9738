import orjson
import pyarrow as pa
import pytest
from families import family
from random_tokenizers import random_case, reference_ids
from support import BERT, GPT2, PROSE, ROBERTA, XLMR, backend, slow, tricky_texts
from tokenizers import Tokenizer, models, pre_tokenizers

from tokenmill import TokenmillError
from tokenmill.tasks.common.arrays import string_buffers
from tokenmill.tasks.encode.compiled.engine import CompiledEngine
from tokenmill.tasks.encode.compiled.recipe import choose_engine, plan_encoding_stages
from tokenmill.tasks.encode.encoder import TextAligner
from tokenmill.tasks.encode.protocol import START, UNSURE, WORD

SCRIPTS = "Ünïcödé ﬁne हिन्दी भाषा ภาษาไทยน้ำ 中文。한국어 مَرْحَبًا e\u0301"


def check(tokenizer, texts, engine, piece_bytes=None):
    aligner = TextAligner(tokenizer.to_str().encode(), engine, split_special=tokenizer.encode_special_tokens)
    if piece_bytes:
        aligner._cutter.piece_bytes = aligner._group_bytes = piece_bytes
    aligned, refused = aligner.align(array := pa.array(texts, pa.string()))
    offsets, bounds = aligner.trim_offsets(array, aligned), aligned.tokens.offsets
    assert not refused
    for text, start, end in zip(texts, bounds, bounds[1:], strict=False):
        expected = tokenizer.encode(text, add_special_tokens=False)
        assert aligned.tokens.ids[start:end].tolist() == expected.ids, ascii(text)
        assert list(map(tuple, offsets[start:end].tolist())) == expected.offsets, ascii(text)
        assert aligned.alignment[start:end, WORD].tolist() == expected.word_ids, ascii(text)


@pytest.mark.parametrize(
    ("name", "engine"), [*((name, "compiled") for name in (GPT2, BERT, XLMR, ROBERTA)), (ROBERTA, "reference")]
)
def test_offsets_and_words_are_the_references(name, engine):
    check(backend(name), [*tricky_texts(0, 500, extra=[" <mask>", "[SEP]"]), SCRIPTS, *PROSE[:3]], engine)


@pytest.mark.parametrize("name", [GPT2, BERT, "llama2"])
def test_a_long_text_is_aligned_in_pieces(name):
    check(family(name), [f"{SCRIPTS} {PROSE[0]}" * 3], "compiled", piece_bytes=64)


@pytest.mark.parametrize("seed", [*range(8), *slow(*range(8, 60))])
def test_random_tokenizers(seed):
    tokenizer, texts = random_case(seed)
    engine, _ = choose_engine(lambda: plan_encoding_stages(orjson.loads(tokenizer.to_str())), "auto")
    check(tokenizer, [text for text in texts if reference_ids(tokenizer, text) is not None], engine)


def test_words_are_counted_across_a_cut_after_a_character_that_has_no_token():
    tokenizer = Tokenizer(models.BPE({"Ġ": 0, "a": 1, "/": 2}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    check(tokenizer, ["aaa/1/a " * 20], "reference", piece_bytes=5)


@pytest.mark.parametrize("name", [GPT2, BERT, XLMR, "llama2", "gemma", "falcon", "clip", "deepseek"])
def test_ordinary_text_is_not_left_to_the_reference(name):
    engine = CompiledEngine(orjson.loads(family(name).to_str()), is_aligned=True)
    assert UNSURE not in engine.align(*string_buffers(pa.array([SCRIPTS, PROSE[0]]))).alignment[:, START]


def test_a_disagreement_with_the_reference_fails_the_run(monkeypatch):
    align = CompiledEngine.align
    monkeypatch.setattr(
        CompiledEngine, "align", lambda *args: (one := align(*args))._replace(alignment=one.alignment + 1)
    )
    with pytest.raises(TokenmillError, match='engine="reference"'):
        TextAligner(backend(GPT2).to_str().encode(), "compiled").align(pa.array(PROSE[:1]))
