"""What an encoder provides."""

from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Tokens, gathered, offsets_of
from tokenmill.tasks.common.memory import TaskMemory


class EncodeResult(NamedTuple):
    """The ids of some sequences, with no special tokens around them."""

    tokens: Tokens
    refused: dict[int, str]  # for each row that cannot be encoded, the cause and the remedy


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
    return Tokens(gathered(tokens.ids, starts, lengths), offsets_of(lengths))
