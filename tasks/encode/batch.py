"""Choose a run's encoder, encode the arrays of one batch of records with it, and collect the counts and bad records."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.common.arrays import Ints, Tokens, TokenValues, tokens_from_arrow
from tokenmill.tasks.common.errors import RecordFault
from tokenmill.tasks.common.memory import UNLIMITED, TaskMemory, thread_cached
from tokenmill.tasks.encode.encoder import TextAligner, TextEncoder
from tokenmill.tasks.encode.protocol import (
    END,
    ENDS,
    REPORTED_ENDS,
    REPORTED_STARTS,
    START,
    STARTS,
    WORD,
    WORDS,
    EncodeResult,
    SequenceEncoder,
    drop_last_id,
)
from tokenmill.tasks.encode.tokenizer_info import NO_ENGINE, TokenizerInfo

IDS_COUNTED_AT_ONCE = 2**20  # at a time


def get_cached_encoder(
    info: TokenizerInfo, read_tokenizer: Callable[[], bytes], memory: TaskMemory = UNLIMITED
) -> SequenceEncoder:
    """This thread's encoder. `read_tokenizer` gives `tokenizer.json`, and is called only if one has to be built."""
    if info.engine == NO_ENGINE:
        return GivenIdsEncoder(info.vocab_size, info.appended_eos_id)

    def build() -> TextEncoder:
        kind = TextAligner if info.is_aligned else TextEncoder
        return kind(
            read_tokenizer(), info.engine, split_special=info.split_special, has_small_cache=memory.has_small_cache
        )

    return thread_cached((info.digest, info.engine, info.split_special, info.is_aligned, memory.has_small_cache), build)


@dataclass(frozen=True)
class GivenIdsEncoder:
    """The encoder for `--ids`. It passes them on, and refuses a row that holds one from outside the vocabulary."""

    vocab_size: int
    appended_eos_id: int | None  # a row that ends with it loses it here, so that `--append-eos` leaves it with one

    def encode(self, sequences: pa.ListArray, dtype: str, memory: TaskMemory) -> EncodeResult:
        """Convert the ids to `dtype`, and refuse the rows that have one outside the vocabulary."""
        tokens = tokens_from_arrow(sequences)
        places = np.flatnonzero((tokens.ids < 0) | (tokens.ids >= self.vocab_size))
        rows, firsts = np.unique(np.searchsorted(tokens.offsets, places, "right") - 1, return_index=True)
        refused = {
            row: RecordFault(
                f"the id {token_id} is not in the vocabulary, whose ids run from 0 to {self.vocab_size - 1}",
                "Name the --tokenizer that made the ids",
            )
            for row, token_id in zip(rows.tolist(), tokens.ids[places[firsts]].tolist(), strict=True)
        }
        tokens = drop_last_id(tokens, self.appended_eos_id)
        return EncodeResult(Tokens(tokens.ids.astype(dtype), tokens.offsets.astype(np.int64)), refused)


@dataclass
class BatchEncoder:
    """Encodes the arrays of one batch for a renderer, counts their tokens, and notes the records that it refuses."""

    tokenizer_info: TokenizerInfo
    encoder: SequenceEncoder
    memory: TaskMemory
    counts: Counter[str]  # of the whole partition
    refused: dict[int, RecordFault] = field(default_factory=dict)  # for each bad record, the cause and the remedy

    def encode(self, array: pa.Array, *, rows: Ints | None = None, may_spell_special: bool = False) -> TokenValues:
        """Encode each item without special tokens, and align it if the run needs offsets.

        `rows` has the record of each item, unless there is one item a record.
        """
        values = {}
        if isinstance(self.encoder, TextAligner):
            aligned, refused = self.encoder.align(array, self.tokenizer_info.dtype, self.memory)
            tokens, alignment = aligned
            values = {STARTS: alignment[:, START], ENDS: alignment[:, END], WORDS: alignment[:, WORD]}
            values[REPORTED_STARTS], values[REPORTED_ENDS] = self.encoder.trim_offsets(array, aligned).T
        else:
            tokens, refused = self.encoder.encode(array, self.tokenizer_info.dtype, self.memory)
        self.refused |= refused if rows is None else {int(rows[item]): cause for item, cause in refused.items()}
        self.counts["text_tokens"] += len(tokens.ids)
        if self.tokenizer_info.engine == NO_ENGINE:
            self._refuse_padded_ids(tokens)
        else:
            self._update_counts(
                array, tokens, counts_special=not (may_spell_special or self.tokenizer_info.split_special)
            )
        return TokenValues(tokens, values)

    def add_counts(self, **counts: int) -> None:
        """Add to the partition's counts. Zeros are left out, so that the summary does not show them."""
        self.counts.update({name: count for name, count in counts.items() if count})

    def _update_counts(self, texts: pa.StringArray, tokens: Tokens, *, counts_special: bool) -> None:
        info = self.tokenizer_info
        self.counts["text_bytes"] += pc.sum(pc.binary_length(texts), min_count=0).as_py()
        if info.unknown and (unknown := _count_occurrences([info.unknown[1]], tokens.ids)):
            self.counts["unknown_tokens"] += unknown
            if counts_special:
                self.counts["spelled_special_tokens"] += pc.sum(pc.count_substring(texts, info.unknown[0])).as_py()
        if info.special_ids and counts_special:
            self.counts["spelled_special_tokens"] += _count_occurrences(info.special_ids, tokens.ids)

    def _refuse_padded_ids(self, tokens: Tokens) -> None:
        """Refuse given ids that have pad tokens at either end, since a model would take those for text."""
        pad_id = self.tokenizer_info.eos_id if self.tokenizer_info.pad_id is None else self.tokenizer_info.pad_id
        # As the EOS, the token may end a text, and end it twice if the text spells it.
        least = 3 if pad_id == self.tokenizer_info.eos_id else 1
        rows = np.flatnonzero(tokens.lengths >= least)
        starts, ends, steps = tokens.offsets[rows, None], tokens.offsets[rows + 1, None], np.arange(least)
        is_padded = (tokens.ids[starts + steps] == pad_id).all(1) | (tokens.ids[ends - 1 - steps] == pad_id).all(1)
        for row in rows[is_padded].tolist():
            cause = f"the ids are padded with {pad_id}, which a model would take for text"
            self.refused.setdefault(
                row, RecordFault(cause, "Cut the padding off, as a --map function can, and pad with --pad")
            )


def _count_occurrences(wanted: Sequence[int], ids: Ints) -> int:
    parts = (ids[start : start + IDS_COUNTED_AT_ONCE] for start in range(0, len(ids), IDS_COUNTED_AT_ONCE))
    # Special ids lie close together, so two comparisons leave little to look up.
    return sum(int(np.isin(part[(part >= min(wanted)) & (part <= max(wanted))], wanted).sum()) for part in parts)
