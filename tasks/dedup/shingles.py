"""From ids to texts, and from those to the hashes of their word 5-grams, which MinHash calls shingles.

A word is what lies between whitespace, with its case folded. In a script without spaces, each character is a word.
A segment is what lies between two marks of SEGMENT_END, or if lines count too, between any of those and line feeds.
"""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Bools, Bytes, Ints, Tokens, lengths_to_offsets, string_buffers
from tokenmill.tasks.common.hashing import splitmix64
from tokenmill.tasks.dataset.manifest import read_tokenizer_json
from tokenmill.tasks.encode.config import byte_level_to_bytes
from tokenmill.tasks.encode.unicode import UNSPACED_SCRIPTS
from tokenmill.tasks.io.folder import Folder

TOKENIZER_LOADING_COST = 14  # for each byte of `tokenizer.json`, as Python objects
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
METASPACE = "\u2581"

SHINGLE_WORDS = 5
SEGMENT_END = "\x1e"  # the record separator, which is whitespace
SPACE, LETTER, UNSPACED = range(3)
LAST_SPACE = 0x3000
HASHED_PLACES = 1024  # a character's factor follows from its place in its word, and repeats after this many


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
        self.is_special = np.zeros(size, np.bool_)  #: by id. The unknown token stands for text, so it is not.
        self.is_special[list(special - unknown)] = True
        self.is_unknown = np.isin(np.arange(size), [number for number in unknown if number is not None])

    def decode(self, tokens: Tokens) -> list[str]:
        """The text of each list of ids."""
        data, offsets = string_buffers(self.spell(tokens))
        return [str(data.data[start:end], "utf-8", "replace") for start, end in pairwise(offsets.tolist())]

    def spell(self, tokens: Tokens) -> pa.BinaryArray:
        """The bytes of each list of ids. A list may start or end within a character."""
        data, offsets = string_buffers(self._bytes.take(tokens.ids))
        buffers = [None, pa.py_buffer(offsets[tokens.offsets]), pa.py_buffer(data)]
        return pa.Array.from_buffers(pa.binary(), len(tokens.offsets) - 1, buffers)


class ByteDetokenizer(FastDetokenizer):
    """Decodes the rows of a text dataset, whose bytes stand in for ids and are their own spelling."""

    def __init__(self) -> None:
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


def hash_shingles(texts: Sequence[str], has_segments: Bools, *, splits_lines: bool) -> tuple[Tokens, Ints]:
    """A 64-bit hash for each 5-gram of each text, and one for the segment that each of them starts in.

    A text of one to four words is a single shingle. A segment's hash is odd, and is 0 in a text that has no segments.
    """
    folded = [f"{SEGMENT_END}{text.casefold()}" for text in texts]
    chars = np.frombuffer("".join(folded).encode("utf-32-le"), np.uint32)
    word_hashes, word_starts = _hash_words(chars)
    words = Tokens(word_hashes, np.searchsorted(word_starts, lengths_to_offsets(list(map(len, folded)))))
    counts = np.where(words.lengths > 0, np.maximum(words.lengths - SHINGLE_WORDS + 1, 1), 0)
    offsets = lengths_to_offsets(counts)
    # Zeros go after each text, so that a short one's shingle takes no word of the next.
    padded = np.insert(words.ids, np.repeat(words.offsets[1:], SHINGLE_WORDS - 1), 0)
    text_starts = words.offsets[:-1] + (SHINGLE_WORDS - 1) * np.arange(len(texts))
    starts = np.arange(offsets[-1]) + np.repeat(text_starts - offsets[:-1], counts)
    hashes = np.zeros(len(starts), np.uint64)
    for place, factor in enumerate(_hash_multipliers()[:SHINGLE_WORDS]):
        hashes += padded[place:][starts] * factor
    segments = np.zeros(len(starts), np.uint64)
    if has_segments.any() and len(starts):
        ends = np.flatnonzero((chars == ord(SEGMENT_END)) | ((chars == ord("\n")) & splits_lines))
        first_words = np.arange(offsets[-1]) + np.repeat(words.offsets[:-1] - offsets[:-1], counts)
        segments = _hash_segments(word_hashes, np.searchsorted(ends, word_starts))[first_words]
        segments *= np.repeat(has_segments, counts)
    return Tokens(splitmix64(hashes), offsets), segments


def count_words(text: str) -> int:
    """The number of words in a text."""
    return len(_hash_words(np.frombuffer(f" {text}".encode("utf-32-le", "replace"), np.uint32))[0]) if text else 0


def _hash_segments(words: NDArray[np.uint64], segment_numbers: Ints) -> NDArray[np.uint64]:
    """For each word, a hash of all the words of its segment, in their order."""
    starts = np.flatnonzero(np.diff(segment_numbers, prepend=-1))
    lengths = np.diff(starts, append=len(words))
    places = np.arange(len(words)) - np.repeat(starts, lengths)
    return np.repeat(np.add.reduceat(splitmix64(words + places.astype(np.uint64)), starts) | np.uint64(1), lengths)


def _hash_words(chars: Ints) -> tuple[NDArray[np.uint64], Ints]:
    """A 64-bit hash for each word of some code points that start with a space, and where each word starts."""
    kinds = _char_kind_table().take(chars)
    is_start = (kinds[1:] == UNSPACED) | ((kinds[1:] == LETTER) & (kinds[:-1] != LETTER))
    starts = np.flatnonzero(is_start) + 1
    if not len(starts):
        return np.zeros(0, np.uint64), starts
    first = starts[0]
    places: Ints = np.arange(first, len(chars)) - np.repeat(starts, np.diff(starts, append=len(chars)))
    terms = _hash_multipliers().take(places & (HASHED_PLACES - 1))
    terms *= (chars[first:] + 1) * (kinds[first:] != SPACE)
    return splitmix64(np.add.reduceat(terms, starts - first)), starts


@cache
def _hash_multipliers() -> NDArray[np.uint64]:
    return splitmix64(np.arange(HASHED_PLACES)) | np.uint64(1)


@cache
def _char_kind_table() -> Bytes:
    kinds = np.full(sys.maxunicode + 1, LETTER, np.uint8)
    for first, last in UNSPACED_SCRIPTS:
        kinds[first : last + 1] = UNSPACED
    kinds[[point for point in range(LAST_SPACE + 1) if chr(point).isspace()]] = SPACE
    return kinds
