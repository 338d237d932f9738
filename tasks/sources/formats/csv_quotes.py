"""Tell a quoted cell of several lines from rows that lie between two stray quotes, in a file that quotes nothing.

Both are valid CSV, and the second would merge rows in silence. So a cell whose lines look like rows stops the run.
"""

import re
from collections.abc import Iterator
from functools import cache

import numpy as np

from tokenmill.tasks.sources.formats.csv_dialect import Dialect
from tokenmill.tasks.sources.formats.frames import Frame
from tokenmill.tasks.sources.formats.quick_csv import is_strictly_quoted

LONGEST_LONE_CELL = 100  # in lines, for a file of one column, where no delimiter shows that a line is a row
LONGEST_TABLE_IN_A_CELL = 20  # in lines, in a file whose other cells show that its writer quotes them
DIGIT = re.compile(rb"\d")


def find_stray_quotes(frame: Frame, dialect: Dialect, width: int) -> tuple[int, int] | None:
    """The first record that looks like several rows, and how many lines follow its first. None if none does."""
    text, bounds = frame.text(), frame.bounds()
    if text.count(newline := dialect.newline.encode()) <= len(frame.positions) - (not text.endswith(newline)):
        return None

    @cache
    def has_bare_quote() -> bool:
        return not (dialect.spaced or is_strictly_quoted(text + b"\n", dialect.delimiter))

    line_ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(newline))
    inner_lines = np.searchsorted(line_ends, bounds[1:] - 1) - np.searchsorted(line_ends, bounds[:-1])
    rows, is_tsv = np.flatnonzero(inner_lines).tolist(), dialect.delimiter == "\t"

    def is_suspect(row: int) -> bool:
        record = text[bounds[row] : bounds[row + 1]]
        if width > 1:
            return looks_like_rows(record, dialect, width, is_wary_of_prose=not is_tsv)
        return not _has_marks_of_prose(record, dialect) and (inner_lines[row] >= LONGEST_LONE_CELL or has_bare_quote())

    if not (suspects := list(filter(is_suspect, rows))):
        return None
    # Prose has commas, so a few of many quoted cells do look like rows. The other cells then show that the file quotes.
    if not is_tsv and not has_bare_quote() and (len(suspects) < len(rows) or _has_escaped_cell(text, dialect)):
        suspects = [row for row in suspects if width > 1 and inner_lines[row] >= LONGEST_TABLE_IN_A_CELL]
    return (suspects[0], int(inner_lines[suspects[0]])) if suspects else None


def looks_like_rows(record: bytes, dialect: Dialect, width: int, *, is_wary_of_prose: bool = False) -> bool:
    """Whether a record's lines would be rows, were its quotes ordinary characters."""
    delimiter, lines = dialect.delimiter.encode(), _lines(record, dialect)
    if (first := next(lines, b"")).count(delimiter) != width - 1:
        return False
    votes, is_full = 0, False
    for line in lines:
        is_full = line.count(delimiter) == width - 1
        is_row = is_full and (first.startswith(delimiter) or not line.startswith(delimiter))  # code is indented
        cells = line.split(delimiter), first.split(delimiter)
        if is_full and any(cell.isdigit() and above.isdigit() for cell, above in zip(*cells, strict=True)):
            votes += 2  # a column of ids or labels goes on, which outweighs one damaged row
        else:
            votes += 1 if is_row and (not is_wary_of_prose or all(map(_is_like, *cells))) else -1
    return is_full and votes > 0


def _is_like(cell: bytes, above: bytes) -> bool:
    """Whether two texts could be cells of one column. Prose has a space after a comma, and no number before it."""
    if above.isdigit():
        return not cell or bool(DIGIT.search(cell))
    return above.startswith(b" ") or not cell.startswith(b" ")


def _lines(record: bytes, dialect: Dialect) -> Iterator[bytes]:
    lines = (line[0].removesuffix(b"\r") for line in re.finditer(b"[^%s]+" % dialect.newline.encode(), record))
    return filter(None, lines)


def _has_marks_of_prose(record: bytes, dialect: Dialect) -> bool:
    return any(mark in record for mark in (b'""', b"\n\n", b"\n\r\n", dialect.delimiter.encode()))


def _has_escaped_cell(text: bytes, dialect: Dialect) -> bool:
    """Whether some line has a quoted cell with a delimiter or a doubled quote in it, as only a CSV writer makes."""
    border = re.escape(dialect.delimiter.encode())
    cell = rb'(?:^|(?<=%b))"[^"\r\n%b]*+(?:%b|"")(?:[^"\r\n]|"")*+"(?:%b|\r?$)' % ((border,) * 4)
    return bool(re.search(cell, text, re.MULTILINE))
