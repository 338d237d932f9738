"""What the stages pass along, which is stretches of one buffer of valid UTF-8, and how kernels step through them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Bytes, Ints, lengths_to_offsets
from tokenmill.tasks.encode.compiled.kernel import i64, inline, kernel

# A start below zero marks a span with no text, which every stage passes on as it is.
TOKEN = -1  # an added token, with its id in `ends`
END = -2  # closes each text
ORIGIN = -3  # when origins are traced, two follow each TOKEN, with those of its first and its last byte in `ends`
SLACK = 80  # bytes after the text, so that a kernel can load a whole vector from any position

NO_ORIGINS: Ints = np.empty(0, np.int32)


class Spans(NamedTuple):
    """Ranges of one buffer of text. No stretch of text is empty, once it has passed a stage."""

    text: Bytes
    starts: Ints
    ends: Ints
    origins: Ints = NO_ORIGINS  # for each byte, the number of the character of the input that it came from


def pad_for_vector_loads(data: Bytes) -> Bytes:
    """A copy of the bytes with SLACK zeros after them."""
    text = np.empty(len(data) + SLACK, np.uint8)
    text[: len(data)], text[len(data) :] = data, 0
    return text


def spans_from_texts(data: Bytes, offsets: Ints) -> Spans:
    """Make a span of each text that is not empty, and an END after every text."""
    bounds = np.full((2, len(offsets) - 1, 2), END, np.int32)
    bounds[0, :, 0], bounds[1, :, 0] = offsets[:-1], offsets[1:]
    starts, ends = bounds.reshape(2, -1)
    kept = (starts < ends) | (starts == END)
    return Spans(pad_for_vector_loads(data), starts[kept], ends[kept])


def spans_from_words(data: Bytes, offsets: Ints) -> Spans:
    """A span for each word, and no END."""
    bounds = offsets.astype(np.int32)
    return Spans(pad_for_vector_loads(data), bounds[:-1], bounds[1:])


def spans_from_bytes(words: Sequence[bytes]) -> Spans:
    """A span for each of these words, and no END."""
    return spans_from_words(np.frombuffer(b"".join(words), np.uint8), lengths_to_offsets([len(word) for word in words]))


def allocate_spans(source: Spans, most: int, size: int | None = None) -> Spans:
    """Space for up to `most` spans of the same text, or of a new one of up to `size` bytes.

    Pages that a kernel never writes cost no memory.
    """
    starts, ends = np.empty(most, np.int32), np.empty(most, np.int32)
    if size is None:
        return Spans(source.text, starts, ends, source.origins)
    return Spans(np.empty(size, np.uint8), starts, ends, np.empty(size if len(source.origins) else 0, np.int32))


def truncate_spans(spans: Spans, count: int, size: int | None = None) -> Spans:
    """Cut the output of a kernel down to the `count` spans and the `size` bytes that it has filled."""
    text = spans.text if size is None else spans.text[: size + SLACK]
    return Spans(text, spans.starts[:count], spans.ends[:count], spans.origins)


@kernel
def count_span_bytes(spans: Spans) -> int:
    """The bytes of text in the spans."""
    size = 0
    for span in range(len(spans.starts)):
        size += (spans.ends[span] - spans.starts[span]) * (spans.starts[span] >= 0)
    return size


@inline
def copy_origin(spans: Spans, at: int, out: Spans, start: int, end: int) -> None:
    """If origins are traced, give the new bytes from `start` up to `end` that of the old byte `at`."""
    if len(out.origins):
        for place in range(start, end):
            out.origins[place] = spans.origins[at]


@inline
def append_span(out: Spans, count: int, start: int, end: int) -> int:
    """Write a span at the index `count`, and return the new count."""
    out.starts[count], out.ends[count] = start, end
    return count + 1


@inline
def read_char(text: Bytes, at: int) -> tuple[int, int]:
    """The code point at a position, and the position after it."""
    first = i64(text[at])
    if first < 0x80:
        return first, at + 1
    second = i64(text[at + 1]) & 0x3F
    if first < 0xE0:
        return (first & 0x1F) << 6 | second, at + 2
    third = i64(text[at + 2]) & 0x3F
    if first < 0xF0:
        return (first & 0x0F) << 12 | second << 6 | third, at + 3
    return (first & 0x07) << 18 | second << 12 | third << 6 | i64(text[at + 3]) & 0x3F, at + 4


@inline
def read_byte_or_char(text: Bytes, at: int, is_byte_level: bool) -> tuple[int, int]:
    """Read the byte, or else the character, at a position. Return it and the position after it."""
    return (i64(text[at]), at + 1) if is_byte_level else read_char(text, at)


@inline
def find_previous_char(text: Bytes, at: int) -> int:
    """Where the character that ends at `at` starts."""
    at -= 1
    while text[at] & 0xC0 == 0x80:
        at -= 1
    return at


@inline
def find_run_end(classes: Ints, text: Bytes, at: int, end: int, members: int) -> int:
    """Where the run of characters that are in one of the classes `members` ends."""
    while at < end:
        char, after = read_char(text, at)
        if not classes[char] & members:
            break
        at = after
    return at


@inline
def find_run_start(classes: Ints, text: Bytes, at: int, start: int, members: int) -> int:
    """Where the run of characters in the classes `members` that ends at `at` starts, but not before `start`."""
    while at > start and classes[read_char(text, find_previous_char(text, at))[0]] & members:
        at = find_previous_char(text, at)
    return at


@inline
def find_gap_end(classes: Ints, text: Bytes, at: int, end: int, members: int) -> int:
    """Where the run of characters that are in none of the classes `members` ends."""
    while at < end:
        char, after = read_char(text, at)
        if classes[char] & members:
            break
        at = after
    return at
