"""The loader of `tokenmill.load`: it reads and pads what the sampler plans, and saves and restores the progress."""

import copy
import sys
import zlib
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tokenmill.feed import migrations, resume
from tokenmill.feed.blocks import Batch, prefetch_one
from tokenmill.feed.collate import Collate, build_collate
from tokenmill.feed.epoch_state import LoaderPosition, LoaderWorker
from tokenmill.feed.exclude import RecordIds, find_excluded
from tokenmill.feed.loader import Loader, check_count, log
from tokenmill.feed.order import SampledDataset, order_in_group
from tokenmill.feed.reader import PickReader
from tokenmill.feed.sampler import Picks, Sampler, group_picks
from tokenmill.feed.settings import ColumnSettings, LoadSettings
from tokenmill.feed.shares import ONE_DATASET, ShareSchedule
from tokenmill.feed.state import UNNAMED, Data, LoaderState, Progress
from tokenmill.feed.timeline import Timeline
from tokenmill.feed.token_batches import check_rows_fit
from tokenmill.tasks.common.arrays import Ints
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import MiB, plural
from tokenmill.tasks.dataset.history import read_history
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.dataset.trace import TracedRecord, trace_rows
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.mix.mixture import SourceDataset

# Of memory that a DataLoader's workers share, in which a loaded state's origin reaches those that run already.
SHARED_BYTES, SHARED_GROUP_BYTES = 1 * MiB, 16


class DatasetLoader(Loader):
    """The loader that `tokenmill.load` returns. Its length is the number of batches in an epoch, on each rank."""

    _settings: LoadSettings

    def __init__(
        self,
        folders: Mapping[str, Folder],
        settings: LoadSettings,
        columns: ColumnSettings,
        excluded: RecordIds,
        pinned: Collection[str],  # the datasets whose version the user named
    ) -> None:
        self._settings, self._columns, self._excluded, self._pinned = settings, columns, excluded, pinned
        self._set_datasets(self._open(folders))
        groups = sum(len(dataset.table.groups) for dataset in self._datasets.values())
        super().__init__(settings, SHARED_BYTES + SHARED_GROUP_BYTES * groups)
        self._origin: Progress | None = None  # that of the start, until a state is loaded
        self._origin_checksum = 0
        self._old_state: Mapping[str, Any] | None = None  # that torchdata has given to this worker
        self._trainers_copy: DatasetLoader | None = None  # whose steps are those of the training run
        for warning in self._warnings() if settings.rank == 0 else ():
            log.warning(warning)

    def __len__(self) -> int:
        return self._timeline().steps_in_whole_epoch(self._epoch_state.reached().epoch)

    def __repr__(self) -> str:
        size = f"{self._settings.batch_tokens:,} tokens a batch" if self._settings.batch_tokens else None
        place = output_root(self._datasets[UNNAMED].table.folder)
        return f"<tokenmill loader of {place}: {size or plural(len(self), 'step') + ' an epoch'}>"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_known_timeline": None, "_trainers_copy": None}

    @property
    def version(self) -> int:
        """The version of the dataset, which this loader stays on."""
        return self._versions[UNNAMED]

    @property
    def rows_left_over(self) -> int:
        """The rows that each epoch leaves out under `drop_last`, over all ranks, since they do not fill a step."""
        if self._settings.batch_tokens or self._settings.is_mixture:
            return 0
        return self._settings.count_left_over(self._datasets[UNNAMED].rows)

    def batch_at(self, step: int) -> Batch:
        """This rank's batch of a step, with no iterating. Steps count from 0, and go on through the epochs.

        Example:
            >>> loader = tokenmill.load("out", batch_size=2, shuffle=True)
            >>> bool((loader.batch_at(0)["input_ids"] == next(iter(loader))["input_ids"]).all())
            True
        """
        sampler, picks = self._plan_step(step, self._settings.own_parts)
        return self._collate(PickReader(sampler.orders, self._collate.schema, sampler.open_lanes).read(picks))

    def trace(self, step: int) -> list[TracedRecord]:
        """The records of a step, on all ranks and in the order of their batches: `id`, `dataset`, `row` and `source`.

        Example:
            >>> sorted(tokenmill.load("out", batch_size=2).trace(0)[0])
            ['dataset', 'id', 'row', 'source']
        """
        if self._trainers_copy is not None:
            return self._trainers_copy.trace(step)
        sampler, picks = self._plan_step(step, range(self._settings.parts))
        rows, found = _find_rows(sampler, picks), defaultdict[tuple[int, int], list[TracedRecord]](list)
        for number, (name, dataset) in enumerate(self._datasets.items()):
            for record in trace_rows(dataset.table, np.unique(rows[picks["dataset"] == number]), name):
                found[number, record["row"]].append(record)
        records = [one for key in zip(picks["dataset"].tolist(), rows.tolist(), strict=True) for one in found[key]]
        is_cut = np.isin(np.array([int(record["id"], 16) for record in records], np.uint64), self._excluded)
        return [record for record, is_excluded in zip(records, is_cut, strict=True) if not is_excluded]

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, as `Loader.set_epoch` does."""
        super().set_epoch(epoch)
        timeline, start = self._timeline(), self._epoch_state.next_pass_start()
        is_earlier = start.epoch < timeline.origin.epoch and not self._settings.steps
        if is_earlier or timeline.sampler_at(start.epoch, start.batches)[1] < 0:
            self._set_origin(None)

    # Opening the data

    def _open(self, folders: Mapping[str, Folder]) -> dict[str, SampledDataset]:
        datasets, is_found = {}, np.zeros(len(self._excluded), np.bool_)
        for name, source in self._open_sources(folders).items():
            excluded, is_here = find_excluded(source.table, self._excluded)
            datasets[name], is_found = SampledDataset(**vars(source), excluded=excluded), is_found | is_here
            if self._settings.batch_tokens:
                check_rows_fit(datasets[name], self._settings.batch_tokens)
        if len(missing := self._excluded[~is_found]) and self._settings.rank == 0:
            log.warning(f"No record has {len(missing):,} of the ids in exclude=, such as {missing[0]:016x}.")
        return datasets

    def _open_sources(self, folders: Mapping[str, Folder]) -> Mapping[str, SourceDataset]:
        return {UNNAMED: SourceDataset.open(folders[UNNAMED])}

    def _describe_rows(self, datasets: Mapping[str, SampledDataset]) -> tuple[StoredDataset, str]:
        """The columns of the batches, and what a message calls their dataset."""
        return datasets[UNNAMED].stored, str(datasets[UNNAMED].stored.folder)

    def _parse_schedule(self, datasets: Mapping[str, SampledDataset]) -> ShareSchedule:
        return ONE_DATASET

    def _set_datasets(self, datasets: dict[str, SampledDataset]) -> None:
        """Go over to these datasets. If they do not suit the settings, nothing changes."""
        (stored, place), schedule = self._describe_rows(datasets), self._parse_schedule(datasets)
        manifest = next(iter(datasets.values())).manifest
        self._collate: Collate = build_collate(stored, manifest, self._columns, self._settings, place)
        self._datasets, self._stored, self._schedule = datasets, stored, schedule
        self._versions = {name: read_history(dataset.table.folder).version for name, dataset in datasets.items()}
        identities = {name: dataset.table.identity for name, dataset in datasets.items()}
        excluded = [
            [(group, lost.rows.tobytes(), lost.cut_tokens) for group, lost in one.excluded.items()]
            for one in datasets.values()
        ]
        facts = identities, excluded, schedule.keys, schedule.starts, schedule.shares, self._settings.plan_key
        self._plan = stable_hash(*facts)[:16]
        self._known_timeline: Timeline | None = None

    def _warnings(self) -> Iterator[str]:
        if self.rows_left_over:
            yield (
                f"Each epoch leaves out {self.rows_left_over:,} of {self._datasets[UNNAMED].rows:,} rows, which do not "
                "fill a step. Pass drop_last=False to get them all."
            )

    def _copy_with(self, settings: LoadSettings, columns: ColumnSettings) -> Self:
        """For a Trainer: a loader of the same data with other settings, at its start."""
        other = copy.copy(self)
        other._settings, other._columns, other._epoch_state = settings, columns, self._epoch_state.fresh_copy()
        other._origin, other._origin_checksum, other._states_loaded, other._trainers_copy = None, 0, 0, None
        other._set_datasets(self._datasets)
        return other

    def _follow_trainer(self, state: LoaderState) -> None:
        """If a Trainer saved the state while it divided this very loader, let `trace` give that run's steps."""
        if state.trainer and not self._settings.is_for_trainer:
            with suppress(InputError):  # this loader's batches cannot be divided in that way
                other = self._copy_with(self._settings.for_trainer(0, *state.trainer), self._columns)
                if other._plan == state.plan:
                    other.load_state_dict(state.model_dump())
                    self._trainers_copy = other

    # Giving batches

    def _timeline(self) -> Timeline:
        """The run from its origin on. That lies in shared memory too, since another process may have loaded a state."""
        if (checksum := self._epoch_state.origin_checksum) != self._origin_checksum:
            plan, _, saved = zlib.decompress(self._epoch_state.read_origin()).partition(b" ")
            if plan.decode() != self._plan:
                raise InputError("These workers have other data than the loaded state.", "Make the DataLoader anew.")
            self._origin, self._origin_checksum, self._known_timeline = (
                Progress.model_validate_json(saved),
                checksum,
                None,
            )
        if self._known_timeline is None:
            self._known_timeline = Timeline(self._datasets, self._schedule, self._settings, self._origin)
        return self._known_timeline

    def _set_origin(self, origin: Progress | None) -> Timeline:
        self._known_timeline = timeline = Timeline(self._datasets, self._schedule, self._settings, origin)
        self._epoch_state.share_origin(zlib.compress(f"{self._plan} {timeline.origin.model_dump_json()}".encode()))
        self._origin, self._origin_checksum = timeline.origin, self._epoch_state.origin_checksum
        return timeline

    def _plan_step(self, step: int, parts: range) -> tuple[Sampler, Picks]:
        timeline = self._timeline()
        sampler, number = timeline.sampler_at(
            *timeline.position_of(check_count("step", step), self._epoch_state.reached().epoch)
        )
        return sampler, np.concatenate([planned.picks for planned in sampler.plan(range(number, number + 1), parts)])

    def _batches_for(self, start: LoaderPosition, worker: LoaderWorker) -> Iterator[tuple[Batch, tuple[int, ...]]]:
        self._trainers_copy = None
        return ((self._collate(rows), ()) for rows in self._rows_for(start, worker))

    def _rows_for(self, start: LoaderPosition, worker: LoaderWorker) -> Iterator[pa.RecordBatch | None]:
        """Yield the rows of a worker's batches, or None for an empty one. Each reads all its rank's row groups."""
        if self._old_state:
            self._upgrade_workers_state(self._old_state)
        sampler, first = self._timeline().sampler_at(start.epoch, start.batches)
        end = first + self._settings.steps - start.batches if self._settings.steps else sys.maxsize
        for rows, borders in prefetch_one(self._read(sampler, range(first + worker.number, end, worker.shard_count))):
            yield from (rows[low:high] if high > low else None for low, high in pairwise(borders.tolist()))

    def _read(self, sampler: Sampler, steps: range) -> Generator[tuple[pa.RecordBatch, Ints], None, None]:
        reader = PickReader(sampler.orders, self._collate.schema, sampler.open_lanes)
        for picks, borders in sampler.plan(steps, self._settings.own_parts):
            yield reader.read(picks), borders

    # Saving and restoring

    def _state_at(self, position: LoaderPosition, worker: LoaderWorker) -> dict[str, Any]:
        if self._old_state:
            return dict(self._old_state)
        timeline, settings = self._timeline(), self._settings
        sampler, number = timeline.sampler_at(position.epoch, position.batches)
        # A worker knows only its own turns. The origin has the datasets that have left a mixture.
        origin = sampler.origin if settings.is_mixture else timeline.origin
        progress = {} if worker.num_workers else origin.datasets | sampler.progress_after(number)
        return LoaderState(
            step=timeline.step_at(position.epoch, position.batches),
            epoch=position.epoch,
            batches=position.batches,
            datasets=progress,
            seed=settings.seed,
            shuffle=settings.shuffle,
            tokenizer=resume.tokenizer_digest(self._datasets),
            is_mixture=settings.is_mixture,
            steps=settings.steps,
            trainer=[settings.world_size, settings.micro_batches] if settings.is_for_trainer else None,
            plan=self._plan,
            origin=origin,
            pool=sampler.pool_at(max(number, 0)),
        ).model_dump()

    def _restore(self, saved: Mapping[str, Any], worker: LoaderWorker, data: Data) -> LoaderPosition:
        is_old = saved["version"] == 1
        if is_old and worker.num_workers:
            resume.find_saved_versions(
                migrations.saved_identities(saved, self._datasets), self._datasets, self._datasets
            )
            self._old_state = saved
            return LoaderPosition(saved["epoch"], saved["batches"])
        state = migrations.upgrade_state(saved, self._datasets) if is_old else LoaderState.parse(saved)
        resume.check_order_is_same(state, self._settings, self._datasets)
        self._trainers_copy = None
        is_whole = bool(state.datasets and not worker.num_workers)  # and not that of one of torchdata's workers
        names = resume.match_names(state.datasets, self._datasets) if is_whole else {}
        self._go_to_versions(state, names, data if is_whole else "saved")
        if state.plan == self._plan and (is_whole or state.steps == self._settings.steps):
            return self._resume_same_plan(state)
        if not is_whole:
            raise InputError(
                "The data or the settings differ from those of the state, and a worker cannot change them by itself.",
                "To change them, save loader.state_dict(taken=N), and pass that to loader.load_state_dict.",
            )
        for warning in resume.rewritten_shard_warnings(state, names, self._datasets):
            if self._settings.rank == 0:
                log.warning(warning)
        self._follow_trainer(state)
        origin = resume.plan_new_origin(state, names, self._datasets, is_mixture=self._settings.is_mixture)
        self._set_origin(origin)
        return resume.position_in_pass(state, self._settings, origin)

    def _go_to_versions(self, state: LoaderState, names: Mapping[str, str], data: Data) -> None:
        if data == "current":
            folders = resume.find_latest_versions(self._datasets, self._pinned)
        else:
            identities = {name: state.datasets[old].identity for name, old in names.items()}
            folders = resume.find_saved_versions(identities, self._datasets, self._pinned)
        if folders:
            datasets = self._open({name: one.table.folder for name, one in self._datasets.items()} | folders)
            resume.check_order_is_same(state, self._settings, datasets)
            self._set_datasets(datasets)

    def _resume_same_plan(self, state: LoaderState) -> LoaderPosition:
        timeline, position = (
            self._set_origin(state.origin),
            resume.position_in_pass(state, self._settings, state.origin),
        )
        timeline.remember_step(state.epoch, state.batches, state.step)
        if state.pool:
            timeline.sampler_at(position.epoch, position.batches)[0].remember_pool(state.pool)
        return position

    def _upgrade_workers_state(self, saved: Mapping[str, Any]) -> None:
        """Each of torchdata's workers has a state of its own, and only all together say what has been given."""
        self._old_state = None
        if not self._epoch_state.origin_checksum:  # or another worker has done this
            self._restore({**saved, "batches": self._epoch_state.batches_before_resuming}, LoaderWorker(), "saved")


def _find_rows(sampler: Sampler, picks: Picks) -> Ints:
    """The number that each planned row has in its dataset."""
    rows = np.empty(len(picks), np.int64)
    for number, epoch, group, own in group_picks(picks):
        dataset, seed = sampler.orders[number].dataset, sampler.orders[number].epoch(epoch).seed_of(group)
        first, lengths = dataset.table.borders[group], dataset.read_row_lengths(group)[:, 0]
        rows[own] = first + order_in_group(lengths, seed)[picks["place"][own] - first]
    return rows
