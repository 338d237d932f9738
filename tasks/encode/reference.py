"""The reference engine: `tokenizers` itself. It takes every tokenizer, at about 2 MB/s."""

from itertools import chain, pairwise

import numpy as np
from tokenizers import Tokenizer

from tokenmill.tasks.arrays import Bytes, Ints, Tokens, offsets_of
from tokenmill.tasks.errors import InputError


class ReferenceEngine:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, data: Bytes, offsets: Ints) -> Tokens:
        buffer = data.tobytes()
        texts = [buffer[start:end].decode() for start, end in pairwise(offsets.tolist())]
        try:
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library raises nothing more specific
            raise InputError(
                f"The tokenizer cannot encode this corpus: {error}. Give its model an unknown token."
            ) from None
        ids = np.fromiter(chain.from_iterable(encoding.ids for encoding in encodings), np.uint32)
        return Tokens(ids, offsets_of([len(encoding) for encoding in encodings]))
