"""WordPiece: take the longest token again and again. A word that cannot be covered is one unknown token."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenmill.tasks.common.arrays import Bytes, Ints, Tokens
from tokenmill.tasks.encode.compiled.kernel import i64, inline, kernel
from tokenmill.tasks.encode.compiled.trie import MISSING, Trie, build_trie, find_longest_token


class WordPieceTables(NamedTuple):
    """A WordPiece model, as the tables that its kernel reads."""

    word_start_trie: Trie
    continuation_trie: Trie  # the tokens that start with "##", without it
    unknown_id: int
    most_chars: int


def build_wordpiece(model: Mapping[str, Any]) -> WordPieceTables:
    """Build the tables from the `model` of a `tokenizer.json`."""
    vocab = {token.encode(): token_id for token, token_id in model["vocab"].items()}
    prefix = model["continuing_subword_prefix"].encode()
    continuing = {token[len(prefix) :]: token_id for token, token_id in vocab.items() if token.startswith(prefix)}
    unknown_id = model["vocab"][model["unk_token"]]
    return WordPieceTables(
        build_trie(vocab), build_trie(continuing), unknown_id, min(model["max_input_chars_per_word"], 2**62)
    )


@kernel
def encode_wordpiece(model: WordPieceTables, text: Bytes, offsets: Ints, out: Tokens) -> None:
    """Write the ids of each word in `text` to `out`."""
    for word in range(len(offsets) - 1):
        ids = out.ids[out.offsets[word] :]
        count = _encode_word_greedily(model, text, i64(offsets[word]), i64(offsets[word + 1]), ids)
        if not count:
            ids[0], count = model.unknown_id, 1
        out.offsets[word + 1] = out.offsets[word] + count


@inline
def _encode_word_greedily(model: WordPieceTables, text: Bytes, at: int, end: int, ids: Ints) -> int:
    """Write the word's ids and return how many there are, or 0 if it is unknown."""
    chars = count = 0
    for position in range(at, end):
        chars += text[position] & 0xC0 != 0x80
    if chars > model.most_chars:
        return 0
    while at < end:
        token_id, at = find_longest_token(model.continuation_trie if count else model.word_start_trie, text, at, end)
        if token_id == MISSING:
            return 0
        ids[count] = token_id
        count += 1
    return count
