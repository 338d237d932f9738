"""The typed form that every conversation has before a template sees it, and what rendering makes of it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenmill.tasks.common.errors import RecordError

Json = dict[str, Any]
Span = tuple[int, int]  # in characters

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
SYSTEM_ROLES, TOOL_ROLES = (SYSTEM, "developer"), (TOOL, "ipython", "environment")


class BadChat(RecordError):
    """A conversation cannot be read, rendered or masked."""


class TextPart(NamedTuple):
    """A stretch of a message's text that has a loss flag of its own."""

    text: str
    is_trained: bool


class Reasoning(NamedTuple):
    """What the assistant thinks before it answers."""

    text: str
    field: str  # as the record spells it
    parts: Sequence[TextPart] = ()  # of the text, if some are not trained

    @property
    def names(self) -> tuple[str, ...]:
        """The fields in which a template gets it, since templates differ in which they read."""
        return "reasoning_content", "thinking", self.field


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str
    content: Any = None  # text, but a tool's result may be any value
    is_trained: bool | None = None  # if a loss flag says otherwise than its role
    parts: Sequence[TextPart] = ()  # of the content, if some are not trained
    reasoning: Reasoning | None = None
    calls: Sequence[Json] = ()  # each as {"type": "function", "function": {"name": ..., "arguments": {...}}}
    fields: Mapping[str, Any] | None = None  # the others, such as `tool_call_id`, which the template gets as they are

    @property
    def has_untrained_parts(self) -> bool:
        """Whether it is trained only in part."""
        return bool(self.parts or (self.reasoning and self.reasoning.parts))

    @property
    def comparison_key(self) -> tuple[Any, ...]:
        """What decides whether two messages are the same, whatever their flags and metadata."""
        content = self.content.strip() if isinstance(self.content, str) else self.content
        return self.role, content or None, list(self.calls), self.reasoning and self.reasoning.text

    def to_template_dict(self) -> Json:
        """The message as chat templates take it."""
        role, content, _, _, reasoning, calls, fields = self
        message: Json = {"role": role} if content is None else {"role": role, "content": content}
        if reasoning:
            message |= dict.fromkeys(reasoning.names, reasoning.text)
        if calls:
            message["tool_calls"] = list(calls)
        return {**message, **fields} if fields else message


class Chat(NamedTuple):
    """A conversation, with what its record passes on to the template."""

    messages: Sequence[Message]
    tools: list[Json] | None = None
    options: str = ""  # `chat_template_kwargs`, as JSON
    prompt: tuple[int, int] = (0, 0)  # the range of the messages that `--prompt` gave, whose answers are not trained


class TextFragment(NamedTuple):
    """A stretch of a text that is encoded by itself. It reaches to the start of the next."""

    start: int
    is_literal: bool  # it spells a control token, and is encoded as plain text


class RenderedExample(NamedTuple):
    """A text to train on."""

    text: str
    spans: Sequence[Span] = ()  # those that are trained
    left_out_messages: int = 0  # untrained messages, tool calls and lists of tools that the template has not written
    left_out_reasoning: int = 0  # earlier or untrained turns whose reasoning it has not written
    fragments: Sequence[TextFragment] = ()  # but for the first, if the record spells control tokens
