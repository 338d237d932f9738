"""Thrift's compact protocol, in which Parquet writes its page headers and its footer. pyarrow exposes neither."""

from collections.abc import Iterator
from typing import Any

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12


class Struct:
    """A Thrift struct, indexed by field number. A list is held as the type of its items, and the items."""

    def __init__(self, *fields: tuple[int, int, Any]) -> None:
        """Each field as its number, its type and its value."""
        self._fields = {number: (kind, value) for number, kind, value in fields}

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def __getitem__(self, number: int) -> Any:
        return self._fields[number][1]

    def __setitem__(self, number: int, value: Any) -> None:
        self._fields[number] = (self._fields[number][0], value)

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        return ((number, kind, value) for number, (kind, value) in sorted(self._fields.items()))


def decode(data: bytes, at: int = 0, kind: int = STRUCT) -> tuple[Any, int]:
    """Decode the value at `at`, and return it with where it ends. Raises LookupError if the bytes are no such value."""
    if kind in (I16, I32, I64):
        zigzag, at = _decode_varint(data, at)
        return (zigzag >> 1) ^ -(zigzag & 1), at
    if kind in (BYTE, DOUBLE, BINARY):
        size, at = _decode_varint(data, at) if kind == BINARY else (1 if kind == BYTE else 8, at)
        return data[at : at + size], at + size
    if kind == LIST:
        size, item_kind, at = data[at] >> 4, data[at] & 15, at + 1
        size, at = _decode_varint(data, at) if size == 15 else (size, at)
        items = []
        for _ in range(min(size, len(data))):
            item, at = decode(data, at, item_kind)
            items.append(item)
        return (item_kind, items), at
    if kind != STRUCT:
        raise LookupError(f"Thrift type {kind}")
    fields, number = [], 0
    while tag := data[at]:
        number, at = (number + (tag >> 4), at + 1) if tag >> 4 else decode(data, at + 1, I16)
        value, at = (None, at) if tag & 15 in (TRUE, FALSE) else decode(data, at, tag & 15)
        fields.append((number, tag & 15, value))
    return Struct(*fields), at + 1


def encode(value: Any, kind: int = STRUCT) -> bytes:
    """The bytes of a value of this Thrift type."""
    if kind in (I16, I32, I64):
        return varint(value << 1 ^ value >> 63)
    if kind in (BYTE, DOUBLE, BINARY):
        return (varint(len(value)) if kind == BINARY else b"") + bytes(value)
    if kind == LIST:
        item_kind, items = value
        head = bytes([min(len(items), 15) << 4 | item_kind]) + (varint(len(items)) if len(items) >= 15 else b"")
        return head + b"".join(encode(item, item_kind) for item in items)
    parts, last = [], 0
    for number, field_kind, field in value:
        near = number - last <= 15
        parts.append(bytes([(number - last) << 4 | field_kind]) if near else bytes([field_kind]) + encode(number, I16))
        parts.append(b"" if field_kind in (TRUE, FALSE) else encode(field, field_kind))
        last = number
    return b"".join(parts) + b"\0"


def varint(number: int) -> bytes:
    """A non-negative integer as a varint: seven bits to a byte, the lowest first."""
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _decode_varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while data[at] & 0x80:
        number, shift, at = number | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return number | data[at] << shift, at + 1
