"""From ids to the bytes that they spell, for `dedup` and `find` to compare."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints, Tokens, string_buffers
from tokenmill.tasks.dataset.manifest import read_tokenizer_json
from tokenmill.tasks.encode.config import byte_level_to_bytes
from tokenmill.tasks.io.folder import Folder

TOKENIZER_LOADING_COST = 14  # for each byte of `tokenizer.json`, as Python objects
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
METASPACE = "\u2581"
SEGMENT_END = "\x1e"  # the record separator, which is whitespace


class FastDetokenizer:
    """Decodes ids by a table of each token's bytes, many times as fast as `tokenizers` does.

    The result has the words of the tokenizer's own decoding, but not always its spaces, so it is only for comparing
    texts. A special token is a word, and a segment by itself.
    """

    def __init__(self, tokenizer_json: bytes) -> None:
        config = orjson.loads(tokenizer_json)
        model, added = config["model"], config.get("added_tokens") or []
        vocab = model["vocab"]
        ids = vocab if isinstance(vocab, dict) else {piece: number for number, (piece, _) in enumerate(vocab)}
        steps = {kind for stage in ("pre_tokenizer", "decoder") for kind in _list_step_types(config.get(stage))}
        is_joined = bool(config.get("decoder")) or "Metaspace" in steps  # else a space goes between any two tokens
        spellings = {
            number: _token_to_bytes(token, model, "ByteLevel" in steps, is_joined) for token, number in ids.items()
        }
        spellings |= {token["id"]: token["content"].encode() for token in added}
        special = {token["id"] for token in added if token["special"]}
        unknown = {model.get("unk_id"), ids.get(model.get("unk_token"))}
        for number in special:
            gap = b" " if number in unknown else SEGMENT_END.encode()
            spellings[number] = gap + spellings[number] + gap
        size = max(spellings) + 1
        self._bytes = pa.array([spellings.get(number, b"") for number in range(size)], pa.binary())
        self.spellings: Tokens | None = Tokens(*string_buffers(self._bytes))  #: by id. None if the ids are bytes.
        self.is_special = np.zeros(size, np.bool_)  #: by id. The unknown token stands for text, so it is not.
        self.is_special[list(special - unknown)] = True
        self.is_unknown = np.isin(np.arange(size), [number for number in unknown if number is not None])

    def find_special(self, ids: Ints) -> Ints:
        """Where the special tokens are. Their ids mostly lie together, so few others need looking up."""
        special = np.flatnonzero(self.is_special).tolist()
        places = np.flatnonzero((ids >= special[0]) & (ids <= special[-1])) if special else np.zeros(0, np.int64)
        return places[self.is_special[ids[places]]]

    def spell(self, tokens: Tokens) -> pa.BinaryArray:
        """The bytes of each list of ids. A list may start or end within a character."""
        data, offsets = string_buffers(self._bytes.take(tokens.ids))
        buffers = [None, pa.py_buffer(offsets[tokens.offsets]), pa.py_buffer(data)]
        return pa.Array.from_buffers(pa.binary(), len(tokens.offsets) - 1, buffers)


class ByteDetokenizer(FastDetokenizer):
    """Decodes the rows of a text dataset, whose bytes stand in for ids and are their own spelling."""

    def __init__(self) -> None:
        self.spellings = None
        self.is_special = self.is_unknown = np.zeros(256, np.bool_)

    def spell(self, tokens: Tokens) -> pa.BinaryArray:
        """Each text's bytes, as they are."""
        buffers = [None, pa.py_buffer(tokens.offsets.astype(np.int32)), pa.py_buffer(tokens.ids)]
        return pa.Array.from_buffers(pa.binary(), len(tokens.offsets) - 1, buffers)


def load_detokenizer(folder: Folder, *, is_text: bool) -> FastDetokenizer:
    """The detokenizer for the rows of a dataset."""
    return ByteDetokenizer() if is_text else FastDetokenizer(read_tokenizer_json(folder))


def _list_step_types(step: Any) -> Iterator[str]:
    if step:
        yield step["type"]
        for inner in step.get("pretokenizers") or step.get("decoders") or ():
            yield from _list_step_types(inner)


def _token_to_bytes(token: str, model: Mapping[str, Any], is_byte_level: bool, is_joined: bool) -> bytes:
    if model.get("byte_fallback") and (match := BYTE_TOKEN.fullmatch(token)):
        return bytes.fromhex(match[1])
    prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
    starts_word = not token.startswith(prefix) if prefix else not (is_joined or is_byte_level or suffix)
    ends_word = bool(suffix) and token.endswith(suffix)
    token = token.removeprefix(prefix).removesuffix(suffix)
    data = (is_byte_level and byte_level_to_bytes(token)) or token.replace(METASPACE, " ").encode()
    return b" " * starts_word + data + b" " * ends_word
