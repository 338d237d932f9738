import json
import random
import string

import pytest
from crawls import CHINESE, RUSSIAN, article
from support import WORDS, read, write_jsonl

from tokenmill import InputError
from tokenmill.tasks.cleaning.decontaminate import CHUNK_CHARS, NgramIndex, count_test_items

ITEM = "Janet's well-known ducks lay 16 eggs a day; she doesn't eat three, so how many are left?"


def find(items, texts):
    return NgramIndex([items], count_test_items([items])["ngrams"]).find_contaminated(texts)


@pytest.mark.parametrize(
    "item", [ITEM, CHINESE, RUSSIAN, "İstanbul'da ılık bir sabah, Straße üzerinde üç kişi yürüdü."]
)
@pytest.mark.parametrize("mark", ["", " ", "!", "’"])
def test_an_item_is_found_whatever_its_case_and_punctuation(item, mark):
    changed = item.translate(str.maketrans(dict.fromkeys(f"{string.punctuation}，。", mark)))
    texts = [article(0), *(f"{article(1)}\n{change(changed)}\nmore" for change in (str.upper, str.lower, str.title))]
    assert find([item], texts) == [1, 2, 3]
    assert find([changed], [item]) == [0]


def test_the_rule_is_that_of_a_plain_count():
    def quotes(text, item):
        ngrams = {tuple(text[at : at + 8]) for at in range(len(text))}
        starts = (at for at in range(len(item) - 7) if tuple(item[at : at + 8]) in ngrams)
        return 2 * len({at + step for at in starts for step in range(8)}) > len(item)

    rng = random.Random(0)
    items = [[*WORDS[10:18] * (number % 2), *rng.choices(WORDS[10:], k=rng.randint(4, 40))] for number in range(60)]
    texts = []
    for item in rng.choices(items, k=400):
        starts = (rng.randrange(len(item)) for _ in range(3))
        texts.append([word for at in starts for word in (*item[at : at + rng.randint(7, 14)], "and")])
    expected = [number for number, text in enumerate(texts) if any(quotes(text, item) for item in items)]
    assert sorted(find(list(map(" ".join, items)), list(map(" ".join, texts)))) == expected
    assert 20 < len(expected) < 380


def test_an_item_is_found_across_the_chunks_of_a_long_record_and_not_across_records():
    assert find([ITEM], ["x " * (CHUNK_CHARS // 2 - 20) + ITEM, ITEM[:40], ITEM[40:50], ITEM[50:]]) == [0]


def test_short_items_and_ngrams_with_no_letter_are_left_out_and_counted():
    items = [ITEM, "What is the capital of France?", "1 2 3 4 5 6 7 8 9"]
    counts = count_test_items([items])
    assert (counts["items"], counts["short_items"], counts["letterless_ngrams"]) == (3, 1, 2)
    assert find(items, items) == [0]


def test_each_test_set_may_have_any_format_and_a_chat_is_searched_whole(tmp_path):
    (tmp_path / "a.csv").write_text(f'question,answer\n"{ITEM}",13\n')
    write_jsonl(tmp_path / "b.jsonl", [{"text": CHINESE}, {"text": None}])
    sets = [f"{tmp_path}/a.csv:question", tmp_path / "b.jsonl"]
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "So."}] for text in (ITEM, CHINESE, "Hi")
    ]
    source = write_jsonl(tmp_path / "in.jsonl", [{"messages": one} for one in (*chats, *map(json.dumps, chats))])
    found = read(source, chat="messages", decontaminate=sets)
    assert (len(found.rows), found.skipped) == (2, {"contaminated": 4})


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        (json.dumps({"question": ITEM}), "", "has no column 'text'. Its columns are: 'question'.*PATH:COLUMN"),
        (json.dumps({"text": ITEM, "answer": "13"}), ":answer", "no item in the column 'answer' has 8 words"),
        (json.dumps({"data": [{"text": ITEM}] * 2}), ":data", "a list of records.*an item on each line"),
        (json.dumps({"data": [{"text": ITEM}] * 2}), "", "under 'data'.*an item on each line"),
        (json.dumps({"text": ITEM}) + "\n{cut", "", "bench.jsonl, line 2"),
        (json.dumps({"text": "word " * 200_000}), "", "over 500,000 characters"),
        ("", "", "no item"),
        ("", ".gone", "nothing to read"),
    ],
    ids=range(8),
)
def test_a_test_set_that_would_find_too_little_stops_the_run(tmp_path, content, suffix, message):
    (tmp_path / "bench.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        read(iter(["text"]), decontaminate=f"{tmp_path}/bench.jsonl{suffix}")


def test_neither_a_long_answer_nor_c4_hides_a_question(tmp_path):
    choices = "Which of these is true?\nA. cats\nB. dogs\nC. birds\nD. fish\nE. none\nF. all"
    chat = [{"from": "human", "value": ITEM}, {"from": "gpt", "value": article(0)}]
    items = write_jsonl(tmp_path / "items.jsonl", [{"text": chat}, {"text": choices}])
    texts = [f"{article(1)}\n{ITEM}", f"{article(2)}\n{choices}", article(3)]
    found = read(
        write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts]), filter="c4", decontaminate=items
    )
    assert (found.texts, found.skipped) == ([article(3)], {"contaminated": 2})
