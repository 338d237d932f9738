"""Read the rows that a sampler has planned. A row group is opened only when a row of it is due."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache, cached

from tokenmill.feed.exclude import cut_documents
from tokenmill.feed.order import DatasetOrder, order_in_group
from tokenmill.feed.sampler import Picks, group_picks
from tokenmill.tasks.common.arrays import Ints, copy_rows, take_rows, unwrap_array
from tokenmill.tasks.common.units import MiB

HELD_BYTES = 192 * MiB  # of the lanes' coming rows. If that is less than a row group for each, a group is read again.
CACHED_BYTES = 24 * MiB  # of row groups as they are stored, since lanes share some, and a small dataset repeats


class PickReader:
    """Reads planned rows. For each lane it keeps one **piece** of a row group, in the order of the epoch."""

    def __init__(self, orders: Sequence[DatasetOrder], schema: pa.Schema, open_lanes: int) -> None:
        self._orders, self._schema = orders, schema
        self._piece_bytes = HELD_BYTES * 7 // 8 // open_lanes  # with room for a lane's next piece
        self._pieces = LRUCache[object, pa.RecordBatch](HELD_BYTES, attrgetter("nbytes"))
        self._piece = cached(self._pieces, key=lambda *key: key)(self._read_piece)
        self._group = cached(LRUCache(CACHED_BYTES, attrgetter("nbytes")))(self._read_group)

    def read(self, picks: Picks) -> pa.RecordBatch:
        """The rows, in the order of the picks."""
        if not len(picks):
            return pa.RecordBatch.from_pylist([], self._schema)
        pieces, indices = np.empty((2, len(picks)), np.int64)
        for number in np.flatnonzero(np.bincount(picks["dataset"])).tolist():
            is_own = picks["dataset"] == number
            groups = picks["group"][is_own]
            within = picks["place"][is_own] - self._orders[number].dataset.table.borders[groups]
            pieces[is_own], indices[is_own] = np.divmod(within, self._piece_rows(number, groups))
        parts, order = [], []
        for number, epoch, group, own in group_picks(picks, pieces):
            key, wanted = (number, epoch, group, int(pieces[own[0]])), indices[own]
            parts.append(take_rows(piece := self._piece(*key), wanted))
            order.append(own)
            if wanted.max() == len(piece) - 1:
                self._pieces.pop(key, None)
        indices[np.concatenate(order)] = np.arange(len(picks))
        return take_rows(parts[0] if len(parts) == 1 else pa.concat_batches(parts), indices)

    def _piece_rows(self, number: int, groups: Ints) -> Ints:
        """The rows in each piece of these groups."""
        sizes = self._orders[number].dataset.table.groups
        rows: Ints = -(-sizes["rows"][groups] // -(-sizes["bytes"][groups] // self._piece_bytes))
        return rows

    def _read_piece(self, number: int, epoch: int, group: int, piece: int) -> pa.RecordBatch:
        order, rows = self._orders[number], self._group(number, group)
        dataset, [size] = order.dataset, self._piece_rows(number, np.array([group]))
        lengths = unwrap_array(pc.list_value_length(rows[dataset.text_columns[0]]))
        chosen = order_in_group(lengths, order.epoch(epoch).seed_of(group))[piece * size : (piece + 1) * size]
        if group in dataset.excluded and len(documents := dataset.excluded[group].documents):
            rows = cut_documents(rows, dataset.stored.columns, documents)
        take = take_rows if size == len(rows) else copy_rows  # a slice would keep all of the group in memory
        return dataset.conform_rows(take(rows, chosen), self._schema)

    def _read_group(self, number: int, group: int) -> pa.RecordBatch:
        dataset = self._orders[number].dataset
        return dataset.table.read(dataset.table.groups[group], dataset.stored_columns(self._schema))
