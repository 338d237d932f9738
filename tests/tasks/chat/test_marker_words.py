"""Every part of a random record has a marker word, which must be trained, shown or counted as the record asks.

A record is first drawn as turns that know their own fate, and then spelt in one trainer's form.
"""

import json
import random
import re
from dataclasses import dataclass, field

import pandas as pd
import pyarrow as pa
import pytest
from chats import byte_tokenizer, marked_text
from support import write_jsonl

import tokenmill

pytestmark = pytest.mark.slow

TRAINED, SHOWN, LEFT_OUT = "trained", "shown", "left out"
RECORDS = 60
FLAGS = [{"loss": False}, {"train": False}, {"weight": 0}, {"weight": "0"}, {"loss_weight": 0.0}, {"masked": True}]


@dataclass
class Turn:
    role: str
    parts: list  # of a text and whether it is flagged as untrained
    reasoning: str | None = None
    calls: list = field(default_factory=list)
    flag: dict = field(default_factory=dict)

    @property
    def text(self):
        return "".join(text for text, _ in self.parts)


class Record:
    """The turns of a record, with the fate of each marker. `can` says which features its form has."""

    def __init__(self, rng, can, kind):
        self.rng, self.can, self.fates = rng, can, {}
        self.system = self.mark(SHOWN) if rng.random() < 0.5 else None
        self.tools = [{"name": self.mark(SHOWN), "description": self.mark(SHOWN)}] if self.has("calls") else []
        earlier = SHOWN if kind == "preference" else TRAINED
        self.history = [[self.mark(SHOWN), self.mark(earlier)] for _ in range(rng.choice([0, 0, 1, 2]))]
        self.turns = []
        for _ in range(rng.randint(0, 2)):
            fate = TRAINED if kind == "chat" else SHOWN
            self.turns += [Turn("user", [(self.mark(SHOWN), False)]), answer := self.answer(fate, is_last=False)]
            self.turns += [Turn("tool", [(self.mark(SHOWN), False)]) for _ in answer.calls]
        self.turns.append(Turn("user", [(self.mark(SHOWN), False)]))
        self.can = can - {"parts"} if kind == "preference" else can
        self.answers = [self.answer(TRAINED, is_last=True) for _ in range(1 + (kind == "preference"))]

    def has(self, feature):
        return feature in self.can and self.rng.random() < 0.4

    def mark(self, fate):
        self.fates[word := f"M{len(self.fates)}x"] = fate
        return word + self.rng.choice(["", "", " it's", ' "so"', " é\n1", " {a}"])

    def answer(self, fate, is_last):
        flag = self.rng.choice(FLAGS) if not is_last and self.has("flags") else {}
        fate = SHOWN if flag else fate
        parts = [(self.mark(fate), False)]
        if self.has("parts"):
            parts.insert(self.rng.randint(0, 1), (self.mark(SHOWN), True))
        reasoning = self.mark(fate if is_last else LEFT_OUT) if self.has("reasoning") else None
        count = self.rng.randint(1, 2) if self.has("calls") else 0
        calls = [{"name": self.mark(fate), "arguments": {"a": self.mark(fate)}} for _ in range(count)]
        return Turn("assistant", parts, reasoning, calls, flag)


def openai(turn, rng):
    parts = [{"type": "text", "text": text} | (rng.choice(FLAGS) if is_off else {}) for text, is_off in turn.parts]
    message = {"role": turn.role, "content": parts if len(parts) > 1 or rng.random() < 0.2 else turn.text, **turn.flag}
    calls = [{"function": one | {"arguments": json.dumps(one["arguments"])}} for one in turn.calls]
    return [message | {rng.choice(["reasoning_content", "thinking", "reasoning"]): turn.reasoning, "tool_calls": calls}]


def arrow(turn, rng):
    """OpenAI's form with one type for each field, as Parquet needs it."""
    parts = [{"type": "text", "text": text, "train": False if is_off else None} for text, is_off in turn.parts]
    others = {"thinking": turn.reasoning, "tool_calls": turn.calls, "loss": False if turn.flag else None}
    return [{"role": turn.role, "content": parts, **others}]


def sharegpt(turn, rng):
    role = "function_call" if turn.calls else {"user": "human", "assistant": "gpt", "tool": "observation"}[turn.role]
    return [{"from": role, "value": turn.text + (f"\n{json.dumps(turn.calls)}" if turn.calls else ""), **turn.flag}]


def swift(turn, rng):
    calls = [{"role": "tool_call", "content": json.dumps(one), **turn.flag} for one in turn.calls]
    return [{"role": turn.role.replace("tool", "tool_response"), "content": turn.text, **turn.flag}, *calls]


def llama_factory(turn, rng):
    parts = [
        ("reasoning", turn.reasoning),
        ("text", turn.text),
        *(("tool_call", json.dumps(one)) for one in turn.calls),
    ]
    content = [{"type": kind, "value": value} for kind, value in parts if value]
    return [{"role": turn.role, "content": content, "loss_weight": float(turn.role == "assistant" and not turn.flag)}]


def anthropic(turn, rng):
    if turn.role == "tool":
        return [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": turn.text}]}]
    thinking = [{"type": "thinking", "thinking": turn.reasoning}] if turn.reasoning else []
    calls = [{"type": "tool_use", "id": "1", "name": one["name"], "input": one["arguments"]} for one in turn.calls]
    return [{"role": turn.role, "content": [*thinking, {"type": "text", "text": turn.text}, *calls]}]


def axolotl(turn, rng):
    ranges, start = [], 0
    for text, is_off in turn.parts:
        ranges.append({"begin_offset": start, "end_offset": (start := start + len(text)) - 1, "train": not is_off})
    return [{"from": turn.role, "value": turn.text} | ({"train_detail": ranges} if len(ranges) > 1 else {})]


FORMS = {
    openai: {"flags", "parts", "reasoning", "calls"},
    arrow: {"flags", "parts", "reasoning", "calls"},
    sharegpt: {"flags", "calls"},
    swift: {"flags", "calls"},
    llama_factory: {"flags", "reasoning", "calls"},
    anthropic: {"reasoning", "calls"},
    axolotl: {"parts"},
}
FLAGS_OF = {
    "chat": {"chat": "messages"},
    "completion": {"prompt": "prompt", "completion": "chosen"},
    "preference": {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"},
}


def spell(record, form, kind, rng):
    def messages(turns):
        return [message for turn in turns for message in form(turn, rng)]

    asked, system, history = messages(record.turns), record.system, record.history
    if system and form is not arrow and rng.random() < 0.5:
        asked, system = [{"role": "system", "content": system}, *asked], None
    columns = {
        "id": rng.random(),
        "system": system,
        "history": history,
        rng.choice(["tools", "functions"]): record.tools,
    }
    if kind == "chat":
        return columns | {"messages": asked + messages(record.answers)}
    starts = [number for number, message in enumerate(asked) if message.get("role") != "tool_call"]  # of turns
    repeated = asked[rng.choice(starts) :] if rng.random() < 0.3 and kind == "preference" else []
    answers = (repeated + messages([answer]) for answer in record.answers)
    return columns | {"prompt": asked} | dict(zip(("chosen", "rejected"), answers, strict=False))


def save(records, storage, path):
    if storage == "jsonl":
        return write_jsonl(path, records)
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: [record.get(name) for record in records] for name in names}
    if storage == "parquet":
        pa.table(columns).to_pandas().to_parquet(path)
    else:
        pd.DataFrame(columns).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("kind", FLAGS_OF)
@pytest.mark.parametrize(
    ("form", "storage"),
    [(form, storage) for form in FORMS for storage in (["parquet"] if form is arrow else ["jsonl", "csv"])],
)
def test_every_marker_meets_the_fate_that_its_record_asks_for(form, storage, kind, tmp_path):
    rng = random.Random(f"{form.__name__} {storage} {kind}")
    records = [Record(rng, FORMS[form], kind) for _ in range(RECORDS)]
    source = save([spell(record, form, kind, rng) for record in records], storage, tmp_path / f"in.{storage}")
    loader = tokenmill.stream(source, tokenizer=byte_tokenizer(), batch_size=None, engine="reference", **FLAGS_OF[kind])
    for record, row in zip(records, loader, strict=True):
        text = marked_text(byte_tokenizer(), {name: cell.tolist() for name, cell in row.items()})
        trained = "".join(re.findall("⟦.*?⟧", text, re.DOTALL))
        found = {word: (text.count(word), trained.count(word)) for word in record.fates}
        expected = {TRAINED: (1, 1), SHOWN: (1, 0), LEFT_OUT: (0, 0)}
        assert found == {word: expected[fate] for word, fate in record.fates.items()}, text
    left_out = sum(fate == LEFT_OUT for record in records for fate in record.fates.values())
    assert (loader.counts["left_out_reasoning"], loader.counts["left_out_messages"]) == (left_out, 0)
