"""`--extend`: start training from an existing BPE, and save it with the new tokens and merges after its own."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
from tokenizers import Tokenizer

from tokenmill.tasks.common.arrays import Bools, Ints, Tokens, lengths_to_offsets
from tokenmill.tasks.encode.config import BYTE_TOKENS, TokenizerJson, bytes_to_byte_level, read_vocab
from tokenmill.tasks.encode.load import TOKENIZER_FILE
from tokenmill.tasks.vocab.bpe import PLACES, merged_id_pairs, vocab_after_merges
from tokenmill.tasks.vocab.trainer_config import AFFIXES, NEW_TOKENS_FILE, is_byte_level, write_tokenizer_config
from tokenmill.tasks.vocab.word_files import pack_token_ids

LEAST_CHAR_SHARE = 1e-6  # of all characters, for one that the tokenizer lacks to be worth a token


class BaseTokenizer:
    """The tokenizer to extend. `tokens` has its tokens by id, and then the characters that it lacked."""

    def __init__(
        self, config: TokenizerJson, chars: Mapping[str, list[int]], vocab_size: int, *, as_bytes: bool
    ) -> None:
        self._config, self._as_bytes = config, as_bytes
        self._old_vocab = read_vocab(config)
        self._added = {token["content"] for token in config["added_tokens"]}
        by_id = {number: token for token, number in self._old_vocab.items()}
        old = [by_id.get(number, f"\0no token {number}") for number in range(max(by_id) + 1)]
        self._new_chars = self._missing_chars(chars)[: (vocab_size - len(old)) // 2]
        self._old_size, self.tokens = len(old), old + self._new_chars

    def encode_words(self, words: pa.RecordBatch) -> pa.RecordBatch:
        """Encode words with this tokenizer, and cut them at each unknown or byte token, since those must not merge."""
        texts = list(map(bytes_to_byte_level if self._as_bytes else bytes.decode, words["word"].to_pylist()))
        texts = ["" if text in self._added else text for text in texts]  # the model never sees an added token
        rows = [encoding.ids for encoding in self._encoder.encode_batch_fast(texts)]
        offsets = lengths_to_offsets(list(map(len, rows)))
        ids = np.fromiter(chain.from_iterable(rows), np.int32, offsets[-1])
        fallbacks = np.flatnonzero(self._is_fallback_token[ids])
        borders = np.unique(np.concatenate([offsets, fallbacks, fallbacks + 1]))
        owners = np.searchsorted(offsets, borders[:-1], "right") - 1
        return pack_token_ids(Tokens(ids, borders), words["count"].to_numpy()[owners])

    def save_extended(self, made: Ints, extras: TokenizerJson, folder: Path) -> Tokenizer:
        """Save the tokenizer with these merges after its own, and the old ids of each new token. Returns it."""
        model, pairs = self._config["model"], merged_id_pairs(made)
        tokens = vocab_after_merges(self.tokens, made, model["continuing_subword_prefix"])
        merges = [*model["merges"], *((tokens[left], tokens[right]) for left, right in pairs)]
        saved = orjson.dumps(
            {**self._config, "model": {**model, "vocab": self._extended_vocab(tokens), "merges": merges}}
        )
        (folder / TOKENIZER_FILE).write_bytes(saved)
        write_tokenizer_config(folder, extras)
        old_ids = self._old_ids(pairs)
        new = range(self._old_size, len(tokens))
        entries = [{"id": number, "token": tokens[number], "old_ids": old_ids[number]} for number in new]
        (folder / NEW_TOKENS_FILE).write_bytes(orjson.dumps(entries))
        return Tokenizer.from_buffer(saved)

    def _missing_chars(self, chars: Mapping[str, list[int]]) -> list[str]:
        """The characters that the tokenizer would spell as bytes or as unknown, the most frequent first."""
        if is_byte_level(self._config) or any(self._config["model"][name] for name in AFFIXES):
            return []
        counts = Counter[str]()
        for entry, count in zip(chars["chars"], chars["counts"], strict=True):
            counts[chr(entry // PLACES)] += count
        least = LEAST_CHAR_SHARE * counts.total()
        return [char for char, count in counts.most_common() if count >= least and char not in self._old_vocab]

    def _extended_vocab(self, tokens: list[str]) -> dict[str, int]:
        """The model's vocabulary. It has the added tokens, or `tokenizers` would number them after the new ones."""
        return self._old_vocab | {tokens[number]: number for number in range(self._old_size, len(tokens))}

    def _old_ids(self, pairs: list[tuple[int, int]]) -> list[list[int]]:
        old_ids = [[number] for number in range(self._old_size)]
        if self._new_chars:
            old = Tokenizer.from_buffer(orjson.dumps({"model": self._config["model"]}))
            old_ids += [old.encode(char).ids for char in self._new_chars]
        for left, right in pairs:
            old_ids.append(old_ids[left] + old_ids[right])
        return old_ids

    @cached_property
    def _encoder(self) -> Tokenizer:
        """The model alone, since the words have been through the other steps."""
        model = {**self._config["model"], "vocab": self._extended_vocab(self.tokens), "dropout": None}
        return Tokenizer.from_buffer(orjson.dumps({"model": model}))

    @cached_property
    def _is_fallback_token(self) -> Bools:
        model, flags = self._config["model"], np.zeros(len(self.tokens), np.bool_)
        fallbacks = [model["unk_token"], *(BYTE_TOKENS if model["byte_fallback"] else ())]
        flags[[self._old_vocab[token] for token in fallbacks if token in self._old_vocab]] = True
        return flags
