"""The encoder for runs that need to know where each token comes from: for offsets, word ids or a loss mask."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from tokenmill.tasks.common.arrays import Bytes, Ints, Tokens, offsets_of
from tokenmill.tasks.common.memory import UNLIMITED, TaskMemory
from tokenmill.tasks.common.units import format_bytes
from tokenmill.tasks.encode.alignment import END, START, UNSURE, WORD, AlignedTokens
from tokenmill.tasks.encode.config import BYTE_ALPHABET, Config, vocab_of
from tokenmill.tasks.encode.cutter import NoSafeCutError
from tokenmill.tasks.encode.encoder import NO_SAFE_CUT_MESSAGE, TextEncoder, disagreement
from tokenmill.tasks.encode.reference import ReferenceEngine

# Bytes for each byte of a long text: at worst a token, whose alignment is held three times.
ALIGNMENT_COST = 40


class TextAligner(TextEncoder):
    """A `TextEncoder` that also gives each token's character offsets and word number."""

    _is_aligned = True

    def _build_reference(self, config: Config, steps: Tokenizer) -> None:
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
    ) -> tuple[AlignedTokens, dict[int, str]]:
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
                refused[start] = NO_SAFE_CUT_MESSAGE
            else:
                parts += pieces
                lengths[start] = sum(len(piece.alignment) for piece in pieces)
        ids = np.concatenate([part.tokens.ids for part in parts], dtype=dtype, casting="unsafe")
        alignment = np.concatenate([part.alignment for part in parts])
        return AlignedTokens(Tokens(ids, offsets_of(lengths)), alignment), refused

    def reported_offsets(self, texts: pa.StringArray, aligned: AlignedTokens) -> Ints:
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
        memory.require(ALIGNMENT_COST * len(text), f"the offsets of a text of {format_bytes(len(text))}")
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
            raise disagreement(sample)


def build_offset_trimmer(config: Config) -> "OffsetTrimmer | None":
    """Build the trimmer that takes spaces out of this tokenizer's offsets, or return None if it leaves them in."""
    processor = config["post_processor"] or {}
    steps = [step for step in processor.get("processors", [processor]) if step.get("trim_offsets")]
    return OffsetTrimmer(config, [step["add_prefix_space"] for step in steps]) if steps else None


class OffsetTrimmer:
    """Leaves the spaces at the edges of each token out of its offsets, as RoBERTa's post-processor does."""

    def __init__(self, config: Config, keeps_prefix_space: Sequence[bool]) -> None:
        vocab = vocab_of(config)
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
