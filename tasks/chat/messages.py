"""Read a conversation into typed messages, from any of the forms in which trainers publish their data.

The fields that we do not know go on to the template, and `marks.py` checks that it reads those that may matter.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any

import orjson

from tokenmill.tasks.chat.conversation import (
    ASSISTANT,
    SYSTEM,
    SYSTEM_ROLES,
    TOOL,
    TOOL_ROLES,
    USER,
    BadChat,
    Chat,
    Json,
    Message,
    Reasoning,
    TextPart,
)
from tokenmill.tasks.chat.serialized import deserialize, parse_serialized
from tokenmill.tasks.chat.tools import read_tool_calls, read_tools, split_thought_and_calls
from tokenmill.tasks.chat.unknown_fields import (
    EMPTY,
    FieldKind,
    classify_message_field,
    extract_texts,
    parse_if_nested,
    read_flag_as_number,
)
from tokenmill.tasks.common.errors import quote_names
from tokenmill.tasks.config.formats import ROLE_FIELDS

CALLING_ROLES = ("function_call", "tool_call", "tool_calls")  # the turn's text is the JSON of its calls
ROLES = {
    **{role: role for role in (*SYSTEM_ROLES, USER, ASSISTANT, *TOOL_ROLES)},
    **dict.fromkeys(("human", "prompter"), USER),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", *CALLING_ROLES), ASSISTANT),
    **dict.fromkeys(("function", "function_response", "tool_response", "observation", "observations"), TOOL),
}
TEXT_FIELDS = ("content", "value", "text", "parts", "refusal")
REASONING_FIELDS, CALL_FIELDS = ("reasoning_content", "thinking", "reasoning"), ("tool_calls", "function_call")
WEIGHT_FIELDS = ("weight", "loss_weight", "loss_scale")  # OpenAI's, LLaMA-Factory's and ms-swift's
SWITCH_FIELDS = ("loss", "train", "training", "output_with_loss")  # ms-swift's, Axolotl's and XTuner's
MASKED_FIELD = "masked"  # torchtune's, which says the opposite
RANGE_FIELDS = ("train_detail", "training_detail")  # Axolotl's, for ranges of characters
FLAG_FIELDS = frozenset((*WEIGHT_FIELDS, *SWITCH_FIELDS, MASKED_FIELD, *RANGE_FIELDS))
CONTENT_FIELDS = frozenset((*TEXT_FIELDS, *REASONING_FIELDS, *CALL_FIELDS))
KNOWN_FIELDS = CONTENT_FIELDS | FLAG_FIELDS | {*ROLE_FIELDS}
# An object with no role may be a whole exchange.
QUESTION_FIELDS = ("human", "user", "instruction", "input", "prompt", "question", "query")
ANSWER_FIELDS = ("assistant", "gpt", "bot", "output", "completion", "answer", "response")

TEXT_PARTS, CALL_PARTS = ("text", "input_text", "output_text"), ("tool_call", "tool_use", "function_call")
RESULT_PARTS = ("tool_result", "tool_response")
PART_TYPE = re.compile("text|image|audio|video")  # a tool's result may be a list of objects with other types

INLINE_REASONING = "<think>"  # what `--ignore` calls the reasoning within an answer's text
TEXT_BESIDE_CALLS = "content"  # and the text beside a tool call
THOUGHT = re.compile(r"(?:\A|<think>)(?:(?!<think>).)*?</think>\s*", re.DOTALL)
MESSAGE_START = re.compile(r"""\s*(\[\s*)?\{\s*['"]""")
ROLE = re.compile(rf"""['"](?:role|from)['"]\s*:\s*['"](?:{"|".join(ROLES)})['"]""", re.IGNORECASE)
CUT_BEFORE_ROLE = re.compile(r"""\s*\[\s*\{\s*['"](?:role|content)['"]""")  # before its first role has been written


HISTORY, TOOLS, OPTIONS = "history", "tools", "chat_template_kwargs"
EARLIER_MESSAGES_KEY = "tokenmill:earlier"  # no template can have a variable of this name
EMPTY_CONTEXT = Chat(())


def is_message(value: Any) -> bool:
    """Whether a value is an object with a role and something to say."""
    names = {str(name).casefold() for name in value} if isinstance(value, dict) else set()
    return ("role" in names and bool(names & CONTENT_FIELDS)) or (
        "from" in names and bool(names & {"value", "content"})
    )


def parse_if_messages(text: str, what: str) -> Any:
    """The messages that a text spells, or None if it is only text. Raises BadChat if they are cut off."""
    if not (start := MESSAGE_START.match(text)):
        return None
    try:
        value = parse_serialized(text, what)
    except BadChat:
        if CUT_BEFORE_ROLE.match(text) or ROLE.search(text):
            raise BadChat(
                f"{what} starts as messages do, with {text!r:.60}, but is not JSON or is cut off",
                "Fix the record, or if it is text, name its column in braces",
            ) from None
        return None
    # An answer may well be a JSON object that has a `role`, so a lone one must have a role of ours.
    return value if (is_message(value[0]) if start[1] else is_message(value) and ROLE.search(text)) else None


@dataclass
class _MessageDraft:
    """A message while it is being read."""

    role: str
    where: str  # its name in errors
    is_trained: bool  # but for parts that say otherwise
    text: list[TextPart] = field(default_factory=list)
    reasoning: list[TextPart] = field(default_factory=list)
    reasoning_field: str = ""
    calls: list[Json] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # of tools, which Anthropic's form puts in a user's message

    def to_message(self, fields: Json) -> Message:
        flags = {part.is_trained for part in (*self.text, *self.reasoning) if part.text}
        if self.calls and True in flags and not self.is_trained:
            raise BadChat(f"{self.where} trains its text and not its tool calls", "Give those a message of their own")
        is_trained = self.is_trained if self.calls or not flags else True in flags
        text, thought = (_merge_parts_by_flag(parts) if is_trained else () for parts in (self.text, self.reasoning))
        return Message(
            self.role,
            _join_parts(self.text) if self.text or not self.calls else None,
            None if is_trained == (self.role == ASSISTANT) else is_trained,
            text,
            Reasoning(_join_parts(self.reasoning), self.reasoning_field, thought) if self.reasoning else None,
            self.calls,
            fields or None,
        )


@dataclass(frozen=True)
class MessageReader:
    """Reads conversations for one run."""

    ignored: frozenset[str] = frozenset()  # the names of `--ignore`, in lower case

    def read(self, value: Any, what: str) -> list[Message]:
        """Read a list of messages, which may be serialized, and may be changed. `what` names it in errors."""
        value = deserialize(value, what)
        if not isinstance(value, list) and not is_message(value):
            raise BadChat(f"{what} holds {value!r:.60} where a list of messages should be", "Fix the record")
        messages: list[Message] = []
        for number, item in enumerate(value if isinstance(value, list) else [value], 1):
            if type(item) is dict and len(item) == 2 and INLINE_REASONING not in self.ignored:
                role, text = item.get("role") or item.get("from"), item.get("content", item.get("value"))
                if type(text) is str and role in (USER, ASSISTANT, SYSTEM, "human", "gpt"):  # as most are
                    messages.append(Message(ROLES[role], text))
                    continue
            for fields in self._split_into_messages(deserialize(item, where := f"message {number}"), where):
                self._add_message(messages, fields, where)
        return messages

    def _split_into_messages(self, item: Any, where: str) -> Iterator[Json]:
        """The fields of each message in an item of the list, which is one message or a whole exchange."""
        if isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item):
            item = {USER: item[0], ASSISTANT: item[1]}
        if not isinstance(item, dict):
            raise BadChat(f"{where} is {item!r:.60}, and not an object with a role", "Fix the record")
        fields = self._normalize_fields(item)
        question, answer = (_find_first_field(names, fields) for names in (QUESTION_FIELDS, ANSWER_FIELDS))
        if _find_first_field(ROLE_FIELDS, fields) or not question or not answer:
            yield fields
            return
        for role, name in ((SYSTEM, SYSTEM), (USER, question)):
            if text := fields.pop(name, None):
                yield {"role": role, "content": text}
        yield {"role": ASSISTANT, "content": fields.pop(answer), **fields}

    def _normalize_fields(self, item: Json) -> Json:
        """An object less its null and its ignored fields, with the names that we know in lower case."""
        fields = {}
        for name, value in item.items():
            folded = name.strip().casefold()
            if value is not None and (folded not in self.ignored or folded in CONTENT_FIELDS):
                fields[folded if folded in KNOWN_FIELDS and folded not in item else name] = value
        return fields

    def _add_message(self, messages: list[Message], fields: Json, where: str) -> None:
        """Read one message, and add it to the conversation so far."""
        spelling = _pop_role(fields, where)
        if CONTENT_FIELDS.isdisjoint(fields):
            others = f", but only {quote_names(fields, 5)}" if fields else ""
            raise BadChat(f"{where} has no content{others}", "Fix the record")
        role = ROLES[spelling]
        draft = _MessageDraft(role, where, read_loss_flag(fields, where, default=role == ASSISTANT))
        content = _pop_content(fields, where, self.ignored)
        is_value = role in TOOL_ROLES and not isinstance(content, str | None) and not _is_list_of_parts(content, role)
        if spelling in CALLING_ROLES and isinstance(content, str):
            thought, draft.calls = split_thought_and_calls(content, where)
            draft.text = [TextPart(thought, draft.is_trained)]
        elif spelling in CALLING_ROLES and content is not None:
            draft.text, draft.calls = [TextPart("", draft.is_trained)], read_tool_calls(content, where)
        elif content is not None and not is_value:
            self._add_content(draft, content, fields)
        self._add_reasoning(draft, fields)
        for calls in [read_tool_calls(fields.pop(name), where) for name in CALL_FIELDS if name in fields]:
            if draft.calls and calls and [one["function"] for one in calls] != [one["function"] for one in draft.calls]:
                raise BadChat(f"{where} has different tool calls in two places", "Put them all in 'tool_calls'")
            draft.calls = draft.calls or calls
        for call in draft.calls:
            if (
                read_loss_flag(self._normalize_fields(call["function"] | call), where, default=draft.is_trained)
                != draft.is_trained
            ):
                raise BadChat(f"a tool call in {where} has a loss flag of its own", "Give it a message of its own")
        if spelling in CALLING_ROLES and not draft.calls:
            raise BadChat(f"a tool call in {where} names no function", "Fix the record")

        is_wrapper = bool(draft.calls or draft.results)  # it may be there only for those
        self._leave_out_ignored(draft)
        message = draft.to_message(fields)._replace(**({"content": content} if is_value else {}))
        messages += draft.results
        if spelling == "tool_call" and messages and _continues_turn(messages[-1], message):
            messages[-1] = messages[-1]._replace(calls=[*messages[-1].calls, *message.calls])
        elif message.content or message.calls or message.reasoning or not is_wrapper:
            messages.append(message)

    def _add_content(self, draft: _MessageDraft, content: Any, fields: Json) -> None:
        if isinstance(content, str):
            draft.text += split_by_loss_ranges(content, fields, draft.where, default=draft.is_trained)
        elif name := next((name for name in RANGE_FIELDS if fields.get(name)), None):
            raise BadChat(
                f"{draft.where} has {name!r} beside a list of parts", f"Flag the parts, or pass --ignore {name}"
            )
        elif _is_list_of_parts(content, draft.role):
            for part in content:
                self._add_part(draft, self._normalize_fields(part))
        else:
            raise BadChat(f"the content of {draft.where} is {content!r:.60}, and not text", "Fix the record")

    def _add_part(self, draft: _MessageDraft, part: Json) -> None:
        kind, where = str(part.pop("type", "text")).casefold(), f"a part of {draft.where}"
        if kind == "text" and part.get("thought") is True:  # Gemini's
            kind = "thinking"
        if kind in self.ignored:
            return
        is_trained = read_loss_flag(part, where, default=draft.is_trained)
        value = part.pop(_find_first_field((*TEXT_FIELDS, kind), part), None)
        if kind in CALL_PARTS:
            flags = {name: part.pop(name) for name in FLAG_FIELDS & part.keys()}
            draft.calls += [call | flags for call in read_tool_calls(value or part, where)]
        elif kind in RESULT_PARTS:
            call_id = {"tool_call_id": part.pop("tool_use_id")} if "tool_use_id" in part else {}
            self._add_message(draft.results, {**part, **call_id, "role": TOOL, "content": value or ""}, where)
        elif kind in TEXT_PARTS and isinstance(value, str):
            _refuse_suspect_fields(part, where)
            draft.text.append(TextPart(value, is_trained))
        elif kind in REASONING_FIELDS and isinstance(value, str):
            _refuse_suspect_fields(part, where)
            draft.reasoning, draft.reasoning_field = [*draft.reasoning, TextPart(value, is_trained)], kind
        else:
            raise BadChat(
                f"{draft.where} has a part of the type {kind!r:.40} with no text to tokenize",
                f"To train without it, pass --ignore {kind:.40}",
            )

    def _add_reasoning(self, draft: _MessageDraft, fields: Json) -> None:
        for name, value in [(name, fields.pop(name)) for name in REASONING_FIELDS if name in fields]:
            own = _MessageDraft(ASSISTANT, f"{name!r} in {draft.where}", draft.is_trained)
            if name not in self.ignored:
                self._add_content(own, value, {})
            if (parts := own.text + own.reasoning) and not _join_parts(draft.reasoning):
                draft.reasoning, draft.reasoning_field = parts, name
            elif _join_parts(parts) not in ("", _join_parts(draft.reasoning)):
                raise BadChat(
                    f"{own.where} differs from its {draft.reasoning_field!r}", "Name one of them with --ignore"
                )

    def _leave_out_ignored(self, draft: _MessageDraft) -> None:
        """Apply the names of `--ignore` that stand for calls, for the text beside them, or for inline reasoning."""
        if not self.ignored.isdisjoint(CALL_FIELDS):
            draft.calls = []
        if draft.calls and TEXT_BESIDE_CALLS in self.ignored:
            draft.text = [TextPart("", draft.is_trained)]
        if draft.role == ASSISTANT and INLINE_REASONING in self.ignored:
            draft.text = [part._replace(text=THOUGHT.sub("", part.text)) for part in draft.text]


def find_suspect_fields(fields: Mapping[str, Any]) -> dict[str, FieldKind]:
    """The fields that we do not read, and that look as if they bear on training."""
    kinds = {
        name: classify_message_field(name, parse_if_nested(value))
        for name, value in fields.items()
        if name not in KNOWN_FIELDS
    }
    return {name: kind for name, kind in kinds.items() if kind}


def suspect_field_error(where: str, name: str, kind: FieldKind) -> BadChat:
    """Make the error for an unknown field that seems to bear on training, and that the template does not read."""
    return BadChat(
        f"{where} has the field {name!r:.40}, which looks like {kind.value} and would be dropped",
        f"Rename it with --map, or to train without it pass --ignore {name:.40}",
    )


def _refuse_suspect_fields(fields: Json, where: str) -> None:
    for name, kind in find_suspect_fields(fields).items():
        raise suspect_field_error(where, name, kind)


def _pop_content(fields: Json, where: str, ignored: Collection[str]) -> Any:
    """The value of a message's one field of text. Others may only repeat it."""
    names = [name for name in TEXT_FIELDS if name in fields]
    values = {name: fields.pop(name) for name in names}
    said = [name for name in names if values[name] not in EMPTY]
    first, *others = [name for name in said if name not in ignored] or said[:1] or names[:1] or [""]
    for other in (name for name in others if list(extract_texts(values[name])) != list(extract_texts(values[first]))):
        raise BadChat(f"{where} has other text in {other!r} than in {first!r}", f"To drop that, pass --ignore {other}")
    return values.get(first)


def _pop_role(fields: Json, where: str) -> str:
    role = fields.pop(_find_first_field(ROLE_FIELDS, fields), None)
    spelling = role.strip().casefold().replace("-", "_") if isinstance(role, str) else ""
    if spelling not in ROLES:
        cause = f"the unknown role {role!r:.40}" if role else f"no role, but only {quote_names(fields, 5)}"
        raise BadChat(f"{where} has {cause}", "Use system, user, assistant or tool")
    return spelling


def _find_first_field(names: Iterable[str], fields: Json) -> str:
    """The first of these fields that has a value, or else the first that is there, or else no name."""
    present = [name for name in names if name in fields]
    return next((name for name in present if fields[name]), present[0] if present else "")


def _is_list_of_parts(content: Any, role: str) -> bool:
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        return False
    return role not in TOOL_ROLES or all(PART_TYPE.search(str(part.get("type"))) for part in content)


def _continues_turn(before: Message, call: Message) -> bool:
    """Whether a `tool_call` belongs to the turn before it, as ms-swift has it. The first call's flag counts for all."""
    has_same_flag = call.is_trained == before.is_trained or (bool(before.calls) and call.is_trained is None)
    return before.role == ASSISTANT and has_same_flag and not (call.content or call.reasoning)


def _join_parts(parts: Sequence[TextPart]) -> str:
    return "".join(part.text for part in parts)


def _merge_parts_by_flag(parts: Sequence[TextPart]) -> Sequence[TextPart]:
    """The parts with neighbours of one flag joined, or none if all are trained."""
    runs = groupby((part for part in parts if part.text), attrgetter("is_trained"))
    merged = [TextPart(_join_parts(list(run)), is_trained) for is_trained, run in runs]
    return () if all(part.is_trained for part in merged) else merged


def read_loss_flag(fields: Json, where: str, *, default: bool) -> bool:
    """Whether a message or a part is trained. `where` names it in errors.

    A weight scales the loss where there is one. So a weight of 1 does not ask for a user's turn to be trained.
    """
    votes: list[bool] = []
    for name in (*SWITCH_FIELDS, MASKED_FIELD, *WEIGHT_FIELDS):
        if (value := fields.get(name, "")) == "" or (name in WEIGHT_FIELDS and not default and not votes):
            continue
        if (number := read_flag_as_number(value)) not in (0, 1):
            raise BadChat(
                f"{name!r} in {where} is {value!r:.40}, but a token is either trained or not",
                f"Make it 0 or 1, or to train whatever it says pass --ignore {name}",
            )
        votes.append(bool(number) != (name == MASKED_FIELD))
    return all(votes) if votes else default


def split_by_loss_ranges(text: str, fields: Json, where: str, *, default: bool) -> list[TextPart]:
    """A message's text as parts. If it lists ranges of characters, only those that ask for it are trained."""
    if not (name := next((name for name in RANGE_FIELDS if fields.get(name)), None)):
        return [TextPart(text, default)]
    parts, done = [], 0
    for start, end, is_trained in sorted(_read_loss_ranges(fields[name], f"{name!r} in {where}")):
        if not done <= start <= end:
            raise BadChat(f"the ranges of {name!r} in {where} overlap or run backwards", "Fix the record")
        parts += [TextPart(text[done:start], False), TextPart(text[start:end], is_trained)]
        done = end
    return [*parts, TextPart(text[done:], False)]


def _read_loss_ranges(ranges: Any, what: str) -> list[tuple[int, int, bool]]:
    """The start and the end of each range, and whether it is trained. Axolotl's ends are inclusive."""
    try:
        return [
            (
                int(one["begin_offset"]),
                int(one["end_offset"]) + 1,
                read_loss_flag(one, what, default=bool(FLAG_FIELDS & {*one})),
            )
            for one in ranges
        ]
    except (TypeError, KeyError, ValueError):
        raise BadChat(f"{what} is not a list of begin_offset, end_offset and train", "Fix the record") from None


def read_chat_context(tools: str, variables: str, reader: MessageReader) -> Chat:
    """Read a record's context: its system prompt and its history as messages, its tools and its template's variables.

    Both texts are JSON. The system prompt and the history lie in `variables`, under EARLIER_MESSAGES_KEY. A record with
    neither thus has just the bytes of its own columns, from which its hash and so its split follow.
    """
    if not tools and not variables:
        return EMPTY_CONTEXT
    options = read_template_variables(variables)
    earlier = options.pop(EARLIER_MESSAGES_KEY, {})
    messages = [Message(SYSTEM, earlier[SYSTEM])] if earlier.get(SYSTEM) else []
    try:
        history = reader.read(earlier.get(HISTORY) or [], "the cell")
    except BadChat as error:
        cause, remedy = error.fault
        raise BadChat(f"in {HISTORY!r}, {cause}", f"{remedy}, or pass --ignore {HISTORY}") from None
    # Some templates announce tools even for an empty list.
    schemas = read_tools(tools, repr(TOOLS)) or None
    return prepend_context(Chat(messages, schemas, orjson.dumps(options).decode() if options else ""), history)


def prepend_context(context: Chat, messages: Sequence[Message], prompt_length: int = 0) -> Chat:
    """Put a record's own messages after those of its context. The first `prompt_length` of them are a prompt."""
    earlier, tools, options, _ = context
    if not earlier:
        return Chat(messages, tools, options, (0, prompt_length))
    (system, history), (own_system, own) = _split_off_system_message(earlier), _split_off_system_message(messages)
    if system and own_system and list(extract_texts(system[0].content)) != list(extract_texts(own_system[0].content)):
        raise BadChat(
            f"the record has two system prompts, {system[0].content!r:.40} and {own_system[0].content!r:.40}",
            "To use the one among its messages, pass --ignore system",
        )
    is_repeated = [one.comparison_key for one in own[: len(history)]] == [one.comparison_key for one in history]
    start = [*(own_system or system), *(() if is_repeated else history)]
    return Chat([*start, *own], tools, options, (len(start), len(start) + max(prompt_length - len(own_system), 0)))


def _split_off_system_message(messages: Sequence[Message]) -> tuple[Sequence[Message], Sequence[Message]]:
    count = int(bool(messages) and messages[0].role in SYSTEM_ROLES)
    return messages[:count], messages[count:]


def read_template_variables(text: str) -> Json:
    """The template's variables in a text of JSON, which may be empty."""
    if not isinstance(options := deserialize(text or {}, repr(OPTIONS)) or {}, dict):
        raise BadChat(f"{OPTIONS!r} is not an object", "Fix the record")
    return options
