"""Which chat template a run uses."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any

from tokenmill.tasks.chat.template import ChatTemplateSource
from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.io.files import absolute_url, filesystem, redact_credentials, storage_errors

DEFAULT, TOOL_USE = "default", "tool_use"  # among a tokenizer's named templates
PINNED_DATE = date(2026, 1, 1)  # today's would give other bytes tomorrow
BRACKETED = re.compile(r"[<\[◁].+[>\]▷]")


def choose_chat_template(
    settings: Settings, tokenizer_config: Mapping[str, Any], added_tokens: Sequence[Mapping[str, Any]]
) -> ChatTemplateSource | None:
    """The template that `--chat-template` names, or else the tokenizer's. None if it has none."""
    chosen = settings.tuning
    own = tokenizer_config.get("chat_template") or {}
    named = {DEFAULT: own} if isinstance(own, str) else own
    name = chosen.chat_template or DEFAULT
    if name in named:
        text = named[name]
        text_for_tools = named.get(TOOL_USE, text) if name == DEFAULT else text
    elif name != DEFAULT:
        text = text_for_tools = _read_template_file(name, settings.run.storage_option)
    elif named:
        raise InputError(
            f"The tokenizer has the chat templates {quote_names(named)}.", "Name one with --chat-template."
        )
    else:
        return None
    tokens = sorted((role, token) for role, token in tokenizer_config.items() if role.endswith("_token"))
    wraps_texts = chosen.chat_template is not None and "chat" not in settings.renderers
    source = ChatTemplateSource(
        redact_credentials(name), text, text_for_tools, tuple(tokens), chosen.chat_date or PINNED_DATE, wraps_texts
    )
    if chosen.trust_special_tokens:
        return source
    control_tokens = _find_control_tokens(added_tokens, tokenizer_config.get("chat_control_tokens"), source)
    return replace(
        source, control_tokens=control_tokens, escapes_all_roles="sanitize_control_tokens" in tokenizer_config
    )


def _find_control_tokens(
    added_tokens: Sequence[Mapping[str, Any]], listed: Sequence[str] | None, source: ChatTemplateSource
) -> tuple[str, ...]:
    """List the special tokens, and the added ones that are `listed` or else in the template, as transformers does."""

    def is_control(token: str) -> bool:
        if listed is not None:
            return token in listed
        return bool(BRACKETED.fullmatch(token)) and (token in source.text or token in source.text_for_tools)

    return tuple(token["content"] for token in added_tokens if token["special"] or is_control(token["content"]))


def _read_template_file(name: str, options: Mapping[str, Any]) -> str:
    if "{%" in name or "{{" in name:
        raise InputError(
            "--chat-template takes a file, and was given a template's text.", "Save it, and name the file."
        )
    with storage_errors(url := absolute_url(name)):
        system, path = filesystem(url, options)
        try:
            text: str = system.read_text(path, encoding="utf-8-sig")
        except UnicodeError:
            raise InputError(
                f"--chat-template {redact_credentials(name)} is not UTF-8 text.", "Save it as that."
            ) from None
    if "messages" not in text or name.endswith(".json"):
        raise InputError(
            f"--chat-template {redact_credentials(name)} is no Jinja template of `messages`.", "Name a .jinja file."
        )
    return text
