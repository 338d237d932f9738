"""`tokenmill.load`: batches from a dataset.

An epoch puts the row groups in an order, and each rank takes an equal range of the rows in that order. A rank
reads a window of groups at a time, and shuffles the rows within it. So the place of any batch is arithmetic on the
sizes of the groups, which the manifest has.
"""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.dataset import Dataset, dataset_folder
from tokenmill.feed.blocks import ROW_BYTES, Block, Cut, cuts, one_ahead, permutation
from tokenmill.feed.collate import Batch, Collate, pad_id_of
from tokenmill.feed.loader import Loader, check_state, log
from tokenmill.feed.passes import Position, Worker
from tokenmill.feed.settings import ColumnSettings, FeedSettings, feed_settings
from tokenmill.tasks.arrays import cut_by_weight, offsets_of
from tokenmill.tasks.dataset.history import history_of, version_folders
from tokenmill.tasks.dataset.locate import output_of
from tokenmill.tasks.dataset.manifest import Manifest, listed_shards, read_manifest
from tokenmill.tasks.dataset.receipts import digest_of
from tokenmill.tasks.dataset.shards import ShardEntry
from tokenmill.tasks.dataset.stored import StoredDataset, read_row_group
from tokenmill.tasks.errors import InputError, did_you_mean, listing
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.shape.columns import ATTENTION_MASK, INPUT_IDS, LABELS, LENGTH, Objective, kind_of
from tokenmill.tasks.units import MiB, plural

WINDOW_BYTES = 64 * MiB  # one is in use while the next is read and then joined, so three at the peak


def load(
    dataset: str | os.PathLike[str] | Dataset,
    *,
    batch_size: int | None = 32,
    shuffle: bool = False,
    seed: int = 0,
    rank: int = 0,
    world_size: int = 1,
    drop_last: bool | None = None,
    emit: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    padding_free: bool = False,
    version: int | None = None,
    storage_option: Mapping[str, Any] | None = None,
) -> "DatasetLoader":
    """Padded batches from a dataset, in bounded memory. Each pass is an epoch.

    Args:
        dataset: Its folder, on a disk or behind a URL, or a `Dataset`.
        batch_size: Rows in a batch, on each rank. None gives single rows, for a collator of your own.
        shuffle: Give each epoch an order of its own, which follows from `seed`.
        rank: Which of `world_size` processes this is. All take the same number of steps.
        drop_last: Give only full batches. The default is True with several ranks, and else False.
        emit: "labels" or "length", to make them if the dataset has none.
        keep: Which of the dataset's kept columns to include.
        padding_free: Join each batch into one row, whose documents a model of transformers keeps apart.
        version: An earlier version that `keep_versions` has kept. The default is the latest, or that of a saved state.

    Example:
        >>> loader = tokenmill.load("out", batch_size=8, shuffle=True, emit="labels")
        >>> sorted(next(iter(loader)))
        ['attention_mask', 'input_ids', 'labels']
    """
    settings = feed_settings(
        batch_size=batch_size, shuffle=shuffle, seed=seed, rank=rank, world_size=world_size, drop_last=drop_last
    )
    if drop_last is None:
        settings = settings.model_copy(update={"drop_last": settings.world_size > 1})
    columns = ColumnSettings.pick({"emit": emit, "keep": keep, "padding_free": padding_free}, spell=str)
    folder = dataset_folder(dataset, storage_option or {}, version)
    return DatasetLoader(folder, settings, columns, is_pinned=version is not None)


class DatasetLoader(Loader):
    """The loader that `tokenmill.load` returns. Its length is the number of batches in an epoch, on each rank."""

    def __init__(
        self, folder: Folder, settings: FeedSettings, columns: ColumnSettings, *, is_pinned: bool = False
    ) -> None:
        super().__init__(settings, {"dataset": None, **settings.model_dump(exclude={"rank", "steps"})})
        self._columns = columns
        self._is_pinned = is_pinned  # to the version that the user named
        self._open(folder)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a place that `state_dict` returned, on the version that it was saved on, if that is kept.

        Example:
            >>> loader = tokenmill.load("out", batch_size=8, shuffle=True)
            >>> loader.load_state_dict(tokenmill.load("out", batch_size=8, shuffle=True).state_dict())
            >>> loader.version
            1
        """
        saved = state.get("dataset") if isinstance(state, Mapping) else None
        if saved and saved != self._identity["dataset"] and not self._is_pinned:
            for folder in version_folders(output_of(self._folder)):
                if _identity(read_manifest(folder, any_kind=True), listed_shards(folder)) == saved:
                    check_state(state, self._identity | {"dataset": saved})
                    self._open(folder)
                    break
        super().load_state_dict(state)

    def _open(self, folder: Folder) -> None:
        settings, columns = self._settings, self._columns
        manifest = read_manifest(folder)
        shards = list(listed_shards(folder))
        self.version = history_of(folder).version  #: of the dataset, which this loader stays on
        self._identity["dataset"] = _identity(manifest, shards)
        self._folder, self._names = folder, [shard["name"] for shard in shards]
        self._collate = _collate_of(StoredDataset.of(folder, manifest), manifest, columns, settings)
        groups = (
            (n, number, *group) for n, shard in enumerate(shards) for number, group in enumerate(shard["row_groups"])
        )
        self._groups = np.fromiter(groups, [(name, np.int64) for name in ("shard", "number", "rows", "bytes")])

        rows, step = int(self._groups["rows"].sum()), settings.rows_a_step * settings.world_size
        self._steps = rows // step if settings.drop_last else -(-rows // step)
        self._used = min(self._steps * step, rows)
        self.rows_left_over = rows - self._used  #: in each epoch, over all ranks, under `drop_last`
        if self.rows_left_over and settings.rank == 0:
            log.warning(
                f"Each epoch leaves out {self.rows_left_over:,} of {rows:,} rows, which do not fill a step. "
                "Pass drop_last=False to get them all."
            )

    def __len__(self) -> int:
        return self._steps

    def __repr__(self) -> str:
        return f"<tokenmill loader of {output_of(self._folder)}: {plural(self._steps, 'step')} an epoch>"

    def _lane(self, start: Position, worker: Worker) -> Iterator[tuple[Batch, tuple[int, ...]]]:
        """Every worker reads every window, since that makes the order the same for any number of them."""
        settings, steps = self._settings, range(start.batches, self._steps)
        first, last = (self._used * rank // settings.world_size for rank in (settings.rank, settings.rank + 1))

        def row_at(step: int) -> int:
            """The last batches shrink, if need be, so that each step has a row."""
            return max(min(first + step * settings.rows_a_step, last - (self._steps - step)), min(first + step, last))

        blocks = one_ahead(self._blocks(start.epoch, first, row_at(start.batches), last))
        sizes = (row_at(step + 1) - row_at(step) for step in steps)
        # A loop's variable would keep the last batch's window alive while the next one is read.
        yield from map(self._batch_of, islice(cuts(blocks, sizes), worker.number, None, worker.lanes))

    def _batch_of(self, cut: Cut) -> tuple[Batch, tuple[int, ...]]:
        return self._collate(cut.rows() if cut.parts else None), ()

    def _blocks(self, epoch: int, first: int, resume: int, last: int) -> Generator[Block, None, None]:
        """The epoch's rows from `first` to `last`, less the windows that end before `resume`."""
        shuffle, seed = self._settings.shuffle, self._settings.seed
        groups = self._groups[permutation(len(self._groups), seed, epoch)] if shuffle else self._groups
        bounds = offsets_of(groups["rows"])
        low, high = np.searchsorted(bounds, first, "right") - 1, np.searchsorted(bounds, last)
        groups, bounds = groups[low:high], bounds[low : high + 1]
        for start, end in cut_by_weight(groups["bytes"] + ROW_BYTES * groups["rows"], WINDOW_BYTES if shuffle else 0):
            if resume < min(bounds[end], last):
                parts = (self._read(groups[n], epoch, first - bounds[n], last - bounds[n]) for n in range(start, end))
                rows, at = pa.concat_batches(list(parts)), int(max(bounds[start], first))
                order = permutation(len(rows), seed, epoch, at) if shuffle else np.arange(len(rows))
                yield Block(rows, order, max(resume - at, 0))
                del rows, order

    def _read(self, group: Any, epoch: int, start: int, end: int) -> pa.RecordBatch:
        shard = self._names[group["shard"]]
        rows = read_row_group(self._folder, shard, int(group["number"]), self._collate.schema.names)
        if start <= 0 and len(rows) <= end:
            return rows
        # At a border. Which rows go to which rank, or are left over, changes with the epoch too.
        order = (
            permutation(len(rows), self._settings.seed, epoch, group.tolist())
            if self._settings.shuffle
            else np.arange(len(rows))
        )
        return rows.take(order[max(start, 0) : end])


def _identity(manifest: Manifest, shards: Iterable[ShardEntry]) -> str:
    """What a saved state knows its dataset by. It follows from the content, so a copy is the same dataset."""
    digest = digest_of(shard["sha256"] for shard in shards)
    return f"{plural(manifest['totals']['rows'], 'row')} ({digest[:16]})"


def _collate_of(stored: StoredDataset, manifest: Manifest, columns: ColumnSettings, settings: FeedSettings) -> Collate:
    for name in (name for name in columns.keep if name not in stored.kept):
        remedy = did_you_mean(name, stored.kept) or " Keep it when you tokenize."
        raise InputError(f"{stored.folder} has no kept column {name!r}. It has: {listing(stored.kept)}.{remedy}")
    for kind in {*map(kind_of, columns.emit)} - {ATTENTION_MASK.kind, LABELS.kind, LENGTH.kind}:
        if all(column.kind != kind for column in stored.columns):
            raise InputError(f"{stored.folder} has no {kind}. Emit them when you tokenize.")
    is_one_text = stored.id_columns == [INPUT_IDS.name] and stored.objective in (None, Objective.MASKED)
    if columns.padding_free and (stored.is_padded or not is_one_text or settings.batch_size is None):
        raise InputError(
            "padding_free takes batches of rows for a language model, with one text and no padding. Drop it."
        )
    if (
        "labels" in columns.emit
        and "labels" in stored.schema.names
        and not pa.types.is_list(stored.schema.field("labels").type)
    ):
        raise InputError(f"{stored.folder} has a class or a score as its `labels`. Drop emit='labels'.")
    wanted = tuple(column for column in stored.columns if column.name in columns.keep or column.name not in stored.kept)
    emit = tuple(name for name in columns.emit if all(column.name != name for column in wanted))
    pad_id = pad_id_of(manifest["pad_id"], manifest["eos_id"])
    return Collate(
        wanted,
        emit,
        pad_id,
        is_single=settings.batch_size is None,
        pads_left=stored.pads_left,
        is_flat=columns.padding_free,
    )
