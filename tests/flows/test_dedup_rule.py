"""`dedup` removes a record only for one that stays, and what records merely share does not make them equal."""

import json
import random
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
from support import BERT, GPT2, PROSE, SMOL, cli, files_under, hub, read_rows, shard_bytes, write_jsonl

import tokenmill
from tokenmill import InputError

pytestmark = pytest.mark.slow

VOCABULARY = sorted({word for word in " ".join(PROSE).split() if word.isalpha() and word.isascii()})
CHAINED = Path(__file__).parents[1] / "stored/1/chained"
# No special token, and the system prompt on a line of the user's turn.
PLAIN_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}USER: {{ m.content }}\n"
    "{% elif m.role == 'user' %}{{ m.content }}\n"
    "{% else %}ASSISTANT: {% generation %}{{ m.content }}\n{% endgeneration %}{% endif %}{% endfor %}"
)
TOOL_TEMPLATE = (
    "<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def prose(seed, count):
    return " ".join(random.Random(seed).choices(VOCABULARY, k=count))


def edited(text):
    words = text.split(" ")
    return " ".join([*words[: len(words) // 2], "changed", *words[len(words) // 2 + 1 :]])


def chat(*texts, system=None, weights=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    for turn, weight in zip(turns[1::2], weights or (), strict=False):
        turn["weight"] = weight
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def keepers(data):
    lines = Path(data.summary["output"], ".tokenmill/duplicates.jsonl").read_text().splitlines()
    return {line["row"]: line["duplicate_of"] for line in map(json.loads, lines)}


def jaccard(one, other):
    ones, others = ({tuple(text[n : n + 5]) for n in range(len(text) - 4)} for text in (one, other))
    return len(ones & others) / len(ones | others)


@pytest.fixture
def tokenized(run, tmp_path):
    def tokenized(records, name="ids", tokenizer=SMOL, template=None, **settings):
        if template:
            settings["chat_template"] = tmp_path / "template.jinja"
            settings["chat_template"].write_text(template)
        source = write_jsonl(tmp_path / f"{name}.jsonl", records)
        return run(source, tokenizer=hub(tokenizer), output=tmp_path / name, **settings)

    return tokenized


SYSTEM, LONG_ANSWER = prose(0, 300), prose(1, 200)
TOOLS = [{"type": "function", "function": {"name": f"f{n}", "description": prose(n, 40)}} for n in range(8)]


def sums(count, answer=None, **more):
    """Many of them have the same answer."""
    return [chat(f"What is {n // 40} + {n % 40}?", answer or str(n // 40 + n % 40), **more) for n in range(count)]


@pytest.mark.parametrize(
    ("records", "settings"),
    [
        (sums(1000, system=SYSTEM), {}),
        ([record | {"tools": TOOLS} for record in sums(100)], {"template": TOOL_TEMPLATE}),
        (sums(100, LONG_ANSWER, system=SYSTEM), {}),
        (sums(100, LONG_ANSWER, system=SYSTEM), {"template": PLAIN_TEMPLATE}),
        (sums(100, system=SYSTEM), {"train_on": "all"}),
        (sums(100, system=SYSTEM), {"max_length": 1024, "pad": True, "pad_side": "left"}),
        ([chat(SYSTEM, LONG_ANSWER, f"And {n} + 1?", str(n + 1)) for n in range(100)], {}),
    ],
    ids=["system", "tools", "one answer", "no special tokens", "all trained", "padded", "first turns"],
)
def test_chats_that_share_a_long_start_all_stay_also_against_another(tokenized, derive, records, settings):
    other = records[0] | {"messages": [*records[0]["messages"][:-2], *chat("Name a bird.", "A wren.")["messages"]]}
    is_open = settings.get("template") == PLAIN_TEMPLATE
    with pytest.warns(UserWarning, match="may not learn to stop") if is_open else nullcontext():
        test = tokenized([other], "test", chat="messages", **settings)
        data = tokenized([*records, records[7]], chat="messages", **settings)
    assert keepers(derive("dedup", data, near=0.8)) == {len(records): 7}
    assert keepers(derive("dedup", data, "clean", near=0.8, against=test)) == {len(records): 7}


def test_chats_that_were_rendered_as_text_stay_too(tokenized, derive):
    texts = [hub(SMOL).apply_chat_template(one["messages"], tokenize=False) for one in sums(100, system=SYSTEM)]
    with pytest.warns(UserWarning, match="special token"):
        data = tokenized([{"text": text} for text in texts])
    assert len(derive("dedup", data, near=0.8)) == 100


@pytest.mark.parametrize(
    "settings",
    [
        {"prompt": "{passage}\n\n{question}\n", "completion": "answer", "append_eos": True},
        {"prompt": "{passage} {question}", "completion": " {yes}", "append_eos": True},
        {"prompt": "{question} {passage}", "chosen": " {yes}", "rejected": " no{yes}", "append_eos": True},
        {"text": "{question} {passage}", "target": "yes"},
        {"text": "question", "text_pair": "passage"},
        {"text": "question", "text_pair": "passage", "label": "yes", "tokenizer": BERT},
        {"text": "{passage} {question}", "label": "yes"},
        {"text": ["question", "passage"]},
    ],
    ids=["completion", "one answer", "preference", "target", "pair", "labelled pair", "labelled", "two texts"],
)
@pytest.mark.filterwarnings("ignore:.*one class")
def test_the_questions_on_one_passage_all_stay(tokenized, derive, settings):
    records = [
        {"passage": prose(n // 5, 300), "question": f"Is it {n % 5}?", "answer": prose(-n, 3), "yes": "yes"}
        for n in range(500)
    ]
    data = tokenized([*records, records[3]], **{"tokenizer": GPT2} | settings)
    unique = derive("dedup", data, near=0.8)
    assert keepers(unique) == {500: 3}
    assert len(derive("dedup", unique, "again", near=0.7)) == 500


@pytest.mark.parametrize(
    "settings",
    [
        {"text": f"{SYSTEM} {{review}}", "label": "y"},
        {"text": f"{{review}} {SYSTEM}"},
        {"text": "".join(map(chr, range(0x4E00, 0x4F00))) + "{review}"},
        {"prompt": f"{SYSTEM} {{review}}", "completion": f" {{y}} {LONG_ANSWER}", "append_eos": True},
    ],
    ids=["labelled", "after", "unspaced", "answer"],
)
def test_a_templates_own_words_make_no_records_equal(tokenized, derive, settings):
    records = [{"review": f"Review number {n}.", "y": "ab"[n % 2]} for n in (*range(20), 3)]
    assert keepers(derive("dedup", tokenized(records, tokenizer=GPT2, **settings), near=0.8)) == {20: 3}


@pytest.mark.parametrize(
    ("settings", "cause"), [({"text": ["a", "q"]}, "in another order"), ({"max_length": 1}, "was truncated")]
)
def test_a_test_set_in_which_no_copy_could_be_found_is_refused(run, derive, tmp_path, settings, cause):
    columns = {"q": ["w1 w2"], "a": ["w3"]}
    test = run(columns, output=tmp_path / "test", **{"text": ["q", "a"]} | settings)
    with pytest.raises(InputError, match=f"{cause}.*copies of its records would not be found"):
        derive("dedup", run(columns, text=["q", "a"]), against=test, near=0.8)


def test_near_copies_of_a_chat_go_if_both_the_prompt_and_the_answer_are_near(tokenized, derive):
    question, answer = prose(2, 150), prose(3, 150)
    turns = [
        *[(question, answer), (edited(question), answer), (question, edited(answer))],
        *[(edited(question), edited(answer)), (prose(4, 150), answer), (question, prose(5, 150))],
        *[("What is 1 + 1?", "It is 2."), ("WHAT is 1  + 1?", "it is 2.")],
    ]
    data = tokenized([*sums(200, system=SYSTEM), *(chat(*two, system=SYSTEM) for two in turns)], chat="messages")
    assert keepers(derive("dedup", data, near=0.8)) == {201: 200, 202: 200, 203: 200, 207: 206}


@pytest.mark.parametrize(
    ("count", "length", "step", "near"),
    [(1000, 200, 5, 0.8), (300, 40, 1, 0.5), (60, 3000, 50, 0.8), (200, 200, -3, 0.9)],
)
def test_every_removed_slice_is_near_one_that_stays(tokenized, derive, count, length, step, near):
    running = prose(6, count * abs(step) + length).split()
    slices = [running[start : start + length] for start in range(0, count * abs(step), abs(step))][:: step // abs(step)]
    unique = derive("dedup", tokenized([{"text": " ".join(one)} for one in slices], tokenizer=GPT2), near=near)
    removed = keepers(unique)
    assert len(unique) == count - len(removed) < count / 2
    assert not removed.keys() & removed.values()
    slack = 0.05 if length > 1000 else 0  # a long text is compared by a sample
    lower = [[word.lower() for word in one] for one in slices]
    assert min(jaccard(lower[row], lower[keeper]) for row, keeper in removed.items()) >= near - slack


@pytest.mark.parametrize(
    ("count", "shared", "own", "near"),
    [(100_000, 32, 9, 0.8), (3000, 150, 20, 0.8), (200, 3500, 750, 0.8), (5000, 14, 8, 0.5), (200_000, 2, 1, 0.8)],
    ids=["0.64", "0.79", "long at 0.70", "0.47", "short at 0.50"],
)
def test_records_that_are_all_somewhat_alike_all_stay(run, derive, count, shared, own, near):
    template = prose("no number", shared + 4)
    texts = [f"{template} {number} {prose(number, own - 1) if own > 1 else ''}" for number in range(count)]
    assert jaccard(texts[0].split(), texts[1].split()) == shared / (shared + 2 * own)
    assert len(derive("dedup", run({"text": texts}, tokenizer=hub(GPT2)), near=near)) == count


TEXT, OTHER = prose(8, 150), prose(9, 150)
LABELLED = {
    "classes": ([{"text": TEXT, "y": y} for y in ("pos", "neg")], {"label": "y"}),
    "scores": ([{"text": TEXT, "y": y} for y in (0.5, 0.25)], {"label": "y"}),
    "windows": ([{"text": TEXT, "y": y} for y in (0, 1)], {"label": "y", "max_length": 150, "overflow": "window"}),
    "masks": ([chat("Hi", TEXT, "More", OTHER, weights=w) for w in ((1, 0), (0, 1))], {"chat": "messages"}),
    "borders": (
        [{"p": "a b", "c": f" c {TEXT}"}, {"p": "a b c", "c": f" {TEXT}"}],
        {"prompt": "p", "completion": "c", "append_eos": True},
    ),
    "swap": (
        [{"p": "Say:\n", "c": one, "r": other} for one, other in ((TEXT, OTHER), (OTHER, TEXT))],
        {"prompt": "p", "chosen": "c", "rejected": "r", "append_eos": True},
    ),
    "words": (
        [{"w": ["Paris", "Hilton"], "y": y} for y in ([1, 0], [2, 2])],
        {"words": "w", "word_labels": "y", "tokenizer": BERT},
    ),
}


@pytest.mark.parametrize("near", [None, 0.8])
@pytest.mark.parametrize("kind", LABELLED)
def test_one_text_with_other_labels_stays_as_a_conflict_but_not_against_a_test_set(tokenized, derive, kind, near):
    (one, other), settings = LABELLED[kind]
    data = tokenized([one, other, other, one, other], **settings)
    rows = len(data) // 5
    unique = derive("dedup", data, near=near)
    assert read_rows(unique) == read_rows(data)[: 2 * rows]
    assert keepers(unique) == {2 * rows: rows, 3 * rows: 0, 4 * rows: rows}
    assert unique.summary["conflicts"] == derive("dedup", data, near=near).summary["conflicts"] == 1
    with pytest.warns(UserWarning, match="no rows"):
        clean = derive("dedup", data, "clean", near=near, against=tokenized([other, other], "test", **settings))
    assert (clean.summary["found_in_against"], clean.summary["conflicts"]) == (5, 0)


@pytest.mark.parametrize("kind", ["classes", "masks", "swap"])
def test_a_near_copy_with_other_labels_stays_but_not_against_a_test_set(tokenized, derive, kind):
    (one, other), settings = LABELLED[kind]
    near_one, near_other = (json.loads(json.dumps(record).replace(TEXT, edited(TEXT))) for record in (one, other))
    unique = derive("dedup", tokenized([one, near_other, near_one, other], **settings), near=0.8)
    assert keepers(unique) == {2: 0, 3: 1}
    assert unique.summary["conflicts"] == (kind != "masks")  # other masks count only on the same ids
    data, test = tokenized([near_other], "near", **settings), tokenized([one], "test", **settings)
    with pytest.warns(UserWarning, match="no rows"):
        assert derive("dedup", data, "clean", near=0.8, against=test).summary["found_in_against"] == 1


def test_the_command_counts_the_conflicts(tokenized, client, tmp_path):
    records, settings = LABELLED["classes"]
    tokenized(records, **settings)
    said = cli("dedup", tmp_path / "ids", "--output", tmp_path / "unique", "--scheduler", client.scheduler.address)
    assert "1 record kept, with an earlier text and other labels" in said.stderr


@pytest.mark.parametrize(("name", "near"), [("near", 0.8), ("unfinished", 0.8), ("exact", None)])
def test_a_rerun_redoes_what_the_earlier_rule_has_decided(derive, tmp_path, monkeypatch, name, near):
    """Commit 7c3c57e wrote these in the folder /data, from 20 slices of one text and a text with two labels."""
    stored = shutil.copytree(CHAINED, tmp_path / "stored")
    monkeypatch.setattr("tokenmill.tasks.io.folder.Folder.__str__", lambda self: self.url.replace(str(stored), "/data"))
    if name != "unfinished":
        assert len(read_rows(tokenmill.open(stored / name))) == (2 if near else 21)
    redone = derive("dedup", stored / "source", f"stored/{name}", near=near)
    assert [row["id"] for row in read_rows(redone)] == [*range(0, 20, 4 if near else 1), 20, 21]
    derive("dedup", stored / "source", "fresh", near=near)
    assert shard_bytes(stored / name) == shard_bytes(tmp_path / "fresh")
    removals = [files_under(folder)[".tokenmill/duplicates.jsonl"] for folder in (stored / name, tmp_path / "fresh")]
    assert removals[0] == removals[1]
