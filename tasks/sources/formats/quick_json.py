"""Parse JSON Lines with pyarrow, which makes no Python objects, if it is sure to read them as `jsonl` does.

pyarrow does not check the fields that it ignores. So it is given every field of the first record, and refuses others.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from tokenmill.tasks.common.arrays import drop_null_bitmap, string_buffers
from tokenmill.tasks.common.units import KiB
from tokenmill.tasks.sources.formats.frames import RecordFrame
from tokenmill.tasks.sources.partition import BATCH_BYTES

QUICK_COST = 3  # for each byte of a long record: itself, and its decoded string while that grows
TYPES = {str: pa.string(), int: pa.int64(), bool: pa.bool_(), float: pa.float64(), type(None): pa.null()}
EXACT_TYPES = (pa.string(), pa.int64(), pa.bool_())  # a column of floats would turn a 1 into 1.0
MOST_FIELDS = 100  # each takes memory in every row, whether the record has it or not

LONG_BYTES = 256 * KiB
STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
# At most 1 MB of a string, which ends within no character, escape or surrogate pair.
PART = re.compile(rb"(?:[^\\]{1,1000}+[\x80-\xbf]*+|\\u[dD][89abAB]..\\u....|\\u....|\\.){1,1000}+", re.DOTALL)


def parse_json(lines: RecordFrame, names: Sequence[str]) -> dict[str, pa.Array] | None:
    """These top-level fields of each line. None if any is null, or if a line is at all unusual."""
    if not _look_like_objects(lines):
        return None
    with suppress(ValueError, pa.ArrowException):
        first, long_strings = extract_long_strings(lines.first)
        schema = pa.schema(_arrow_type(orjson.loads(first[:BATCH_BYTES]), count()))
        if not all(name in schema.names and schema.field(name).type in EXACT_TYPES for name in names):
            return None
        block = first + lines.others
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        [batch] = table.to_batches()
        has_nulls = any(batch[name].null_count for name in names)
        if len(batch) == len(lines.positions) and not has_nulls and all(map(_is_valid, batch.columns)):
            return {name: restore_long_string(drop_null_bitmap(batch[name]), long_strings) for name in names}
    return None


def _look_like_objects(lines: RecordFrame) -> bool:
    """No JSON value goes on from one such line to the next. So if there are as many values as lines, each has one."""
    if not (lines.first.startswith(b"{") and lines.first.endswith((b"}\n", b"}\r\n"))):
        return False
    data, bounds = np.frombuffer(lines.others, np.uint8), lines.bounds()[1:] - len(lines.first)
    if (data[bounds[:-1]] != ord("{")).any():
        return False
    last = bounds[1:] - 2
    return bool((data[last - (data[last] == ord("\r"))] == ord("}")).all())


def _arrow_type(value: Any, fields: Iterator[int]) -> pa.DataType:
    """The value's Arrow type. `fields` counts the fields met so far, and past MOST_FIELDS this raises ValueError."""
    if next(fields) > MOST_FIELDS:
        raise ValueError
    if isinstance(value, dict):
        return pa.struct({name: _arrow_type(item, fields) for name, item in value.items()})
    if isinstance(value, list):
        return pa.list_(_arrow_type(value[0] if value else "", fields))
    return TYPES[type(value)]


def _is_valid(array: pa.Array) -> bool:
    """Whether the values were JSON. pyarrow also takes invalid UTF-8, and words such as `Inf` for numbers."""
    if pa.types.is_struct(array.type):
        return all(map(_is_valid, array.flatten()))
    if pa.types.is_list(array.type):
        return _is_valid(array.values)
    array.validate(full=True)
    return array.type != pa.float64() or bool(pc.all(pc.is_finite(array), min_count=0).as_py())


def extract_long_strings(record: bytes) -> tuple[bytes, dict[str, bytearray]]:
    """The record with a short name in place of each long string, and each of those as UTF-8 by its name.

    They are decoded a part at a time, since a parser would hold each several times over. Raises ValueError if one is
    not valid.
    """
    taken = {}

    def shortened(string: re.Match[bytes]) -> bytes:
        if string.end() - string.start() < LONG_BYTES:
            return string[0]
        name = os.urandom(16).hex()
        taken[name] = bytearray()
        for part in PART.finditer(record, string.start() + 1, string.end() - 1):
            taken[name] += orjson.loads(b'"%s"' % part[0]).encode()
        return b'"%s%s' % (name.encode(), record[string.end() - 1 : string.end()])

    return STRING.sub(shortened, record) if len(record) >= LONG_BYTES else record, taken


def restore_long_string(array: pa.Array, taken: dict[str, bytearray]) -> pa.Array:
    """A column whose first cell may be the name of a long string, with that string in its place."""
    if not taken or (text := taken.pop(array[0].as_py(), None)) is None:
        return array
    others, offsets = string_buffers(array[1:])
    bounds = np.append(0, offsets + len(text)).astype(np.int32)
    text += others.data
    return pa.StringArray.from_buffers(len(array), pa.py_buffer(bounds), pa.py_buffer(text))
