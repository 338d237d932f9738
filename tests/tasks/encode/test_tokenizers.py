"""Every way of naming a tokenizer, on real workers."""

import json
from dataclasses import replace

import pytest
from support import (
    BERT,
    EOS,
    GPT2,
    MINILM,
    PROSE,
    ROBERTA,
    T5,
    backend,
    hub,
    read_rows,
    tricky_texts,
    word_tokenizer,
)
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

import tokenmill
from tokenmill import InputError
from tokenmill.flows.commands import tokenize as planning
from tokenmill.tasks.encode.config import SPLIT_PATTERNS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The text spells")]


def ids_of(dataset):
    return [row["input_ids"] for row in read_rows(dataset)]


@pytest.mark.parametrize("name", [GPT2, T5, ROBERTA, BERT])
def test_a_hub_name_gives_the_ids_of_autotokenizer_and_is_saved_with_them(run, out, name):
    from transformers import AutoTokenizer

    texts = [*tricky_texts(name, 200), "\n".join(PROSE)]
    data = run({"text": texts}, tokenizer=name)
    assert ids_of(data) == hub(name)(texts)["input_ids"]
    assert (data.summary["engine"], data.summary["engine_reason"]) == ("compiled", None)

    assert name != GPT2 or tokenmill.Encoder(out).encode(texts).to_pylist() == ids_of(data)
    saved = AutoTokenizer.from_pretrained(out / ".tokenmill/tokenizer")
    assert dict(saved(texts[:-1])) == dict(hub(name)(texts[:-1]))
    assert (saved.pad_token, saved.eos_token) == (hub(name).pad_token, hub(name).eos_token)


def test_unigram_scores_reach_the_workers_to_the_last_bit(run):
    text = "-" * 16
    assert backend(T5).encode(text).ids != hub(T5)(text)["input_ids"], "the library's parser is now exact"
    assert ids_of(run({"text": [text]}, tokenizer=hub(T5))) == [hub(T5)(text)["input_ids"]]


def test_a_folder_a_file_and_both_kinds_of_object_are_one_tokenizer(run, tmp_path):
    hub(BERT).save_pretrained(tmp_path / "saved")
    forms = [tmp_path / "saved", str(tmp_path / "saved/tokenizer.json"), hub(BERT), backend(BERT)]
    for number, form in enumerate(forms):
        data = run({"text": PROSE[:3]}, tokenizer=form)
        assert ids_of(data) == hub(BERT)(PROSE[:3])["input_ids"]
        assert data.summary["partitions_reused"] == (number > 0)


def test_saved_truncation_and_padding_do_not_apply_and_stay_with_the_caller(run):
    tokenizer = Tokenizer.from_str(hub(MINILM).backend_tokenizer.to_str())
    tokenizer.enable_truncation(128)
    tokenizer.enable_padding(length=128)
    before, texts = tokenizer.to_str(), ["short", PROSE[1] * 3]
    wanted = [encoding.ids for encoding in backend(MINILM).encode_batch(texts)]
    assert len(wanted[0]) < 128 < len(wanted[1])
    assert ids_of(run({"text": texts}, tokenizer=tokenizer)) == wanted
    assert ids_of(run({"text": texts}, tokenizer=MINILM, overwrite=True)) == wanted
    assert tokenizer.to_str() == before


@pytest.mark.parametrize(("largest", "dtype"), [(65_535, "uint16"), (65_536, "uint32")])
def test_the_largest_id_decides_the_type(run, largest, dtype):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "c": largest}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    data = run({"text": ["a c"]}, tokenizer=tokenizer, emit="labels").to_hf()
    assert data.features["input_ids"].feature.dtype == dtype
    assert data.with_format("numpy")[0]["input_ids"].tolist() == data[0]["labels"] == [1, largest]


def test_spelled_special_tokens_are_counted_with_a_warning(run):
    with pytest.warns(UserWarning, match="3 special tokens.*--split-special-tokens"):
        data = run({"text": ["w0 <s>w1</s> <unk> other"]})
    assert ids_of(data) == [[4, 1, 5, 2, 3, 3]]
    assert (data.summary["spelled_special_tokens"], data.summary["unknown_tokens"]) == (3, 2)


@pytest.mark.parametrize("engine", ["compiled", "reference"])
def test_split_special_tokens_holds_on_a_worker(run, engine):
    text = "use <s>old</s> here"
    data = run({"text": [text]}, tokenizer=hub(ROBERTA), split_special_tokens=True, engine=engine)
    [ids] = ids_of(data)
    assert ids == hub(ROBERTA)(text, split_special_tokens=True)["input_ids"]
    assert ids.index(EOS) == len(ids) - 1
    assert data.summary["spelled_special_tokens"] == 0


@pytest.mark.parametrize("splits", [False, True])
def test_what_an_earlier_call_of_the_tokenizer_asked_for_does_not_carry_over(splits):
    tokenizer, text = AutoTokenizer.from_pretrained(ROBERTA, split_special_tokens=splits), "use <s>old</s> here"
    tokenizer(text, split_special_tokens=not splits, truncation=True, max_length=4, padding="max_length")
    assert tokenmill.Encoder(tokenizer).encode([text]).to_pylist() == [tokenizer(text)["input_ids"]]


def test_an_added_token_that_normalizes_to_nothing_gives_the_reference_ids_or_is_named():
    reference = backend(BERT)
    reference.add_tokens(["\u200b"])
    encoder = tokenmill.Encoder(reference)
    assert "'\\u200b', which normalizes to nothing" in encoder.engine_reason
    assert encoder.encode(["hello world"]).to_pylist() == [reference.encode("hello world").ids]
    with pytest.raises(InputError, match="normalizes to nothing. Remove that token"):
        encoder.encode(["中文"])  # on which the reference panics
    reference.add_tokens(["the"])  # the reference would now never return from the text "t"
    with pytest.raises(InputError, match="allocate memory without end"):
        tokenmill.Encoder(reference)


@pytest.mark.parametrize("prefix_space", [False, True])
def test_only_the_work_of_a_tokenizer_that_was_cut_wrongly_is_redone(run, monkeypatch, prefix_space):
    tokenizer = word_tokenizer()
    split = pre_tokenizers.Split(Regex(SPLIT_PATTERNS["llama3"]), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(prefix_space, use_regex=False)])
    with monkeypatch.context() as as_released:
        load = planning.load_tokenizer
        as_released.setattr(
            planning, "load_tokenizer", lambda *args, **more: replace(load(*args, **more), is_corrected=False)
        )
        run({"text": ["w1"]}, tokenizer=tokenizer)
    assert run({"text": ["w1"]}, tokenizer=tokenizer).summary["partitions_reused"] == (not prefix_space)


def test_a_tokenizer_with_no_backend_is_refused(run):
    from transformers import ByT5Tokenizer

    with pytest.raises(InputError, match="ByT5Tokenizer, which has no `tokenizers` backend"):
        run({"text": ["a"]}, tokenizer=ByT5Tokenizer())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer": "missing/tokenizer.json"}, "no such file or folder"),
        ({"tokenizer": __file__}, "not a tokenizer.json"),
        ({"tokenizer": "not a name"}, "could not be loaded"),
        ({"tokenizer": Tokenizer(models.BPE())}, "Train it first"),
        ({"tokenizer": Tokenizer(models.BPE({"a": 0}, [], dropout=0.1))}, "dropout"),
        ({"tokenizer": Tokenizer(models.WordLevel({"b": 0}, "missing"))}, "cannot encode this corpus"),
        ({"tokenizer": word_tokenizer(), "engine": "compiled"}, 'does not cover WordLevel.*engine="auto"'),
    ],
)
def test_a_tokenizer_that_cannot_work_is_refused(run, out, settings, message):
    with pytest.raises(InputError, match=message):
        run({"text": ["a"]}, **settings)
    assert not (out / ".tokenmill/manifest.json").exists()


def test_a_tokenizer_that_makes_the_library_panic_is_refused(run, tmp_path):
    config = json.loads(word_tokenizer("<s> $A").to_str())
    config["post_processor"]["special_tokens"] = {}
    (tmp_path / "broken.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="template"):
        run({"text": ["a"]}, tokenizer=tmp_path / "broken.json")
