"""Fill the cache of kernels by training on a few letters, since a kernel compiles when it is first called."""

from itertools import chain

import numpy as np
import pyarrow as pa

from tokenmill.tasks.encode.cache import compile_lock
from tokenmill.tasks.encode.compiled.trie import empty_pair_map
from tokenmill.tasks.encode.config import TokenizerJson
from tokenmill.tasks.vocab.bpe import PAIR, TOKEN, build_alphabet
from tokenmill.tasks.vocab.compiled.apply_merges import apply_merges, build_pair_ranks, starts_ranked_pair
from tokenmill.tasks.vocab.compiled.cells import lay_out_token_ids, lay_out_words, words_to_char_ids
from tokenmill.tasks.vocab.compiled.lattice import add_expected_counts, build_lattice, replacement_scores
from tokenmill.tasks.vocab.compiled.merge import train_merges
from tokenmill.tasks.vocab.compiled.splitter import WordSplitter
from tokenmill.tasks.vocab.compiled.word_counts import WordCounts, count_chars, count_pairs_into, hash_words, word_spans
from tokenmill.tasks.vocab.trainer_config import BpeRules, words_are_bytes
from tokenmill.tasks.vocab.word_files import pack_token_ids, unpack_token_ids


def warm_up(splitting: TokenizerJson, engine: str) -> None:
    """Compile all that training with these steps can need, so that no worker has to."""
    with compile_lock((splitting, engine)):
        table = WordCounts(100, 1000)
        text, offsets = np.frombuffer(b"abab", np.uint8), np.array([0, 4])
        splitter = WordSplitter(splitting, engine)
        for words in chain(splitter.split_words(text, offsets, np.ones(1, int)), splitter.flush()):
            table.has_room(words.spans)
            table.add(*words)
        batch = table.as_batch()
        hash_words(batch)
        _merge(batch, words_are_bytes(splitting))
        add_expected_counts(
            build_lattice([b"a"], np.zeros(1)), word_spans(batch), np.ones(len(batch), np.int64), np.zeros(1)
        )
        replacement_scores([b"a"], np.zeros(1))


def _merge(batch: pa.RecordBatch, as_bytes: bool) -> None:
    rules = BpeRules(100, ())
    alphabet = build_alphabet(rules, *count_chars(batch, as_bytes=as_bytes), as_bytes=as_bytes)
    cells = lay_out_words([batch], 1000, alphabet.ids, as_bytes=as_bytes)
    _, made = train_merges(cells, alphabet.tokens, rules, 1, lambda _: None, most_pairs=4)
    in_ids = pack_token_ids(words_to_char_ids(batch, alphabet.ids, as_bytes=as_bytes), batch["count"].to_numpy())
    lay_out_token_ids([in_ids], 1000, np.ones(rules.vocab_size, np.int32))
    ranks = build_pair_ranks(made[:, PAIR])
    count_pairs_into(
        empty_pair_map(100),
        unpack_token_ids(in_ids),
        np.ones(len(in_ids), np.int64),
        np.ones(rules.vocab_size, np.int32),
        3,
    )
    starts_ranked_pair(ranks, unpack_token_ids(in_ids))
    apply_merges(unpack_token_ids(in_ids), ranks, made[:, TOKEN].copy())
