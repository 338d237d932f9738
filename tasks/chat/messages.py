"""Read conversations as people write them: OpenAI's or ShareGPT's way, as nested values or as JSON text."""

from typing import Any, NamedTuple, cast

import orjson

from tokenmill.tasks.errors import listing

Message = dict[str, Any]

ASSISTANT, USER, TOOL = "assistant", "user", "tool"
FUNCTION_CALL = "function_call"  # ShareGPT's role for a turn whose text is a tool call, and OpenAI's older field
ROLES = {
    **{role: role for role in ("system", "developer", USER, ASSISTANT, TOOL, "ipython")},
    "human": USER,
    **dict.fromkeys(("gpt", "chatgpt", "model", FUNCTION_CALL), ASSISTANT),
    **dict.fromkeys(("function", "function_response", "observation"), TOOL),
}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
MESSAGE_FIELDS = (("role", "content"), ("role", "tool_calls"), ("role", FUNCTION_CALL), ("from", "value"))
TEXT_PARTS = ("text", "input_text", "output_text")


class BadChat(Exception):
    """A conversation cannot be rendered or masked. The message gives the cause, and then the remedy."""


class Chat(NamedTuple):
    """A conversation, with what its record passes on to the template."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    options: str = ""  # `chat_template_kwargs`, as JSON


def chat_of(messages: list[Message], tools: str, options: str) -> Chat:
    """Check a record's `tools` and `chat_template_kwargs`, which are JSON or empty."""
    schemas = [_unquoted(tool, "a tool") for tool in _as_list(parsed(tools, "'tools'"))] if tools else []
    if not all(isinstance(schema, dict) for schema in schemas):
        raise BadChat("'tools' is not a list of JSON schemas. Fix the record")
    if options and not isinstance(parsed(options, "'chat_template_kwargs'") or {}, dict):
        raise BadChat("'chat_template_kwargs' is not an object. Fix the record")
    return Chat(messages, schemas or None, options)  # some templates announce tools even for an empty list


def parsed(text: str, what: str) -> Any:
    """The value of some JSON text. `what` names it in the error."""
    try:
        return orjson.loads(text)
    except ValueError:
        raise BadChat(f"{what} holds {text!r:.60}, which is not JSON. Write it as json.dumps does") from None


def are_messages(value: Any) -> bool:
    """Whether a value is a list that starts with a message."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(first.keys() >= {*fields} for fields in MESSAGE_FIELDS)


def messages_of(value: Any) -> list[Message]:
    """A conversation in the form that chat templates take. The messages are changed in place."""
    if not isinstance(value, list):
        raise BadChat(f"the record holds {value!r:.60} where a list of messages should be. Fix the record")
    return [_message_of(number, message) for number, message in enumerate(value, 1)]


def _message_of(number: int, message: Any) -> Message:
    is_plain = type(message) is dict and len(message) == 2 and type(message.get("content")) is str
    if is_plain and message.get("role") in (USER, ASSISTANT):  # most are so, and need nothing done
        return cast(Message, message)
    message = _unquoted(message, f"message {number}")
    if not isinstance(message, dict):
        raise BadChat(f"message {number} is {message!r:.60}, and not an object with a role. Fix the record")
    message = {name: value for name, value in message.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    spelling = role.strip().casefold() if isinstance(role, str) else ""
    if spelling not in ROLES:
        cause = f"the unknown role {role!r:.40}" if role else f"no role, but only {listing(message, 5)}"
        raise BadChat(f"message {number} has {cause}. Use system, user, assistant or tool")
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    message = {"role": ROLES[spelling], **message}
    if "content" in message:
        message["content"] = _content_of(number, message)
    if spelling == FUNCTION_CALL:
        message |= {"tool_calls": message.get("content", ""), "content": ""}
    if FUNCTION_CALL in message and not message.get("tool_calls"):
        message["tool_calls"] = message.pop(FUNCTION_CALL)
    if "tool_calls" in message:
        calls = _as_list(_unquoted(message["tool_calls"], f"the tool call in message {number}"))
        message["tool_calls"] = [_call_of(number, call) for call in calls]
    if reasoning := [message[name] for name in REASONING_FIELDS if name in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}  # templates differ
    if not message.keys() & {"content", "tool_calls", "reasoning_content"}:
        raise BadChat(
            f"message {number} has no content that is not null, but only {listing(message, 5)}. Fix the record"
        )
    return cast(Message, message)


def _content_of(number: int, message: Message) -> Any:
    content = message["content"]
    are_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if are_parts and all(part["type"] in TEXT_PARTS and isinstance(part.get("text"), str) for part in content):
        return "".join(part["text"] for part in content)
    if isinstance(content, str) or (message["role"] in (TOOL, "ipython") and not are_parts):
        return content  # a tool's result may be any value
    if are_parts:
        kinds = listing({str(part["type"]) for part in content}.difference(TEXT_PARTS) or ["text"])
        raise BadChat(f"message {number} has a part of the type {kinds} with no text to tokenize. Remove that part")
    raise BadChat(f"the content of message {number} is {content!r:.60}, and not text. Fix the record")


def _call_of(number: int, call: Any) -> Message:
    """A call as `{"type": "function", "function": {"name": ..., "arguments": {...}}}`, which every template knows."""
    if isinstance(call, dict) and "function" not in call:
        outer = {name: call.pop(name) for name in ("id", "type") if name in call}
        call = {"type": "function", **outer, "function": call}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadChat(f"a tool call in message {number} names no function. Fix the record")
    arguments = function.get("arguments") or {}
    function["arguments"] = _unquoted(arguments, f"'arguments' in message {number}")
    return dict(call)


def _unquoted(value: Any, what: str) -> Any:
    return parsed(value, what) if isinstance(value, str) else value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
