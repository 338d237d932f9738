"""Read tool schemas and tool calls into the one form that every chat template knows, which is OpenAI's."""

import json
import re
from contextlib import suppress
from typing import Any

from tokenmill.tasks.chat.conversation import BadChat, Json
from tokenmill.tasks.chat.serialized import deserialize

SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's
ARGUMENT_FIELDS = ("arguments", "parameters", "input", "args")
CALL_START = re.compile(r'(?:<tool_call>\s*+)?(?=(?:\[\s*+)?\{\s*+"(?:name|arguments|parameters|function|type|id)")')
CALL_GAP = re.compile(r"(?:\s|</?tool_call>)*")


def read_tools(value: Any, what: str) -> list[Json]:
    """A list of tools, each as `{"type": "function", "function": {...}}`. `what` names it in errors."""
    tools = [deserialize(tool, f"a tool in {what}") for tool in _as_list(deserialize(value or [], what))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadChat(f"{what} is not a list of JSON schemas", "Fix the record")
    return list(map(_read_tool, tools))


def _read_tool(tool: Json) -> Json:
    if "function" not in tool:
        if "name" not in tool:  # one that is built in, such as a code interpreter
            return tool
        own = {"parameters" if name in SCHEMA_FIELDS else name: item for name, item in tool.items() if name != "type"}
        tool = {"type": "function", "function": own}
    function = deserialize(tool["function"], "a tool")
    if isinstance(function, dict) and isinstance(schema := function.get("parameters"), str):
        function["parameters"] = deserialize(schema or {}, "a tool's 'parameters'")
    return ({} if "type" in tool else {"type": "function"}) | tool | {"function": function}


def read_tool_calls(value: Any, where: str) -> list[Json]:
    """One call or a list of them, each with its arguments as an object. `where` is the message, for errors."""
    what = f"the tool call in {where}"
    return [_read_tool_call(deserialize(call, what), where) for call in _as_list(deserialize(value or [], what))]


def split_thought_and_calls(text: str, where: str) -> tuple[str, list[Json]]:
    """The text of a turn whose role says that it calls a tool: any thought, and the calls that follow it."""
    place = text.rfind("</think>") + 1 if text.lstrip().startswith("<think>") else 0
    while start := CALL_START.search(text, place):
        found, place = _find_json_values(text, start.end())
        if found and place == len(text):
            return text[: start.start()].strip(), [
                call for json_text in found for call in read_tool_calls(json_text, where)
            ]
        place = max(place, start.end() + 1)
    return "", read_tool_calls(text, where)


def _find_json_values(text: str, place: int) -> tuple[list[str], int]:
    """The texts of the JSON values that follow each other from this place on, and where they end."""
    found = []
    with suppress(ValueError, RecursionError):
        while place < len(text):
            _, end = json.JSONDecoder().raw_decode(text, place)
            found.append(text[place:end])
            place = next(CALL_GAP.finditer(text, end)).end()
    return found, place


def _read_tool_call(call: Any, where: str) -> Json:
    if isinstance(call, dict) and "function" not in call:
        outer = {"id": call.pop("id")} if "id" in call else {}
        call = {"type": "function", **outer, "function": {name: call[name] for name in call if name != "type"}}
    function = deserialize(call["function"], f"the tool call in {where}") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadChat(f"a tool call in {where} names no function", "Fix the record")
    field = next((name for name in ARGUMENT_FIELDS if function.get(name)), None)
    if not field and (others := function.keys() - {"name", "id", "description", *ARGUMENT_FIELDS}):
        raise BadChat(f"a tool call in {where} has {min(others)!r}, and no 'arguments'", "Put its arguments there")
    arguments = deserialize(function[field], f"{field!r} in {where}") if field else {}
    own = {name: item for name, item in function.items() if name != field}
    return {**call, "function": own | {"arguments": arguments or {}}}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
