"""Which chat template a run uses, and all else that its text depends on."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

import orjson

from tokenmill.tasks.errors import InputError, listing
from tokenmill.tasks.io.files import absolute, filesystem, naming, redacted
from tokenmill.tasks.settings import Settings

DEFAULT, TOOL_USE = "default", "tool_use"  # among a tokenizer's named templates
PINNED_DATE = date(2026, 1, 1)  # today's would give other bytes tomorrow


@dataclass(frozen=True)
class ChatSource:
    """The text of a chat template, and the constants that it is given. It is sent with each task."""

    name: str
    text: str
    text_for_tools: str  # a tokenizer may have another template for conversations with tools
    special_tokens: tuple[tuple[str, str], ...]  # such as ("bos_token", "<s>")
    today: date
    wraps_texts: bool = False  # a prompt and an answer that are plain texts go through it too

    @property
    def recorded(self) -> dict[str, str]:
        """What an output records of it, as the setting `chat_template`."""
        content = orjson.dumps([self.text, self.text_for_tools, self.special_tokens, self.wraps_texts])
        return {"name": self.name, "sha256": hashlib.sha256(content).hexdigest()}

    @property
    def prints_date(self) -> bool:
        """Whether the template asks for the date."""
        return "strftime_now" in self.text + self.text_for_tools


def chat_source_of(settings: Settings, tokenizer_config: Mapping[str, Any]) -> ChatSource | None:
    """The template that `--chat-template` names, or else the tokenizer's. None if it has none."""
    chosen = settings.tuning
    own = tokenizer_config.get("chat_template") or {}
    named = {DEFAULT: own} if isinstance(own, str) else own
    name = chosen.chat_template or DEFAULT
    if name in named:
        text = named[name]
        text_for_tools = named.get(TOOL_USE, text) if name == DEFAULT else text
    elif name != DEFAULT:
        text = text_for_tools = _read(name, settings.run.storage_option)
    elif named:
        raise InputError(f"The tokenizer has the chat templates {listing(named)}. Name one with --chat-template.")
    else:
        return None
    tokens = sorted((role, token) for role, token in tokenizer_config.items() if role.endswith("_token"))
    wraps_texts = chosen.chat_template is not None and "chat" not in settings.renderers
    return ChatSource(redacted(name), text, text_for_tools, tuple(tokens), chosen.chat_date or PINNED_DATE, wraps_texts)


def _read(name: str, options: Mapping[str, Any]) -> str:
    if "{%" in name or "{{" in name:
        raise InputError("--chat-template takes a file, and was given a template's text. Save it, and name the file.")
    with naming(url := absolute(name)):
        system, path = filesystem(url, options)
        try:
            text: str = system.read_text(path, encoding="utf-8-sig")
        except UnicodeError:
            raise InputError(f"--chat-template {redacted(name)} is not UTF-8 text. Save it as that.") from None
    if "messages" not in text or name.endswith(".json"):
        raise InputError(f"--chat-template {redacted(name)} is no Jinja template of `messages`. Name a .jinja file.")
    return text
