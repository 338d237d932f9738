"""`--extend` and `compare`, with `tokenizers` as the oracle."""

import json
import random

import pytest
from families import family
from support import BERT, GPT2, PROSE, backend, cli, flat, hub
from transformers import AutoTokenizer

import tokenmill
from tokenmill import InputError

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RNG = random.Random(0)
WORDS = ["".join(RNG.choices("абвгдежз中文字", k=RNG.randint(2, 7))) for _ in range(150)]
TEXTS = [" ".join(RNG.choices(WORDS, k=12)) for _ in range(400)]


@pytest.fixture
def extend(client, out):
    settings = {"output": out, "client": client, "quiet": True}
    return lambda base, **more: tokenmill.train({"text": TEXTS[:300]}, extend=base, **settings | more)


def count(tokenizer, texts):
    return sum(len(encoding) for encoding in tokenizer.encode_batch(texts))


def test_old_ids_and_the_chat_template_stay_and_each_new_token_is_reached(extend, out):
    old, new = hub(SMOL), extend(SMOL, add_tokens=200)
    loaded, chat = AutoTokenizer.from_pretrained(out), [{"role": "user", "content": PROSE[0]}]
    assert loaded.get_vocab().items() >= old.get_vocab().items()
    assert (len(loaded), loaded.special_tokens_map) == (len(old) + 200, old.special_tokens_map)
    assert loaded.extra_special_tokens == old.extra_special_tokens != []
    assert loaded.apply_chat_template(chat) == old.apply_chat_template(chat)
    assert count(new, TEXTS[300:]) < count(old.backend_tokenizer, TEXTS[300:]) / 2
    assert "200 are new" in cli("status", out, check=True).stdout
    entries = json.loads((out / "new_tokens.json").read_text())
    assert [entry["id"] for entry in entries] == list(range(len(old), len(loaded)))
    for entry in entries:
        assert [token.id for token in new.model.tokenize(entry["token"])] == [entry["id"]]
        assert [token.id for token in old.backend_tokenizer.model.tokenize(entry["token"])] == entry["old_ids"]


@pytest.mark.parametrize("name", ["llama2", "llama3"])
def test_characters_and_added_tokens_survive_in_any_table(extend, out, tmp_path, name):
    old = family(name)
    old.add_special_tokens(["<|late|>"])
    new = extend(old, add_tokens=60)
    assert new.get_vocab().items() >= old.get_vocab().items()
    old_ids = {entry["id"]: entry["old_ids"] for entry in json.loads((out / "new_tokens.json").read_text())}
    assert flat(old_ids.get(number, [number]) for number in new.encode(TEXTS[-1]).ids) == old.encode(TEXTS[-1]).ids
    assert not any("<0x" in entry["token"] for entry in json.loads((out / "new_tokens.json").read_text()))
    assert count(new, TEXTS[300:]) < count(old, TEXTS[300:])
    assert extend(old, add_tokens=60, merge_table=900, output=tmp_path / "small").to_str() == new.to_str()


def test_added_tokens_teach_nothing_the_padding_side_stays_and_the_base_is_never_replaced(client, extend, out):
    old = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    texts = {"text": [f"<|im_start|>{text}<|im_end|>" for text in TEXTS]}
    tokenmill.train(texts, extend=old, add_tokens=30, output=out, client=client, quiet=True)
    assert not any("|" in entry["token"] for entry in json.loads((out / "new_tokens.json").read_text()))
    assert AutoTokenizer.from_pretrained(out).padding_side == "left"
    with pytest.raises(InputError, match="would replace"):
        extend(out, add_tokens=5, overwrite=True)


@pytest.mark.parametrize(
    ("base", "settings", "message"),
    [
        (BERT, {"add_tokens": 5}, "needs a trained BPE, and this tokenizer is a WordPiece"),
        (GPT2, {}, "needs .*add.tokens"),
        (GPT2, {"add_tokens": 5, "vocab_size": 60_000}, "does not apply to .*extend"),
        (None, {"add_tokens": 5, "vocab_size": 300}, "needs .*extend"),
    ],
)
def test_a_wrong_recipe_is_refused(extend, base, settings, message):
    with pytest.raises(InputError, match=message):
        extend(base and backend(base), **settings)


def test_compare_counts_what_the_reference_gives():
    inputs = {"english": {"text": PROSE[:5]}, "other": {"text": [*TEXTS, "🯱 " * 500]}}
    with pytest.warns(UserWarning, match="bert loses text of other"):
        rows = tokenmill.compare(inputs, tokenizer={"gpt2": backend(GPT2), "bert": backend(BERT)}, quiet=True)
    assert [(row["input"], row["tokenizer"]) for row in rows] == [(i, t) for i in inputs for t in ("gpt2", "bert")]
    for row, name in zip(rows, [GPT2, BERT] * 2, strict=True):
        texts, reference = inputs[row["input"]]["text"], backend(name)
        ids = [number for text in texts for number in reference.encode(text, add_special_tokens=False).ids]
        stand_ins = [number for number in ids if reference.id_to_token(number) == "[UNK]"]
        assert row["unknown_share"] == len(stand_ins) / len(ids)
        stand_ins += [n for n in ids if len(reference.id_to_token(n)) == 1 and reference.decode([n]) == "\ufffd"]
        assert row["bytes_per_token"] == sum(len(text.encode()) for text in texts) / len(ids)
        assert row["tokens_per_word"] == len(ids) / sum(len(text.encode().split()) for text in texts)
        assert row["fallback_share"] == len(stand_ins) / len(ids)
        assert row["vocab_share"] == len(set(ids)) / reference.get_vocab_size()


def test_the_command_prints_a_table_with_bars_from_a_cluster(tmp_path):
    (path := tmp_path / "in.txt").write_text("Hello world\nunread\n")
    shown = cli("compare", path, "--tokenizer", GPT2, "--limit", 1, "--workers", 1, check=True).stdout.splitlines()
    assert shown[0] == str(path)
    assert shown[2].split() == [GPT2, "5.50", "█" * 20, "1.00", "0.0%", "0.0%", "0.0%"]
    (tmp_path / "tokenizer.json").touch()
    assert "Put --tokenizer before each" in cli("compare", path, "--tokenizer", GPT2, tmp_path).stderr
