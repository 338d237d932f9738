"""From texts with trained spans to ids with `labels`. Chats and completions both end here."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import Flags, Ints, TokenValues
from tokenmill.tasks.chat.messages import BadChat
from tokenmill.tasks.chat.render_process import RENDERING_COST
from tokenmill.tasks.chat.spans import Example
from tokenmill.tasks.encode.batch import BatchEncoder
from tokenmill.tasks.render.nested import as_json
from tokenmill.tasks.shape.columns import ENDS, IGNORED_LABEL, LABELS, STARTS
from tokenmill.tasks.units import format_bytes

T = TypeVar("T")

PASSED_ON = dict.fromkeys(("tools", "chat_template_kwargs"), as_json)  # to the chat template, if the input has them
RENDERED_COST = 8  # for each character that a template has written, until its batch is encoded


def each_record(arrays: Sequence[pa.Array], encoder: BatchEncoder, render: Callable[..., T], bad: T) -> list[T]:
    """Call `render` with the cells of each record. One that raises BadChat is refused, and gets `bad` in its place."""
    size = sum(array.nbytes for array in arrays)
    encoder.memory.require(RENDERING_COST * size, f"a conversation of {format_bytes(size)}")
    return collect_records(map(partial(_try, render), *(array.to_pylist() for array in arrays)), encoder, bad)


def _try(render: Callable[..., T], *cells: str) -> T | BadChat:
    try:
        return render(*cells)
    except BadChat as error:
        return error


def collect_records(outcomes: Iterable[T | BadChat], encoder: BatchEncoder, bad: T) -> list[T]:
    """A batch's results, as long as their text fits in memory. A BadChat refuses its record, which gets `bad`."""
    results, chars = [], 0
    for row, outcome in enumerate(outcomes):
        if isinstance(outcome, BadChat):
            encoder.refused[row] = str(outcome)
        results.append(bad if isinstance(outcome, BadChat) else outcome)
        chars += _count_chars(outcome)
        encoder.memory.require(RENDERED_COST * chars, "the text that the chat template writes")
    return results


def _count_chars(result: object) -> int:
    if isinstance(result, tuple):
        return sum(map(_count_chars, result))
    return len(result) if isinstance(result, str) else 0


def encode_masked(examples: Sequence[Example], encoder: BatchEncoder, is_plain: Flags) -> TokenValues:
    """The ids of each whole text, with labels for the tokens that have a character in a trained span.

    `is_plain` tells the texts that no chat template has written.
    """
    texts = pa.array([example.text for example in examples], pa.string())
    tokens, values = encoder.encode(texts, may_spell_special=not is_plain.all())
    encoder.count(left_out_messages=sum(example.left_out for example in examples))
    spans = [(row, *span) for row, example in enumerate(examples) for span in example.spans if span[0] < span[1]]
    labels = np.full(len(tokens.ids), IGNORED_LABEL, np.int32)
    for first, end in _token_ranges(tokens.lengths, values[STARTS], values[ENDS], spans):
        labels[first:end] = tokens.ids[first:end]
    return TokenValues(tokens, {**values, LABELS.kind: labels})


def _token_ranges(
    lengths: Ints, starts: Ints, ends: Ints, spans: Sequence[tuple[int, int, int]]
) -> Iterable[tuple[int, int]]:
    """With the row in the high bits of each offset, one search serves all the texts."""
    rows, span_starts, span_ends = np.array(spans, np.int64).reshape(-1, 3).T
    high_bits = np.repeat(np.arange(len(lengths)) << 32, lengths)
    firsts = np.searchsorted(high_bits + ends, (rows << 32) + span_starts, "right")
    lasts = np.searchsorted(high_bits + starts, (rows << 32) + span_ends, "left")
    return zip(firsts.tolist(), lasts.tolist(), strict=True)
