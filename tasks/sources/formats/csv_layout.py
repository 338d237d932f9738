"""The layout of a CSV file: how it separates and quotes its cells, where its rows end, and which row is its header.

The header is the first row that holds the wanted columns, and finding it also finds the delimiter.
"""

import csv
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import KiB
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.formats.chunks import Chunk, read_chunks
from tokenmill.tasks.sources.partition import LONGEST_RECORD_BYTES
from tokenmill.tasks.sources.request import ReadRequest

QUOTE = ord('"')
QUOTED_CELL = rb'"(?:[^"\\]++|\\[\s\S]|"")*+"?'
ESCAPE = re.compile(rb'\\(["\\])')

HEADER_BYTES = 256 * KiB
HEADER_ROWS = 20  # how far down the header may be
NO_HEADER_HINT = " If the file has no header, pass --column-names."


@dataclass(frozen=True)
class Dialect:
    """How a file separates and quotes its cells."""

    delimiter: str
    newline: str
    quotes: bool
    spaced: bool = False  # spaces follow each delimiter, and are no part of the cell
    backslashes: bool = False  # within quotes, one comes before each quote and each backslash

    def parse(self, records: list[bytes]) -> Iterator[list[str]]:
        """Split records into cells.

        Cells come as Latin-1, one character a byte. Arrow checks the UTF-8 of those that are wanted.
        """
        # The limit on a cell is one for the whole process, so it is raised only when a record needs that.
        if (longest := max(map(len, records), default=0)) > csv.field_size_limit():
            csv.field_size_limit(max(longest, LONGEST_RECORD_BYTES))
        unescaped = map(self._with_doubled_quotes, records) if self.backslashes else records
        lines = (record.decode("latin-1") for record in unescaped)
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar='"' if self.quotes else None,
            skipinitialspace=self.spaced,
            strict=True,
        )

    def _with_doubled_quotes(self, record: bytes) -> bytes:
        """Python's own `escapechar` would also drop the backslashes outside quotes, which Spark writes as they are."""
        if b"\\" not in record:
            return record
        start = b"(?:^|(?<=%s))%s" % (re.escape(self.delimiter.encode()), b" *" if self.spaced else b"")
        return re.sub(start + QUOTED_CELL, lambda cell: ESCAPE.sub(_unescape_match, cell[0]), record)


def _unescape_match(escape: re.Match[bytes]) -> bytes:
    return b'""' if escape[1] == b'"' else b"\\"


class RowEndScanner:
    """Line ends outside quotes, found without a loop over the text.

    An even run of quotes changes nothing. An odd run at the start of a cell opens or closes a quote. An odd run
    anywhere else, as in `5" nail`, can only close one. So a place is quoted if an odd number of the second
    kind came after the last of the third kind.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._spaces = re.compile(f"(?<=[{re.escape(dialect.delimiter + dialect.newline)}]) +".encode())
        self._before = dialect.newline.encode()  # a few bytes that lead to the state in which the last chunk ended
        self._escape = b""  # a backslash that ended the last chunk

    def __call__(self, chunk: bytes) -> Ints:
        """The offsets just past the rows that end in the next chunk."""
        if self._dialect.backslashes:
            chunk = self._without_escapes(chunk)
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
        lines_between_runs = np.diff(np.searchsorted(lines, odd_runs), prepend=0, append=len(lines))
        unquoted = lines[np.repeat(~quoted, lines_between_runs)]
        ends: Ints = unquoted[unquoted >= len(before)] + 1 - len(before)
        return ends

    def _without_escapes(self, chunk: bytes) -> bytes:
        """Put letters in place of the escapes. Offsets stay as they are."""
        plain = (self._escape + chunk).replace(b"\\\\", b"xx").replace(b'\\"', b"xx")[len(self._escape) :]
        self._escape = b"\\" if plain.endswith(b"\\") else b""
        return plain


@dataclass(frozen=True)
class Header:
    """A file's header row: its dialect, its names, and the offset at which it ends."""

    dialect: Dialect
    names: list[str]
    indexes: dict[str, int]  # of the wanted columns
    end: int
    titles: int  # rows of text above it
    origin: str = "the header"  # of the names


def read_header(file: File, request: ReadRequest) -> Header | None:
    """Find the file's header. None for a file with nothing in it."""
    text, offset, _ = next(read_chunks(file, request, size=HEADER_BYTES), Chunk(b"", 0, 0))
    if not text.strip():
        return None
    settings = request.settings
    unquoted = text if settings.no_quotes else b"".join(text.split(b'"')[::2])  # a cell may have other line ends
    newline = "\r" if b"\r" in unquoted and b"\n" not in unquoted else "\n"
    delimiters = settings.delimiter or ("\t,;|" if file.format == "tsv" else ",;\t|")
    backslashes = settings.quote_escape == "backslash"
    dialects = [
        Dialect(delimiter, newline, not settings.no_quotes, backslashes=backslashes) for delimiter in delimiters
    ]
    if settings.column_names:
        return _named_header(file, request, text, offset, dialects)
    candidates = [header for dialect in dialects for header in _header_candidates(text, offset, dialect)]
    for header in candidates:
        if indexed := _with_wanted_columns(file, request, header):
            return _with_every_column(file, header) if request.reads_all else indexed
    if request.reads_all and candidates:
        return _with_every_column(file, max(candidates, key=partial(_header_score, text)))
    if request.reads_all:
        return None
    likeliest = max(candidates, key=lambda row: (len(row.names) > 1, -row.titles, len(row.names)), default=None)
    names = likeliest.names if likeliest else []
    hint = " Name its encoding with --encoding." if any("\ufffd" in name for name in names) else NO_HEADER_HINT
    request.require_columns(file.path, names, hint)
    raise AssertionError("a row that has every column is a header")


def _named_header(file: File, request: ReadRequest, text: bytes, offset: int, dialects: list[Dialect]) -> Header:
    """The header that `--column-names` stands for. A first row that spells those names is no record."""
    names = list(request.settings.column_names)

    def fitting_rows(dialect: Dialect) -> int:
        return sum(len(cells) == len(names) for cells, _, _ in _first_rows(text, dialect))

    dialect = max(dialects, key=fitting_rows) if len(names) > 1 else dialects[0]  # one name would fit any wrong one
    rows = [(cells, text[start:end], end) for cells, start, end in _first_rows(text, dialect) if cells]
    dialect = replace(dialect, spaced=len(rows) > 1 and all(_is_spaced(row, dialect) for _, row, _ in rows))
    is_spelled = bool(rows) and list(map(str.casefold, rows[0][0])) == list(map(str.casefold, names))
    header = Header(dialect, names, {}, offset + rows[0][2] if is_spelled else 0, 0, "--column-names")
    if request.reads_all:
        return _with_every_column(file, header)
    if not (indexed := _with_wanted_columns(file, request, header)):
        request.require_columns(f"With --column-names, {file.path}", names)
    return indexed or header


def _with_wanted_columns(file: File, request: ReadRequest, header: Header) -> Header | None:
    if not (indexes := find_column_indexes(file, header.names, request.columns)):
        return None
    return replace(header, indexes=indexes | find_side_column_indexes(file, header.names, indexes, request))


def find_side_column_indexes(
    file: File, names: list[str], taken: Mapping[str, int], request: ReadRequest
) -> dict[str, int]:
    """The places of the columns that are read beside a conversation. Metadata may have one name twice."""
    indexes: dict[str, int] = {}
    for index, name in enumerate(names if request.side else ()):
        if (
            name
            and index not in taken.values()
            and (request.reads if names.count(name) > 1 else request.inspects)(name)
        ):
            indexes |= find_column_indexes(file, names, [name]) or {}
    return indexes


def _is_spaced(row: bytes, dialect: Dialect) -> bool:
    delimiter = dialect.delimiter.encode()
    return row.rstrip().count(delimiter + b" ") == row.count(delimiter) > 0


def _with_every_column(file: File, header: Header) -> Header:
    return replace(header, indexes=find_column_indexes(file, header.names, list(filter(None, header.names))) or {})


def _header_score(text: bytes, header: Header) -> tuple[bool, bool, bool, int, int]:
    """How likely a row is to be the header, when no column's name can tell."""
    widths = [len(names) for names, _, _ in _first_rows(text, header.dialect) if names]
    width = len(header.names)
    is_usual_width = 2 * widths.count(width) > len(widths)
    # A spreadsheet pads a title with empty cells. A header may leave only its first and its last cells empty.
    named = [place for place, name in enumerate(header.names) if name and place]
    has_no_gaps = bool(named) and len(named) == named[-1]
    return is_usual_width, width > 1, has_no_gaps, -header.titles, width


def _header_candidates(text: bytes, offset: int, dialect: Dialect) -> Iterator[Header]:
    """The rows that could be the header. A title fills fewer cells than that, so any other row above is data."""
    above: list[int] = []  # how many cells each row fills
    for names, start, end in _first_rows(text, dialect):
        if len(names) > max(above, default=0):
            spaced = _is_spaced(text[start:end], dialect)
            yield Header(replace(dialect, spaced=spaced), names, {}, offset + end, sum(map(bool, above)))
        above.append(sum(map(bool, names)))


def _first_rows(text: bytes, dialect: Dialect) -> Iterator[tuple[list[str], int, int]]:
    """Each row's cells, without the spaces and quotes around them, and where the row starts and ends."""
    bounds = [0, *RowEndScanner(dialect)(text)[:HEADER_ROWS].tolist(), len(text)][: HEADER_ROWS + 1]
    for start, end in pairwise(bounds):
        try:
            cells = next(dialect.parse([text[start:end]]))
        except csv.Error:
            cells = ["?"]
        names = [cell.encode("latin-1").decode(errors="replace").strip().strip('"') for cell in cells]
        yield names if any(names) else [], start, end


def find_column_indexes(file: File, names: list[str], wanted: list[str]) -> dict[str, int] | None:
    """The place of each wanted column among the names, in any case if need be. None if one is missing."""
    indexes = {}
    for column in wanted:
        found = [index for index, name in enumerate(names) if name == column]
        found = found or [index for index, name in enumerate(names) if name.casefold() == column.strip().casefold()]
        if not found:
            return None
        if len(found) > 1:
            raise InputError(f"{file.path} has {len(found)} columns named {column!r}.", "Rename all but one.")
        indexes[column] = found[0]
    return indexes
