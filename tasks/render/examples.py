"""Render a batch of chats, completions or preferences to examples, and encode those as ids with `labels`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeVar

import numpy as np
import pyarrow as pa

from tokenmill.tasks.chat.conversation import BadChat, RenderedExample
from tokenmill.tasks.chat.render_process import RENDERING_COST, RenderOutcome, SubprocessChatRenderer
from tokenmill.tasks.common.arrays import Bools, Ints, Tokens, TokenValues, lengths_to_offsets
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import format_bytes
from tokenmill.tasks.encode.batch import BatchEncoder
from tokenmill.tasks.encode.encoder import TextEncoder
from tokenmill.tasks.encode.protocol import ENDS, IS_ADDED, REPORTED_ENDS, REPORTED_STARTS, STARTS, WORDS
from tokenmill.tasks.encode.tokenizer_info import TokenizerInfo
from tokenmill.tasks.shape.columns import IGNORED_LABEL, LABELS, NO_WORD

Request = TypeVar("Request")

RENDERED_COST = 8  # for each character that a template has written, until its batch is encoded

IDS = "ids"
OFFSETS = (STARTS, ENDS, REPORTED_STARTS, REPORTED_ENDS)
PIECES_AT_ONCE = 4096

Piece = tuple[int, int, str, bool]  # its row, where it starts, its text, and whether that is a control token's


def render_records(
    arrays: Sequence[pa.Array],
    encoder: BatchEncoder,
    read: Callable[..., Request | list[RenderedExample]],
    render: Callable[[SubprocessChatRenderer, list[Request]], Iterator[RenderOutcome]],
    width: int = 1,
) -> tuple[list[Sequence[RenderedExample]], Bools]:
    """The `width` columns of examples of a batch, and which records are texts that no chat template has written.

    `read` gets the cells of a record, and returns its examples or else a request for `render`. A record for which
    either raises BadChat is refused, and gets empty examples.
    """
    size = sum(array.nbytes for array in arrays)
    encoder.memory.require(RENDERING_COST * size, f"a conversation of {format_bytes(size)}", size)
    records = [_try_reading(read, cells) for cells in zip(*(array.to_pylist() for array in arrays), strict=True)]
    requests = [record for record in records if not isinstance(record, list | BadChat)]
    rendered = render(encoder.tokenizer_info.chat_renderer(), requests) if requests else iter(())
    rows, chars = [], 0
    for row, record in enumerate(records):
        outcome = record if isinstance(record, list | BadChat) else next(rendered)
        if isinstance(outcome, BadChat):
            encoder.refused[row], outcome = outcome.fault, [RenderedExample("")] * width
        rows.append(outcome)
        for example in outcome:
            chars += len(example.text)
        encoder.memory.require(RENDERED_COST * chars, "the text that the chat template writes", chars)
    _count_omissions_and_escapes(rows, encoder)
    is_plain = np.array([isinstance(record, list) and bool(record[-1].text) for record in records])
    return list(zip(*rows, strict=True)), is_plain


def _try_reading(read: Callable[..., Request], cells: Sequence[str]) -> Request | BadChat:
    try:
        return read(*cells)
    except BadChat as error:
        return error


def _count_omissions_and_escapes(rows: Sequence[Sequence[RenderedExample]], encoder: BatchEncoder) -> None:
    """Count what was left out or escaped once for each record, since its examples share a prompt."""
    for examples in (examples for examples in rows if any(map(_has_omissions_or_escapes, examples))):
        encoder.add_counts(
            left_out_messages=max(example.left_out_messages for example in examples),
            left_out_reasoning=max(example.left_out_reasoning for example in examples),
            control_tokens_as_text=max(sum(one.is_literal for one in example.fragments) for example in examples),
        )


def _has_omissions_or_escapes(example: RenderedExample) -> bool:
    return bool(example.left_out_messages or example.left_out_reasoning or example.fragments)


def encode_examples(examples: Sequence[RenderedExample], encoder: BatchEncoder, is_plain: Bools) -> TokenValues:
    """The ids of each example's text, with no special tokens around them."""
    starts = [example.text[: example.fragments[0].start] if example.fragments else example.text for example in examples]
    is_templated = any(example.text and not plain for example, plain in zip(examples, is_plain, strict=True))
    encoded = encoder.encode(pa.array(starts, pa.string()), may_spell_special=is_templated)
    if is_templated and is_plain.any():  # what the plain ones spell is still to be counted
        trial = replace(encoder, counts=Counter(), refused={})
        trial.encode(pa.array(starts, pa.string()).filter(is_plain))
        encoder.add_counts(spelled_special_tokens=trial.counts["spelled_special_tokens"])
    return (
        append_fragment_ids(encoded, examples, encoder) if any(example.fragments for example in examples) else encoded
    )


def encode_with_loss_mask(examples: Sequence[RenderedExample], encoder: BatchEncoder, is_plain: Bools) -> TokenValues:
    """Encode each example, with labels for the tokens that have a character in a trained span."""
    tokens, values = encode_examples(examples, encoder, is_plain)
    spans = [(row, *span) for row, example in enumerate(examples) for span in example.spans if span[0] < span[1]]
    labels = np.full(len(tokens.ids), IGNORED_LABEL, np.int32)
    for first, end in _spans_to_token_ranges(tokens.lengths, values[STARTS], values[ENDS], spans):
        labels[first:end] = tokens.ids[first:end]
    return TokenValues(tokens, {**values, LABELS.kind: labels})


def _spans_to_token_ranges(
    lengths: Ints, starts: Ints, ends: Ints, spans: Sequence[tuple[int, int, int]]
) -> Iterable[tuple[int, int]]:
    """Convert spans of characters to ranges of tokens. With the row in the high bits, one search serves all texts."""
    rows, span_starts, span_ends = np.array(spans, np.int64).reshape(-1, 3).T
    high_bits = np.repeat(np.arange(len(lengths)) << 32, lengths)
    firsts = np.searchsorted(high_bits + ends, (rows << 32) + span_starts, "right")
    lasts = np.searchsorted(high_bits + starts, (rows << 32) + span_ends, "left")
    return zip(firsts.tolist(), lasts.tolist(), strict=True)


def append_fragment_ids(starts: TokenValues, examples: Sequence[RenderedExample], encoder: BatchEncoder) -> TokenValues:
    """Complete the ids of the examples whose records spell control tokens, with each such spelling as plain text.

    `starts` has the ids of each example's text up to its first fragment.
    """
    pieces = list(_split_into_fragments(examples))
    columns = {IDS: starts.tokens.ids, **starts.values}
    added: dict[str, list[Ints]] = {name: [column[:0]] for name, column in columns.items()}
    lengths, last_words = np.zeros(len(examples), np.int64), dict[int, int]()
    for first in range(0, len(pieces), PIECES_AT_ONCE):
        some, blocks = pieces[first : first + PIECES_AT_ONCE], []
        for (row, *_), block in zip(some, _encode_fragments(some, list(columns), encoder), strict=True):
            if WORDS in block:
                own = starts.values[WORDS][starts.tokens.offsets[row] : starts.tokens.offsets[row + 1]]
                before = last_words.get(row, own[-1] if len(own) else -1)
                block[WORDS] = block[WORDS] - block[WORDS][:1] + before + 1
                last_words[row] = block[WORDS].max(initial=before)
            lengths[row] += len(block[IDS])
            blocks.append(block)
        for name, column in columns.items():
            added[name].append(np.concatenate([block[name] for block in blocks]).astype(column.dtype))
    encoder.add_counts(text_tokens=int(lengths.sum()), text_bytes=sum(len(piece[2].encode()) for piece in pieces))
    places = np.repeat(starts.tokens.offsets[1:], lengths)
    joined = {name: np.insert(column, places, np.concatenate(added[name])) for name, column in columns.items()}
    return TokenValues(Tokens(joined.pop(IDS), lengths_to_offsets(starts.tokens.lengths + lengths)), joined)


def _split_into_fragments(examples: Sequence[RenderedExample]) -> Iterator[Piece]:
    for row, example in enumerate(examples):
        for (start, is_literal), (end, _) in pairwise([*example.fragments, (len(example.text), False)]):
            if start < end:
                yield row, start, example.text[start:end], is_literal


def _encode_fragments(
    pieces: Sequence[Piece], names: Sequence[str], encoder: BatchEncoder
) -> Iterator[dict[str, Ints]]:
    """The ids of each piece with their other values, by name.

    A tokenizer may put a space before a text. As in transformers, a piece is therefore encoded after a line feed, whose
    ids are then dropped, unless the line feed has merged with it.
    """
    assert isinstance(encoder.encoder, TextEncoder)
    trial = replace(encoder, counts=Counter())  # it shares the refusals
    rows = np.array([row for row, *_ in pieces])
    texts = ["" if is_literal else text for _, _, text, is_literal in pieces]
    line_feed = trial.encode(pa.array(["\n"])).tokens.ids
    alone, after = (trial.encode(pa.array([lead + text for text in texts]), rows=rows) for lead in ("", "\n"))
    for number, (_, start, text, is_literal) in enumerate(pieces):
        if is_literal:
            ids = encoder.encoder.encode_as_plain_text(text)
            values = dict.fromkeys(OFFSETS, start) | dict.fromkeys((ENDS, REPORTED_ENDS), start + len(text))
            yield {name: np.full(len(ids), values.get(name, 0)) for name in names} | {IDS: np.array(ids, np.int64)}
            continue
        first, end = after.tokens.offsets[number : number + 2]
        if np.array_equal(after.tokens.ids[first:end][: len(line_feed)], line_feed):
            encoded, own, shift = after, slice(first + len(line_feed), end), start - 1
        else:
            encoded, own, shift = alone, slice(*alone.tokens.offsets[number : number + 2]), start
        block = {name: column[own] + shift * (name in OFFSETS) for name, column in encoded.values.items()}
        yield block | {IDS: encoded.tokens.ids[own]}


def add_special_tokens_to_plain_texts(
    texts: TokenValues, info: TokenizerInfo, is_plain: Bools, *, ends: bool = True, trains_all: bool = False
) -> TokenValues:
    """Put the tokenizer's special tokens around the plain texts, and with `ends` the EOS if the run appends one.

    They are added record by record, since a chat template writes its own. Those after a text are trained if its last
    token is.
    """
    tokens, eos_id = texts.tokens, info.appended_eos_id
    place = [slot.sequence for slot in info.template].index(0)
    before = [slot.token_id for slot in info.template[:place]]
    after = [slot.token_id for slot in info.template[place + 1 :]]
    if ends and info.lacks_eos and not after and is_plain.any():
        raise InputError(
            "An answer ends with an EOS token, and this tokenizer has none.",
            "Name one with --eos-token, or pass --no-append-eos.",
        )
    appends = ends and eos_id is not None and after[-1:] != [eos_id]
    added = np.array([*before, *after, eos_id] if appends else before + after, np.int32)
    is_after = np.arange(len(added)) >= len(before)
    is_wanted = np.outer(is_plain, np.ones(len(added), np.bool_))
    if appends:
        is_wanted[:, -1] &= _get_last_token_values(tokens, tokens.ids) != eos_id
    if not is_wanted.any():
        return texts

    places = np.where(is_after, tokens.offsets[1:, None], tokens.offsets[:-1, None])[is_wanted]
    ids = np.broadcast_to(added, is_wanted.shape)[is_wanted]
    fills: dict[str, Ints | int] = {WORDS: NO_WORD, IS_ADDED: 1}
    if LABELS.kind in texts.values:
        ends_trained = _get_last_token_values(tokens, texts.values[LABELS.kind]) != IGNORED_LABEL
        is_trained = np.outer(ends_trained, is_after | trains_all)
        fills[LABELS.kind] = np.where(is_trained[is_wanted], ids, IGNORED_LABEL)
    values = {**texts.values, IS_ADDED: np.zeros(len(tokens.ids), np.int8)}
    return TokenValues(
        Tokens(np.insert(tokens.ids, places, ids), lengths_to_offsets(tokens.lengths + is_wanted.sum(axis=1))),
        {name: np.insert(array, places, fills.get(name, 0)) for name, array in values.items()},
    )


def _get_last_token_values(tokens: Tokens, values: Ints) -> Ints:
    """The value of each text's last token, or IGNORED_LABEL for a text that has none."""
    lasts, has_tokens = np.full(len(tokens.lengths), IGNORED_LABEL), tokens.lengths > 0
    lasts[has_tokens] = values[tokens.offsets[1:][has_tokens] - 1]
    return lasts
