"""Helpers for reading a parsed `tokenizer.json`."""

from collections.abc import Iterable, Mapping
from typing import Any

TokenizerJson = Mapping[str, Any]

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
SPLIT_PATTERNS = {
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "llama3": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "qwen": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}

_SPARE = iter(range(0x100, 0x200))
# The character that stands for each byte in a byte-level vocabulary: itself if it is printable, else a spare one.
BYTE_ALPHABET = "".join(chr(b if 0x21 <= b <= 0x7E or (b >= 0xA1 and b != 0xAD) else next(_SPARE)) for b in range(256))
_TO_BYTES = dict.fromkeys(range(256), 0x100) | {ord(char): byte for byte, char in enumerate(BYTE_ALPHABET)}
# What `byte_fallback` spells a byte as.
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def byte_level_to_bytes(token: str) -> bytes:
    """Convert a byte-level token to its bytes, or to none if it has a character from outside that alphabet."""
    try:
        return token.translate(_TO_BYTES).encode("latin-1")
    except UnicodeEncodeError:
        return b""


def bytes_to_byte_level(spelling: bytes) -> str:
    """The byte-level token that stands for these bytes."""
    return spelling.decode("latin-1").translate(BYTE_ALPHABET)


def has_byte_level(config: TokenizerJson) -> bool:
    """Whether the model gets each word as its bytes."""
    return any(step["type"] == "ByteLevel" for step in flatten_steps(config["pre_tokenizer"]))


def list_pre_tokenizers(config: TokenizerJson) -> list[TokenizerJson]:
    """List the pre-tokenizer's steps, less a first one that splits at spaces which normalizing has replaced (Gemma)."""
    splitters, space = flatten_steps(config["pre_tokenizer"]), {"String": " "}
    match flatten_steps(config["normalizer"]), splitters:
        case [*_, {"pattern": replaced, "content": content}], [{"pattern": sought, "invert": False}, *others]:
            return others if replaced == sought == space and " " not in content else splitters
    return splitters


def flatten_steps(component: TokenizerJson | None) -> list[TokenizerJson]:
    """A normalizer or a pre-tokenizer as a flat list of steps."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    parts = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for part in parts for step in flatten_steps(part)]


def read_vocab(config: TokenizerJson) -> dict[str, int]:
    """The id of each token, including the added tokens."""
    entries = config["model"]["vocab"]
    vocab = entries if isinstance(entries, dict) else {piece: index for index, (piece, _) in enumerate(entries)}
    return vocab | {token["content"]: token["id"] for token in config["added_tokens"]}


def choose_id_dtype(ids: Iterable[int]) -> str:
    """The name of the smaller of uint16 and uint32 that holds all these ids."""
    return "uint16" if max(ids) < 2**16 else "uint32"


def group_added_tokens(
    config: TokenizerJson, normalizer: Any
) -> tuple[dict[str, TokenizerJson], dict[str, TokenizerJson]]:
    """The added tokens by spelling: those sought in raw text, and those sought in normalized text."""
    raw: dict[str, TokenizerJson] = {}
    normalized: dict[str, TokenizerJson] = {}
    for token in config["added_tokens"]:
        if not token["normalized"]:
            raw[token["content"]] = token
        elif spelling := normalizer.normalize_str(token["content"]) if normalizer else token["content"]:
            normalized.setdefault(spelling, token)
    return raw, normalized
