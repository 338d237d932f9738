"""Keep a user's or a tool's text from forging a turn by spelling a control token, such as `<|im_end|>`.

Each such spelling is bracketed before the template sees it. The brackets then become cuts in the rendered text, and
what lies between them is encoded as plain text. The ids are those of transformers' `sanitize_control_tokens`.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import count
from typing import Any

import orjson

from tokenmill.tasks.chat.conversation import (
    TOOL_ROLES,
    USER,
    Chat,
    Message,
    Reasoning,
    RenderedExample,
    TextFragment,
    TextPart,
)
from tokenmill.tasks.chat.template import ChatTemplateSource

DISTRUSTED_ROLES = (USER, *TOOL_ROLES)
OPEN, CLOSE = "(", ")"  # after a fence, which no filter of case, JSON or `repr` changes


class ControlTokenEscaper:
    """Puts brackets around the control tokens in untrusted text, and turns them into cuts after rendering."""

    def __init__(self, source: ChatTemplateSource) -> None:
        self._source = source
        self._tokens = frozenset(source.control_tokens)
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._tokens, key=len, reverse=True))) or "(?!)")

    def escape(self, chats: Sequence[Chat]) -> tuple[Sequence[Chat], str]:
        """Bracket the control tokens in one record's conversations. Also return the brackets' fence, or "" if none."""
        if not any(map(self._has_untrusted_token, chats)):
            return chats, ""
        taken = repr(chats) + self._source.text + self._source.text_for_tools
        fence = next(fence for number in count(1) if (fence := f"~0{number}@") not in taken)
        return [self._escape_chat(chat, fence) for chat in chats], fence

    def unescape(self, example: RenderedExample, fence: str) -> RenderedExample:
        """Take the brackets out of a rendering, and note their places as its fragments."""
        if not fence:
            return example
        first, *pieces = re.split(f"{re.escape(fence)}(?=[()])", example.text)
        text, fragments, brackets = [first], list[TextFragment](), list[int]()
        place, width = len(first), len(fence) + 1
        for piece, following in zip(pieces, [*pieces[1:], ""], strict=False):
            # A template that splits a message at a token leaves a bracket alone, with its own text after it.
            fragments.append(
                TextFragment(place, piece[0] + following[:1] == OPEN + CLOSE and piece[1:] in self._tokens)
            )
            brackets.append(place + width * len(brackets))
            text.append(piece[1:])
            place += len(piece) - 1
        spans = [(a - width * bisect_left(brackets, a), b - width * bisect_left(brackets, b)) for a, b in example.spans]
        return example._replace(text="".join(text), spans=spans, fragments=fragments)

    def _has_untrusted_token(self, chat: Chat) -> bool:
        if self._source.escapes_all_roles:
            return self._has_control_token(chat)
        for message in chat.messages:
            is_distrusted = message.role in DISTRUSTED_ROLES
            if is_distrusted and (
                self._has_control_token(message.content) or (message.fields and self._has_control_token(message.fields))
            ):
                return True
        return bool(chat.tools) and self._has_control_token(chat.tools)

    def _has_control_token(self, value: Any) -> bool:
        if isinstance(value, str):
            return bool(self._pattern.search(value))
        if isinstance(value, dict):
            return any(map(self._has_control_token, value.items()))
        return isinstance(value, list | tuple) and any(map(self._has_control_token, value))

    def _escape_chat(self, chat: Chat, fence: str) -> Chat:
        def bracket(value: Any) -> Any:
            if isinstance(value, str):
                return self._pattern.sub(lambda found: f"{fence}{OPEN}{found[0]}{fence}{CLOSE}", value)
            if isinstance(value, dict):
                return {bracket(name): bracket(item) for name, item in value.items()}
            if isinstance(value, Message | Reasoning | TextPart):
                return type(value)(*map(bracket, value))
            return list(map(bracket, value)) if isinstance(value, list) else value

        is_all = self._source.escapes_all_roles
        messages = [bracket(one) if is_all or one.role in DISTRUSTED_ROLES else one for one in chat.messages]
        options = (
            orjson.dumps(bracket(orjson.loads(chat.options))).decode() if is_all and chat.options else chat.options
        )
        return chat._replace(messages=messages, tools=bracket(chat.tools), options=options)
