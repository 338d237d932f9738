"""Helpers for reading a parsed `tokenizer.json`."""

from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]


def steps_of(component: Config | None) -> list[Config]:
    """A normalizer or a pre-tokenizer as a flat list of steps."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    parts = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for part in parts for step in steps_of(part)]


def added_spellings(config: Config, normalizer: Any) -> tuple[dict[str, Config], dict[str, Config]]:
    """The added tokens by spelling: those sought in raw text, and those sought in normalized text."""
    raw: dict[str, Config] = {}
    normalized: dict[str, Config] = {}
    for token in config["added_tokens"]:
        if not token["normalized"]:
            raw[token["content"]] = token
        elif spelling := normalizer.normalize_str(token["content"]) if normalizer else token["content"]:
            normalized.setdefault(spelling, token)
    return raw, normalized
