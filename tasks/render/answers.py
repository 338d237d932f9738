"""What `--completion` and `--chosen` share: a prompt and its answers, each of which is text or messages."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.chat.messages import ASSISTANT, USER, Message, are_messages, messages_of
from tokenmill.tasks.render.masks import PASSED_ON
from tokenmill.tasks.render.nested import as_text_or_messages
from tokenmill.tasks.render.protocol import Converter
from tokenmill.tasks.render.text import TextTemplate, parse_template
from tokenmill.tasks.sources.cells import as_text

Part = str | list[Message]


@dataclass(frozen=True)
class PromptAndAnswers:
    """Where a record has its prompt and its answers."""

    templates: Mapping[str, TextTemplate]  # by flag
    text_flags: frozenset[str]  # those that were given a template and no bare column, and so are never messages
    is_always_chat: bool  # `--chat-template` was given, so texts become messages too

    @classmethod
    def parse(cls, flags: Mapping[str, str | None], *, is_always_chat: bool) -> Self:
        """Parse the values of these flags, less those that were not given."""
        given = {flag: word for flag, word in flags.items() if word is not None}
        templates = {flag: parse_template(flag, word) for flag, word in given.items()}
        return cls(templates, frozenset(flag for flag, word in given.items() if "{" in word), is_always_chat)

    @property
    def flags(self) -> dict[str, str]:
        """The columns to read, each with the flag that names it."""
        return {column: flag for flag, template in self.templates.items() for column in template.columns}

    @property
    def inputs(self) -> dict[str, Converter]:
        """Those columns with their converters."""
        return {name: as_text if flag in self.text_flags else as_text_or_messages for name, flag in self.flags.items()}

    def render(self, columns: Mapping[str, pa.StringArray]) -> list[pa.StringArray]:
        """An array for each flag, and then those that are passed on to a chat template."""
        texts = [_filled(template, columns, is_answer=flag != "--prompt") for flag, template in self.templates.items()]
        return [*texts, *(columns[name] for name in PASSED_ON)]

    def parts_of(self, cells: Sequence[str]) -> list[Part]:
        """A record's prompt and answers: all text, or all messages. With no `--prompt`, the prompt is empty."""
        flagged = zip(self.templates, cells, strict=True)
        parts = [cell if flag in self.text_flags else _part_of(cell) for flag, cell in flagged]
        prompt, *answers = parts if "--prompt" in self.templates else ["", *parts]
        if not self.is_always_chat and all(isinstance(part, str) for part in parts):
            return [prompt, *answers]
        # Many datasets have the prompt by itself, and again at the start of each answer's conversation.
        questions = _as_messages(prompt, USER)
        conversations = [_as_messages(answer, ASSISTANT) for answer in answers]
        if isinstance(prompt, str):
            questions = [] if all(_asks(messages, prompt) for messages in conversations) else questions
        elif all(messages[: len(prompt)] == prompt for messages in conversations):
            conversations = [messages[len(prompt) :] for messages in conversations]
        return [questions, *conversations]


def _filled(template: TextTemplate, columns: Mapping[str, pa.StringArray], *, is_answer: bool) -> pa.StringArray:
    """An answer whose columns are all empty is none, whatever its template puts around them."""
    texts = template.fill(columns)
    sizes = np.sum([pc.binary_length(columns[name]) for name in template.columns], axis=0)
    return pc.if_else(sizes > 0, texts, "") if is_answer and not sizes.all() else texts


def _part_of(cell: str) -> Part:
    if cell.startswith("["):
        with suppress(ValueError):
            if are_messages(value := orjson.loads(cell)):
                return messages_of(value)
    return cell


def _as_messages(part: Part, role: str) -> list[Message]:
    if isinstance(part, str):
        return [{"role": role, "content": part}] if part else []
    return part


def _asks(messages: Sequence[Message], prompt: str) -> bool:
    """Whether a message of the user is this prompt."""
    return any(message["role"] == USER and message.get("content", "").strip() == prompt.strip() for message in messages)
