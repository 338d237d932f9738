"""Read a partition as batches of good records, and account for every other one."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.arrays import coalesce
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.read import spool
from tokenmill.tasks.read.formats import FORMATS
from tokenmill.tasks.read.partition import BATCH_BYTES, BLANK, Partition, Piece, Rows, locate_rows
from tokenmill.tasks.read.request import Request
from tokenmill.tasks.read.typed import FAULT, LABEL, POSITION, text_column, typed
from tokenmill.tasks.room import Room

PIECE = "piece"


class BadRecord(TypedDict):
    file: str
    position: str
    reason: str


def sequence_column(index: int) -> str:
    return f"sequence:{index}"


def too_many_bad_records(most: int, last: BadRecord) -> InputError:
    return InputError(
        f"More than {most:,} records are bad. One is at {last['file']}, {last['position']}: {last['reason']}. "
        "To skip more of them, raise --max-bad-records."
    )


@dataclass
class RecordReader:
    """Its batches hold each text to encode, the kept columns, the label, and each record's piece and position."""

    partition: Partition
    request: Request
    room: Room
    most_bad_records: int
    in_memory: Iterator[Rows] | None = None  # to read in place of a spooled file
    on_read: Callable[[int], None] = lambda done_bytes: None  # also while every record is being skipped
    records: int = 0
    done_bytes: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    bad_records: list[BadRecord] = field(default_factory=list)

    def batches(self) -> Iterator[pa.RecordBatch]:
        # Maps, unlike loops, hold on to nothing, so each form of a long record is freed once the next is made.
        return coalesce(self._screened(), BATCH_BYTES)

    def _screened(self) -> Iterator[pa.RecordBatch]:
        before = 0
        for number, piece in enumerate(self.partition.pieces):
            screened = map(partial(self._screen, number, before), self._typed(piece))
            while self.records != self.partition.limit:
                try:
                    yield next(screened)
                except StopIteration:
                    break
            self.done_bytes = before = before + piece.size

    def _typed(self, piece: Piece) -> Iterator[tuple[pa.RecordBatch, int]]:
        if piece.file.format == spool.FORMAT and not self.in_memory:
            return spool.unspool(piece, self.room)
        runs = self.in_memory or FORMATS[piece.file.format].read(piece, self.request, self.room)
        return map(lambda rows: (typed(rows, self.request, piece.file.path), rows.done_bytes), runs)  # noqa: C417

    def _screen(self, piece: int, before: int, item: tuple[pa.RecordBatch, int]) -> pa.RecordBatch:
        batch, self.done_bytes = item[0], before + item[1]
        self.on_read(self.done_bytes)
        if self.partition.limit is not None:
            batch = batch.slice(0, self.partition.limit - self.records)
        self.records += len(batch)

        texts = {name: batch[text_column(name)] for name in self.request.text_columns}
        faults = batch[FAULT]
        skip = pc.equal(faults, BLANK).fill_null(False).to_numpy(zero_copy_only=False)
        faulty = faults.is_valid().to_numpy(zero_copy_only=False)
        if self.request.skip_empty:
            skip |= ~faulty & (sum(pc.binary_length(text).to_numpy() for text in texts.values()) == 0)
        if LABEL in batch.schema.names:
            cause = f"the label {self.request.settings.label!r} is empty. Give the record one"
            faults = pc.coalesce(faults, pc.if_else(pc.equal(pc.utf8_trim_whitespace(batch[LABEL]), ""), cause, None))
            faulty = faults.is_valid().to_numpy(zero_copy_only=False)
        self.skipped += Counter(empty=int(skip.sum()))
        if len(bad := np.flatnonzero(faulty & ~skip)):
            self.reject(piece, batch[POSITION].take(bad).to_pylist(), faults.take(bad).to_pylist())

        columns = {sequence_column(index): text.render(texts) for index, text in enumerate(self.request.sequences)}
        columns |= {name: batch[name] for name in batch.schema.names if name != FAULT and not name.startswith("text:")}
        good = pa.record_batch({**columns, PIECE: np.full(len(batch), piece, np.int32)})
        return good.filter(~(skip | faulty)) if skip.any() or faulty.any() else good

    def reject(self, piece_number: int, positions: Sequence[int], causes: Sequence[str]) -> None:
        """Stop at the first of these records, or list them all as skipped."""
        piece, stop = self.partition.pieces[piece_number], self.request.settings.on_bad_record == "stop"
        locate = locate_rows if piece.file.format == spool.FORMAT else FORMATS[piece.file.format].locate
        places = locate(piece, self.request, positions[: 1 if stop else self.most_bad_records + 1])
        if stop:
            raise InputError(f"{piece.file.path}, {places[0]}: {causes[0]}, or pass --on-bad-record skip.")
        self.skipped["bad_record"] += len(positions)
        for place, cause in zip(places, causes, strict=False):
            self.bad_records.append({"file": piece.file.path, "position": place, "reason": cause.rpartition(". ")[0]})
        if self.skipped["bad_record"] > self.most_bad_records:
            raise too_many_bad_records(self.most_bad_records, self.bad_records[-1])
