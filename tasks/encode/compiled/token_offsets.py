"""Compute each token's character offsets and word number, from its word's ids and the origins of the word's bytes.

The models give only ids, so a token's bytes within its word follow from the lengths of the tokens before it. Where
those do not add up, as after a character that was dropped, the text is left to the reference.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Bytes, Ints, Tokens
from tokenmill.tasks.encode.compiled import spans
from tokenmill.tasks.encode.compiled.kernel import i64, inline, kernel
from tokenmill.tasks.encode.compiled.spans import ORIGIN, TOKEN, Spans
from tokenmill.tasks.encode.config import BYTE_TOKENS, TokenizerJson, has_byte_level, read_vocab
from tokenmill.tasks.encode.protocol import END, START, UNSURE, WORD

ANY_LENGTH = -1  # of the unknown token, which takes what the others leave of its word


class TokenLengths(NamedTuple):
    """By id, how many bytes of its word a token stands for."""

    at_word_start: Ints
    inside_word: Ints


def build_token_lengths(config: TokenizerJson) -> TokenLengths:
    """Build the table of how many bytes each token of the model stands for."""
    model, vocab = config["model"], read_vocab({**config, "added_tokens": []})
    opening = np.zeros(max(read_vocab(config).values()) + 1, np.int32)
    opening[list(vocab.values())] = list(map(len, vocab if has_byte_level(config) else map(str.encode, vocab)))
    if model.get("byte_fallback"):
        # Unigram gives each such byte the offsets of a whole run of unknown characters.
        byte_ids = [vocab[token] for token in BYTE_TOKENS if token in vocab]
        opening[byte_ids] = ANY_LENGTH if model["type"] == "Unigram" else 1
    if suffix := model.get("end_of_word_suffix"):
        last_ids = [number for token, number in vocab.items() if token.endswith(suffix) and token != suffix]
        opening[last_ids] -= len(suffix if has_byte_level(config) else suffix.encode())
    continuing = opening - len((model.get("continuing_subword_prefix") or "").encode())
    unknown_id = model["unk_id"] if model["type"] == "Unigram" else vocab.get(model["unk_token"])
    if unknown_id is not None:
        opening[unknown_id] = continuing[unknown_id] = ANY_LENGTH
    return TokenLengths(opening, continuing)


def map_bytes_to_characters(text: Bytes) -> Ints:
    """For each byte of UTF-8, the number of its character."""
    numbers = np.empty(len(text), np.int32)
    _number_characters(text, numbers)
    return numbers


@kernel
def _number_characters(text: Bytes, numbers: Ints) -> None:
    number = -1
    for at in range(len(text)):
        number += text[at] & 0xC0 != 0x80
        numbers[at] = number


@kernel
def find_first_characters(data: Bytes, offsets: Ints, firsts: Ints) -> None:
    """Write the number of each text's first character to `firsts`."""
    number = 0
    for text in range(len(firsts)):
        firsts[text] = number
        for at in range(offsets[text], offsets[text + 1]):
            number += data[at] & 0xC0 != 0x80


@kernel
def align_tokens(
    lengths: TokenLengths, words: Spans, tokens: Tokens, firsts: Ints, are_parts: bool, alignment: Ints
) -> None:
    """Fill the alignment. `tokens` has a range for each span, and `firsts` each text's first character.

    `are_parts` says that adjacent spans of text are parts of one word, which was split only for the cache.
    """
    text, number, follows_text = 0, -1, False
    for span in range(len(words.starts)):
        mark, first, end = i64(words.starts[span]), i64(tokens.offsets[span]), i64(tokens.offsets[span + 1])
        if mark == spans.END:
            text, number = text + 1, -1
        elif mark != ORIGIN:
            number += not (are_parts and follows_text and mark >= 0)
            if mark == TOKEN:
                _write_token_offsets(alignment, first, words.ends[span + 1], words.ends[span + 2], firsts[text])
            else:
                _align_word_tokens(lengths, words, span, tokens.ids, first, end, firsts[text], alignment)
            for token in range(first, end):
                alignment[token, WORD] = number
        follows_text = mark >= 0


@inline
def _align_word_tokens(
    lengths: TokenLengths, words: Spans, span: int, ids: Ints, first: int, end: int, base: int, alignment: Ints
) -> None:
    at = i64(words.starts[span])
    rest, unknowns = words.ends[span] - at, 0
    for token in range(first, end):
        length = _token_byte_length(lengths, ids[token], token == first)
        rest -= max(length, 0)
        unknowns += length == ANY_LENGTH
    adds_up = rest == 0 if unknowns == 0 else unknowns == 1 and rest > 0
    for token in range(first, end):
        if adds_up:
            length = _token_byte_length(lengths, ids[token], token == first)
            stop = at + (rest if length == ANY_LENGTH else length)
            _write_token_offsets(alignment, token, words.origins[at], words.origins[stop - 1], base)
            at = stop
        else:
            alignment[token, START] = UNSURE


@inline
def _token_byte_length(lengths: TokenLengths, token_id: int, is_opening: bool) -> int:
    return i64(lengths.at_word_start[token_id] if is_opening else lengths.inside_word[token_id])


@inline
def _write_token_offsets(alignment: Ints, token: int, first_origin: int, last_origin: int, base: int) -> None:
    is_sure = first_origin != UNSURE and last_origin != UNSURE
    alignment[token, START] = first_origin - base if is_sure else UNSURE
    alignment[token, END] = last_origin + 1 - base
