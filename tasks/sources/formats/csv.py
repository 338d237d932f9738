"""CSV and TSV. Every cell is text.

pyarrow, which makes no Python objects, parses the rows that it is sure to read as `csv` does.

A quoted cell of several lines is valid CSV, and so are rows that lie between two stray quotes in a file that quotes
nothing. The second would merge rows in silence, so a cell whose lines look like rows stops the run.
"""

import codecs
import csv
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tokenmill.tasks.common.arrays import Bools, Ints, drop_null_bitmap
from tokenmill.tasks.common.errors import InputError, RecordFault
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.common.units import KiB, plural
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.formats.chunks import Chunk, is_seekable_utf8, locate, read_chunks, read_piece_chunks
from tokenmill.tasks.sources.formats.csv_layout import HEADER_BYTES, QUOTE, Dialect, Header, RowEndScanner, read_header
from tokenmill.tasks.sources.formats.frames import RecordFrame, read_frames, split_by_scanning
from tokenmill.tasks.sources.partition import BLANK, Piece, RawBatch
from tokenmill.tasks.sources.protocol import FileHead
from tokenmill.tasks.sources.request import ReadRequest

__all__ = ["head", "locate", "read", "split"]

COST = 7  # the record, the same as a string, the parser's 4 bytes a character, and the cell
TAIL_BYTES = 4 * KiB
TOTAL_ROW = re.compile(rb"[^\w\x80-\xff]*(grand )?(totals?|sum)[^a-z\x80-\xff]*[0-9][^a-z\x80-\xff]*", re.IGNORECASE)
BACKSLASH_REMEDY = 'Pass --quote-escape backslash if the file writes a quote as \\", as Spark does'

LONGEST_LONE_CELL = 100  # in lines, for a file of one column, where no delimiter shows that a line is a row
LONGEST_TABLE_IN_A_CELL = 20  # in lines, in a file whose other cells show that its writer quotes them
DIGIT = re.compile(rb"\d")


def head(file: File, request: ReadRequest) -> FileHead:
    """The columns that the header names, all as strings."""
    if not (header := read_header(file, request)):
        return FileHead(None)
    notes = [f"{file.path}: left out {plural(header.titles, 'row')} above the header."] if header.titles else []
    if len(header.names) > 1 and TOTAL_ROW.fullmatch(last := _last_line(file, request)):
        notes.append(total_row_warning(file, last.decode()))
    return FileHead(dict.fromkeys([*header.names, *header.indexes], pa.string()), tuple(notes))


def total_row_warning(file: File, row: str) -> str:
    """The warning for a last row that looks like a spreadsheet's sum."""
    return f"{file.path} ends with {row!r:.60}, which is read as a record. Delete it if it is a sum."


def _last_line(file: File, request: ReadRequest) -> bytes:
    """The last line with text in it, or nothing if it would take a pass over a large file to find it."""
    if file.size > TAIL_BYTES and not is_seekable_utf8(file, request):
        return b""
    start = max(file.size - TAIL_BYTES, 0)
    chunks = read_chunks(file, request, start, size=HEADER_BYTES)
    tail = next(chunks, Chunk(b"", 0, 0)).data.rstrip()
    return tail.splitlines()[-1] if tail and not next(chunks, None) else b""


def split(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    """Split the file between rows, into pieces of about `size` bytes.

    This scans it, since quotes can hide line ends.
    """
    if not (header := read_header(file, request)):
        return iter([Piece(file, file.size)])
    return split_by_scanning(file, request, size, RowEndScanner(header.dialect))


def read(piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
    """The wanted columns of the piece's rows, as undecoded bytes."""
    if header := read_header(piece.file, request):
        chunks = read_piece_chunks(piece, request)
        yield from map(
            partial(_parse_rows, piece, request, header),
            read_frames(chunks, RowEndScanner(header.dialect), memory, COST),
        )


def _parse_rows(piece: Piece, request: ReadRequest, header: Header, frame: RecordFrame) -> RawBatch:
    def refusal(position: int, cause: str, remedy: str) -> InputError:
        # Skipping this record would take with it every row that its quote has swallowed.
        return RecordFault(cause, remedy).as_error(f"{piece.file.path}, {locate(piece, request, [position])[0]}")

    close = "Close the quote, or pass --no-quotes if this file does not quote its cells"
    if frame.faults:
        raise refusal(
            frame.positions[0], "the record is over 256 MiB, so a quote in it is probably never closed", close
        )
    dialect, newline, width = header.dialect, header.dialect.newline.encode(), len(header.names)
    if not (body := frame.starting_at(header.end)):
        return RawBatch({name: [] for name in header.indexes}, frame.positions[:0], frame.done_bytes, text_type=bytes)
    positions = body.positions
    if dialect.quotes and not request.settings.quote_escape and (stray := find_stray_quotes(body, dialect, width)):
        row, lines = stray
        remedy = "Pass --no-quotes if they are rows, or --quote-escape double if they are one cell"
        raise refusal(
            positions[row], _describe_swallowed_rows(lines), _choose_remedy(body.records()[row], dialect, remedy)
        )
    if request.takes_arrow and (arrays := _parse_with_arrow(body, dialect, width, header.indexes)):
        return RawBatch(arrays, positions, frame.done_bytes)
    records = body.records()
    parsed, rows, faults = dialect.parse(records), [], {}
    for row, record in enumerate(records):
        try:
            cells = next(parsed)
        except csv.Error as error:
            if newline in record.rstrip(b"\r\n"):
                cause = "a quote opens here and is not closed at the end of a cell"
                raise refusal(positions[row], cause, _choose_remedy(record, dialect, close)) from None
            cells, faults[row] = [], _parse_fault(error, record, dialect)
        is_misfit = len(cells) != width and (len(cells) < width or any(cells[width:]))
        if is_misfit and looks_like_rows(record, dialect, width):
            raise refusal(
                positions[row],
                _describe_swallowed_rows(record.count(newline, 0, -1)),
                _choose_remedy(record, dialect, close),
            )
        if is_misfit:
            if record.strip() or width > 1:
                faults.setdefault(row, _wrong_width_fault(cells, header, record) if "".join(cells).strip() else BLANK)
            cells = [""] * width
        rows.append(cells)
    columns = {name: [cells[index].encode("latin-1") for cells in rows] for name, index in header.indexes.items()}
    return RawBatch(columns, positions, frame.done_bytes, faults, text_type=bytes)


def _describe_swallowed_rows(lines: int) -> str:
    return f"a quote opens here and closes {plural(lines, 'line')} later, but those lines look like rows"


def _choose_remedy(record: bytes, dialect: Dialect, usual: str) -> str:
    return BACKSLASH_REMEDY if b'\\"' in record and dialect.quotes and not dialect.backslashes else usual


def _parse_fault(error: csv.Error, record: bytes, dialect: Dialect) -> RecordFault:
    if "new-line" in str(error):
        return RecordFault("a cell that is not quoted holds a carriage return", "Quote the cell")
    remedy = _choose_remedy(record, dialect, "Fix it, or pass --no-quotes if this file does not quote")
    return RecordFault("a quote is not closed at the end of its cell", remedy)


def _wrong_width_fault(cells: list[str], header: Header, record: bytes) -> RecordFault:
    opening = "Name every column, or quote" if header.origin == "--column-names" else "Quote"
    usual = f"{opening} the cells that hold {header.dialect.delimiter!r} or a line break, or pass the right --delimiter"
    remedy = _choose_remedy(record, header.dialect, usual)
    return RecordFault(f"the row has {plural(len(cells), 'cell')}, but {header.origin} has {len(header.names)}", remedy)


def _parse_with_arrow(
    rows: RecordFrame, dialect: Dialect, width: int, indexes: Mapping[str, int]
) -> dict[str, pa.Array] | None:
    """The cells at these indexes of each row, as undecoded bytes. None if a row is at all unusual."""
    if dialect.spaced or dialect.backslashes or dialect.newline != "\n":
        return None
    block = rows.text()
    # pyarrow would drop a byte order mark, and fill a blank line with empty cells.
    if block.startswith(codecs.BOM_UTF8) or np.diff(rows.bounds()).min() <= len(b"\r\n") or not block.endswith(b"\n"):
        return None
    if dialect.quotes and not is_strictly_quoted(block, dialect.delimiter):
        return None
    names = list(map(str, range(width)))
    wanted = {names[index]: pa.binary() for index in indexes.values()}
    with suppress(ValueError, pa.ArrowException):
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quotes and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(column_types=wanted, include_columns=list(wanted)),
        )
        [batch] = table.to_batches()
        if len(batch) == len(rows.positions):  # a carriage return would end a row too
            return {name: drop_null_bitmap(batch[names[index]]) for name, index in indexes.items()}
    return None


def is_strictly_quoted(block: bytes, delimiter: str) -> bool:
    """Whether each quote starts a cell, ends one or is doubled. pyarrow passes over the others in silence."""
    data = np.frombuffer(block, np.uint8)
    quotes = np.flatnonzero(data == QUOTE)
    is_border = np.zeros(256, np.bool_)
    is_border[list(f'{delimiter}"\r\n'.encode())] = True
    # The block ends with a line feed, which therefore also stands before its first byte.
    return bool(
        len(quotes) % 2 == 0 and is_border[data[quotes[::2] - 1]].all() and is_border[data[quotes[1::2] + 1]].all()
    )


def find_stray_quotes(frame: RecordFrame, dialect: Dialect, width: int) -> tuple[int, int] | None:
    """The first record that looks like several rows, and how many lines follow its first. None if none does."""
    text, bounds = frame.text(), frame.bounds()
    if text.count(newline := dialect.newline.encode()) <= len(frame.positions) - (not text.endswith(newline)):
        return None

    @cache
    def has_bare_quote() -> bool:
        return not (dialect.spaced or is_strictly_quoted(text + b"\n", dialect.delimiter))

    line_ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(newline))
    inner_lines = np.searchsorted(line_ends, bounds[1:] - 1) - np.searchsorted(line_ends, bounds[:-1])
    rows, is_tsv = np.flatnonzero(inner_lines), dialect.delimiter == "\t"
    candidates = (
        rows[_have_full_ends(text, line_ends, bounds[rows], bounds[rows + 1], dialect, width)] if width > 1 else rows
    )

    def is_suspect(row: int) -> bool:
        record = text[bounds[row] : bounds[row + 1]]
        if width > 1:
            return looks_like_rows(record, dialect, width, is_wary_of_prose=not is_tsv)
        return not _has_marks_of_prose(record, dialect) and (inner_lines[row] >= LONGEST_LONE_CELL or has_bare_quote())

    if not (suspects := list(filter(is_suspect, candidates.tolist()))):
        return None
    # Prose has commas, so a few of many quoted cells do look like rows. The other cells then show that the file quotes.
    if not is_tsv and not has_bare_quote() and (len(suspects) < len(rows) or _has_escaped_cell(text, dialect)):
        suspects = [row for row in suspects if width > 1 and inner_lines[row] >= LONGEST_TABLE_IN_A_CELL]
    return (suspects[0], int(inner_lines[suspects[0]])) if suspects else None


def _have_full_ends(text: bytes, line_ends: Ints, starts: Ints, ends: Ints, dialect: Dialect, width: int) -> Bools:
    """Whether the first and the last line of each record may have a row's cells, which `looks_like_rows` asks first."""
    delimiters = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(dialect.delimiter))

    def may_be_full(start: Ints, end: Ints) -> Bools:
        is_full: Bools = np.searchsorted(delimiters, end) - np.searchsorted(delimiters, start) == width - 1
        return is_full | (end - start <= len(b"\r\n"))  # a blank line does not count

    first_ends, last_starts = (
        line_ends[np.searchsorted(line_ends, starts)],
        line_ends[np.searchsorted(line_ends, ends - 1) - 1] + 1,
    )
    return may_be_full(starts, first_ends) & may_be_full(last_starts, ends)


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
            votes += 1 if is_row and (not is_wary_of_prose or all(map(_could_share_column, *cells))) else -1
    return is_full and votes > 0


def _could_share_column(cell: bytes, above: bytes) -> bool:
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
