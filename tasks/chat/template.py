"""Render a chat template to the very text that transformers' `apply_chat_template` gives, in Jinja's sandbox."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from typing import Any, NoReturn

import orjson
from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.tasks.chat.conversation import ASSISTANT, SYSTEM, USER, BadChat, Chat, Json, Message
from tokenmill.tasks.common.errors import InputError

BLOCK_MARKS = "tokenmill_block_marks"  # the variable that holds what to write around each `generation` block
DICT_ATTRIBUTES = frozenset(dir(dict))
LOOP_COUNTERS = frozenset(("first", "last", "index", "index0", "length"))
PROBE = "73519"
PROBE_TOOL: Json = {
    "type": "function",
    "function": {"name": "f", "description": "F", "parameters": {"type": "object", "properties": {}}},
}


@dataclass(frozen=True)
class ChatTemplateSource:
    """The text of a chat template, and the constants that it is given. It is sent with each task."""

    name: str
    text: str
    text_for_tools: str  # a tokenizer may have another template for conversations with tools
    special_tokens: tuple[tuple[str, str], ...]  # such as ("bos_token", "<s>")
    today: date
    wraps_texts: bool = False  # a prompt and an answer that are plain texts go through it too
    control_tokens: tuple[str, ...] = ()  # which a user's or a tool's text must not spell
    escapes_all_roles: bool = False  # nor any other text of a record, as `sanitize_control_tokens` asks

    @property
    def recorded(self) -> dict[str, str]:
        """What an output records of it, as the setting `chat_template`."""
        content = orjson.dumps([self.text, self.text_for_tools, self.special_tokens, self.wraps_texts])
        return {"name": self.name, "sha256": hashlib.sha256(content).hexdigest()}

    @property
    def prints_date(self) -> bool:
        """Whether the template asks for the date."""
        return "strftime_now" in self.text + self.text_for_tools


class ChatTemplate:
    """One compiled template."""

    def __init__(self, source: ChatTemplateSource, text: str) -> None:
        sandbox = _FastSandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        constants = {
            "raise_exception": _raise_exception,
            "strftime_now": datetime.combine(source.today, time()).strftime,
        }
        self._constants = {**sandbox.globals, **constants, "documents": None, **dict(source.special_tokens)}
        try:
            self._template = sandbox.from_string(text)
        except TemplateSyntaxError as error:
            place = f"The chat template {source.name!r}, line {error.lineno}"
            raise InputError(f"{str(error.message).rstrip('.')}.", "Fix it, or name another.", place=place) from None
        self.eos_token = dict(source.special_tokens).get("eos_token")
        self.has_generation_tags = any(name.name == BLOCK_MARKS for name in sandbox.parse(text).find_all(nodes.Name))
        self._adapters: list[Callable[[Json], Json]] = []
        probe = Message(USER, PROBE)
        self._adapt_if_needed(_wrap_content_in_parts, Chat([probe]))  # for models that see images
        self._adapt_if_needed(_serialize_call_arguments, make_tool_call_probe({"x": PROBE}))  # for DeepSeek's
        # OpenAI's form has no content beside a call.
        self._adapt_if_needed(_add_empty_content, Chat([probe, make_tool_call_probe({}, None).messages[1]]))
        self.writes_text_beside_calls = self._writes_probe(make_tool_call_probe({}, PROBE))
        tools = [{**PROBE_TOOL, "function": {**PROBE_TOOL["function"], "name": f"f{PROBE}"}}]
        starts = ([Message(USER, "Q")], [Message(SYSTEM, "S"), Message(USER, "Q")])
        self.writes_tools = any(self._writes_probe(Chat(start, tools)) for start in starts)

    def render(
        self,
        chat: Chat,
        messages: Sequence[Json] = (),
        *,
        as_prompt: bool = False,
        block_marks: tuple[str, str] = ("", ""),
    ) -> str:
        """The conversation's text, with `messages` in place of its own if there are any.

        `as_prompt` adds the header of the assistant's next turn.
        """
        messages = messages or [message.to_template_dict() for message in chat.messages]
        for adapt in self._adapters:
            messages = list(map(adapt, messages))
        variables = {**self._constants, **((chat.options and orjson.loads(chat.options)) or {})}
        variables |= {"messages": messages, "tools": chat.tools, "add_generation_prompt": as_prompt}
        variables[BLOCK_MARKS] = block_marks
        try:
            # `Template.render` would merge the globals in again, which takes as long as a short conversation does.
            return "".join(self._template.root_render_func(self._template.new_context(variables, shared=True)))
        except MemoryError:
            raise
        except Exception as error:  # a template can fail in any way that Python can
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            raise BadChat(f"the chat template fails on it: {cause:.300}", "Fix the record") from None

    def _adapt_if_needed(self, adapt: Callable[[Json], Json], probe: Chat) -> None:
        """Pass messages in another form, if the template writes the probe's text only in that form."""
        adapted = [adapt(message.to_template_dict()) for message in probe.messages]
        if not self._writes_probe(probe) and self._writes_probe(probe, adapted):
            self._adapters.insert(0, adapt)

    def _writes_probe(self, probe: Chat, messages: Sequence[Json] = ()) -> bool:
        try:
            return PROBE in self.render(probe, messages)
        except BadChat:
            return False


def make_tool_call_probe(arguments: Any, content: str | None = "") -> Chat:
    """A question that is answered with a tool call."""
    call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return Chat([Message(USER, "Q"), Message(ASSISTANT, content, calls=[call])], [PROBE_TOOL])


def _add_empty_content(message: Json) -> Json:
    return message if "content" in message else {**message, "content": ""}


def _wrap_content_in_parts(message: Json) -> Json:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _serialize_call_arguments(message: Json) -> Json:
    if not message.get("tool_calls"):
        return message
    calls = [
        {**call, "function": {**call["function"], "arguments": _to_json(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


class _FastSandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Get an attribute, and skip Jinja's checks where none is needed, as for `message.role` and `loop.first`."""
        if type(obj) is LoopContext and attribute in LOOP_COUNTERS:
            return getattr(obj, attribute)
        if type(obj) is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}`, with which a template says itself what is trained."""

    tags = {"generation"}  # noqa: RUF012  (as Jinja declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_between_marks", [nodes.Name(BLOCK_MARKS, "load")])
        return nodes.CallBlock(call, [], [], body).set_lineno(line)

    def _between_marks(self, marks: tuple[str, str], caller: Callable[[], str]) -> str:
        return marks[0] + caller() + marks[1]


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would sort the keys, and escape for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
