"""The order in which a loader goes through one dataset. It follows from the manifest, so no row is read to find it.

An epoch orders the row groups by a hash of the seed, the epoch and their shard's content, so a new shard moves no
other. The rows of each group have an order too, and a row's **place** is its number in the dataset once every group is
in that order. The places that are left are cut into equal **lanes**, which give a row each in turn. So a batch mixes
many groups, and only one group of each lane is in memory. A **cursor** is the number of rows given so far.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from tokenmill.feed.exclude import ExcludedRows
from tokenmill.feed.state import DatasetProgress, GivenPlaces
from tokenmill.tasks.common.arrays import Bools, Floats, Ints, lengths_to_offsets
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.hashing import combine_seeds, splitmix64, stratified_permutation
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.dataset.lineage import ROW_LENGTH
from tokenmill.tasks.dataset.stored import open_shard_lineage
from tokenmill.tasks.mix.mixture import SourceDataset

FEW_ROWS = 256  # in a dataset whose rows may as well count as equally long, since its epochs are so short
KEPT_EPOCHS_BYTES, EPOCH_BYTES, GROUP_BYTES = 1 * MiB, 4000, 64  # the plans that are kept, and the size of each


class Ranges(NamedTuple):
    """A set of integers, as sorted ranges that do not touch."""

    starts: Ints = np.empty(0, np.int64)
    ends: Ints = np.empty(0, np.int64)

    @classmethod
    def of(cls, starts: Ints, ends: Ints) -> "Ranges":
        """The union of any ranges."""
        order = np.flatnonzero(ends > starts)
        order = order[np.argsort(starts[order])]
        starts, ends = starts[order], np.maximum.accumulate(ends[order])
        is_first = starts > np.append(-1, ends)[:-1]
        return cls(starts[is_first], ends[np.roll(is_first, -1)])

    def union(self, other: "Ranges") -> "Ranges":
        """The integers that are in either set."""
        return Ranges.of(np.concatenate([self.starts, other.starts]), np.concatenate([self.ends, other.ends]))

    def holds(self, values: Ints) -> Bools:
        """Whether each of the values is in the set."""
        return np.searchsorted(self.starts, values, "right") > np.searchsorted(self.ends, values, "right")


def cut_at(borders: Ints, ranges: Ranges) -> tuple[Ints, Ints, Bools]:
    """Cut at the borders and at the ends of the ranges. Returns each slice's start and end, and if it is in a range."""
    cuts = np.union1d(borders, np.concatenate(ranges))
    return cuts[:-1], cuts[1:], ranges.holds(cuts[:-1])


def order_in_group(lengths: Ints, seed: int | None) -> Ints:
    """The row at each place of a group. Each stretch has about its share of the tokens, as mixing assumes."""
    if seed is None:
        return np.arange(len(lengths))
    narrow = lengths.astype(np.min_scalar_type(lengths.max()))  # NumPy sorts 16 bits by radix
    return np.argsort(narrow, kind="stable")[stratified_permutation(len(lengths), seed)]


@dataclass(frozen=True)
class SampledDataset(SourceDataset):
    """A dataset, less the rows that are excluded."""

    excluded: Mapping[int, ExcludedRows]  # by row group

    @cached_property
    def shard_keys(self) -> list[str]:
        """What a state knows each shard by: its content, and which of several equal shards it is."""
        copies, keys = Counter[str](), []
        for shard in self.table.shards:
            checksum = shard["sha256"][:16]
            keys.append(f"{checksum}-{copies[checksum]}" if copies[checksum] else checksum)
            copies[checksum] += 1
        return keys

    @cached_property
    def row_tokens(self) -> Floats:
        """The mean length of each group's rows, as served. An empty row counts too, so that it uses up some share."""
        groups = self.table.groups
        means: Floats = groups["tokens"] / np.maximum(groups["rows"], 1)
        for group, lost in self.excluded.items():
            means[group] -= lost.cut_tokens / max(groups["rows"][group] - len(lost.rows), 1)
        return np.maximum(means, 1)

    @cached_property
    def rows(self) -> int:
        """The rows of a whole epoch."""
        return self.table.total("rows") - sum(len(excluded.rows) for excluded in self.excluded.values())

    @cached_property
    def tokens(self) -> float:
        """The planned tokens of a whole epoch."""
        rows = self.table.groups["rows"].copy()
        for group, excluded in self.excluded.items():
            rows[group] -= len(excluded.rows)
        return float((rows * self.row_tokens).sum())

    @cached_property
    def _group_hashes(self) -> NDArray[np.uint64]:
        shards = np.array([combine_seeds(key) for key in self.shard_keys], np.uint64)
        return np.asarray(shards[self.table.groups["shard"]] + self.table.groups["number"].astype(np.uint64))

    @cached_property
    def text_columns(self) -> list[str]:
        """The columns that are padded each by itself. The first one's lengths order a group, and are in the lineage."""
        return [column.name for column in self.stored.text_columns]

    def read_row_lengths(self, group: int) -> Ints:
        """The length of each text in each row of a group. For one text that is far quicker to read from the lineage."""
        table = self.table
        shard, rows = table.shards[table.groups["shard"][group]], table.rows_in_shard(group)
        if len(self.text_columns) > 1 or "lineage" not in shard:
            texts = table.read(table.groups[group], self.text_columns).columns
            return np.column_stack(list(map(pc.list_value_length, texts)))
        lengths = np.empty((len(rows), 1), np.int32)
        with open_shard_lineage(table.folder, shard) as lineage:
            for own_rows, own_lengths in lineage.read_columns(rows, [ROW_LENGTH]):
                lengths[own_rows, 0] = own_lengths
        return lengths

    def group_seeds(self, seed: int, epoch: int) -> NDArray[np.uint64]:
        """A random number for each group. It gives the group its turn in the epoch, and seeds the order of its rows."""
        return splitmix64(self._group_hashes, combine_seeds(seed, epoch))

    def excluded_places(self, group_seeds: NDArray[np.uint64] | None) -> Ranges:
        """The places of the excluded rows in one epoch."""
        places: list[Ints] = [np.empty(0, np.int64)]
        for group, excluded in self.excluded.items():
            start, end = self.table.borders[group : group + 2].tolist()
            if group_seeds is None or not len(excluded.rows):
                places.append(start + excluded.rows)
            else:
                ranks = stratified_permutation(end - start, int(group_seeds[group]))
                places.append(start + np.flatnonzero(np.isin(ranks, excluded.length_ranks)))
        return Ranges.of(joined := np.concatenate(places), joined + 1)

    def encode_places(self, places: Ranges) -> GivenPlaces:
        """Spell places as a state has them, so that they outlast changes to other shards."""
        borders = self.table.shard_borders
        starts, ends, is_given = cut_at(borders, places)
        shards = np.searchsorted(borders, starts[is_given], "right") - 1
        pairs = (np.column_stack([starts[is_given], ends[is_given]]) - borders[shards, None]).ravel().tolist()
        numbers, firsts = np.unique(shards, return_index=True)
        spans = zip(numbers.tolist(), firsts.tolist(), [*firsts.tolist(), len(shards)][1:], strict=True)
        return {self.shard_keys[number]: pairs[2 * first : 2 * end] for number, first, end in spans}

    def decode_places(self, given: GivenPlaces) -> Ranges:
        """The reverse of `encode_places`. Shards that are gone are left out."""
        borders: list[Ints] = [np.empty(0, np.int64)]
        for number, key in enumerate(self.shard_keys):
            if own := given.get(key):
                if own[-1] > self.table.shards[number]["rows"]:
                    raise InputError(f"The state is damaged at {key}.", "Pass what state_dict() returned.")
                borders.append(self.table.shard_borders[number] + np.array(own))
        return Ranges.of(*np.concatenate(borders).reshape(-1, 2).T)


class EpochOrder:
    """The order of the rows that are left in one epoch."""

    def __init__(self, dataset: SampledDataset, group_seeds: NDArray[np.uint64] | None, given: Ranges, lanes: int):
        self._group_seeds = group_seeds
        self._dataset, self._given, self._lanes = dataset, given, lanes
        starts, ends, is_gone = cut_at(dataset.table.borders, given.union(dataset.excluded_places(group_seeds)))
        groups = np.searchsorted(dataset.table.borders, starts, "right") - 1
        left = np.flatnonzero(~is_gone)
        if group_seeds is not None:
            left = left[np.argsort(group_seeds[groups[left]], kind="stable")]
        # The slices of row groups that are left, back to back. The lanes are equal ranges of that.
        self._groups, self._starts = groups[left], starts[left]
        self._offsets = lengths_to_offsets(ends[left] - starts[left])
        self.rows = int(self._offsets[-1])
        self._lane_offsets = lengths_to_offsets(self._rows_by_lane(self.rows))

    def _rows_by_lane(self, cursor: int) -> Ints:
        return (cursor + self._lanes - 1 - np.arange(self._lanes)) // self._lanes

    def seed_of(self, group: int) -> int | None:
        """The seed of the order of a group's rows, or None if they are not shuffled."""
        return None if self._group_seeds is None else int(self._group_seeds[group])

    def find(self, cursors: Ints) -> tuple[Ints, Ints]:
        """The row group and the place of the row at each cursor."""
        turns, lanes = np.divmod(cursors, self._lanes)
        offsets = self._lane_offsets[lanes] + turns
        slices = np.searchsorted(self._offsets, offsets, "right") - 1
        return self._groups[slices], self._starts[slices] + offsets - self._offsets[slices]

    def given_at(self, cursor: int) -> Ranges:
        """All the places that have been given in this epoch, once the cursor has come so far."""
        firsts = self._lane_offsets[:-1]
        starts, ends, is_given = cut_at(self._offsets, Ranges.of(firsts, firsts + self._rows_by_lane(cursor)))
        slices = np.searchsorted(self._offsets, starts[is_given], "right") - 1
        shift = self._starts[slices] - self._offsets[slices]
        return self._given.union(Ranges(starts[is_given] + shift, ends[is_given] + shift))

    @cached_property
    def token_curve(self) -> tuple[Floats, Floats]:
        """Some cursors, and the tokens before each. A row counts as the mean of its group, and lanes move together."""
        before = np.append(0, np.cumsum(np.diff(self._offsets) * self._dataset.row_tokens[self._groups]))
        parts = np.linspace(0, 1, len(self._dataset.table.groups) + 1)
        tokens = np.zeros(len(parts))
        for first, rows in zip(self._lane_offsets, np.diff(self._lane_offsets), strict=False):
            own = np.interp(first + parts * rows, self._offsets, before)
            tokens += own - own[0]
        return parts * self.rows, tokens


class DatasetOrder:
    """The endless order of a dataset's rows, from some progress on. Its epochs and cursors count from there."""

    def __init__(self, dataset: SampledDataset, progress: DatasetProgress, lanes: int, seed: int | None) -> None:
        self.dataset, self.lanes = dataset, lanes
        self._progress, self._seed = progress, seed
        self._given = [dataset.decode_places(given) for given in progress.given or [{}]]
        kept = KEPT_EPOCHS_BYTES // (EPOCH_BYTES + GROUP_BYTES * len(dataset.table.groups))
        self.epoch = lru_cache(max(kept, 3))(self._plan_epoch)
        # The epochs that have begun have sizes of their own, and all later ones are whole.
        self._begun_rows = lengths_to_offsets([self.epoch(number).rows for number in range(len(self._given))])

    def _plan_epoch(self, number: int) -> EpochOrder:
        seeds = None if self._seed is None else self.dataset.group_seeds(self._seed, self._progress.epoch + number)
        given = self._given[number] if number < len(self._given) else Ranges()
        return EpochOrder(self.dataset, seeds, given, self.lanes)

    def locate(self, cursors: Ints) -> tuple[Ints, Ints]:
        """The epoch of each cursor, and the cursor within that."""
        begun = np.searchsorted(self._begun_rows, cursors, "right") - 1
        rest = cursors - self._begun_rows[begun]
        whole = rest // max(self.dataset.rows, 1) * (begun == len(self._given))
        return begun + whole, rest - whole * self.dataset.rows

    def by_epoch(self, cursors: Ints) -> Iterator[tuple[int, slice, Ints]]:
        """For rising cursors: each epoch that they touch, which of them are in it, and their cursors within it."""
        epochs, within = self.locate(cursors)
        ends = np.flatnonzero(np.diff(epochs, append=-1)) + 1
        for start, end in zip([0, *ends], ends, strict=False):
            yield int(epochs[start]), slice(start, end), within[start:end]

    @cached_property
    def _begun_tokens(self) -> Floats:
        return np.cumsum([0, *(self.epoch(number).token_curve[1][-1] for number in range(len(self._given)))])

    def _tokens_before_epoch(self, number: int) -> float:
        begun = min(number, len(self._given))
        return float(self._begun_tokens[begun]) + (number - begun) * self.dataset.tokens

    def tokens_before(self, cursors: Ints, part: float = 0) -> Floats:
        """The planned tokens before each of some rising cursors, with a part of those of its own row."""
        if self.dataset.rows <= FEW_ROWS:
            return (cursors + part) * (self.dataset.tokens / self.dataset.rows)
        tokens = np.empty(len(cursors))
        for number, chosen, within in self.by_epoch(cursors):
            curve = self.epoch(number).token_curve
            tokens[chosen] = self._tokens_before_epoch(number) + np.interp(within + part, *curve)
        return tokens

    def cursor_near(self, tokens: float) -> int:
        """The cursor before which about this many tokens come. Rounding can put it a row off."""
        dataset, tokens = self.dataset, max(tokens, 0)
        if dataset.rows <= FEW_ROWS:
            return int(tokens / dataset.tokens * dataset.rows)
        begun = int(np.searchsorted(self._begun_tokens, tokens, "right")) - 1
        whole = int((tokens - self._begun_tokens[begun]) // dataset.tokens) if begun == len(self._given) else 0
        cursors, before = self.epoch(begun + whole).token_curve
        within = np.interp(tokens - self._tokens_before_epoch(begun + whole), before, cursors)
        return int(self._begun_rows[begun]) + whole * dataset.rows + int(within)

    def progress_at(self, cursor: int, debt: float, extra_cursors: Sequence[int] | Ints = ()) -> DatasetProgress:
        """The progress once the rows before a cursor have been given, and those at some sorted `extra_cursors`."""
        # An epoch whose last row has just been given is not over, so new shards could still join it.
        [last], [within] = self.locate(np.array([cursor - 1])) if cursor else ([0], [-1])
        given = [self.epoch(int(last)).given_at(int(within) + 1), *self._given[last + 1 :]]
        scattered = {
            number - int(last): self.epoch(number).find(own)[1]
            for number, _, own in self.by_epoch(np.asarray(extra_cursors, np.int64))
        }
        later = (scattered.get(number, Ranges().starts) for number in range(max(scattered, default=0) + 1))
        pairs = zip_longest(given, (Ranges.of(places, places + 1) for places in later), fillvalue=Ranges())
        return DatasetProgress(
            identity=self.dataset.table.identity,
            epoch=self._progress.epoch + int(last),
            given=[self.dataset.encode_places(before.union(more)) for before, more in pairs],
            rows_given=self._progress.rows_given + cursor + len(extra_cursors),
            debt=debt,
        )
