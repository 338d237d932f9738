"""Find where a template puts each message's text, and what it leaves out, by rendering again with marks around texts.

Searching the rendering for a text would find a user's quotation of it too. The marks are taken out again, and the
result must be the real rendering. So they cannot have changed what the template did.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from enum import Enum
from itertools import count
from typing import Any, NamedTuple

from tokenmill.tasks.chat.conversation import ASSISTANT, USER, BadChat, Chat, Json, Message, TextPart
from tokenmill.tasks.chat.messages import INLINE_REASONING, TEXT_BESIDE_CALLS, find_suspect_fields, suspect_field_error
from tokenmill.tasks.chat.template import PROBE, ChatTemplate
from tokenmill.tasks.chat.unknown_fields import FieldKind
from tokenmill.tasks.common.errors import RecordFault

TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]|◁[^▷\s]+▷"
GENERATION_BLOCK = -1  # in place of a message's number, for the marks around a template's own `generation` blocks
MARKS_CHANGED_RENDERING = RecordFault(
    "the chat template treats the text differently once it is marked, so the assistant's part is not sure",
    "Use a --chat-template with {% generation %} markers",
)

ANOTHER_TEMPLATE = "Name a --chat-template that writes it"


class MessageField(Enum):
    """What a mark stands beside."""

    CONTENT = "content"
    REASONING = "reasoning"
    NAME = "name"  # of a function that is called. Templates repeat it beside the result, so only the first counts.
    ARGUMENT = "argument"
    UNTRAINED = "untrained"  # a part within the content or the reasoning


class TextBoundaryMark(NamedTuple):
    """The start or the end of one text of a message, as a place in the rendering."""

    place: int
    message: int
    is_end: bool
    field: MessageField


class Omission(NamedTuple):
    """A text of a message that the template has not written."""

    message: int
    field: MessageField
    is_partial: bool  # it has written some of the text, such as all but the reasoning at its start


class MarkedRendering(NamedTuple):
    """A conversation's real rendering, and what the marks have shown of it."""

    text: str
    marks: list[TextBoundaryMark] | None  # in the order of the text, or None if they have changed the rendering
    omissions: list[Omission]

    def require_marks(self) -> tuple[str, list[TextBoundaryMark], list[Omission]]:
        """Return the text, the marks and the omissions. Raises BadChat if marking has changed the rendering."""
        if self.marks is None:
            raise BadChat(*MARKS_CHANGED_RENDERING)
        return self.text, self.marks, self.omissions


def render_with_marks(
    template: ChatTemplate, chat: Chat, *, as_prompt: bool = False, marks_messages: bool = True
) -> MarkedRendering:
    """Render a conversation, and locate its messages."""
    messages = [message.to_template_dict() for message in chat.messages]
    text = template.render(chat, messages, as_prompt=as_prompt)
    marker = _MessageMarker(next(fence for fence in _generate_fences() if fence not in text))
    if marks_messages:
        messages = list(map(marker.mark_message, count(), chat.messages, messages))
    opening, _, closing = marker.enclose_in_marks("|", GENERATION_BLOCK, MessageField.CONTENT).partition("|")
    parts = template.render(chat, messages, as_prompt=as_prompt, block_marks=(opening, closing)).split(marker.fence)
    unmarked = "".join(parts[::2])

    marks, place, meanings = [], 0, marker.meanings
    places: dict[str, int] = {}  # of each code's first mark
    for before, code in zip(parts[::2], parts[1::2], strict=False):
        place += len(before)
        if (meaning := meanings.get(code)) and not (code in places and meaning[2] is MessageField.NAME):
            marks.append(TextBoundaryMark(place, *meaning))
            places.setdefault(code, place)
    omissions = []
    for opening, closing, core in marker.texts:
        if opening not in places or places.get(closing, 0) - places[opening] < len(core):
            number, _, field = meanings[opening]
            is_partial = opening in places or closing in places
            if not (is_partial and _contains_ignoring_tags(_text_between_neighbours(unmarked, marks, number), core)):
                omissions.append(Omission(number, field, is_partial))
    return MarkedRendering(text, marks if unmarked == text else None, omissions)


def _text_between_neighbours(text: str, marks: Sequence[TextBoundaryMark], number: int) -> str:
    """The text between the message before this one and the message after it."""
    start = max((mark.place for mark in marks if GENERATION_BLOCK < mark.message < number), default=0)
    return text[start : min((mark.place for mark in marks if mark.message > number), default=None)]


def _contains_ignoring_tags(written: str, text: str) -> bool:
    """Whether all of a text is written, though a template may have changed its tags and its whitespace."""
    written = "".join(written.split())
    return all("".join(piece.split()) in written for piece in re.split(TAG, text))


def _generate_fences() -> Iterator[str]:
    """Yield delimiters for marks, which no filter of case, JSON or `repr` changes, and which cannot overlap."""
    return (f"~{number}@" for number in count(7351))


class _MessageMarker:
    """Puts marks into messages. A mark is a code between two fences."""

    def __init__(self, fence: str) -> None:
        self.fence = fence
        self.meanings: dict[str, tuple[int, bool, MessageField]] = {}  # by code
        self.texts: list[tuple[str, str, str]] = []  # that the template should write, each after its two codes

    def mark_message(self, number: int, message: Message, plain: Json) -> Json:
        """A marked copy of a message in the template's form."""
        copy = plain.copy()
        if message.content is not None:
            copy["content"] = self.mark_value(message.content, number, MessageField.CONTENT, message.parts)
        if reasoning := message.reasoning:
            text = self.mark_value(reasoning.text, number, MessageField.REASONING, reasoning.parts)
            copy |= dict.fromkeys(reasoning.names, text)
        if message.calls:
            copy["tool_calls"] = [self.mark_tool_call(call, number) for call in message.calls]
        if message.role == ASSISTANT and copy == plain:  # an empty answer still has a turn to end
            copy["content"] = self.enclose_in_marks(message.content or "", number, MessageField.CONTENT)
        return copy

    def mark_tool_call(self, call: Json, number: int) -> Json:
        function = call["function"]
        name = self.mark_value(function["name"], number, MessageField.NAME)
        arguments = self.mark_value(function["arguments"], number, MessageField.ARGUMENT)
        return {**call, "function": {**function, "name": name, "arguments": arguments}}

    def mark_value(self, value: Any, number: int, field: MessageField, parts: Sequence[TextPart] = ()) -> Any:
        """Every text in a value, marked inside the whitespace that a template may trim. An empty one stays empty."""
        if isinstance(value, str):
            if not (core := value.strip()):
                return value
            inner = self.mark_untrained_parts(parts, number) if parts else core
            self.texts.append((str(len(self.meanings)), str(len(self.meanings) + 1), core))
            inner = self.enclose_in_marks(inner, number, field)
            return inner if len(core) == len(value) else value.replace(core, inner, 1)
        if isinstance(value, dict):
            return {name: self.mark_value(item, number, field) for name, item in value.items()}
        return [self.mark_value(item, number, field) for item in value] if isinstance(value, list) else value

    def mark_untrained_parts(self, parts: Sequence[TextPart], number: int) -> str:
        """The stripped text of some parts, with marks around those that are not trained."""
        whole, start, pieces = "".join(part.text for part in parts), 0, []
        first, last = len(whole) - len(whole.lstrip()), len(whole.rstrip())
        for part in parts:
            piece = whole[max(start, first) : min(start := start + len(part.text), last)]
            pieces.append(
                self.enclose_in_marks(piece, number, MessageField.UNTRAINED) if piece and not part.is_trained else piece
            )
        return "".join(pieces)

    def enclose_in_marks(self, text: str, number: int, field: MessageField) -> str:
        fence, opening, closing = self.fence, str(len(self.meanings)), str(len(self.meanings) + 1)
        self.meanings[opening], self.meanings[closing] = (number, False, field), (number, True, field)
        return f"{fence}{opening}{fence}{text}{fence}{closing}{fence}"


def count_omissions(
    template: ChatTemplate, chat: Chat, omissions: Sequence[Omission], trained: Collection[int]
) -> tuple[int, int]:
    """Count the messages and tool lists that the template left out, and the turns whose reasoning it left out.

    What a model can do without is only counted. Trained content raises BadChat, except for reasoning that templates
    keep only in the last answer.
    """
    _check_unknown_fields(template, chat)
    lacks_tools = bool(chat.tools) and not template.writes_tools
    if not omissions:
        return lacks_tools, 0
    last = max((number for number, message in enumerate(chat.messages) if message.role == ASSISTANT), default=None)
    messages, reasoning = set[int](), set[int]()
    for omission in omissions:
        number, field, is_partial = omission
        message = chat.messages[number]
        is_thought = field is MessageField.REASONING or (
            field is MessageField.CONTENT
            and message.role == ASSISTANT
            and (is_partial or (bool(message.calls) and template.writes_text_beside_calls))
        )
        is_needed = number in trained and (number == last or not is_thought)
        if is_needed or (message.role == USER and field is MessageField.CONTENT and not is_partial):
            raise _omission_error(omission, message)
        (reasoning if is_thought else messages).add(number)
    return len(messages) + lacks_tools, len(reasoning)


def _check_unknown_fields(template: ChatTemplate, chat: Chat) -> None:
    """Raise BadChat for a field that looks as if it bears on training, unless the rendering depends on it."""
    suspects: dict[str, BadChat] = {}
    for number, message in enumerate(chat.messages, 1):
        for name, kind in find_suspect_fields(message.fields).items() if message.fields else ():
            if not (kind is FieldKind.REASONING and message.reasoning):  # APIs give the same reasoning twice
                suspects.setdefault(name, suspect_field_error(f"message {number}", name, kind))
    for name, refusal in suspects.items():
        if not _rendering_depends_on(template, chat, name):
            raise refusal


def _rendering_depends_on(template: ChatTemplate, chat: Chat, field: str) -> bool:
    messages = [message.to_template_dict() for message in chat.messages]
    without = [{name: value for name, value in one.items() if name != field} for one in messages]
    changed = [one | {field: PROBE} if field in one else one for one in messages]
    try:
        return len({template.render(chat, one, block_marks=("[", "]")) for one in (messages, without, changed)}) > 1
    except BadChat:  # it has rendered the real messages, so it fails on the change
        return True


def _omission_error(omission: Omission, message: Message) -> BadChat:
    """Say what the template has left out, and what the user can do about it."""
    what, ignored = "the text of", ""
    if omission.field is MessageField.REASONING and message.reasoning:
        what, ignored = "the reasoning of", message.reasoning.field
    elif omission.field in (MessageField.NAME, MessageField.ARGUMENT):
        what, ignored = "a tool call in", "tool_calls"
    elif omission.is_partial and "</think>" in message.content:
        what, ignored = "the reasoning of", f"'{INLINE_REASONING}'"
    elif message.calls:
        what, ignored = "the text beside the tool call in", TEXT_BESIDE_CALLS
    elif omission.is_partial:
        what = "some of the text of"
    remedy = f"{ANOTHER_TEMPLATE}, or to train without it pass --ignore {ignored}" if ignored else ANOTHER_TEMPLATE
    return BadChat(f"the chat template leaves out {what} message {omission.message + 1}", remedy)
