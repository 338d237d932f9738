"""A true shuffle: each row gets a random key, and the rows are sorted by it, out of core."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import cell_sizes, coalesce, cut_by_weight, scrambled
from tokenmill.tasks.derive.job import DeriveJob, Stretch
from tokenmill.tasks.room import Report, Room
from tokenmill.tasks.shape.rows import BATCH_BYTES
from tokenmill.tasks.store.parts import Part
from tokenmill.tasks.store.receipts import Receipt, write_receipt
from tokenmill.tasks.store.spreads import Pile, read_pile, weight_of, write_spread
from tokenmill.tasks.units import MiB, format_bytes

KEY = ".key"
SPREAD_BYTES = (
    20 * MiB
)  # held twice while they are joined, and 8 bytes a row are the key, so sorting at most doubles it
PILE_COST = 2.5  # its batches, the same joined, and the rows on their way out


def spread_rows(job: DeriveJob, seed: int, stretch: Stretch, room: Room, report: Report) -> Receipt:
    def keyed() -> Iterator[pa.RecordBatch]:
        start = stretch.first_row
        for rows in job.source.groups(stretch.shards[0], room, report):
            # No two rows get the same key, so the order does not depend on how they are gathered.
            yield rows.append_column(KEY, pa.array(scrambled(np.arange(start, start + len(rows)), seed)))
            start += len(rows)

    return write_receipt(job.output, job.key_of(stretch), (), 0, parts=_spreads(job, keyed(), 0))


def respread_rows(job: DeriveJob, pile: Pile, room: Room, report: Report) -> Receipt:
    batches = read_pile(job.output, pile, report)
    return write_receipt(job.output, pile.key, (), 0, parts=_spreads(job, batches, pile.depth + 1))


def _spreads(job: DeriveJob, batches: Iterable[pa.RecordBatch], depth: int) -> list[Part]:
    def spread(rows: pa.RecordBatch) -> Part:
        return write_spread(job.output, rows, rows[KEY].to_numpy(), depth)

    return list(map(spread, coalesce(batches, SPREAD_BYTES)))


def sort_pile(job: DeriveJob, pile: Pile, room: Room, report: Report) -> Receipt:
    batches, weight = list[pa.RecordBatch](), 0
    for batch in read_pile(job.output, pile, report):
        weight += weight_of(batch)
        batches += [batch] if room.fits(int(weight * PILE_COST)) else []  # read on, to ask for enough at once
    room.require(int(weight * PILE_COST), f"sorting {format_bytes(weight)} of rows")
    shards = job.write(pile.index, job.source.schema, _sorted(batches)) if batches else []
    return job.receipt(job.key(pile.key), 0, shards)


def _sorted(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    rows = pa.concat_batches(batches)
    batches.clear()
    order, rows = np.argsort(rows[KEY].to_numpy()), rows.drop_columns(KEY)
    sizes = sum(map(cell_sizes, rows.columns), np.zeros(len(rows), np.int64))
    for start, end in cut_by_weight(sizes[order], BATCH_BYTES):
        yield rows.take(order[start:end]) if end - start > 1 else rows.slice(order[start], 1)
