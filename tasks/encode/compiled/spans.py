"""What the stages pass along: stretches of one byte buffer, in reading order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.tasks.arrays import Bytes, Ints, offsets_of
from tokenmill.tasks.encode.compiled.kernel import inline

TOKEN = -1  # in `starts`: this span is an added token, and its id is in `ends`
SLACK = 16  # bytes after the text, so that a kernel can load a machine word from any position


class Spans(NamedTuple):
    text: Bytes
    starts: Ints
    ends: Ints
    firsts: Ints  # the spans of text i are those from firsts[i] to firsts[i + 1]


def whole(data: Bytes, offsets: Ints) -> Spans:
    """One span for each text."""
    text = np.zeros(len(data) + SLACK, np.uint8)
    text[: len(data)] = data
    bounds = offsets.astype(np.int32)
    return Spans(text, bounds[:-1], bounds[1:], np.arange(len(bounds), dtype=np.int32))


def from_bytes(words: Sequence[bytes]) -> Spans:
    return whole(np.frombuffer(b"".join(words), np.uint8), offsets_of([len(word) for word in words]))


def blank(spans: Spans, most: int) -> Spans:
    """Space for up to `most` spans of the same texts. Pages that a kernel never writes cost no memory."""
    return Spans(spans.text, np.empty(most, np.int32), np.empty(most, np.int32), np.empty_like(spans.firsts))


def trimmed(spans: Spans) -> Spans:
    count = spans.firsts[-1]
    return spans._replace(starts=spans.starts[:count], ends=spans.ends[:count])


@inline
def push(out: Spans, count: int, start: int, end: int) -> int:
    out.starts[count], out.ends[count] = start, end
    return count + 1
