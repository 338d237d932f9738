import pytest
from chats import IGNORED, streamed
from support import ROBERTA, T5, hub, tricky_texts
from transformers import MBartTokenizer

import tokenmill
from tokenmill import InputError

COLUMNS = {"text": tricky_texts(4, 60), "summary": tricky_texts(5, 60)}


@pytest.mark.parametrize("name", [T5, ROBERTA])
def test_labels_are_the_ids_of_text_target_with_a_length_of_their_own(name):
    rows = streamed(COLUMNS, hub(name), target="summary", max_length={"input_ids": 20, "labels": 8})
    assert [row["input_ids"] for row in rows] == hub(name)(COLUMNS["text"], truncation=True, max_length=20)["input_ids"]
    targets = hub(name)(text_target=COLUMNS["summary"], truncation=True, max_length=8)
    assert [row["labels"] for row in rows] == targets["input_ids"]


@pytest.mark.parametrize("settings", [{}, {"pad": True, "max_length": {"text": 9, "labels": 3}, "pad_side": "left"}])
def test_labels_are_padded_on_the_right_with_the_ignored_label(settings):
    columns = {"text": ["one two three four", "one"], "summary": ["one", "one two"]}
    [batch] = tokenmill.stream(columns, tokenizer=hub(T5), target="summary", **settings)
    short, long = hub(T5)(text_target=columns["summary"])["input_ids"]
    assert batch["labels"].tolist() == [[*short, IGNORED], long]


def test_a_record_with_no_target_counts_as_empty():
    loader = tokenmill.stream({"text": ["a", "b"], "t": [None, "c"]}, tokenizer=hub(T5), target="t", on_empty="skip")
    assert ([len(batch["labels"]) for batch in loader], loader.counts["empty"]) == ([1], 1)


def test_a_tokenizer_for_translation_marks_the_target_with_its_language():
    vocab = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>", "▁", "▁a", "▁b")]
    tokenizer = MBartTokenizer(vocab=vocab, src_lang="en_XX", tgt_lang="de_DE")
    [row] = streamed({"text": ["a"], "de": ["b"]}, tokenizer, target="de", engine="reference")
    expected = tokenizer("a", text_target="b")
    assert (row["input_ids"], row["labels"]) == (expected["input_ids"], expected["labels"])
    assert row["input_ids"][-1] != row["labels"][-1]
    with pytest.raises(InputError, match="tgt_lang"):
        streamed({"text": ["a"], "de": ["b"]}, MBartTokenizer(vocab=vocab), target="de")
