"""Encode texts of any length on either engine, which gets only a bounded group of them at a time."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile
from typing import Protocol

import numpy as np
import orjson
import pyarrow as pa
from tokenizers import Tokenizer

from tokenmill.tasks.common.arrays import Bytes, Ints, Tokens, lengths_to_offsets, split_by_weight, string_buffers
from tokenmill.tasks.common.errors import RecordFault, TokenmillError
from tokenmill.tasks.common.memory import UNLIMITED, OutOfMemory, TaskMemory
from tokenmill.tasks.common.units import KiB, MiB, format_bytes
from tokenmill.tasks.encode.config import BYTE_ALPHABET, TokenizerJson, read_vocab
from tokenmill.tasks.encode.cutter import LONGEST_STRETCH_BYTES, PIECE_BYTES, NoSafeCutError, TextCutter
from tokenmill.tasks.encode.protocol import END, START, UNSURE, WORD, AlignedTokens, EncodeResult
from tokenmill.tasks.encode.reference import LowMemoryReference, ReferenceEngine, build_word_splitting_tokenizer

GROUP_BYTES = {"reference": 192 * KiB, "compiled": 448 * KiB}
TEXT_OVERHEAD_BYTES = 8  # so that a group of empty texts is bounded too
# Bytes of memory for each byte of a group, at worst.
ENGINE_MEMORY_FACTOR = {"reference": 180, "compiled": 70}
SPOT_CHECK_BYTES, SPOT_CHECK_EVERY_BYTES = 400, 16 * MiB
NO_SAFE_CUT = RecordFault(
    f"the text runs for over {LONGEST_STRETCH_BYTES // MiB} MiB with no place where this tokenizer can safely cut it",
    "Split the record",
)

# Bytes for each byte of a long text: at worst a token, whose alignment is held three times.
ALIGNMENT_COST = 40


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
        self._cutter, self._normalizer, self._splitter = (
            TextCutter(config, steps),
            steps.normalizer,
            steps.pre_tokenizer,
        )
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

    def _build_reference(self, config: TokenizerJson, steps: Tokenizer) -> None:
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
                    memory.require(
                        len(group) + len(ids), f"the ids of a text of {format_bytes(len(group))}", len(group)
                    )
            except NoSafeCutError:
                refused[start] = NO_SAFE_CUT
        return EncodeResult(Tokens(np.frombuffer(ids, dtype), lengths_to_offsets(lengths)), refused)

    def _split_into_groups(self, texts: pa.StringArray) -> Iterator[tuple[int, int, Bytes, Ints]]:
        """Yield the start, end, bytes and offsets of each group of texts that fits the engine, or of one long text."""
        data, offsets = string_buffers(texts)
        self._unchecked_bytes += len(data)
        if self._engine_name == "compiled" and len(data) and self._unchecked_bytes >= SPOT_CHECK_EVERY_BYTES:
            self._unchecked_bytes = 0
            self._check_against_reference(choose_spot_check_sample(data))
        for start, end in split_by_weight(np.diff(offsets) + TEXT_OVERHEAD_BYTES, self._group_bytes):
            yield start, end, data[offsets[start] : offsets[end]], offsets[start : end + 1] - offsets[start]

    def _find_cuts(self, text: Bytes) -> list[tuple[int, int]]:
        return self._cutter.find_cuts(text.data)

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
            raise OutOfMemory(max(needed, len(text) + 2 * id_bytes), what, len(text))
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
            raise engine_mismatch_error(sample)


def choose_spot_check_sample(data: Bytes) -> Bytes:
    """Choose a short stretch of the data, by its hash, on which to compare the two engines."""
    start = zlib.crc32(data[:256].data) % max(len(data) - SPOT_CHECK_BYTES, 1)
    return np.frombuffer(data[start : start + SPOT_CHECK_BYTES].tobytes().decode(errors="ignore").encode(), np.uint8)


def engine_mismatch_error(sample: Bytes) -> TokenmillError:
    """The error for a text on which the two engines give different results."""
    return TokenmillError(
        f"The compiled engine and the reference disagree on the text {sample.tobytes().decode()!r}. This is a fault in "
        "tokenmill.",
        "Rerun with --engine reference --overwrite, and please report it.",
    )


class TextAligner(TextEncoder):
    """A `TextEncoder` that also gives each token's character offsets and word number."""

    _is_aligned = True

    def _build_reference(self, config: TokenizerJson, steps: Tokenizer) -> None:
        """Load the whole reference tokenizer, which aligns the texts that the compiled engine is unsure of."""
        if isinstance(self._engine, ReferenceEngine):
            self._reference = self._engine
        else:
            self._reference = ReferenceEngine(config, split_special=steps.encode_special_tokens)
        self._build_word_encoder = self._reference.build_word_encoder
        self._trimmer = build_offset_trimmer(config)
        self._group_bytes //= 2  # the origins of the bytes take about as much again

    def align(
        self, texts: pa.StringArray, dtype: str = "uint32", memory: TaskMemory = UNLIMITED
    ) -> tuple[AlignedTokens, dict[int, RecordFault]]:
        """Encode texts with their alignment. Also return, by row, why any text was refused."""
        parts = [AlignedTokens(Tokens(np.empty(0, dtype), np.zeros(1, np.int64)))]
        lengths = np.zeros(len(texts), np.int64)
        refused = {}
        for start, end, group, bounds in self._split_into_groups(texts):
            if len(group) <= self._group_bytes:
                parts.append(self._align_group(group, bounds))
                lengths[start:end] = parts[-1].tokens.lengths
                continue
            try:
                pieces = list(self._align_in_pieces(group, memory))
            except NoSafeCutError:
                refused[start] = NO_SAFE_CUT
            else:
                parts += pieces
                lengths[start] = sum(len(piece.alignment) for piece in pieces)
        ids = np.concatenate([part.tokens.ids for part in parts], dtype=dtype, casting="unsafe")
        alignment = np.concatenate([part.alignment for part in parts])
        return AlignedTokens(Tokens(ids, lengths_to_offsets(lengths)), alignment), refused

    def trim_offsets(self, texts: pa.StringArray, aligned: AlignedTokens) -> Ints:
        """Return each token's start and end as the tokenizer reports them, which may leave out its spaces."""
        return self._trimmer.trim(texts, aligned) if self._trimmer else aligned.alignment[:, :WORD]

    def _align_group(self, data: Bytes, offsets: Ints) -> AlignedTokens:
        aligned = self._engine.align(data, offsets)
        firsts = aligned.tokens.offsets
        unsure = np.flatnonzero(aligned.alignment[:, START] == UNSURE)
        for text in np.unique(np.searchsorted(firsts, unsure, "right") - 1):
            alone = data[offsets[text] : offsets[text + 1]]
            exact = self._reference.align(alone, np.array([0, len(alone)]))
            aligned.alignment[firsts[text] : firsts[text + 1]] = exact.alignment
        return aligned

    def _find_cuts(self, text: Bytes) -> list[tuple[int, int]]:
        """Keep the cuts whose preceding word has a token, since word numbers go on from that token."""

        def has_token(lead: Bytes) -> bool:
            # The character is doubled, since a prefix space can give the first a token that it has nowhere else.
            twice = np.tile(lead, 2)
            last = self._reference.align(twice, np.array([0, len(twice)])).alignment[-1:, END:]
            return bool(last.tolist() == [[2, self._cutter.count_words(twice.tobytes().decode()) - 1]])

        return [(lead, cut) for lead, cut in super()._find_cuts(text) if has_token(text[lead:cut])]

    def _align_in_pieces(self, text: Bytes, memory: TaskMemory) -> Iterator[AlignedTokens]:
        """Align a long text piece by piece. Each piece starts one character early, whose tokens are dropped."""
        memory.require(ALIGNMENT_COST * len(text), f"the offsets of a text of {format_bytes(len(text))}", len(text))
        done_chars = last_word = 0
        for lead, cut, end in self._plan_pieces(text, "uint32", memory):
            both = np.concatenate([text[lead:cut], text[lead:end]])
            (ids, (_, dropped, _)), alignment = self._align_group(both, np.array([0, cut - lead, len(both)]))
            first_char = done_chars - (cut > lead)
            lead_word = alignment[2 * dropped - 1, WORD] if dropped else 0
            kept = alignment[2 * dropped :] + np.array([first_char, first_char, last_word - lead_word], np.int32)
            yield AlignedTokens(Tokens(ids[2 * dropped :], np.array([0, len(kept)])), kept)
            done_chars += int(np.count_nonzero(text[cut:end] & 0xC0 != 0x80))
            last_word = kept[-1, WORD] if len(kept) else last_word

    def _check_against_reference(self, sample: Bytes) -> None:
        bounds = np.array([0, len(sample)])
        ours, theirs = self._engine.align(sample, bounds), self._reference.align(sample, bounds)
        is_sure = UNSURE not in ours.alignment[:, START]
        is_same = np.array_equal(ours.tokens.ids, theirs.tokens.ids)
        if not is_same or (is_sure and not np.array_equal(ours.alignment, theirs.alignment)):
            raise engine_mismatch_error(sample)


def build_offset_trimmer(config: TokenizerJson) -> "OffsetTrimmer | None":
    """Build the trimmer that takes spaces out of this tokenizer's offsets, or return None if it leaves them in."""
    processor = config["post_processor"] or {}
    steps = [step for step in processor.get("processors", [processor]) if step.get("trim_offsets")]
    return OffsetTrimmer(config, [step["add_prefix_space"] for step in steps]) if steps else None


class OffsetTrimmer:
    """Leaves the spaces at the edges of each token out of its offsets, as RoBERTa's post-processor does."""

    def __init__(self, config: TokenizerJson, keeps_prefix_space: Sequence[bool]) -> None:
        vocab = read_vocab(config)
        self._keeps_prefix_space = keeps_prefix_space  # for each step that trims
        self._edge_spaces = np.zeros((max(vocab.values()) + 1, 2), np.int32)
        self._edge_spaces[list(vocab.values())] = list(map(_count_edge_spaces, vocab))
        # The reference looks at the text that such a token has taken, which can be more than its spelling.
        self._stripping_ids = [token["id"] for token in config["added_tokens"] if token["lstrip"] or token["rstrip"]]

    def trim(self, texts: pa.StringArray, aligned: AlignedTokens) -> Ints:
        """Return each token's start and end without the spaces at its edges."""
        tokens, offsets = aligned.tokens, aligned.alignment[:, :WORD].copy()
        leading, trailing = self._count_token_spaces(texts, tokens, offsets).T
        starts, ends = offsets.T
        for keeps_prefix_space in self._keeps_prefix_space:
            is_first = starts == 0
            is_first[tokens.offsets[:-1][tokens.lengths > 0]] = True
            is_prefix = is_first & (leading == 1) & keeps_prefix_space
            starts[:] = np.minimum(starts + leading * ~is_prefix, ends)
            ends[:] = np.where(ends >= trailing, np.maximum(ends - trailing, starts), ends)
        return offsets

    def _count_token_spaces(self, texts: pa.StringArray, tokens: Tokens, offsets: Ints) -> Ints:
        spaces: Ints = self._edge_spaces[tokens.ids]
        places = np.flatnonzero(np.isin(tokens.ids, self._stripping_ids))
        rows = np.searchsorted(tokens.offsets, places, "right") - 1
        decoded = {row: texts[row].as_py() for row in set(rows.tolist())}
        for place, row in zip(places, rows, strict=True):
            spaces[place] = _count_edge_spaces(decoded[row][slice(*offsets[place])])
        return spaces


def _is_space(char: str) -> bool:
    # Python also counts the four separators of ASCII as whitespace.
    return char == BYTE_ALPHABET[ord(" ")] or (char.isspace() and char not in "\x1c\x1d\x1e\x1f")


def _count_edge_spaces(token: str) -> tuple[int, int]:
    return len(list(takewhile(_is_space, token))), len(list(takewhile(_is_space, reversed(token))))
