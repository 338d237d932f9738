"""Keep the rows of one split. A record's side follows from its ids alone, so equal records share it, and for good."""

import re
from collections.abc import Mapping
from math import fsum, isclose
from typing import NamedTuple

import pyarrow as pa

from tokenmill.tasks.arrays import checksums_of, scrambled, tokens_of
from tokenmill.tasks.derive.job import DeriveJob, Stretch
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.room import Report, Room
from tokenmill.tasks.store.receipts import Receipt
from tokenmill.tasks.store.shards import RECORD

REST = "train"


class Share(NamedTuple):
    """Each record draws a number from 0 up to 1, and a split takes a range of them."""

    low: float
    high: float
    seed: int


def shares_of(fractions: Mapping[str, float], seed: int) -> dict[str, Share]:
    for name in (name for name in fractions if not re.fullmatch(r"\w[\w.-]*", name)):
        raise InputError(f"--fraction {name!r}: a split's name is that of its folder. Use letters, digits, _ and -.")
    total, others = fsum(fractions.values()), sorted(fractions.keys() - {REST})
    if not others or (not isclose(total, 1) if REST in fractions else total >= 1):
        raise InputError(
            f"The fractions add up to {total:g}. Name the splits other than {REST}, and leave some for it, as in "
            "--fraction validation=0.01."
        )
    bounds = [fsum(fractions[name] for name in others[:count]) for count in range(len(others) + 1)]
    return {REST: Share(bounds[-1], 1, seed)} | {
        name: Share(bounds[n], bounds[n + 1], seed) for n, name in enumerate(others)
    }


def split_stretch(job: DeriveJob, share: Share, stretch: Stretch, room: Room, report: Report) -> Receipt:
    def chosen(rows: pa.RecordBatch) -> pa.RecordBatch:
        if len(rows.columns) > len(job.source.schema):
            hashes = rows[RECORD].to_numpy()
        else:
            hashes = checksums_of([tokens_of(rows[name]) for name in job.source.id_columns])
        draws = (scrambled(hashes, share.seed) >> 11) / 2**53
        return rows.filter((share.low <= draws) & (draws < share.high))

    batches = filter(len, map(chosen, job.source.groups(stretch.shards[0], room)))
    return job.receipt(job.key_of(stretch), stretch.size, job.write(stretch.index, job.source.schema, batches))
