"""What `load` and `stream` return."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from tokenmill.feed.blocks import Batch, BatchSlice
from tokenmill.feed.collate import Collate
from tokenmill.feed.epoch_state import EpochState, LoaderPosition, LoaderWorker
from tokenmill.feed.settings import FeedSettings
from tokenmill.flows.output.migrations import fill_unrecorded_settings
from tokenmill.tasks.common.errors import InputError, TokenmillError
from tokenmill.tasks.config.settings import comparable_value

if TYPE_CHECKING:
    from torch.utils.data import IterableDataset

STATE_VERSION = 1

log = logging.getLogger("tokenmill")


class Loader(ABC):
    """An iterable of batches, as dicts of NumPy arrays. Each pass over it is the next epoch."""

    _has_cursors = False
    _collate: Collate

    def __init__(self, settings: FeedSettings, identity: Mapping[str, Any], extra_words: int = 0) -> None:
        """`identity` holds all that decides the batches. A state must match it."""
        self._settings, self._identity, self._epoch_state = settings, dict(identity), EpochState(extra_words)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _batches_for(self, start: LoaderPosition, worker: LoaderWorker) -> Iterator[tuple[Batch, tuple[int, ...]]]:
        """Yield this worker's batches, each with the cursor after it."""

    def _collate_slice(self, batch: BatchSlice) -> tuple[Batch, tuple[int, ...]]:
        return self._collate(batch.rows() if batch.parts else None), ()

    def __iter__(self) -> Iterator[Batch]:
        yield from self._iterate_pass(LoaderWorker())

    def _iterate_pass(self, worker: LoaderWorker) -> Iterator[Batch]:
        number, start = self._epoch_state.begin_pass(worker)

        def batches() -> Iterator[Batch]:
            for batch, cursor in self._batches_for(start, worker):
                self._epoch_state.record_batch_given(number, worker, cursor)
                yield batch
            if not worker.num_workers:
                self._epoch_state.finish_pass(number)

        return batches()

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError("A loader is iterated, not indexed. For a DataLoader, pass loader.torch().")

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A state that has been loaded for that epoch stays.

        Example:
            >>> loader = tokenmill.load("out", batch_size=8, shuffle=True)
            >>> loader.set_epoch(3)
            >>> loader.state_dict()["epoch"]
            3
        """
        start = self._epoch_state.next_pass_start()
        self._epoch_state.set_next_pass_start(start if start.epoch == epoch else LoaderPosition(epoch))

    def state_dict(self, taken: int | None = None) -> dict[str, Any]:
        """The place after the last batch, as plain data.

        Under a DataLoader with workers, pass `taken`: how many batches the loop has taken in this pass.

        Example:
            >>> loader = tokenmill.load("out", batch_size=8, shuffle=True)
            >>> batch = next(iter(loader))
            >>> state = loader.state_dict()
            >>> state["epoch"], state["batches"]
            (0, 1)
        """
        if self._has_cursors and self._epoch_state.was_resumed_by_workers:
            raise InputError("torchdata has resumed this pass, and only it knows the place.", "Save its state_dict().")
        position = self._epoch_state.position(taken)
        if position.batches and len(position.cursors) > 1 and self._settings.batch_size is None:
            raise InputError("Single rows from several workers have no one place.", "Give the loader a batch_size.")
        return self._state_at(position)

    def _state_at(self, position: LoaderPosition) -> dict[str, Any]:
        epoch, batches, cursors, first_shard = position
        slots = (
            {"cursors": list(map(list, cursors)), "first_lane": first_shard} if self._has_cursors and batches else {}
        )
        return {"version": STATE_VERSION, "epoch": epoch, "batches": batches, **slots, **self._identity}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a place that `state_dict` returned. Later passes are whole epochs.

        The loader goes back to the version of a dataset that the state was saved on, if that has been kept.

        Example:
            >>> loader = tokenmill.load("out", batch_size=8, shuffle=True)
            >>> batch = next(iter(loader))
            >>> resumed = tokenmill.load("out", batch_size=8, shuffle=True)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> len(list(resumed)) == len(loader) - 1
            True
        """
        self._resume(state, LoaderWorker())

    def _resume(self, state: Mapping[str, Any], worker: LoaderWorker) -> None:
        check_state(state, {})
        position = self._restore(state, worker)
        (self._epoch_state.resume_worker if worker.num_workers else self._epoch_state.set_next_pass_start)(position)

    def _restore(self, state: Mapping[str, Any], worker: LoaderWorker) -> LoaderPosition:
        """Check that a state fits this loader, restore its other fields, and return its position."""
        check_state(state, self._identity)
        cursors = tuple(map(tuple, state.get("cursors", ())))
        return LoaderPosition(state["epoch"], state["batches"], cursors, state.get("first_lane", 0))

    def torch(self) -> "IterableDataset[Batch]":
        """The same batches as tensors, for `DataLoader(..., batch_size=None)`. The two share their place.

        Example:
            >>> from torch.utils.data import DataLoader  # doctest: +SKIP
            >>> loader = tokenmill.load("out", batch_size=8)  # doctest: +SKIP
            >>> batches = DataLoader(loader.torch(), batch_size=None, num_workers=2)  # doctest: +SKIP
            >>> next(iter(batches))["input_ids"].dtype  # doctest: +SKIP
            torch.int64
        """
        try:
            from tokenmill.feed.tensors import TorchLoader
        except ImportError:
            raise TokenmillError("torch() needs PyTorch.", "Run: pip install torch") from None
        return TorchLoader(self)


def check_state(state: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    """Raise InputError unless the state was saved by a loader with this identity."""
    if not isinstance(state, Mapping) or state.get("version") != STATE_VERSION:
        raise InputError("That is no state of a loader of this release.", "Pass what state_dict() returned.")
    saved = fill_unrecorded_settings(state, identity)
    changed = (name for name, value in identity.items() if comparable_value(saved[name]) != comparable_value(value))
    if changes := "".join(f"\n  {name}: was {saved[name]}, now {identity[name]}" for name in changed):
        remedy = "Resume as it was saved, or start an epoch with set_epoch()."
        if "world_size: was" in changes:
            remedy += " A state from load(global_batch_size=...) resumes on any number of ranks."
        if "\n  dataset" in changes:
            remedy += " If the dataset has kept the state's version, load it with no version=."
        raise InputError(f"The state was saved with other settings or data:{changes}\n{remedy}")
