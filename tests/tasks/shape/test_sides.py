"""Both sides of truncation and padding, and windows of pairs, with every emitted column, against transformers."""

import copy

import pytest
from chats import streamed
from support import BERT, PROSE, ROBERTA, hub, slow

import tokenmill

CONTEXTS = [PROSE[number][: 40 * number] for number in range(1, 12)]
QUESTIONS = [f"What is {'very ' * (number % 4)}true?" for number in range(len(CONTEXTS))]
EMITTED = ["offsets", "word_ids", "special_tokens_mask", "token_type_ids"]


@pytest.mark.parametrize("name", [BERT, *slow(ROBERTA)])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("is_pair", [False, True])
@pytest.mark.parametrize("overflow", ["truncate", "window"])
def test_rows_are_the_references(name, side, is_pair, overflow):
    tokenizer, has_windows = copy.copy(hub(name)), overflow == "window"
    tokenizer.padding_side = tokenizer.truncation_side = side
    expected = tokenizer(
        *([QUESTIONS, CONTEXTS] if is_pair else [CONTEXTS]),
        truncation="only_second" if is_pair and has_windows else True,
        max_length=24,
        stride=5 * has_windows,
        padding="max_length",
        return_overflowing_tokens=has_windows,
        return_offsets_mapping=True,
        return_special_tokens_mask=True,
        return_token_type_ids=True,
    )
    texts = {"text": "question", "text_pair": "context"} if is_pair else {"text": "context"}
    shape = {"max_length": 24, "overflow": overflow, "stride": 5 * has_windows, "pad": True, "emit": EMITTED}
    columns = {"question": QUESTIONS, "context": CONTEXTS}
    rows = streamed(columns, hub(name), **texts, **shape, pad_side=side, truncate_side=side)
    for column in ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask"):
        assert [row[column] for row in rows] == expected[column]
    assert [list(map(tuple, row["offset_mapping"])) for row in rows] == expected["offset_mapping"]
    for number, row in enumerate(rows):
        assert [None if word < 0 else word for word in row["word_ids"]] == expected.word_ids(number)


def test_a_first_text_that_leaves_windows_no_room_is_skipped():
    columns = {"a": ["one " * 8, "one"], "b": ["two " * 8, "two"]}
    loader = tokenmill.stream(
        columns, tokenizer=hub(BERT), text="a", text_pair="b", max_length=12, overflow="window", stride=2
    )
    assert [len(batch["input_ids"]) for batch in loader] == [1]
    assert loader.counts["too_long"] == 1


def test_a_loader_pads_on_the_chosen_side():
    [batch] = tokenmill.stream({"text": ["a", "a b"]}, tokenizer=hub(BERT), pad_side="left")
    expected = hub(BERT)(["a", "a b"], padding=True, padding_side="left")
    assert all(batch[name].tolist() == expected[name] for name in batch)
