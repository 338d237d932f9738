"""Plain text, as the one column `text`. A record is a line, a paragraph or the whole file."""

import codecs
import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.errors import RecordFault
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.formats.chunks import is_utf8, locate, read_piece_chunks
from tokenmill.tasks.sources.formats.frames import RecordFrame, Scanner, line_ends, read_frames, split_by_seeking
from tokenmill.tasks.sources.partition import LONGEST_RECORD_BYTES, TOO_LONG, Piece, RawBatch
from tokenmill.tasks.sources.protocol import FileHead
from tokenmill.tasks.sources.request import ReadRequest

__all__ = ["head", "locate", "read", "split"]

COST = 4  # the record, the same less its line end, and Arrow's copy while it grows
BLANKS = b" \t\r"
CARRIAGE_RETURNS = RecordFault(
    "the file has carriage returns and no line feeds, so all of it would be one line",
    "Convert its line ends, or pass --split-by file",
)


class ParagraphEndScanner:
    """The scanner for paragraphs.

    A paragraph ends with a blank line. Further blank lines come out as records, which the reader drops.
    """

    def __init__(self, *, at_line_start: bool) -> None:
        self._before = b"\n" if at_line_start else b"x"  # stands for the line so far

    def __call__(self, chunk: bytes) -> Ints:
        text = self._before + chunk
        self._before = b"\n" if text.rstrip(BLANKS).endswith(b"\n") else b"x"
        return np.array([match.end(1) - 1 for match in re.finditer(rb"\n(?=([ \t\r]*+\n))", text)], np.int64)


def head(file: File, request: ReadRequest) -> FileHead:
    """The one column `text`."""
    return FileHead({"text": pa.string()})


def split(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    """Split the file between lines or paragraphs, into pieces of about `size` bytes, unless it is one record."""
    if request.settings.split_by == "file":
        return iter([Piece(file, file.size)])
    return split_by_seeking(file, request, size, lambda: _choose_scanner(request, at_line_start=False))


def read(piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
    """The piece's records, as undecoded bytes."""
    if request.settings.split_by == "file" and not piece.file.size:
        return iter([RawBatch({"text": [b""]}, np.zeros(1, np.int64), 0, text_type=bytes)])
    request.require_columns(piece.file.path, ["text"])
    is_too_long = request.settings.split_by == "file" and piece.file.size > LONGEST_RECORD_BYTES + len(codecs.BOM_UTF8)
    if is_too_long and is_utf8(piece.file, request):
        return iter([RawBatch({"text": [b""]}, np.zeros(1, np.int64), piece.size, {0: TOO_LONG}, text_type=bytes)])
    chunks = read_piece_chunks(piece, request)
    frames = read_frames(chunks, _choose_scanner(request, at_line_start=True), memory, COST)
    return map(partial(_frame_to_batch, request), frames)


def _choose_scanner(request: ReadRequest, *, at_line_start: bool) -> Scanner:
    scanners: dict[str, Callable[[bytes], Ints]] = {
        "line": line_ends,
        "paragraph": ParagraphEndScanner(at_line_start=at_line_start),
        "file": lambda _: np.empty(0, np.int64),
    }
    return scanners[request.settings.split_by]


def _frame_to_batch(request: ReadRequest, frame: RecordFrame) -> RawBatch:
    positions, split_by = frame.positions, request.settings.split_by
    texts = _split_lines(frame, request) if split_by == "line" else frame.records()
    if split_by == "paragraph" and not frame.faults:
        rows = [row for row, text in enumerate(texts) if text.strip(BLANKS + b"\n")]
        texts, positions = [_clean_paragraph(texts[row]) for row in rows], positions[rows]
    is_whole_file = frame.positions[0] <= len(codecs.BOM_UTF8) and b"\n" not in frame.first
    ends_lines_with_cr = is_whole_file and split_by != "file" and len(texts) and frame.first.count(b"\r") > 1
    faults = {0: CARRIAGE_RETURNS} if ends_lines_with_cr else frame.faults
    return RawBatch({"text": texts}, positions, frame.done_bytes, faults, text_type=bytes)


def _split_lines(frame: RecordFrame, request: ReadRequest) -> list[bytes]:
    first, others = frame.first, bytes(frame.others)
    if b"\r" in others:
        others = others.replace(b"\r\n", b"\n")
    lines = [first[:-2] if first.endswith(b"\r\n") else first.removesuffix(b"\n"), *others.split(b"\n")[:-1]]
    if request.skip_empty and any(map(bytes.isspace, lines)):
        return [b"" if line.isspace() and not line.strip(b" \t") else line for line in lines]
    return lines


def _clean_paragraph(record: bytes) -> bytes:
    """Its lines joined by LF, without the blank one after them."""
    record = record.replace(b"\r\n", b"\n")
    end = record.find(b"\n", len(record.rstrip(BLANKS + b"\n")))
    return record if end < 0 else record[:end]
