"""Encode texts of any length on either engine, which gets only a bounded group of them at a time."""

import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Protocol

import numpy as np
import orjson
import pyarrow as pa
from tokenizers import Tokenizer

from tokenmill.tasks.common.arrays import Bytes, Ints, Tokens, cut_by_weight, offsets_of, string_buffers
from tokenmill.tasks.common.errors import TokenmillError
from tokenmill.tasks.common.memory import UNLIMITED, OutOfMemory, TaskMemory
from tokenmill.tasks.common.units import KiB, MiB, format_bytes
from tokenmill.tasks.encode.alignment import AlignedTokens
from tokenmill.tasks.encode.config import Config
from tokenmill.tasks.encode.cutter import LONGEST_STRETCH_BYTES, PIECE_BYTES, Cutter, NoSafeCutError
from tokenmill.tasks.encode.protocol import EncodeResult
from tokenmill.tasks.encode.reference import LowMemoryReference, ReferenceEngine, build_word_splitting_tokenizer

GROUP_BYTES = {"reference": 192 * KiB, "compiled": 448 * KiB}
TEXT_OVERHEAD_BYTES = 8  # so that a group of empty texts is bounded too
# Bytes of memory for each byte of a group, at worst.
ENGINE_MEMORY_FACTOR = {"reference": 180, "compiled": 70}
SPOT_CHECK_BYTES, SPOT_CHECK_EVERY_BYTES = 400, 16 * MiB
NO_SAFE_CUT_MESSAGE = (
    f"the text runs for over {LONGEST_STRETCH_BYTES // MiB} MiB with no place where this tokenizer can safely cut it. "
    "Split the record"
)


class Engine(Protocol):
    """What the compiled engine and the reference engine both provide."""

    def encode(self, data: Bytes, offsets: Ints) -> Tokens:
        """The ids of each text, with no special tokens around them."""

    def align(self, data: Bytes, offsets: Ints) -> AlignedTokens:
        """Encode each text, and give each token's character offsets and word number."""


class TextEncoder:
    """Encodes texts on one engine. Not for sharing between threads: the compiled engine keeps a cache."""

    _is_aligned = False

    def __init__(
        self, tokenizer_json: bytes, engine: str, *, split_special: bool = False, has_small_cache: bool = False
    ) -> None:
        config = orjson.loads(tokenizer_json)
        steps = build_word_splitting_tokenizer(config, split_special=split_special)
        self._engine_name, self._group_bytes = engine, GROUP_BYTES[engine]
        self._unchecked_bytes = SPOT_CHECK_EVERY_BYTES
        self._cutter, self._normalizer, self._splitter = Cutter(config, steps), steps.normalizer, steps.pre_tokenizer
        self._added_ids = {token["content"]: token["id"] for token in config["added_tokens"]}
        self._literal_ids: dict[str, list[int]] = {}  # it has at most one entry for each added token
        self._engine: Engine
        if engine == "compiled":
            from tokenmill.tasks.encode.compiled.engine import CompiledEngine  # Numba is slow to import

            self._engine = CompiledEngine(
                config, split_special=split_special, is_aligned=self._is_aligned, has_small_cache=has_small_cache
            )
        else:
            self._engine = ReferenceEngine(config, split_special=split_special)
        self._build_reference(config, steps)

    def _build_reference(self, config: Config, steps: Tokenizer) -> None:
        """Build the reference tokenizer that the compiled engine is checked against."""
        if isinstance(self._engine, ReferenceEngine):
            self._build_word_encoder = self._engine.build_word_encoder
        else:
            self._lean_reference = LowMemoryReference(config, steps)
            self._build_word_encoder = self._lean_reference.build_word_encoder

    def encode_as_plain_text(self, token: str) -> list[int]:
        """Encode an added token's text as if it were ordinary text."""
        if token not in self._literal_ids:
            ids = self._encode_without_added(token)
            if self._added_ids[token] in ids:  # a Unigram has the special tokens among its pieces
                ids = self._encode_without_added(token[:1]) + self._encode_without_added(token[1:])
            self._literal_ids[token] = ids
        return self._literal_ids[token]

    def _encode_without_added(self, text: str) -> list[int]:
        text = self._normalizer.normalize_str(text) if self._normalizer else text
        words = [word for word, _ in self._splitter.pre_tokenize_str(text)] if self._splitter else [text]
        return list(chain.from_iterable(map(self._build_word_encoder(words), words)))

    def encode(self, texts: pa.StringArray, dtype: str = "uint32", memory: TaskMemory = UNLIMITED) -> EncodeResult:
        """The ids of each text, with no special tokens around them.

        A long text is encoded in pieces, and refused if it has no safe cuts. The compiled engine is checked against the
        reference on a small sample now and then.
        """
        ids = bytearray()  # it grows in place, where joining arrays would hold a long text's ids twice
        lengths = np.zeros(len(texts), np.int64)
        refused = {}
        for start, end, group, bounds in self._split_into_groups(texts):
            if len(group) <= self._group_bytes:
                tokens = self._engine.encode(group, bounds)
                ids += tokens.ids.astype(dtype, copy=False).data
                lengths[start:end] = tokens.lengths
                continue
            try:
                for piece in self._encode_in_pieces(group, dtype, memory):
                    ids += piece.astype(dtype).data
                    lengths[start] += len(piece)
                    memory.require(len(group) + len(ids), f"the ids of a text of {format_bytes(len(group))}")
            except NoSafeCutError:
                refused[start] = NO_SAFE_CUT_MESSAGE
        return EncodeResult(Tokens(np.frombuffer(ids, dtype), offsets_of(lengths)), refused)

    def _split_into_groups(self, texts: pa.StringArray) -> Iterator[tuple[int, int, Bytes, Ints]]:
        """Yield the start, end, bytes and offsets of each group of texts that fits the engine, or of one long text."""
        data, offsets = string_buffers(texts)
        self._unchecked_bytes += len(data)
        if self._engine_name == "compiled" and len(data) and self._unchecked_bytes >= SPOT_CHECK_EVERY_BYTES:
            self._unchecked_bytes = 0
            self._check_against_reference(spot_check_sample(data))
        for start, end in cut_by_weight(np.diff(offsets) + TEXT_OVERHEAD_BYTES, self._group_bytes):
            yield start, end, data[offsets[start] : offsets[end]], offsets[start : end + 1] - offsets[start]

    def _find_cuts(self, text: Bytes) -> list[tuple[int, int]]:
        return self._cutter.cuts(text.data)

    def _plan_pieces(self, text: Bytes, dtype: str, memory: TaskMemory) -> list[tuple[int, int, int]]:
        """For each piece of a long text: where the character before it starts, where it starts, and where it ends."""
        cuts = [(0, 0), *self._find_cuts(text)]
        ends = [cut for _, cut in cuts[1:]] + [len(text)]
        longest = max(self._normalized_size(text[lead:end]) for (lead, _), end in zip(cuts, ends, strict=True))
        # The text and its ids stay in memory meanwhile. A refusal asks for enough to shape the ids too.
        id_bytes = np.dtype(dtype).itemsize * len(text)
        needed = longest * ENGINE_MEMORY_FACTOR[self._engine_name] + len(text) + id_bytes
        if not memory.fits(needed):
            what = f"a text of {format_bytes(len(text))} with no safe cut for {format_bytes(longest)}"
            raise OutOfMemory(max(needed, len(text) + 2 * id_bytes), what)
        return [(lead, cut, end) for (lead, cut), end in zip(cuts, ends, strict=True)]

    def _encode_in_pieces(self, text: Bytes, dtype: str, memory: TaskMemory) -> Iterator[Ints]:
        for lead, cut, end in self._plan_pieces(text, dtype, memory):
            # The leading character is encoded twice: alone, to learn how many ids to drop, and with its piece.
            both = np.concatenate([text[lead:cut], text[lead:end]])
            tokens = self._engine.encode(both, np.array([0, cut - lead, len(both)]))
            yield tokens.ids[2 * tokens.offsets[1] :]

    def _normalized_size(self, piece: Bytes) -> int:
        """About a piece's size once normalized, and at least its own.

        Only a long piece is measured, since only that can outgrow the working memory.
        """
        if not self._normalizer or len(piece) <= self._group_bytes:
            return len(piece)
        parts = (
            piece[at : at + PIECE_BYTES].tobytes().decode(errors="ignore") for at in range(0, len(piece), PIECE_BYTES)
        )
        return max(len(piece), sum(len(self._normalizer.normalize_str(part).encode()) for part in parts))

    def _check_against_reference(self, sample: Bytes) -> None:
        bounds = np.array([0, len(sample)])
        if not np.array_equal(
            self._engine.encode(sample, bounds).ids, self._lean_reference.encode(sample.tobytes().decode())
        ):
            raise disagreement(sample)


def spot_check_sample(data: Bytes) -> Bytes:
    """Choose a short stretch of the data, by its hash, on which to compare the two engines."""
    start = zlib.crc32(data[:256].data) % max(len(data) - SPOT_CHECK_BYTES, 1)
    return np.frombuffer(data[start : start + SPOT_CHECK_BYTES].tobytes().decode(errors="ignore").encode(), np.uint8)


def disagreement(sample: Bytes) -> TokenmillError:
    """The error for a text on which the two engines give different results."""
    return TokenmillError(
        f"The compiled engine and the reference disagree on the text {sample.tobytes().decode()!r}. This is a fault in "
        "tokenmill.",
        "Rerun with --engine reference --overwrite, and please report it.",
    )
