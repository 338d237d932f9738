"""Stream the cells of an Excel workbook, which is a zip of XML files.

openpyxl holds all of a workbook's texts in memory, even in read-only mode, and calamine a whole sheet. So only the
rules for dates and references are openpyxl's.
"""

import datetime
import posixpath
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from struct import Struct
from tempfile import SpooledTemporaryFile, gettempdir
from typing import IO, NamedTuple
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils.cell import column_index_from_string
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

from tokenmill.tasks.common.errors import InputError, RecordError, RecordFault
from tokenmill.tasks.common.units import KiB, MiB
from tokenmill.tasks.io.compression import MAGIC_BYTES, detect_compression
from tokenmill.tasks.io.files import File, full_disk_errors, is_storage_failure, storage_errors
from tokenmill.tasks.sources.formats.chunks import content_blocks

BLOCK_BYTES = 64 * KiB  # of XML at a time
LONGEST_ROW_BYTES = 8 * MiB  # Excel allows 32,767 characters in a cell
SPOOL_BYTES = 4 * MiB  # of each temporary file, before it goes to the disk
OLE_MAGIC = b"\xd0\xcf\x11\xe0"
ASIAN_DATE_FORMATS = {*range(27, 37), *range(50, 59)}  # built in, and unknown to openpyxl
ESCAPE = re.compile("_x([0-9A-Fa-f]{4})_")
MERGE = re.compile(rb"<(?:\w+:)?mergeCell\s+ref=[\"']([A-Z]{1,3})(\d{1,9}):[A-Z]{1,3}(\d{1,9})[\"']")
OFFSET, BOUNDS = Struct("<q"), Struct("<2q")
NO_VALUE = RecordFault(
    "is a formula with no stored value", "Open the workbook in Excel or LibreOffice and save it again"
)
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ParseError, LookupError, ValueError, OSError)


class Sheet(NamedTuple):
    """A worksheet's name, and its file in the zip."""

    name: str
    part: str
    is_hidden: bool


class Row(NamedTuple):
    """A row's number, and its cells by their column's number. Both count from 1."""

    number: int
    cells: dict[int, Element]
    share: float  # of the sheet that has been read


class UnreadableCell(RecordError):
    """A cell has no value. The message continues a sentence that starts with the cell."""


@contextmanager
def open_workbook(file: File) -> Iterator["Workbook"]:
    """Open a workbook wherever it lies. Damage that shows while it is open raises InputError."""
    with storage_errors(file.url), ExitStack() as stack:

        def open_spool() -> IO[bytes]:
            return stack.enter_context(SpooledTemporaryFile(SPOOL_BYTES))

        # A sheet and the shared strings are read in turns, so behind a URL each needs a buffer of its own.
        handles = [stack.enter_context(file.open(1 * MiB)) for _ in range(2)]
        if (start := handles[0].read(MAGIC_BYTES)).startswith(OLE_MAGIC):
            raise InputError(f"{file.path} has a password, or is in Excel's old format.", "Save it as a plain .xlsx.")
        if detect_compression(start) or not file.can_seek:
            handles = [open_spool()] * 2
            for _, data in content_blocks(file, 0, None):
                with full_disk_errors(gettempdir()):
                    handles[0].write(data)
        try:
            sheets, strings = (stack.enter_context(zipfile.ZipFile(handle)) for handle in handles)
            yield Workbook(sheets, strings, open_spool)
        except DAMAGE as error:
            if isinstance(error, InputError) or is_storage_failure(error):
                raise
            cause = str(error).strip("\"'.") or "it ends early"
            raise InputError(
                f"{file.path} cannot be read as a workbook ({cause}).", "Save it again as .xlsx."
            ) from None


class Workbook:
    """The sheets of an open workbook, and the values of their cells."""

    def __init__(self, archive: zipfile.ZipFile, other: zipfile.ZipFile, open_spool: Callable[[], IO[bytes]]) -> None:
        self._archive = archive
        self._names = {name.lower().replace("\\", "/").lstrip("/"): name for name in archive.namelist()}
        [main] = (part for kind, part in self._find_relations("").values() if kind == "officeDocument")
        relations = self._find_relations(main)
        self._parts = dict(relations.values())
        self.sheets: list[Sheet] = []
        self._epoch, self._is_uncalculated = WINDOWS_EPOCH, False
        for element in self._parse(main, "sheet", "workbookPr", "calcPr"):
            if element.get("date1904") in ("1", "true"):
                self._epoch = MAC_EPOCH
            self._is_uncalculated |= element.get("fullCalcOnLoad") in ("1", "true")
            for kind, part in (relations[key] for name, key in element.items() if name.endswith("}id") and key):
                if kind == "worksheet":
                    is_hidden = element.get("state", "visible") != "visible"
                    self.sheets.append(Sheet(element.attrib["name"], part, is_hidden))
        items = self._parse(self._parts.get("sharedStrings", ""), "si", archive=other)
        self._get_string = _SharedStrings(map(_join_runs, items), open_spool(), open_spool()).get

    def size_of(self, sheet: Sheet) -> int:
        """The bytes of a sheet's XML."""
        return self._archive.getinfo(self._names[sheet.part]).file_size

    def read_rows(self, sheet: Sheet) -> Iterator[Row]:
        """The rows that have a value or a formula in some cell."""
        number, size = 0, max(self.size_of(sheet), 1)
        with self._archive.open(self._names[sheet.part]) as stream:
            for row in _parse_elements(stream, ("row",)):
                number, column, cells = int(min(float(row.get("r", number + 1)), 2**31)), 0, {}
                if not 0 < number < 2**31:
                    raise ValueError(f"it has a row with the number {row.get('r')}")
                for cell in row:
                    letters = cell.get("r", "").rstrip("0123456789")
                    column = column_index_from_string(letters) if letters else column + 1
                    if len(cell):
                        cells[column] = cell
                if cells:
                    yield Row(number, cells, stream.tell() / size)

    def find_merges(self, sheet: Sheet) -> Iterator[tuple[int, int, int]]:
        """The first column and the first and last row of each merged range. They follow the rows, which this skips."""
        with self._archive.open(self._names[sheet.part]) as stream:
            rest = b""
            while block := stream.read(16 * BLOCK_BYTES):
                text, end = rest + block, 0
                for found in MERGE.finditer(text) if b"mergeCell" in text else ():
                    yield column_index_from_string(found[1].decode()), int(found[2]), int(found[3])
                    end = found.end()
                rest = text[max(end, len(text) - 100) :]

    def read_cell(self, cell: Element) -> str:
        """A cell's value as text. Raises UnreadableCell for an error, or a formula that was never calculated."""
        kind, value, has_formula = cell.get("t", "n"), None, False
        for child in cell:
            if (tag := _local_name(child.tag)) == "v":
                value = child.text or ""
            elif tag == "is":
                return _join_runs(child)
            has_formula |= tag == "f"
        # XlsxWriter, and so pandas, stores 0 for each formula, and marks the workbook as still to be calculated.
        if has_formula and (value is None or (kind != "str" and value in ("", "0" * self._is_uncalculated))):
            raise UnreadableCell(*NO_VALUE)
        if not value:
            return ""
        if kind == "s":
            return self._get_string(int(value))
        if kind == "e":
            raise UnreadableCell(f"holds the error {value:.20}", "Fix the cell")
        if kind == "b":
            return "true" if value in ("1", "true") else "false"
        return self._format_number(value, int(cell.get("s") or 0)) if kind == "n" else _unescape(value)

    def _format_number(self, value: str, style: int) -> str:
        if (is_duration := self._date_styles.get(style)) is None:
            if value.isdigit():
                return value
            number = float(value)  # which is stored with 17 digits, as in 0.10000000000000001
            return str(int(number)) if number.is_integer() and abs(number) < 2**53 else repr(number)
        try:
            moment = from_excel(float(value), self._epoch, timedelta=is_duration)
        except OverflowError:
            raise UnreadableCell(f"is formatted as a date, and {value:.20} is none", "Fix the cell") from None
        return str(moment).removesuffix(" 00:00:00" * isinstance(moment, datetime.datetime))

    @cached_property
    def _date_styles(self) -> dict[int, bool]:
        """For the number of each style that shows a date or a time, whether that is a duration."""
        codes, styles = dict.fromkeys(ASIAN_DATE_FORMATS, "yyyy-mm-dd") | BUILTIN_FORMATS, {}
        for element in self._parse(self._parts.get("styles", ""), "numFmts", "cellXfs", longest=4 * LONGEST_ROW_BYTES):
            for number, child in enumerate(element):
                key = int(child.get("numFmtId", 0))
                if _local_name(child.tag) == "numFmt":
                    codes[key] = child.get("formatCode", "")
                elif is_date_format(code := codes.get(key, "")):
                    styles[number] = is_timedelta_format(code)
        return styles

    def _find_relations(self, part: str) -> dict[str, tuple[str, str]]:
        """The kind and the name of each part that this one refers to, by its id."""
        folder, name = posixpath.split(part)
        return {
            relation.attrib["Id"]: (
                relation.attrib["Type"].rpartition("/")[2],
                posixpath.normpath(posixpath.join(folder, relation.attrib["Target"])).lstrip("/").lower(),
            )
            for relation in self._parse(posixpath.join(folder, "_rels", f"{name}.rels"), "Relationship")
        }

    def _parse(
        self, part: str, *tags: str, archive: zipfile.ZipFile | None = None, longest: int = LONGEST_ROW_BYTES
    ) -> Iterator[Element]:
        if part in self._names:
            with (archive or self._archive).open(self._names[part]) as stream:
                yield from _parse_elements(stream, tags, longest)


class _SharedStrings:
    """The table of texts to which cells refer by number. It is parsed as far as is needed, into temporary files."""

    def __init__(self, texts: Iterator[str], data: IO[bytes], offsets: IO[bytes]) -> None:
        self._texts, self._data, self._offsets = texts, data, offsets
        self._count = self._size = 0
        offsets.write(OFFSET.pack(0))

    def get(self, number: int) -> str:
        """The text with this number."""
        if number >= self._count:
            return self._parse_up_to(number)
        self._offsets.seek(OFFSET.size * number)
        start, end = BOUNDS.unpack(self._offsets.read(BOUNDS.size))
        self._data.seek(start)
        return self._data.read(end - start).decode(errors="surrogatepass")

    def _parse_up_to(self, number: int) -> str:
        self._data.seek(self._size)
        self._offsets.seek(OFFSET.size * (self._count + 1))
        with full_disk_errors(gettempdir()):
            for text in self._texts:
                self._size += self._data.write(text.encode(errors="surrogatepass"))
                self._offsets.write(OFFSET.pack(self._size))
                self._count += 1
                if self._count > number:
                    return text
        raise LookupError(f"a cell refers to text {number:,}, of {self._count:,}")


def _parse_elements(stream: IO[bytes], tags: tuple[str, ...], longest: int = LONGEST_ROW_BYTES) -> Iterator[Element]:
    """The elements with these tags, in any namespace. Each is dropped from the tree once it ends, as are all others."""
    parser: XMLPullParser[Element] = XMLPullParser(("start", "end"))
    parents: list[Element] = []
    wanted, held_bytes = None, 0
    while block := stream.read(BLOCK_BYTES):
        if (held_bytes := held_bytes + len(block)) > longest:
            raise ValueError(f"it has a row or a text of over {longest // MiB} MiB")
        parser.feed(block)
        for event, element in parser.read_events():  # type: ignore[misc]
            if wanted is not None and element is not wanted:
                continue
            assert isinstance(element, Element)
            if event == "start":
                parents.append(element)
                wanted = element if _local_name(element.tag) in tags else None
                continue
            if element is wanted:
                yield element
            parents.pop()
            wanted, held_bytes = None, 0
            if parents:
                parents[-1].remove(element)
    parser.close()


@lru_cache(256)
def _local_name(tag: str) -> str:
    return tag.rpartition("}")[2]


def _join_runs(item: Element) -> str:
    """The text of a string in one style or several, without the phonetic guide that Japanese has beside it."""
    runs = (run for child in item if _local_name(child.tag) != "rPh" for run in child.iter())
    return _unescape("".join(run.text or "" for run in runs if _local_name(run.tag) == "t"))


def _unescape(text: str) -> str:
    """XML cannot hold control characters, so a carriage return is written as _x000D_."""
    if "_x" not in text:
        return text
    units = ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
    return units.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
