"""Batches from several datasets, by shares of their tokens.

The batches are one endless sequence of steps, and each pass takes the next `steps` of them. Which rows a step holds
follows from its number, the shares, and the step and the cursors at which the shares last changed.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenmill.feed.blocks import Batch
from tokenmill.feed.collate import build_collate
from tokenmill.feed.elastic import MOST_LANES_IF_LARGE, RankReader, choose_lane_count
from tokenmill.feed.epoch_state import LoaderPosition, LoaderWorker
from tokenmill.feed.loader import Loader, check_state, log
from tokenmill.feed.settings import ColumnSettings, FeedSettings
from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.dataset.row_groups import find_identical_version
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.mix.lane import Lane, TokenClock
from tokenmill.tasks.mix.mixture import DATASET, Mixture, repeat_warnings, token_shares
from tokenmill.tasks.mix.stream import split_into_streams
from tokenmill.tasks.shape.columns import ColumnRole

SAVED_CHANGE_KEYS = ("deal", "step", "cursors")  # what a saved state calls the fields of a ShareChange


class ShareChange(NamedTuple):
    """The step and the cursors at which the present shares took effect."""

    shuffle_epoch: int  # seeds the order of the rows. Only a loader without `steps` has a new one for each pass.
    step: int
    cursors: list[list[int]]  # by lane and dataset


class MixtureLoader(Loader):
    """The loader that `tokenmill.load` returns for several datasets."""

    def __init__(
        self,
        folders: Mapping[str, Folder],
        share: Mapping[str, float],
        settings: FeedSettings,
        columns: ColumnSettings,
        pinned: Sequence[str] = (),
    ) -> None:
        identity = {"datasets": None, "global_batch_size": settings.global_batch_size, "seed": settings.seed}
        super().__init__(settings, identity, extra_words=2 + MOST_LANES_IF_LARGE * len(folders))
        self._asked_shares = share
        self._pinned = pinned  # the datasets whose version the user named
        self._columns = columns.model_copy(update={"keep": (*columns.keep, DATASET.name)})
        self._open(folders)
        for warning in self._warnings() if settings.rank == 0 else ():
            log.warning(warning)

    def __len__(self) -> int:
        if self._settings.steps is None:
            raise TypeError("A mixture has a length only with steps=N.")
        return self._settings.steps

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        length = plural(self._settings.steps, "step") + " a pass" if self._settings.steps else "endless"
        return f"<tokenmill loader of {quote_names(self.shares)}: {length}>"

    def epochs(self, taken: int | None = None) -> dict[str, float]:
        """How many times all the ranks together have gone through each dataset. `taken` is as for `state_dict`.

        Example:
            >>> loader = tokenmill.load({"web": "out", "code": "out"}, batch_size=8, steps=10)
            >>> loader.epochs()
            {'code': 0.0, 'web': 0.0}
        """
        shuffle_epoch, step = self._global_step(self._epoch_state.position(taken))
        rows = np.sum(
            self._cursors_at(step, self._last_share_change(shuffle_epoch, step), self.shares), axis=0
        ).tolist()
        sources = self._mixture.sources.items()
        return {name: given / source.table.total("rows") for (name, source), given in zip(sources, rows, strict=True)}

    def _open(self, folders: Mapping[str, Folder]) -> None:
        self._mixture = mixture = Mixture.open(folders)
        self.shares = token_shares(self._asked_shares, mixture.tokens, "share")  #: of the tokens, by dataset
        self._identity["datasets"] = mixture.identities
        self._collate = build_collate(
            mixture.stored, mixture.first.manifest, self._columns, self._settings, "The mixture"
        )
        groups = sum(len(source.table.groups) for source in mixture.sources.values())
        self._lane_count = choose_lane_count(self._settings.global_batch_size, groups)

    def _warnings(self) -> Iterator[str]:
        mixture, settings = self._mixture, self._settings
        yield from mixture.dropped_column_warnings(
            [role for role in ColumnRole if role not in (ColumnRole.RECORD, ColumnRole.MASK)]
        )
        rows = {name: source.table.total("rows") for name, source in mixture.sources.items()}
        rows_per_token = sum(share * rows[name] / mixture.tokens[name] for name, share in self.shares.items())
        tokens = (settings.steps or 0) * settings.global_batch_size / rows_per_token
        yield from repeat_warnings(self.shares, mixture.tokens, tokens)

    def _batches_for(self, start: LoaderPosition, worker: LoaderWorker) -> Iterator[tuple[Batch, tuple[int, ...]]]:
        shuffle_epoch, step = self._global_step(start)
        change, steps = self._last_share_change(shuffle_epoch, step), self._settings.steps
        first = step - change.step
        part = RankReader(self._build_lanes(change, self.shares), self._settings, self._collate.schema)
        yield from map(self._collate_slice, part.batch_slices(first, steps and first + steps - start.batches, worker))

    def _build_lanes(self, change: ShareChange, shares: Mapping[str, float]) -> list[Lane]:
        sources, count = self._mixture.sources, self._lane_count
        streams = [
            split_into_streams(sources[name], count, (self._settings.seed, name, change.shuffle_epoch))
            for name in sources
        ]
        in_order = [shares[name] for name in sources]
        clocks = list(map(TokenClock, streams))
        by_lane = enumerate(zip(*streams, strict=True))
        return [Lane(own, in_order, change.cursors[lane], lane / count, clocks) for lane, own in by_lane]

    def _cursors_at(self, step: int, change: ShareChange, shares: Mapping[str, float]) -> list[list[int]]:
        rows = (step - change.step) * self._settings.global_batch_size // self._lane_count
        return [lane.position_after(rows).cursors for lane in self._build_lanes(change, shares)]

    def _global_step(self, position: LoaderPosition) -> tuple[int, int]:
        """The shuffle epoch, and the step in the endless sequence, of a position in a pass."""
        if (steps := self._settings.steps) is None:
            return position.epoch, position.batches
        return int(self._epoch_state.extra_state[0]), position.epoch * steps + position.batches

    def _last_share_change(self, shuffle_epoch: int, step: int) -> ShareChange:
        """Read the last change of shares from shared memory, where a DataLoader's workers see it too."""
        changed_epoch, changed_step, *cursors = self._epoch_state.extra_state.tolist()
        by_lane = np.reshape(cursors, (-1, len(self.shares)))[: self._lane_count]
        if shuffle_epoch == changed_epoch and step >= changed_step:
            return ShareChange(shuffle_epoch, changed_step, by_lane.tolist())
        return ShareChange(shuffle_epoch, 0, np.zeros_like(by_lane).tolist())

    def _state_at(self, position: LoaderPosition) -> dict[str, Any]:
        change = self._last_share_change(*self._global_step(position))
        saved = dict(zip(SAVED_CHANGE_KEYS, change, strict=True))
        own = {"steps": self._settings.steps, "share": dict(self.shares), "origin": saved}
        return super()._state_at(position) | own

    def _restore(self, state: Mapping[str, Any], worker: LoaderWorker) -> LoaderPosition:
        if not worker.num_workers:  # a worker's change of version would not reach the other copies of the loader
            self._open_saved_versions(state)
        position, steps = super()._restore(state, worker), self._settings.steps
        if worker.num_workers and (state["share"], state["steps"]) != (self.shares, steps):
            raise InputError(
                "The shares or the steps differ from those of the state, and a worker cannot change them by itself.",
                "To change them, save loader.state_dict(taken=N), and pass that to loader.load_state_dict.",
            )
        change = ShareChange(*(state["origin"][key] for key in SAVED_CHANGE_KEYS))
        step = position.epoch * (state["steps"] or 0) + position.batches
        if state["share"] != self.shares:
            change = ShareChange(change.shuffle_epoch, step, self._cursors_at(step, change, state["share"]))
        values = [change.shuffle_epoch, change.step, *np.ravel(change.cursors)]
        self._epoch_state.extra_state[: len(values)] = values
        if state["steps"] == steps:
            return position
        return LoaderPosition(*divmod(step, steps)) if steps else LoaderPosition(change.shuffle_epoch, step)

    def _open_saved_versions(self, state: Mapping[str, Any]) -> None:
        """Go back to the versions that a state was saved on, if they have been kept and no other is pinned."""
        saved, sources = state.get("datasets"), self._mixture.sources
        if not isinstance(saved, Mapping) or saved.keys() != sources.keys() or saved == self._identity["datasets"]:
            return
        if any(saved[name] != self._identity["datasets"][name] for name in self._pinned):
            return
        found = {name: find_identical_version(sources[name].table.folder, saved[name]) for name in sources}
        if len(folders := {name: folder for name, folder in found.items() if folder}) == len(found):
            check_state(state, self._identity | {"datasets": saved})
            self._open(folders)
