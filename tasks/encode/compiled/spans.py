"""What the stages pass along: stretches of one byte buffer, in reading order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.common.arrays import Bytes, Ints, offsets_of
from tokenmill.tasks.encode.compiled.kernel import inline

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


def padded(data: Bytes) -> Bytes:
    """A copy of the bytes with SLACK zeros after them."""
    text = np.empty(len(data) + SLACK, np.uint8)
    text[: len(data)], text[len(data) :] = data, 0
    return text


def whole(data: Bytes, offsets: Ints) -> Spans:
    """Make a span of each text that is not empty, and an END after every text."""
    bounds = np.full((2, len(offsets) - 1, 2), END, np.int32)
    bounds[0, :, 0], bounds[1, :, 0] = offsets[:-1], offsets[1:]
    starts, ends = bounds.reshape(2, -1)
    kept = (starts < ends) | (starts == END)
    return Spans(padded(data), starts[kept], ends[kept])


def from_words(data: Bytes, offsets: Ints) -> Spans:
    """A span for each word, and no END."""
    bounds = offsets.astype(np.int32)
    return Spans(padded(data), bounds[:-1], bounds[1:])


def from_bytes(words: Sequence[bytes]) -> Spans:
    """A span for each of these words, and no END."""
    return from_words(np.frombuffer(b"".join(words), np.uint8), offsets_of([len(word) for word in words]))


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


def size_of(spans: Spans) -> int:
    """The bytes of text in the spans."""
    return int(np.dot(spans.ends - spans.starts, spans.starts >= 0))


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
