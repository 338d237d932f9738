import json

import pyarrow as pa
import pytest
from chats import IGNORED, streamed
from families import family
from support import BERT, GPT2, ROBERTA, SMOL, XLMR, flat, hub, tricky_texts, write_jsonl
from transformers import AutoTokenizer

from tokenmill import InputError

pytestmark = pytest.mark.slow

EMITTED = ["offsets", "word_ids", "special_tokens_mask"]


def first_token_labels(word_ids, labels):
    return [
        IGNORED if word in (None, before) else labels[word]
        for before, word in zip([None, *word_ids], word_ids, strict=False)
    ]


@pytest.mark.parametrize("name", [BERT, ROBERTA, XLMR, GPT2, SMOL])
def test_words_get_the_references_ids_and_a_label_on_their_first_token(name):
    words = tricky_texts(2, 600, longest=3, extra=["", "\u200b"])
    sentences = [words[start : start + 6] for start in range(0, 600, 6)]
    reference = AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    encoded = [reference(one, is_split_into_words=True, return_offsets_mapping=True) for one in sentences]
    tags = [[word if word in one.word_ids() else IGNORED for word in range(6)] for one in encoded]
    rows = streamed({"words": sentences, "tags": tags}, hub(name), words="words", word_labels="tags", emit=EMITTED)
    for expected, row in zip(encoded, rows, strict=True):
        assert row["input_ids"] == expected["input_ids"]
        assert row["word_ids"] == [-1 if word is None else word for word in expected.word_ids()]
        assert list(map(tuple, row["offset_mapping"])) == expected["offset_mapping"]
        assert row["labels"] == first_token_labels(expected.word_ids(), range(6))


SENTENCE = ["the", "cat", "didn't", "see", "Oslo", "in", "2024", ",", "e.g.", "New York"]


def saved_tokenizer(out):
    return AutoTokenizer.from_pretrained(out / ".tokenmill/tokenizer")


@pytest.mark.parametrize("name", [ROBERTA, GPT2, SMOL])
def test_each_word_has_its_leading_space_and_the_saved_tokenizer_agrees(rows, out, name):
    [row] = rows({"words": [SENTENCE]}, tokenizer=name, words="words")
    assert hub(name).decode(row["input_ids"], skip_special_tokens=True) == " " + " ".join(SENTENCE)
    for tokenizer in (AutoTokenizer.from_pretrained(name, add_prefix_space=True), saved_tokenizer(out)):
        assert row["input_ids"] == tokenizer(SENTENCE, is_split_into_words=True)["input_ids"]
    for same in (out, AutoTokenizer.from_pretrained(name, add_prefix_space=True)):
        assert rows({"words": [SENTENCE]}, tokenizer=same, words="words") == [row]


@pytest.mark.parametrize("engine", ["auto", "reference"])
@pytest.mark.parametrize("name", ["qwen", "llama3", "deepseek", "digits", "falcon", "gemma"])
def test_a_tokenizer_that_splits_first_gives_one_space_to_a_word_and_none_to_its_pieces(rows, out, name, engine):
    tokenizer, words = family(name), [*SENTENCE, " spaced"]
    columns = {"words": [words], "tags": [list(range(len(words)))]}
    [row] = rows(columns, tokenizer=tokenizer, words="words", word_labels="tags", engine=engine, emit=EMITTED)
    assert row["input_ids"] == flat(tokenizer.encode(f" {word.strip()}").ids for word in words)
    saved = saved_tokenizer(out)(words, is_split_into_words=True, return_offsets_mapping=True)
    assert (row["input_ids"], list(map(tuple, row["offset_mapping"]))) == (saved["input_ids"], saved["offset_mapping"])
    assert row["labels"] == first_token_labels(saved.word_ids(), columns["tags"][0])


@pytest.mark.parametrize("name", ["clip", "job 2", "llama2", "mistral", "wordpiece"])
def test_a_tokenizer_that_marks_its_words_already_is_left_as_it_is(name):
    [row] = streamed({"words": [SENTENCE]}, family(name), words="words")
    assert row["input_ids"] == family(name).encode(SENTENCE, is_pretokenized=True).ids


@pytest.mark.parametrize(
    ("name", "word", "shown"),
    [(BERT, "\u200b", r"'\\u200b'"), (BERT, " ", "' '"), (BERT, "\x96", r"'\\x96'"), (ROBERTA, "", "''")],
)
def test_a_labelled_word_with_no_token_makes_its_record_bad(name, word, shown, tmp_path):
    records = [{"words": ["Anna"], "tags": [1]}, {"words": ["Anna", word, "sings"], "tags": [1, 2, 0]}]
    source, settings = write_jsonl(tmp_path / "in.jsonl", records), {"words": "words", "word_labels": "tags"}
    with pytest.raises(InputError, match=f"line 2 .*: word 2, {shown}, gives no token"):
        streamed(source, hub(name), **settings)
    assert len(streamed(source, hub(name), on_bad_record="skip", **settings)) == 1


def test_an_unlabelled_word_with_no_token_leaves_the_later_labels_in_line():
    columns = {"words": [["", "Anna", "\u200b", "sings"]], "tags": [[IGNORED, 1, IGNORED, 0]]}
    [row] = streamed(columns, hub(BERT), words="words", word_labels="tags")
    assert row["labels"] == [IGNORED, 1, 0, IGNORED]


def test_lists_may_be_json_text_and_classes_may_be_fixed():
    record = {"words": json.dumps(["Anna", "sings"]), "tags": json.dumps(["B-PER", "O"])}
    [row] = streamed([record], hub(BERT), words="words", word_labels="tags", classes="O,B-PER,I-PER")
    assert [label for label in row["labels"] if label != IGNORED] == [1, 0]


def test_json_text_may_be_dictionary_encoded():
    [row] = streamed(pa.table({"words": pa.array(['["a", "b"]']).dictionary_encode()}), hub(BERT), words="words")
    assert row["input_ids"] == hub(BERT)("a b")["input_ids"]


def test_windows_carry_the_labels():
    columns = {"words": [list("abcde")], "tags": [[0, 1, 2, 3, 4]]}
    rows = streamed(columns, hub(BERT), words="words", word_labels="tags", max_length=5, overflow="window", stride=1)
    assert [row["labels"][1:-1] for row in rows] == [[0, 1, 2], [2, 3, 4]]


@pytest.mark.parametrize(
    ("words", "tags", "cause"),
    [
        (["a", "b"], ["O"], "'tags' has 1 label for 2 words"),
        (["a", "b"], ["O", None], "the label 'tags' is empty"),
        (["a"], ["LOC"], "the label 'LOC' is not among classes='O', 'PER'"),
        ("a b", ["O", "O"], "'words' holds 'a b' where a list should be"),
        ([["a"]], ["O"], "'words' holds lists or objects in its list"),
    ],
)
def test_a_bad_record(words, tags, cause, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"words": ["a"], "tags": ["O"]}, {"words": words, "tags": tags}])
    settings = {"words": "words", "word_labels": "tags", "classes": ["O", "PER"]}
    with pytest.raises(InputError, match=f"line 2 .*: {cause}"):
        streamed(source, hub(BERT), **settings)
    assert len(streamed(source, hub(BERT), on_bad_record="skip", **settings)) == 1


def test_scores_are_no_word_labels():
    with pytest.raises(InputError, match="no class numbers"):
        streamed({"words": [["a"]], "tags": [[0.5]]}, hub(BERT), words="words", word_labels="tags")


def test_words_may_be_the_text_that_pandas_writes():
    listed, *spelt = ["a", "it's"], repr(["a", "it's"]), """['a' "it's"]"""
    rows = streamed([{"w": cell} for cell in (json.dumps(listed), *spelt)], hub(BERT), words="w")
    assert [row["input_ids"] for row in rows] == [hub(BERT)(listed, is_split_into_words=True)["input_ids"]] * 3
