"""Find the records of JSON that is not one to a line, by its brackets and with no parser."""

import re
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
import orjson

from tokenmill.tasks.common.arrays import Bools, Ints
from tokenmill.tasks.sources.formats.chunks import Chunk

JsonLayout = Literal["lines", "array", "objects"]

KEY_BYTES = 256  # how far before a bracket its key is looked for
LAST_KEY = re.compile(rb'("(?:[^"\\]|\\.)*")\s*:\s*\Z')
LISTED_KEYS = 30

_IS_MARK = bytes(byte in b'"[]{},' for byte in range(256))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)])


class StructuralChars(NamedTuple):
    """The brackets, commas and quotes of a chunk."""

    places: Ints
    steps: Ints  # 1 for a bracket that opens and -1 for one that closes, unless it is in a string
    depths: Ints  # after each
    is_comma: Bools  # and not in a string


class DepthTracker:
    """Follows the depth of JSON from one chunk to the next."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._in_string = self._escaping = False

    def marks(self, chunk: bytes) -> StructuralChars:
        """The marks of the next chunk."""
        # Blank out the escapes that could pass for a quote or for an escape. Offsets stay as they are.
        chunk = (b" " + chunk[1:] if self._escaping else chunk).replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        self._escaping = chunk.endswith(b"\\")
        places = np.flatnonzero(np.frombuffer(chunk.translate(_IS_MARK), np.bool_))
        marks = np.frombuffer(chunk, np.uint8)[places]
        in_string = (np.cumsum(marks == ord('"')) + self._in_string) % 2 == 1
        steps = np.where(in_string, 0, _STEPS[marks])
        depths = np.cumsum(steps) + self.depth
        if len(places):
            self._in_string, self.depth = bool(in_string[-1]), int(depths[-1])
        return StructuralChars(places, steps, depths, (marks == ord(",")) & ~in_string)


class ValueEndScanner(DepthTracker):
    """The scanner for an array, or for objects one after another.

    In an array, a record ends with the bracket or comma after it. A top-level object ends with its brace.
    """

    def __init__(self, layout: JsonLayout, depth: int = 0) -> None:
        super().__init__(depth)
        self._in_array = layout == "array"

    def __call__(self, chunk: bytes) -> Ints:
        """The offsets just past the records that end in the next chunk."""
        places, steps, depths, is_comma = self.marks(chunk)
        ends = (depths == 0) & (steps < 0)
        if self._in_array:
            ends |= (depths == 1) & ((steps > 0) | is_comma)
        return np.asarray(places[ends] + 1)


class FieldArrayScanner(DepthTracker):
    """Turns JSON into just the arrays under one dotted key, by putting spaces in place of all else."""

    def __init__(self, field: str, *, is_inside: bool = False) -> None:
        self._path = field.split(".")
        super().__init__(len(self._path) + 1 if is_inside else 0)
        self._keys: list[str | None] = [None, *self._path] if is_inside else []  # of the open brackets
        self._before = b""
        self._is_inside = self.has_found = is_inside
        self._ends = ValueEndScanner("array", int(is_inside))
        self.others: dict[str, None] = {}  # the keys of other arrays, for a message

    def blanked(self, chunk: Chunk) -> Chunk:
        """The next chunk, with spaces outside the arrays."""
        return chunk._replace(data=self._blanked(chunk.data))

    def record_ends(self, blanked: bytes) -> Ints:
        """The scanner for blanked chunks. One that is all spaces ends a record, so that they do not pile up."""
        return np.array([len(blanked)]) if not self._ends.depth and blanked.isspace() else self._ends(blanked)

    def cuts(self, chunk: bytes) -> Ints:
        """The scanner for splitting. It gives only the ends after which the array goes on."""
        ends = self._ends(self._blanked(chunk))
        return np.asarray(ends[np.frombuffer(chunk, np.uint8)[ends - 1] == ord(",")])

    def _blanked(self, data: bytes) -> bytes:
        places, steps, depths, _ = self.marks(data)
        is_shallow = (steps != 0) & (depths + (steps < 0) <= len(self._path) + 1)
        kept, start = bytearray(b" " * len(data)), 0
        for place, step in zip(places[is_shallow].tolist(), steps[is_shallow].tolist(), strict=True):
            if step > 0:
                self._open(data, place)
                start = place
                continue
            if self._is_inside:
                kept[start : place + 1] = data[start : place + 1]
            self._is_inside = False
            del self._keys[-1:]
        if self._is_inside:
            kept[start:] = data[start:]
        self._before = (self._before + data[-KEY_BYTES:])[-KEY_BYTES:]
        return bytes(kept)

    def _open(self, data: bytes, place: int) -> None:
        key = None
        if found := LAST_KEY.search((self._before + data[max(place - KEY_BYTES, 0) : place])[-KEY_BYTES:]):
            with suppress(ValueError):
                key = orjson.loads(found[1])
        self._keys.append(key)
        if data[place] != ord("["):
            return
        self._is_inside = self._keys[1:] == self._path
        self.has_found |= self._is_inside
        if key and None not in self._keys[1:] and len(self.others) < LISTED_KEYS:
            self.others[".".join(map(str, self._keys[1:]))] = None
