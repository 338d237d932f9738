"""CSV and TSV. Every cell is text. The header is the first row that holds the wanted columns."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import pyarrow as pa

from tokenmill.tasks.errors import InputError
from tokenmill.tasks.io.files import File
from tokenmill.tasks.memory import TaskMemory
from tokenmill.tasks.sources.formats.chunks import Chunk, chunks_of, chunks_of_piece, is_plain, locate
from tokenmill.tasks.sources.formats.csv_dialect import Dialect, RowEnds
from tokenmill.tasks.sources.formats.frames import Frame, frames_of, split_by_scanning
from tokenmill.tasks.sources.formats.quick_csv import parse_csv
from tokenmill.tasks.sources.partition import BLANK, Piece, RawBatch
from tokenmill.tasks.sources.protocol import Head
from tokenmill.tasks.sources.request import ReadRequest
from tokenmill.tasks.units import KiB, plural

__all__ = ["head", "locate", "read", "split"]

COST = 7  # the record, the same as a string, the parser's 4 bytes a character, and the cell
HEADER_BYTES = 256 * KiB
HEADER_ROWS = 20  # how far down the header may be
LONGEST_LONE_CELL = 100  # in lines, for a TSV file of one column, where no tab shows that a line is a row
TAIL_BYTES = 4 * KiB
TOTAL_ROW = re.compile(rb"[^\w\x80-\xff]*(grand )?(totals?|sum)[^a-z\x80-\xff]*[0-9][^a-z\x80-\xff]*", re.IGNORECASE)
BACKSLASH_REMEDY = 'Pass --quote-escape backslash if the file writes a quote as \\", as Spark does'


@dataclass(frozen=True)
class Header:
    """A file's header row: its dialect, its names, and the offset at which it ends."""

    dialect: Dialect
    names: list[str]
    indexes: dict[str, int]  # of the wanted columns
    end: int
    titles: int  # rows of text above it


def head(file: File, request: ReadRequest) -> Head:
    """The columns that the header names, all as strings."""
    if not (header := _header_of(file, request)):
        return Head(None)
    notes = [f"{file.path}: left out {plural(header.titles, 'row')} above the header."] if header.titles else []
    if len(header.names) > 1 and TOTAL_ROW.fullmatch(last := _last_line(file, request)):
        notes.append(
            f"{file.path} ends with {last.decode()!r:.60}, which is read as a record. Delete it if it is a sum."
        )
    return Head(dict.fromkeys([*header.names, *header.indexes], pa.string()), tuple(notes))


def _last_line(file: File, request: ReadRequest) -> bytes:
    """The last line with text in it, or nothing if it would take a pass over a large file to find it."""
    if file.size > TAIL_BYTES and not is_plain(file, request):
        return b""
    start = max(file.size - TAIL_BYTES, 0)
    chunks = chunks_of(file, request, start, size=HEADER_BYTES)
    tail = next(chunks, Chunk(b"", 0, 0)).data.rstrip()
    return tail.splitlines()[-1] if tail and not next(chunks, None) else b""


def split(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    """Split the file between rows, into pieces of about `size` bytes.

    This scans it, since quotes can hide line ends.
    """
    if not (header := _header_of(file, request)):
        return iter([Piece(file, file.size)])
    return split_by_scanning(file, request, size, RowEnds(header.dialect))


def read(piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
    """The wanted columns of the piece's rows, as undecoded bytes."""
    if header := _header_of(piece.file, request):
        chunks = chunks_of_piece(piece, request)
        yield from map(partial(_rows, piece, request, header), frames_of(chunks, RowEnds(header.dialect), memory, COST))


def _rows(piece: Piece, request: ReadRequest, header: Header, frame: Frame) -> RawBatch:
    def refusal(position: int, cause: str, remedy: str) -> InputError:
        # Skipping this record would take with it every row that its quote has swallowed.
        return InputError(f"{piece.file.path}, {locate(piece, request, [position])[0]}: {cause}. {remedy}.")

    close = "Close the quote, or pass --no-quotes if this file does not quote its cells"
    if frame.faults:
        raise refusal(
            frame.positions[0], "the record is over 256 MiB, so a quote in it is probably never closed", close
        )
    dialect, newline, width = header.dialect, header.dialect.newline.encode(), len(header.names)
    # Many TSV files quote nothing, so two stray quotes can pass for one long cell.
    doubts_quotes = dialect.delimiter == "\t" and dialect.quotes and not request.settings.quote_escape
    if not (body := frame.starting_at(header.end)):
        return RawBatch({name: [] for name in header.indexes}, frame.positions[:0], frame.done_bytes, text_type=bytes)
    positions = body.positions
    may_swallow = doubts_quotes and body.text().count(newline) > len(positions)
    if request.takes_arrow and not may_swallow and (arrays := parse_csv(body, dialect, width, header.indexes)):
        return RawBatch(arrays, positions, frame.done_bytes)
    records = body.records()
    parsed, rows, faults = dialect.parse(records), [], {}
    for row, record in enumerate(records):
        try:
            cells = next(parsed)
        except csv.Error as error:
            if newline in record.rstrip(b"\r\n"):
                cause = "a quote opens here and is not closed at the end of a cell"
                raise refusal(positions[row], cause, _remedy(record, dialect, close)) from None
            cells, faults[row] = [], _cause(error, record, dialect)
        is_misfit = len(cells) != width and (len(cells) < width or any(cells[width:]))
        if (is_misfit or doubts_quotes) and (lines := _swallowed_rows(record, header)):
            cause = f"a quote opens here and closes {plural(lines, 'line')} later, but those lines look like rows"
            remedy = "Pass --no-quotes if they are rows, or --quote-escape double if they are one cell"
            raise refusal(positions[row], cause, _remedy(record, dialect, close) if is_misfit else remedy)
        if is_misfit:
            if record.strip() or width > 1:
                faults.setdefault(row, _wrong_width(cells, header, record) if "".join(cells).strip() else BLANK)
            cells = [""] * width
        rows.append(cells)
    columns = {name: [cells[index].encode("latin-1") for cells in rows] for name, index in header.indexes.items()}
    return RawBatch(columns, positions, frame.done_bytes, faults, text_type=bytes)


def _swallowed_rows(record: bytes, header: Header) -> int:
    """How many lines follow the record's first, if they would be rows were its quotes ordinary characters. Else 0."""
    newline, delimiter = header.dialect.newline.encode(), header.dialect.delimiter.encode()
    count = record.count(newline, 0, -1)
    if not count:
        return 0
    delimiters = len(header.names) - 1
    if not delimiters:
        is_prose = any(mark in record for mark in (b'""', b"\n\n", b"\n\r\n", delimiter))
        return 0 if is_prose or count < LONGEST_LONE_CELL else count
    lines = (line[0] for line in re.finditer(b"[^%s]+" % newline, record))
    if next(lines).count(delimiter) != delimiters:
        return 0
    votes, is_full = 0, False
    for line in (line for line in lines if line != b"\r"):
        is_full = line.count(delimiter) == delimiters
        votes += 1 if is_full and not line.startswith(delimiter) else -1  # code is indented with tabs
    return count if is_full and votes > 0 else 0


def _remedy(record: bytes, dialect: Dialect, usual: str) -> str:
    return BACKSLASH_REMEDY if b'\\"' in record and dialect.quotes and not dialect.backslashes else usual


def _cause(error: csv.Error, record: bytes, dialect: Dialect) -> str:
    if "new-line" in str(error):
        return "a cell that is not quoted holds a carriage return. Quote the cell"
    remedy = _remedy(record, dialect, "Fix it, or pass --no-quotes if this file does not quote")
    return f"a quote is not closed at the end of its cell. {remedy}"


def _wrong_width(cells: list[str], header: Header, record: bytes) -> str:
    usual = f"Quote the cells that hold {header.dialect.delimiter!r} or a line break, or pass the right --delimiter"
    remedy = _remedy(record, header.dialect, usual)
    return f"the row has {plural(len(cells), 'cell')}, but the header has {len(header.names)}. {remedy}"


def _header_of(file: File, request: ReadRequest) -> Header | None:
    """Find the file's header. None for a file with nothing in it."""
    text, offset, _ = next(chunks_of(file, request, size=HEADER_BYTES), Chunk(b"", 0, 0))
    if not text.strip():
        return None
    settings, newline = request.settings, "\r" if b"\r" in text and b"\n" not in text else "\n"
    delimiters = settings.delimiter or ("\t,;|" if file.format == "tsv" else ",;\t|")
    backslashes = settings.quote_escape == "backslash"
    dialects = [
        Dialect(delimiter, newline, not settings.no_quotes, backslashes=backslashes) for delimiter in delimiters
    ]
    candidates = [header for dialect in dialects for header in _candidates(text, offset, dialect)]
    for header in candidates:
        if indexes := _indexes_of(file, header.names, request.columns):
            for name in request.optional_columns:
                indexes |= _indexes_of(file, header.names, [name]) or {}
            return _with_every_column(file, header) if request.reads_all else replace(header, indexes=indexes)
    if request.reads_all and candidates:
        return _with_every_column(file, max(candidates, key=partial(_likeness, text)))
    if request.reads_all:
        return None
    likeliest = max(candidates, key=lambda row: (len(row.names) > 1, -row.titles, len(row.names)), default=None)
    names = likeliest.names if likeliest else []
    hint = " Name its encoding with --encoding." if any("\ufffd" in name for name in names) else ""
    request.require_columns(file.path, names, hint)
    raise AssertionError("a row that has every column is a header")


def _with_every_column(file: File, header: Header) -> Header:
    return replace(header, indexes=_indexes_of(file, header.names, list(filter(None, header.names))) or {})


def _likeness(text: bytes, header: Header) -> tuple[bool, bool, bool, int, int]:
    """How likely a row is to be the header, when no column's name can tell."""
    widths = [len(names) for names, _, _ in _first_rows(text, header.dialect) if names]
    width = len(header.names)
    is_usual_width = 2 * widths.count(width) > len(widths)
    # A spreadsheet pads a title with empty cells. A header may leave only its first and its last cells empty.
    named = [place for place, name in enumerate(header.names) if name and place]
    has_no_gaps = bool(named) and len(named) == named[-1]
    return is_usual_width, width > 1, has_no_gaps, -header.titles, width


def _candidates(text: bytes, offset: int, dialect: Dialect) -> Iterator[Header]:
    """The rows that could be the header. A title fills fewer cells than that, so any other row above is data."""
    above: list[int] = []  # how many cells each row fills
    for names, start, end in _first_rows(text, dialect):
        if len(names) > max(above, default=0):
            row, delimiter = text[start:end].rstrip(), dialect.delimiter.encode()
            spaced = row.count(delimiter + b" ") == row.count(delimiter) > 0
            yield Header(replace(dialect, spaced=spaced), names, {}, offset + end, sum(map(bool, above)))
        above.append(sum(map(bool, names)))


def _first_rows(text: bytes, dialect: Dialect) -> Iterator[tuple[list[str], int, int]]:
    """Each row's cells, without the spaces and quotes around them, and where the row starts and ends."""
    bounds = [0, *RowEnds(dialect)(text)[:HEADER_ROWS].tolist(), len(text)][: HEADER_ROWS + 1]
    for start, end in pairwise(bounds):
        try:
            cells = next(dialect.parse([text[start:end]]))
        except csv.Error:
            cells = ["?"]
        names = [cell.encode("latin-1").decode(errors="replace").strip().strip('"') for cell in cells]
        yield names if any(names) else [], start, end


def _indexes_of(file: File, names: list[str], wanted: list[str]) -> dict[str, int] | None:
    indexes = {}
    for column in wanted:
        found = [index for index, name in enumerate(names) if name == column]
        found = found or [index for index, name in enumerate(names) if name.casefold() == column.strip().casefold()]
        if not found:
            return None
        if len(found) > 1:
            raise InputError(f"{file.path} has {len(found)} columns named {column!r}. Rename all but one.")
        indexes[column] = found[0]
    return indexes
