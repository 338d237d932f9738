"""Divide a dataset's rows into splits.

A record's split follows from its text alone, so equal records share it, and it does not change as the dataset grows.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from math import fsum, isclose
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Bools, tokens_from_arrow
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.hashing import hash_rows, splitmix64
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dataset.shards import RECORD
from tokenmill.tasks.derive.spec import DeriveSpec, ShardRange, write_selections

REST = "train"


class SplitShare(NamedTuple):
    """Which records belong to one split.

    Each split in turn draws from the records that are left, so a split that is added last does not change those drawn
    before it.
    """

    draws: tuple[tuple[int, float], ...]  # the seed and the chance of each split up to this one
    is_rest: bool = False


def plan_split_shares(fractions: Mapping[str, float], seed: int, earlier_splits: int = 0) -> dict[str, SplitShare]:
    """Each split's share by its name, with `train` as the rest. Raises InputError for bad names or fractions."""
    for name in (name for name in fractions if not re.fullmatch(r"\w[\w.-]*", name)):
        raise InputError(
            "a split's name is that of its folder.", "Use letters, digits, _ and -.", place=f"--fraction {name!r}"
        )
    total, others = fsum(fractions.values()), [name for name in fractions if name != REST]
    if not others or (not isclose(total, 1) if REST in fractions else total >= 1):
        raise InputError(
            f"The fractions add up to {total:g}.",
            f"Name the splits other than {REST}, and leave some for it, as in --fraction validation=0.01.",
        )
    draws, left = list[tuple[int, float]](), 1.0
    for name in others:
        draws.append((int(stable_hash(seed, earlier_splits, name)[:16], 16), fractions[name] / left))
        left -= fractions[name]
    return {REST: SplitShare(tuple(draws), is_rest=True)} | {
        name: SplitShare(tuple(draws[:n])) for n, name in enumerate(others, 1)
    }


def split_shard(
    splits: Sequence[tuple[DeriveSpec, SplitShare]], partition: ShardRange, memory: TaskMemory, report: ReportProgress
) -> list[Receipt]:
    """The task of `split`: read a shard once, and write each split's rows of it to that split's folder."""
    selections = [(spec, partial(select_split_rows, share, spec.source.id_columns)) for spec, share in splits]
    written = zip(splits, write_selections(selections, partition, memory, report), strict=True)
    return [spec.receipt(spec.receipt_key(partition), partition.size, shards) for (spec, _), shards in written]


def select_split_rows(share: SplitShare, id_columns: Sequence[str], rows: pa.RecordBatch) -> Bools:
    """Which of the rows belong to this share."""
    if RECORD in rows.schema.names:
        hashes = rows[RECORD].to_numpy()
    else:  # the rows of a mixture
        hashes = hash_rows([tokens_from_arrow(rows[name]) for name in id_columns])
    left = np.ones(len(rows), np.bool_)
    for seed, chance in share.draws:
        drawn = left & ((splitmix64(hashes, seed) >> 11) / 2**53 < chance)
        left &= ~drawn
    return left if share.is_rest else drawn
