import json

import pyarrow as pa
import pytest
from chats import IGNORED, streamed
from support import BERT, ROBERTA, XLMR, hub, tricky_texts, write_jsonl

import tokenmill
from tokenmill import InputError

EMITTED = ["offsets", "word_ids", "special_tokens_mask"]


def first_token_labels(word_ids, labels):
    return [
        IGNORED if word in (None, before) else labels[word]
        for before, word in zip([None, *word_ids], word_ids, strict=False)
    ]


@pytest.mark.parametrize("name", [BERT, ROBERTA, XLMR])
def test_words_get_the_references_ids_and_a_label_on_their_first_token(name):
    words = tricky_texts(2, 600, longest=3, extra=["", "\u200b"])
    records = [{"words": words[start : start + 6], "tags": list(range(6))} for start in range(0, 600, 6)]
    rows = streamed(
        {key: [one[key] for one in records] for key in records[0]},
        hub(name),
        words="words",
        word_labels="tags",
        emit=EMITTED,
    )
    for record, row in zip(records, rows, strict=True):
        expected = hub(name)(record["words"], is_split_into_words=True, return_offsets_mapping=True)
        assert row["input_ids"] == expected["input_ids"]
        assert row["word_ids"] == [-1 if word is None else word for word in expected.word_ids()]
        assert list(map(tuple, row["offset_mapping"])) == expected["offset_mapping"]
        assert row["labels"] == first_token_labels(expected.word_ids(), record["tags"])


def test_a_word_with_no_token_leaves_the_later_labels_in_line():
    columns = {"words": [["", "Anna", "\u200b", "sings"]], "tags": [["X", "PER", "X", "O"]]}
    loader = tokenmill.stream(columns, tokenizer=hub(BERT), words="words", word_labels="tags")
    [labels] = next(iter(loader))["labels"]
    assert [loader.classes[label] for label in labels if label != IGNORED] == ["PER", "O"]
    assert loader.counts["words_without_tokens"] == 2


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
        (["a"], ["LOC"], "the label 'LOC' is not among --classes 'O', 'PER'"),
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
