"""CSV and TSV. Every cell is text. The header is the first row that holds the wanted columns."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import Ints
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.io.files import File
from tokenmill.tasks.memory import TaskMemory
from tokenmill.tasks.sources.formats.chunks import Chunk, chunks_of, locate
from tokenmill.tasks.sources.formats.frames import Frame, frames_of, split_by_scanning
from tokenmill.tasks.sources.partition import BLANK, LONGEST_RECORD_BYTES, Piece, RawBatch
from tokenmill.tasks.sources.protocol import Head
from tokenmill.tasks.sources.request import ReadRequest
from tokenmill.tasks.units import KiB, plural

__all__ = ["head", "locate", "read", "split"]

COST = 7  # the record, the same as a string, the parser's 4 bytes a character, and the cell
HEADER_BYTES = 256 * KiB
HEADER_ROWS = 20  # how far down the header may be
QUOTE = ord('"')

csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD_BYTES))


@dataclass(frozen=True)
class Dialect:
    """How a file separates and quotes its cells."""

    delimiter: str
    newline: str
    quotes: bool
    spaced: bool = False  # spaces follow each delimiter, and are no part of the cell

    def parse(self, records: list[bytes]) -> Iterator[list[str]]:
        """Split records into cells.

        Cells come as Latin-1, one character a byte. Arrow checks the UTF-8 of those that are wanted.
        """
        lines = (record.decode("latin-1") for record in records)
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar='"' if self.quotes else None,
            skipinitialspace=self.spaced,
            strict=True,
        )


class RowEnds:
    """Line ends outside quotes, found without a loop over the text.

    An even run of quotes changes nothing. An odd run at the start of a cell opens or closes a quote. An odd run
    anywhere else, as in `5" nail`, can only close one. So a place is quoted if an odd number of the second
    kind came after the last of the third kind.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._spaces = re.compile(f"(?<=[{re.escape(dialect.delimiter + dialect.newline)}]) +".encode())
        self._before = dialect.newline.encode()  # a few bytes that lead to the state in which the last chunk ended

    def __call__(self, chunk: bytes) -> Ints:
        before, text = self._before, self._before + chunk
        if self._dialect.spaced:  # a cell starts after them, just as after the delimiter
            text = self._spaces.sub(lambda spaces: self._dialect.delimiter.encode() * len(spaces[0]), text)
        body = text.rstrip(b'"')  # the last run may go on in the next chunk
        data = np.frombuffer(body, np.uint8)
        delimiter, newline = ord(self._dialect.delimiter), ord(self._dialect.newline)
        quotes = np.flatnonzero(data == QUOTE) if self._dialect.quotes else np.empty(0, np.int64)
        firsts = np.flatnonzero(np.diff(quotes, prepend=-2) > 1)
        odd_runs = quotes[firsts[np.diff(firsts, append=len(quotes)) % 2 == 1]]
        toggles = np.isin(data[odd_runs - 1], (delimiter, newline))
        count = np.cumsum(toggles)
        quoted = np.append(False, (count - np.maximum.accumulate(np.where(toggles, 0, count))) % 2 == 1)

        opener = bytes([newline, QUOTE]) if quoted[-1] else b""
        self._before = opener + body[-1:] + text[len(body) :][: 2 - (len(text) - len(body)) % 2]
        lines = np.flatnonzero(data == newline)
        ends: Ints = lines[(lines >= len(before)) & ~quoted[np.searchsorted(odd_runs, lines)]] + 1 - len(before)
        return ends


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
    note = f"{file.path}: left out {plural(header.titles, 'row')} above the header."
    return Head(dict.fromkeys([*header.names, *header.indexes], pa.string()), (note,) if header.titles else ())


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
        chunks = chunks_of(piece.file, request, piece.start, piece.end)
        yield from map(partial(_rows, piece, request, header), frames_of(chunks, RowEnds(header.dialect), memory, COST))


def _rows(piece: Piece, request: ReadRequest, header: Header, frame: Frame) -> RawBatch:
    def refusal(position: int, cause: str) -> InputError:
        # Skipping this record would take with it every row that its quote has swallowed.
        return InputError(
            f"{piece.file.path}, {locate(piece, request, [position])[0]}: {cause}. "
            "Close the quote, or pass --no-quotes if this file does not quote its cells."
        )

    if frame.faults:
        raise refusal(frame.positions[0], "the record is over 256 MiB, so a quote in it is probably never closed")
    first = int(np.searchsorted(frame.positions, header.end))
    records, positions, width = frame.records[first:], frame.positions[first:], len(header.names)
    parsed, rows, faults = header.dialect.parse(records), [], {}
    for row, record in enumerate(records):
        try:
            cells = next(parsed)
        except csv.Error as error:
            if header.dialect.newline.encode() in record.rstrip(b"\r\n"):
                raise refusal(positions[row], "a quote opens here and is not closed at the end of a cell") from None
            cells, faults[row] = [], _cause(error)
        if len(cells) != width and (len(cells) < width or any(cells[width:])):
            if record.strip() or width > 1:
                faults.setdefault(row, _wrong_width(cells, header) if "".join(cells).strip() else BLANK)
            cells = [""] * width
        rows.append(cells)
    columns = {name: [cells[index].encode("latin-1") for cells in rows] for name, index in header.indexes.items()}
    return RawBatch(columns, positions, frame.done_bytes, faults, text_type=bytes)


def _cause(error: csv.Error) -> str:
    if "new-line" in str(error):
        return "a cell that is not quoted holds a carriage return. Quote the cell"
    return "a quote is not closed at the end of its cell. Fix it, or pass --no-quotes if this file does not quote"


def _wrong_width(cells: list[str], header: Header) -> str:
    return (
        f"the row has {plural(len(cells), 'cell')}, but the header has {len(header.names)}. "
        f"Quote the cells that hold {header.dialect.delimiter!r} or a line break, or pass the right --delimiter"
    )


def _header_of(file: File, request: ReadRequest) -> Header | None:
    """Find the file's header. None for a file with nothing in it."""
    text, offset, _ = next(chunks_of(file, request, size=HEADER_BYTES), Chunk(b"", 0, 0))
    if not text.strip():
        return None
    settings, newline = request.settings, "\r" if b"\r" in text and b"\n" not in text else "\n"
    delimiters = settings.delimiter or ("\t,;|" if file.format == "tsv" else ",;\t|")
    dialects = [Dialect(delimiter, newline, not settings.no_quotes) for delimiter in delimiters]
    candidates = [header for dialect in dialects for header in _candidates(text, offset, dialect)]
    for header in candidates:
        if indexes := _indexes_of(file, header.names, request.columns):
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
