"""Which encoder a run uses: the tokenizer on one of its two engines, or only a check of ids that are given."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Tokens, tokens_from_arrow
from tokenmill.tasks.common.errors import RecordFault
from tokenmill.tasks.common.memory import UNLIMITED, TaskMemory, thread_cached
from tokenmill.tasks.encode.encoder import TextAligner, TextEncoder
from tokenmill.tasks.encode.protocol import EncodeResult, SequenceEncoder, drop_last_id
from tokenmill.tasks.encode.tokenizer_info import NO_ENGINE, TokenizerInfo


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
