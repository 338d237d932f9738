"""Every stock template in TRL's wheel, against transformers, and against TRL's copies that have markers."""

import copy
import json
import random
import re
from contextlib import suppress
from datetime import date, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from types import SimpleNamespace

import pytest
from chats import IGNORED, WEATHER, assistant, call, result, streamed, trained, user
from families import family
from tokenizers import decoders
from transformers import PreTrainedTokenizerFast

from tokenmill import InputError
from tokenmill.tasks.chat.conversation import BadChat, Chat, Message
from tokenmill.tasks.chat.template import ChatTemplateSource
from tokenmill.tasks.chat.trained_spans import ChatRenderer

pytestmark = pytest.mark.trainers

# Each text says whose it is.
SYSTEM = {"role": "system", "content": "SYSTEM text"}
CONVERSATIONS = {
    "plain": [user("USER one"), assistant("ANSWER one"), user("USER two"), assistant("ANSWER two")],
    "system": [SYSTEM, user(" USER one\n"), assistant(" ANSWER één\n"), user("USER two")],
    "reasoning": [
        *(user("USER one"), assistant("ANSWER one", reasoning_content="ANSWER first thought")),
        *(user("USER two"), assistant("ANSWER two", reasoning_content="ANSWER second thought")),
    ],
    "inline reasoning": [
        *(user("USER one"), assistant("<think>\nANSWER first thought\n</think>\n\nANSWER one")),
        *(user("USER two"), assistant("<think>\nANSWER second thought\n</think>\n\nANSWER two")),
    ],
    "tool": [
        *(user("USER one"), assistant("", tool_calls=[call(1, {"city": "ANSWER city"})]), result(1)),
        *(assistant("ANSWER one"), user("USER two"), assistant("ANSWER two")),
    ],
    "tool with no text": [
        user("USER one"),
        assistant("", tool_calls=[call(1, {})]),
        result(1) | {"content": ""},
        assistant("ANSWER one"),
    ],
    "tools": [
        *(
            user("USER one"),
            assistant("ANSWER one", tool_calls=[call(1, {"city": "ANSWER city"}), call(2, {"days": 1})]),
        ),
        *(result(1), result(2), assistant("", reasoning_content="ANSWER thought", tool_calls=[call(3, {})])),
    ],
}
# What only one of the two masks may hold, by the start of a template's name. docs/fine-tuning.md gives the reasons.
DIFFERENCES = {
    "deepseekv4_1": "</think>",
    "gemma4": r"<\|channel>thought\n",
    "glm4moe": r"\n",
    "nemotron_3": r"<think>\n?",
    "olmo3_think": "<think>",
    "phi": "</s>",
    "qwen3_5_nothink": r"ANSWER thought\n</think>\n\n",
    "qwen3_": r"\n",
}


def stock_templates():
    try:
        folder = distribution("trl").locate_file("trl/chat_templates")
    except PackageNotFoundError:  # `make test` collects this file, and leaves its tests out
        return []
    return sorted(path for path in folder.glob("*.jinja") if "training" not in path.name)


@cache
def tokenizer():
    """Byte-level, with a token for each tag of any template, as the real ones have."""
    fast = PreTrainedTokenizerFast(tokenizer_object=family("llama3"), bos_token="<s>", eos_token="</s>")
    fast.backend_tokenizer.decoder = decoders.ByteLevel()
    tags = {tag for path in stock_templates() for tag in re.findall(r"<[/|｜]?[\w▁]+[|｜]?>", path.read_text())}
    fast.add_tokens([*sorted(tags), "ANSWER", "USER", "SYSTEM", "RESULT", "SCHEMA"])
    return fast


def with_parts(message):
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def with_quoted_arguments(message):
    for one in (message := copy.deepcopy(message)).get("tool_calls", ()):
        one["function"]["arguments"] = json.dumps(one["function"]["arguments"])
    return message


def reference(text, record, **options):
    """None if it does not render. A few templates take content only as parts, or arguments only as text."""
    options |= {"chat_template": text, "tools": record["tools"]}
    for form in (dict, with_parts, with_quoted_arguments):
        try:
            found = tokenizer().apply_chat_template(list(map(form, record["messages"])), **options)
        except Exception:
            continue
        if "USER one" in tokenizer().decode(found["input_ids"]):
            return found
    return None


def writes_what_is_trained(text, record):
    """Whether the reference's text has all that the assistant says, but for its reasoning before the last answer."""
    written = tokenizer().decode(reference(text, record)["input_ids"])
    *earlier, last = [message for message in record["messages"] if message["role"] == "assistant"]
    said = re.findall(r"ANSWER [\w ]+", json.dumps([earlier, last], ensure_ascii=False))
    optional = re.findall(r"ANSWER first thought", json.dumps(earlier))
    if earlier and earlier[-1].get("tool_calls") and earlier[-1]["content"]:  # gpt-oss takes such text for reasoning
        alone = reference(text, record | {"messages": record["messages"][:2]})
        optional += [earlier[-1]["content"]] * bool(alone and "ANSWER one" in tokenizer().decode(alone["input_ids"]))
    calls = json.dumps([one for message in (*earlier, last) for one in message.get("tool_calls", ())])
    has_calls = all(word in written.rpartition("USER one")[2] for word in ("weather", "days") if word in calls)
    return has_calls and all(words in written for words in said if words not in optional)


@pytest.fixture(autouse=True)
def on_the_pinned_date(monkeypatch):
    monkeypatch.setattr(
        "transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: datetime(2026, 1, 1))
    )


@pytest.mark.parametrize("path", stock_templates(), ids=lambda path: path.stem)
def test_ids_and_masks(path):
    text, copy_path = path.read_text(), path.with_stem(f"{path.stem}_training")
    marked_text = copy_path.read_text() if copy_path.exists() and "endgeneration" not in text else text
    records = [
        {"messages": chat, "tools": [WEATHER] if "tool" in name else None} for name, chat in CONVERSATIONS.items()
    ]
    records = [record for record in records if reference(text, record)]
    assert records
    whole = [record for record in records if writes_what_is_trained(text, record)]
    settings = {"chat": "messages", "chat_template": path, "engine": "reference"}
    rows = streamed(records, tokenizer(), on_bad_record="skip", **settings)
    if len(whole) < len(records):
        with pytest.raises(InputError, match="the chat template leaves out .*ignore="):
            streamed(records, tokenizer(), **settings)
    for record, row in zip(whole, rows, strict=True):
        assert row["input_ids"] == reference(text, record)["input_ids"]
        learnt = "".join(trained(tokenizer(), row))
        assert learnt.count("ANSWER") == tokenizer().decode(row["input_ids"]).count("ANSWER") > 0
        assert not re.search("USER one|USER two|SYSTEM text|RESULT [12]|SCHEMA", learnt)

        has_markers = re.search(r"{%-?\s*generation", marked_text)
        theirs = has_markers and reference(marked_text, record, return_assistant_tokens_mask=True)
        writes_calls = not record["tools"] or "ANSWER city" in learnt
        if theirs and theirs["input_ids"] == row["input_ids"] and writes_calls:
            places = zip(row["input_ids"], row["labels"], theirs["assistant_masks"], strict=True)
            differing = tokenizer().decode([token for token, label, bit in places if (label != IGNORED) != bit])
            allowed = next((pattern for start, pattern in DIFFERENCES.items() if path.stem.startswith(start)), "")
            assert re.fullmatch(f"({allowed})*", differing), ascii(differing)


@pytest.mark.parametrize("path", stock_templates(), ids=lambda path: path.stem)
def test_a_skeleton_gives_the_spans_that_marks_give(path):
    """A field that no template reads keeps a conversation from having a skeleton."""
    rng, text = random.Random(path.stem), path.read_text()
    renderer = ChatRenderer(
        ChatTemplateSource("t", text, text, (("bos_token", "<s>"), ("eos_token", "</s>")), date(2026, 1, 1))
    )
    words = ["a", "b c", "\n", " ", "<think>", "</think>", "<|im_end|>", "assistant"]
    compared = 0
    for _ in range(40):
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(1, 3)
        messages = [Message(role, "".join(rng.choices(words, k=2)) + "x" + rng.choice(words)) for role in roles]
        with suppress(BadChat):
            marked = renderer.render_example(Chat([one._replace(fields={"id": 1}) for one in messages]), "assistant")
            assert renderer.render_example(Chat(messages), "assistant") == marked
            compared += 1
    assert compared >= 5
