"""JSON Lines, and also a JSON array or a series of pretty-printed objects. The content tells which."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import orjson

from tokenmill.tasks.common.errors import InputError, RecordFault, quote_names
from tokenmill.tasks.common.memory import OutOfMemory, TaskMemory
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.cells import NOT_UNICODE, infer_arrow_type
from tokenmill.tasks.sources.formats.chunks import byte_before, locate, peek, read_piece_chunks
from tokenmill.tasks.sources.formats.frames import (
    RecordFrame,
    line_ends,
    read_frames,
    split_by_scanning,
    split_by_seeking,
)
from tokenmill.tasks.sources.formats.json_scan import FieldArrayScanner, JsonLayout, ValueEndScanner
from tokenmill.tasks.sources.formats.quick_json import LONG_BYTES, QUICK_COST, parse_json
from tokenmill.tasks.sources.objects import flatten_fields, get_nested_field
from tokenmill.tasks.sources.partition import BLANK, MISNAMED_RUN, SAMPLE_BYTES, SAMPLE_ROWS, Piece, RawBatch
from tokenmill.tasks.sources.protocol import FileHead
from tokenmill.tasks.sources.request import ReadRequest

__all__ = ["head", "locate", "read", "split"]

COST = 7  # the record, the parser's copy, a Python string of up to 4 bytes a character, and its UTF-8
CR_BETWEEN_OBJECTS = re.compile(rb"\}[ \t]*\r\s*\{")  # no single JSON value holds this
MESSAGES = "messages"  # the column of a record that is itself a list of messages
FIRST_MESSAGE = re.compile(rb'\[\s*\{\s*"(role|from|content|value)"')
BY_COLUMNS = RecordFault(
    "the file holds a table column by column, as DataFrame.to_json() does by default",
    'Write one object for each row, as to_json(orient="records", lines=True) does',
)


def _detect_layout(file: File, request: ReadRequest) -> JsonLayout:
    if request.settings.field:
        return "array"
    first, _, rest = peek(file, request).lstrip().partition(b"\n")
    if first.startswith(b"["):
        if _takes_lists(request) and FIRST_MESSAGE.match(first) and b'"messages"' not in first:
            return "lines"
        with suppress(ValueError):
            return "lines" if isinstance(orjson.loads(first), list) and rest.strip() else "array"
        return "array"
    ends_lines_with_cr = not rest and CR_BETWEEN_OBJECTS.search(first)
    return "objects" if first.strip() == b"{" or ends_lines_with_cr else "lines"


def _takes_lists(request: ReadRequest) -> bool:
    return any(name.partition(".")[0] == MESSAGES for name in request.text_columns)


def head(file: File, request: ReadRequest) -> FileHead:
    """The fields of the file's first records, with their types."""
    values: dict[str, list[Any]] = {}
    count = 0
    with suppress(OutOfMemory):  # a long record is for a worker to read
        for objects, frame in _read_objects(Piece(file, file.size), request, TaskMemory(0)):
            for record in objects[: SAMPLE_ROWS - count]:
                for name, value in flatten_fields(record):
                    values.setdefault(name, []).append(value)
            if not count and len(objects) == 1 and not request.settings.field:
                _refuse_wrapped_records(file, request, objects[0])
            count += len(objects)
            if count >= SAMPLE_ROWS or frame.positions.max(initial=0) >= SAMPLE_BYTES:
                break
    return FileHead({name: infer_arrow_type(cells) for name, cells in values.items()} or None, is_sparse=True)


def _refuse_wrapped_records(file: File, request: ReadRequest, record: dict[str, Any]) -> None:
    """Name the remedy for a file that is one object, with the wanted records in an array inside it."""
    fields, wanted = dict(flatten_fields(record)), request.text_columns
    if request.reads_all or not wanted or wanted[0] in fields:
        return
    for name, value in fields.items():
        if isinstance(value, list) and value and get_nested_field(value[0], wanted[0]) is not None:
            raise InputError(
                f"{file.path} has no column {wanted[0]!r}, but the objects under {name!r} do.", f"Pass --field {name}."
            )


def split(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    """Split the file between records, into pieces of about `size` bytes."""
    if field := request.settings.field:
        return split_by_scanning(file, request, size, FieldArrayScanner(field).cuts)
    if (layout := _detect_layout(file, request)) == "lines":
        return split_by_seeking(file, request, size, lambda: line_ends)
    return split_by_scanning(file, request, size, ValueEndScanner(layout))


def read(piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
    """The wanted fields of the piece's records. A field that a record lacks is null."""

    @cache
    def check_names() -> None:
        if there := head(piece.file, request).columns:
            request.require_columns(piece.file.path, there, is_sparse=True)

    def rows(parsed: tuple[list[dict[str, Any]], RecordFrame]) -> RawBatch:
        objects, frame = parsed
        if request.reads_all:
            return RawBatch(_all_columns(objects), frame.positions, frame.done_bytes, frame.faults)
        columns = {
            name: [get_nested_field(record, name) for record in objects]
            if "." in name
            else [r.get(name) for r in objects]
            for name in request.columns
        }
        # A record may lack a field. If the whole start of a file lacks it, it is misnamed.
        if any(all(cell is None for cell in cells) for cells in columns.values()):
            check_names()
        misnamed = (
            _find_misnamed_fields(objects, request)
            if any(None in columns[name] for name in request.text_columns)
            else {}
        )
        if piece.start == 0 and len(objects) == 1 and _is_table(objects[0], request.text_columns[0]):
            misnamed[0] = BY_COLUMNS
        columns |= {name: [record.get(name) for record in objects] for name in _side_fields(objects, request)}
        return RawBatch(columns, frame.positions, frame.done_bytes, misnamed | frame.faults)

    def lines(frame: RecordFrame) -> RawBatch:
        # For a long record, the way through pyarrow takes less memory and more time.
        size = len(frame.first)
        tries_arrow = size < LONG_BYTES or not memory.fits(size * COST)
        if tries_arrow and (arrays := parse_json(frame, request.columns)):
            return RawBatch(arrays, frame.positions, frame.done_bytes)
        memory.require_for_record(size, COST)
        return rows(_parse_lines(request, frame))

    if request.takes_arrow and _detect_layout(piece.file, request) == "lines":
        return map(lines, read_frames(read_piece_chunks(piece, request), line_ends, memory, QUICK_COST))
    return map(rows, _read_objects(piece, request, memory))


def _all_columns(objects: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in objects for name in record)
    return {name: [record.get(name) for record in objects] for name in names}


def _side_fields(objects: list[dict[str, Any]], request: ReadRequest) -> dict[str, None]:
    """The wanted fields that no setting names. Others become no columns, since each record may have its own."""
    wanted: dict[str, None] = {}
    for record in objects if (side := request.side) else ():
        for name, value in record.items():
            if name not in request.flags and name not in wanted and side and side.wants(name, [value]):
                wanted[name] = None
    return wanted


def _is_table(record: dict[str, Any], text_column: str) -> bool:
    """Whether each field of a record is a whole column, as an object from the rows' labels to their values."""
    texts = record.get(text_column)
    if not isinstance(texts, dict) or (len(record) == 1 and not all(map(str.isdecimal, texts))):
        return False
    return all(isinstance(column, dict) and column.keys() == texts.keys() for column in record.values())


def _find_misnamed_fields(objects: list[dict[str, Any]], request: ReadRequest) -> dict[int, RecordFault]:
    """Records that would pass for empty, wholly or in part: with a text under a near name, or a batch of others."""
    wanted = {name.partition(".")[0] for name in request.text_columns} | set(request.text_columns)
    lacking = {
        row: request.text_columns[0] for row, record in enumerate(objects) if record and wanted.isdisjoint(record)
    }
    if len(lacking) < max(len(objects), MISNAMED_RUN):
        folded = {name.casefold(): name for name in wanted}
        names = ((row, name) for row, record in enumerate(objects) for name in record if name not in wanted)
        meant = ((row, folded.get(name.strip().casefold())) for row, name in names)
        lacking = {row: name for row, name in meant if name and name not in objects[row]}
    return {
        row: RecordFault(f"the record has no {name!r}, but has {quote_names(objects[row], 5)}", "Rename the field")
        for row, name in lacking.items()
    }


def _read_objects(
    piece: Piece, request: ReadRequest, memory: TaskMemory
) -> Iterator[tuple[list[dict[str, Any]], RecordFrame]]:
    layout = _detect_layout(piece.file, request)
    chunks = read_piece_chunks(piece, request)
    if layout == "lines":
        yield from map(partial(_parse_lines, request), read_frames(chunks, line_ends, memory, COST))
        return
    parse = partial(_parse_values, piece, request, layout)
    scanner: ValueEndScanner | FieldArrayScanner
    if field := request.settings.field:
        scanner = FieldArrayScanner(field, is_inside=piece.start > 0)
        yield from map(parse, read_frames(map(scanner.blanked, chunks), scanner.record_ends, memory, COST))
    else:
        is_inside_array = layout == "array" and piece.start > 0 and byte_before(piece, request) != b"]"
        scanner = ValueEndScanner(layout, depth=int(is_inside_array))
        yield from map(parse, read_frames(chunks, scanner, memory, COST))
    if piece.end is None and scanner.depth:
        raise InputError(f"{piece.file.path} ends inside a JSON value, so it is cut off.", "Fetch the file again.")
    if isinstance(scanner, FieldArrayScanner) and not scanner.has_found:
        remedy = (
            f"It has arrays under: {quote_names(scanner.others)}. Name one, or a deeper one as KEY.KEY"
            if scanner.others
            else "Drop --field"
        )
        raise InputError(f"{piece.file.path} has no array under the key {field!r}.", f"{remedy}.")


def _parse_json(record: bytes) -> Any:
    try:
        return orjson.loads(record)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg:
            raise RecursionError from None
        # Python's own parser also takes NaN, and half a surrogate pair in a field that nobody asked for.
        return json.loads(record.decode())


def _parse_fault(error: Exception) -> RecordFault:
    if isinstance(error, UnicodeError):
        return NOT_UNICODE.about("the record")
    if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data" and error.doc[error.pos - 1] == "\r":
        return RecordFault(
            "the line holds several records, with only a carriage return between them", "End each with a line feed"
        )
    if isinstance(error, json.JSONDecodeError):
        return RecordFault(
            f"the record is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})", "Fix it"
        )
    if isinstance(error, RecursionError):
        return RecordFault("the record is nested more than 1,024 levels deep", "Flatten it")
    return RecordFault(f"the record is not valid JSON ({error})", "Fix it")


def _as_objects(values: list[Any], faults: dict[int, RecordFault], request: ReadRequest) -> list[dict[str, Any]]:
    for row, value in enumerate(values):
        if type(value) is list and _takes_lists(request):
            values[row] = {MESSAGES: value}
        elif type(value) is not dict:
            remedy = f"For a list of messages, pass --chat {MESSAGES}" if request.side else 'Write it as {"text": ...}'
            faults.setdefault(row, RecordFault("the record is not a JSON object", remedy))
            values[row] = {}
    return values


def _parse_lines(request: ReadRequest, frame: RecordFrame) -> tuple[list[dict[str, Any]], RecordFrame]:
    values = []
    for row, line in enumerate(frame.records()):
        try:
            values.append(_parse_json(line))
        except (ValueError, RecursionError) as error:
            frame.faults.setdefault(row, _parse_fault(error) if line.strip() else BLANK)
            values.append({})
    return _as_objects(values, frame.faults, request), frame.emptied()


def _parse_values(
    piece: Piece, request: ReadRequest, layout: JsonLayout, frame: RecordFrame
) -> tuple[list[dict[str, Any]], RecordFrame]:
    def refusal(position: int, fault: RecordFault) -> InputError:
        # After a fault of syntax nobody can tell where the next record starts, so it cannot be skipped.
        return fault.as_error(f"{piece.file.path}, {locate(piece, request, [position])[0]}")

    if frame.faults:
        raise refusal(frame.positions[0], frame.faults[0])
    values, positions = list[Any](), []
    for record, position in zip(frame.records(), frame.positions.tolist(), strict=True):
        position += len(record) - len(record := record.lstrip())
        if layout == "array" and record[-1:] in b"[,]":
            record = record[:-1]
        if not record:
            continue
        try:
            value = _parse_json(record)
        except (UnicodeError, RecursionError) as error:
            frame.faults[len(values)], value = _parse_fault(error), {}
        except ValueError as error:
            raise refusal(position, _parse_fault(error)) from None
        values.append({"text": value} if isinstance(value, str) else value)
        positions.append(position)
    return _as_objects(values, frame.faults, request), frame.emptied()._replace(positions=np.array(positions, np.int64))
