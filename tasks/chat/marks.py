"""Find where a template puts each message's text, by rendering the conversation again with marks around that text.

Searching the rendering for the text would find a user's quotation of it too. The marks are taken out again, and the
result must be the real rendering. So they cannot have changed what the template did.
"""

from collections.abc import Iterator
from enum import Enum
from itertools import count
from typing import Any, NamedTuple

from tokenmill.tasks.chat.messages import ASSISTANT, REASONING_FIELDS, BadChat, Chat, Message
from tokenmill.tasks.chat.template import ChatTemplate

BLOCK = -1  # in place of a message's number, for the marks around a template's own `generation` blocks
CHANGED = (
    "the chat template treats the text differently once it is marked, so the assistant's part is not sure. "
    "Use a --chat-template with {% generation %} markers"
)


class Field(Enum):
    """What a mark stands beside."""

    TEXT = "text"
    NAME = "name"  # of a function that is called. Templates repeat it beside the result, so only the first counts.


class Mark(NamedTuple):
    """The start or the end of one text of a message, as a place in the real rendering."""

    place: int
    message: int
    is_end: bool
    field: Field


class Marked(NamedTuple):
    """A conversation's real rendering, and its marks in the order of that text."""

    text: str
    marks: list[Mark]
    left_out: int  # how many messages and tool calls the template has not written


def marked(template: ChatTemplate, chat: Chat, *, as_prompt: bool = False, marks_messages: bool = True) -> Marked:
    """Render a conversation, and locate its messages. Raises BadChat if the marks change the rendering."""
    text = template.render(chat, as_prompt=as_prompt)
    marker = _Marker(next(fence for fence in _fences() if fence not in text))
    messages = list(map(marker.message, count(), chat.messages)) if marks_messages else chat.messages
    opening, _, closing = marker.around("|", BLOCK, Field.TEXT).partition("|")
    with_marks = template.render(Chat(messages, *chat[1:]), as_prompt=as_prompt, block_marks=(opening, closing))
    parts = with_marks.split(marker.fence)
    if "".join(parts[::2]) != text:
        raise BadChat(CHANGED)

    marks, place, meanings = [], 0, marker.meanings
    for before, code in zip(parts[::2], parts[1::2], strict=False):
        place += len(before)
        if meaning := meanings.get(code):
            marks.append(Mark(place, *meaning))
            if meaning[2] is Field.NAME:
                del meanings[code]
    missing = {meaning[0] for meaning in meanings.values()} - {mark.message for mark in marks} - {BLOCK}
    missing |= {message for message, _, field in meanings.values() if field is Field.NAME}
    return Marked(text, marks, len(missing))


def _fences() -> Iterator[str]:
    """Text that no filter of case, JSON or `repr` changes, and whose end cannot be the start of another."""
    return (f"~{number}@" for number in count(7351))


class _Marker:
    """Puts marks into messages. A mark is a code between two fences."""

    def __init__(self, fence: str) -> None:
        self.fence = fence
        self.meanings: dict[str, tuple[int, bool, Field]] = {}  # by code

    def message(self, number: int, message: Message) -> Message:
        copy = message.copy()
        if "content" in message:
            copy["content"] = self.value(message["content"], number)
        if len(message) > 2 or "content" not in message:
            copy |= {name: self.value(message[name], number) for name in REASONING_FIELDS if name in message}
            if message.get("tool_calls"):
                copy["tool_calls"] = [self.call(call, number) for call in message["tool_calls"]]
        if message["role"] == ASSISTANT and copy == message:  # an empty answer still has a turn to end
            copy["content"] = self.around(message.get("content", ""), number, Field.TEXT)
        return copy

    def call(self, call: Message, number: int) -> Message:
        function = call["function"]
        name, arguments = self.around(function["name"], number, Field.NAME), self.value(function["arguments"], number)
        return {**call, "function": {**function, "name": name, "arguments": arguments}}

    def value(self, value: Any, number: int) -> Any:
        """Every text in a value, marked inside the whitespace that a template may trim. An empty one stays empty."""
        if isinstance(value, str):
            core = value.strip()
            if len(core) == len(value):
                return core and self.around(core, number, Field.TEXT)
            return value.replace(core, self.around(core, number, Field.TEXT), 1) if core else value
        if isinstance(value, dict):
            return {name: self.value(item, number) for name, item in value.items()}
        return [self.value(item, number) for item in value] if isinstance(value, list) else value

    def around(self, text: str, number: int, field: Field) -> str:
        fence, opening, closing = self.fence, str(len(self.meanings)), str(len(self.meanings) + 1)
        self.meanings[opening], self.meanings[closing] = (number, False, field), (number, True, field)
        return f"{fence}{opening}{fence}{text}{fence}{closing}{fence}"
