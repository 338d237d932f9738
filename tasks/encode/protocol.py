"""What an encoder provides: ids, and each token's characters and word, on which offsets and loss masks rest."""

from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints, Tokens, gather_ranges, lengths_to_offsets
from tokenmill.tasks.common.errors import RecordFault
from tokenmill.tasks.common.memory import TaskMemory

# The columns of an alignment, which has a row for each token. All three count from the start of the token's own text.
START, END, WORD = range(3)
UNSURE = -1  # as a START, where the compiled engine has to leave a text to the reference

# The names of the values that come with a text's ids, beside `labels`. Reported offsets may leave out spaces.
STARTS, ENDS, REPORTED_STARTS, REPORTED_ENDS = "starts", "ends", "reported_starts", "reported_ends"
WORDS, IS_ADDED = "words", "is_added"

NO_ALIGNMENT: Ints = np.empty((0, 3), np.int32)


class AlignedTokens(NamedTuple):
    """The ids of some texts, with their alignment if that was asked for."""

    tokens: Tokens
    alignment: Ints = NO_ALIGNMENT


class EncodeResult(NamedTuple):
    """The ids of some sequences, with no special tokens around them."""

    tokens: Tokens
    refused: dict[int, RecordFault]  # for each row that cannot be encoded, the cause and the remedy


class SequenceEncoder(Protocol):
    """Turns one of a renderer's arrays into ids."""

    def encode(self, sequences: pa.Array, dtype: str, memory: TaskMemory, /) -> EncodeResult:
        """Encode the sequences as `dtype`, and ask `memory` before taking on one that is too long for a batch."""


def drop_last_id(tokens: Tokens, last_id: int | None) -> Tokens:
    """Take an id, such as the EOS, off the end of each sequence that ends with it."""
    if last_id is None or not len(tokens.ids):
        return tokens
    has_it = (tokens.lengths > 0) & (tokens.ids[tokens.offsets[1:] - 1] == last_id)
    starts, lengths = tokens.offsets[:-1].astype(np.int64), (tokens.lengths - has_it).astype(np.int64)
    return Tokens(gather_ranges(tokens.ids, starts, lengths), lengths_to_offsets(lengths))
