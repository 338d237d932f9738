import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyarrow as pa
import pytest
from support import BERT, GPT2, PROSE, T5, backend, hub, tricky_texts, word_tokenizer
from tokenizers import ByteLevelBPETokenizer

from tokenmill import Encoder, InputError
from tokenmill.tasks.encode.compiled.normalize import Normalizer


@pytest.mark.parametrize("name", [GPT2, BERT, T5])
def test_the_ids_are_those_of_transformers(name):
    encoder, texts = Encoder(hub(name)), [*PROSE[:5], *tricky_texts(0, 200)]
    assert encoder.engine == "compiled"
    assert encoder.encode(texts).to_pylist() == hub(name)(texts)["input_ids"]
    plain = hub(name)(texts, add_special_tokens=False)["input_ids"]
    assert encoder.encode(texts, special_tokens=False).to_pylist() == plain
    assert pickle.loads(pickle.dumps(Encoder(hub(name), special_tokens=False))).encode(texts).to_pylist() == plain


TEXTS = ["w1 w2", None, "", "w3"]


@pytest.mark.parametrize(
    "texts",
    [
        TEXTS,
        iter(TEXTS),
        pd.Series(TEXTS),
        pa.array(["w9", *TEXTS])[1:],
        pa.array(TEXTS, pa.large_string()),
        pa.array(TEXTS, pa.string_view()),
        pa.array(TEXTS).dictionary_encode(),
        pa.chunked_array([TEXTS[:1], [], TEXTS[1:]], pa.string()),
    ],
)
def test_every_form_of_texts(texts):
    rows = Encoder(word_tokenizer("<s> $A")).encode(texts)
    assert (rows.type, rows.to_pylist()) == (pa.list_(pa.uint16()), [[1, 5, 6], [1], [1], [1, 7]])


def test_no_texts_and_wrong_ones():
    encoder = Encoder(word_tokenizer())
    assert encoder.encode([]).to_pylist() == []
    for texts, message in [
        ("w1", "one column"),
        (pd.DataFrame({"text": ["w1"]}), "one column"),
        (pa.array([b"ok", b"caf\xe9"]).view(pa.string()), "Text 1 is not valid UTF-8"),
        (["w1", 2], "Text 1"),
        (["", "", "\ud83e"], "Text 2"),
        (pa.array([1]), "int64"),
    ]:
        with pytest.raises(InputError, match=message):
            encoder.encode(texts)


@pytest.mark.parametrize("step", ["model", "normalizer"])
def test_an_interrupted_call_leaves_the_encoder_sound(step, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    encoder, texts = Encoder(backend(BERT)), tricky_texts(5, 50)
    with monkeypatch.context() as patch:
        patch.setattr(
            *(
                (encoder._encoder._engine._cache, "_model")
                if step == "model"
                else (Normalizer, "_normalize_new_clusters")
            ),
            interrupt,
        )
        with pytest.raises(KeyboardInterrupt):
            encoder.encode(texts)
    assert encoder.encode(texts[::-1]).to_pylist() == hub(BERT)(texts[::-1])["input_ids"]


def test_added_tokens_that_normalize_alike_are_refused():
    tokenizer = backend(BERT)
    tokenizer.add_tokens(["Zorb", "ZORB"])
    with pytest.raises(InputError, match="'Zorb' and 'ZORB' normalize to the same text"):
        Encoder(tokenizer)


def test_threads_can_share_one():
    encoder, parts = Encoder(backend(GPT2)), [PROSE[start::8] for start in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert [rows.to_pylist() for rows in pool.map(encoder.encode, parts)] == [
            hub(GPT2)(part)["input_ids"] for part in parts
        ]


@pytest.mark.slow
def test_processes_that_start_together_compile_once(tmp_path):
    (tmp_path / "bpe.json").write_text('{"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}')
    code = (
        "import sys, tokenmill; tokenmill.Encoder(sys.argv[1]);"
        "from tokenmill.tasks.encode.compiled.bpe import _encode_bpe_words as f; print(len(f.stats.cache_misses))"
    )
    env = os.environ | {"TOKENMILL_CACHE": str(tmp_path / "cache")}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": env}
    words = [sys.executable, "-c", code, tmp_path / "bpe.json"]
    with subprocess.Popen(words, **options) as first, subprocess.Popen(words, **options) as second:
        outputs = [process.communicate() for process in (first, second)]
    assert sorted(int(misses) for misses, _ in outputs) == [0, 1]
    assert any(b"Compiling this kind of tokenizer" in errors for _, errors in outputs)
    assert subprocess.run(words, **options).stderr == b""


def test_it_takes_one_of_the_librarys_ready_made_tokenizers():
    tokenizer, texts = ByteLevelBPETokenizer(), ["hello there", "the other hello"]
    tokenizer.train_from_iterator(texts, vocab_size=270, min_frequency=1, show_progress=False)
    ids = Encoder(tokenizer, engine="reference").encode(texts).to_pylist()
    assert ids == [tokenizer.encode(text).ids for text in texts]
