"""The tokens that a dataset has given before a cursor, averaged over the lanes.

If each lane counted its own tokens, one whose rows are long would run through every dataset ahead of the others, and
repeat rows that they have not reached. With one clock for all, their cursors stay within a row of each other.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tokenmill.tasks.mix.stream import Floats, Stream

FEW_TOKENS = 2**14  # in a dataset whose rows may as well count as equally long
KEPT_CORNERS = 2**20  # at 16 bytes each
MOST_SPANS = 256


class Clock:
    """Turns cursors into tokens and back, for the streams of one dataset.

    The tokens grow in straight lines between **corners**, where some stream comes to another row group. Those are
    worked out for a **span** of rows at a time, which is about a lap.
    """

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = streams
        groups, first = streams[0].source.table.groups, streams[0]
        self._row_tokens = first.tokens / first.rows
        self._is_even = first.tokens <= FEW_TOKENS or not np.ptp(groups["tokens"] / np.maximum(groups["rows"], 1))
        self._span_rows = -(-first.rows // len(streams))
        kept_spans = min(max(KEPT_CORNERS // len(groups), 2), MOST_SPANS)
        self._corners = lru_cache(kept_spans)(self._corners_of)

    def tokens_before(self, start: int, end: int, phase: float = 0) -> Floats:
        """For each row between two cursors: the tokens before it, with `phase` of its own."""
        places = np.arange(start, end) + float(phase)
        if self._is_even:
            return places * self._row_tokens
        tokens = np.empty(len(places))
        for span in range(start // self._span_rows, -(-end // self._span_rows)):
            within = slice(max(span * self._span_rows - start, 0), (span + 1) * self._span_rows - start)
            tokens[within] = np.interp(places[within], *self._corners(span))
        return tokens

    def cursor_near(self, tokens: float) -> int:
        """The cursor before which about this many tokens come. Rounding can put it one row off."""
        if self._is_even:
            return int(tokens / self._row_tokens)
        span = int(tokens / self._row_tokens) // self._span_rows
        while span and tokens < self._corners(span)[1][0]:
            span -= 1
        while tokens > self._corners(span)[1][-1]:
            span += 1
        rows, tokens_before = self._corners(span)
        return int(np.interp(tokens, tokens_before, rows))

    def _corners_of(self, span: int) -> tuple[Floats, Floats]:
        start, end = span * self._span_rows, (span + 1) * self._span_rows
        each = [stream.corners(start, end) for stream in self._streams]
        rows = np.unique(np.concatenate([own_rows for own_rows, _ in each]).clip(start, end)).astype(np.float64)
        tokens = np.zeros(len(rows))
        for corners in each:
            tokens += np.interp(rows, *corners)
        return rows, tokens / len(each)
