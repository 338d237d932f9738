"""One sheet of an Excel workbook. Every cell is text, as in CSV, and the header is found as it is there."""

from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from statistics import mode
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from openpyxl.utils.cell import get_column_letter

from tokenmill.tasks.common.errors import InputError, RecordFault, did_you_mean, quote_names
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.common.units import KiB, plural
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.formats.csv import TOTAL_ROW, total_row_warning
from tokenmill.tasks.sources.formats.csv_layout import (
    HEADER_ROWS,
    NO_HEADER_HINT,
    find_column_indexes,
    find_side_column_indexes,
)
from tokenmill.tasks.sources.formats.workbook import (
    LONGEST_ROW_BYTES,
    Row,
    Sheet,
    UnreadableCell,
    Workbook,
    open_workbook,
)
from tokenmill.tasks.sources.partition import BATCH_BYTES, BATCH_ROWS, Piece, RawBatch
from tokenmill.tasks.sources.protocol import FileHead
from tokenmill.tasks.sources.protocol import locate_rows as locate
from tokenmill.tasks.sources.request import ReadRequest

__all__ = ["head", "locate", "read", "split"]

SMALL_SHEET_BYTES = 256 * KiB  # up to which the driver looks at the last row
LONGEST_NAME = 256  # of a column
CELL_BYTES = 16  # what a cell adds to a batch, beside its text
MERGE_BYTES = 40  # three numbers, and their copy while they are sorted


class Header(NamedTuple):
    """A sheet's header row."""

    names: list[str]  # from column A on
    columns: dict[str, int]  # the number of each wanted one, from 1
    number: int  # of the row, or 0 if there is none
    titles: int  # rows of text above it


class _Record(NamedTuple):
    number: int
    values: list[str]
    fault: RecordFault | None
    share: float


def head(file: File, request: ReadRequest) -> FileHead:
    """The columns that the header names, all as strings."""
    with open_workbook(file) as book:
        sheet, notes = _choose_sheet(file, request, book)
        if not sheet or not (header := _find_header(file, request, book, sheet)):
            return FileHead(None)
        if header.titles:
            notes.append(f"{file.path}: left out {plural(header.titles, 'row')} above the header.")
        if len(header.names) > 1 and book.size_of(sheet) <= SMALL_SHEET_BYTES:
            [(_, texts)] = deque(_preview_rows(book, sheet), 1)
            if TOTAL_ROW.fullmatch((line := " ".join(filter(None, texts))).encode(errors="replace")):
                notes.append(total_row_warning(file, line))
    return FileHead(dict.fromkeys(filter(None, [*header.names, *header.columns]), pa.string()), tuple(notes))


def split(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    """One piece, since a sheet can only be read from its start."""
    return iter([Piece(file, file.size)])


def read(piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
    """The wanted columns of the rows below the header."""
    with open_workbook(piece.file) as book:
        sheet, _ = _choose_sheet(piece.file, request, book)
        if not sheet or not (header := _find_header(piece.file, request, book, sheet)):
            return
        records, size = [], 0
        for record in _read_records(book, sheet, header, request, memory):
            records.append(record)
            size += sum(map(len, record.values)) + CELL_BYTES * len(record.values)
            if size >= BATCH_BYTES or len(records) == BATCH_ROWS:
                yield _to_batch(piece, header, records)
                records, size = [], 0
        if records:
            yield _to_batch(piece, header, records)


def _to_batch(piece: Piece, header: Header, records: list[_Record]) -> RawBatch:
    columns = {name: [record.values[index] for record in records] for index, name in enumerate(header.columns)}
    faults = {row: record.fault for row, record in enumerate(records) if record.fault}
    positions = np.array([record.number for record in records])
    return RawBatch(columns, positions, int(piece.size * records[-1].share), faults, "row")


def _choose_sheet(file: File, request: ReadRequest, book: Workbook) -> tuple[Sheet | None, list[str]]:
    """The sheet that `--table` names, or else the only visible one that is not empty, and notes for the user."""
    if name := request.settings.table:
        if named := [sheet for sheet in book.sheets if sheet.name.strip().casefold() == name.strip().casefold()]:
            return next((sheet for sheet in named if sheet.name == name), named[0]), []
        names = [sheet.name for sheet in book.sheets]
        remedy = did_you_mean(name, names) or " Name one of them with --table."
        raise InputError(f"{file.path} has no sheet {name!r}. Its sheets are: {quote_names(names)}.", remedy)
    filled = [sheet for sheet in book.sheets if next(_preview_rows(book, sheet), None)]
    visible, hidden = [one for one in filled if not one.is_hidden], [one.name for one in filled if one.is_hidden]
    if len(visible) > 1:
        raise InputError(
            f"{file.path} has {len(visible)} sheets with data: {quote_names([sheet.name for sheet in visible])}.",
            "Name the one to read with --table. To read several, save each as a file of its own.",
        )
    if hidden and not visible:
        raise InputError(
            f"{file.path} has data only in hidden sheets: {quote_names(hidden)}.", "Name one with --table."
        )
    notes = (
        [f"{file.path}: left out {plural(len(hidden), 'hidden sheet')}: {quote_names(hidden, 5)}."] if hidden else []
    )
    return next(iter(visible), None), notes


def _preview_rows(book: Workbook, sheet: Sheet) -> Iterator[tuple[int, list[str]]]:
    """The number and the preview of each row that is not empty."""
    return ((row.number, texts) for row in book.read_rows(sheet) if (texts := _preview(book, row)))


def _preview(book: Workbook, row: Row) -> list[str]:
    """The start of each cell, from column A to the last that is not empty."""
    texts = [""] * max(row.cells)
    for column, cell in row.cells.items():
        texts[column - 1] = "?"
        with suppress(UnreadableCell):
            texts[column - 1] = book.read_cell(cell).strip()[:LONGEST_NAME]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _find_header(file: File, request: ReadRequest, book: Workbook, sheet: Sheet) -> Header | None:
    """The first row that holds the wanted columns. None for an empty sheet."""
    if not (rows := list(islice(_preview_rows(book, sheet), HEADER_ROWS))):
        return None
    place, hint = f"{file.path}, sheet {sheet.name!r},", NO_HEADER_HINT
    if given := list(request.settings.column_names):
        margin = [""] * min(next(index for index, text in enumerate(texts) if text) for _, texts in rows)
        is_spelled = list(map(str.casefold, rows[0][1])) == list(map(str.casefold, margin + given))
        candidates = [Header(margin + given, {}, rows[0][0] if is_spelled else 0, 0)]
        place, hint = f"With --column-names, {file.path}", ""
    else:
        candidates = list(_list_candidates(rows))
    header = next((one for one in candidates if find_column_indexes(file, one.names, request.columns)), None)
    if not header:
        width = mode(len(texts) for _, texts in rows)
        header = max(candidates, key=lambda one: (len(one.names) >= width, _count_filled(one.names) > 1, -one.titles))
        request.require_columns(place, list(filter(None, header.names)), hint)
    indexes: dict[str, int] = {}
    for name in filter(None, header.names) if request.reads_all else request.columns:
        indexes |= find_column_indexes(file, header.names, [name]) or {}
    indexes |= find_side_column_indexes(file, header.names, indexes, request)
    return header._replace(columns={name: index + 1 for name, index in indexes.items()})


def _list_candidates(rows: list[tuple[int, list[str]]]) -> Iterator[Header]:
    """The rows that could be the header: those that are wider than all above, or follow a title or a gap."""
    widest = above = 0
    for titles, (number, names) in enumerate(rows):
        if _count_filled(names) > widest or titles == widest == 1 or (widest <= 2 and number > above + 1):
            yield Header(names, {}, number, titles)
        widest, above = max(widest, _count_filled(names)), number


def _count_filled(texts: list[str]) -> int:
    return sum(map(bool, texts))


def _read_records(
    book: Workbook, sheet: Sheet, header: Header, request: ReadRequest, memory: TaskMemory
) -> Iterator[_Record]:
    """A cell that is merged over several rows gives its value to each of them that has a value of its own."""
    merges = _sort_merges(book.find_merges(sheet), set(header.columns.values()), memory)
    header_end = int(merges[merges[:, 1] <= header.number, 2].max(initial=header.number))
    waiting = (merge.tolist() for merge in merges)
    following, merged = next(waiting, None), dict[int, tuple[int, str | UnreadableCell]]()
    for row in book.read_rows(sheet):
        if row.number <= header.number:
            continue
        while following and following[1] <= row.number:
            column, first, last = following
            merged[column] = last, _read_value(book, row, column) if first == row.number else ""
            following = next(waiting, None)
        values, fault, size = [], None, 0
        for name, column in header.columns.items():
            last, value = merged.get(column, (0, ""))
            value = value if row.number <= last else _read_value(book, row, column)
            if isinstance(value, UnreadableCell) and not request.reads(name):  # metadata beside a conversation
                value = ""
            elif isinstance(value, UnreadableCell):
                fault = fault or value.fault.about(f"the cell {get_column_letter(column)}{row.number} of {name!r}")
                value = ""
            elif (size := size + len(value)) > LONGEST_ROW_BYTES:
                value, fault = "", RecordFault("the row has over 8 million characters", "Shorten it")
            values.append(value)
        is_blank = not fault and not any(values) and (row.number <= header_end or not _preview(book, row))
        if not is_blank:
            yield _Record(row.number, values, fault, row.share)


def _read_value(book: Workbook, row: Row, column: int) -> str | UnreadableCell:
    try:
        return book.read_cell(row.cells[column]) if column in row.cells else ""
    except UnreadableCell as error:
        return error


def _sort_merges(merges: Iterable[tuple[int, int, int]], columns: set[int], memory: TaskMemory) -> np.ndarray:
    """The merges that go down one of these columns, by their first row."""
    numbers = array("i")
    for column, first, last in merges:
        if column in columns and last > first:
            numbers.extend((column, first, last))
            memory.require(MERGE_BYTES * len(numbers) // 3, "the merged cells of a sheet")
    table = np.frombuffer(numbers, np.int32).reshape(-1, 3)
    return table[np.argsort(table[:, 1], kind="stable")]
