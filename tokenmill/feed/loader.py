"""What `load` and `stream` return."""

import logging
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, get_args

from tokenmill.feed.blocks import Batch
from tokenmill.feed.collate import Collate
from tokenmill.feed.epoch_state import EpochState, LoaderPosition, LoaderWorker, Lookahead
from tokenmill.feed.settings import FeedSettings
from tokenmill.feed.state import STATE_VERSION, Data
from tokenmill.tasks.common.errors import InputError, TokenmillError

if TYPE_CHECKING:
    from torch.utils.data import IterableDataset

log = logging.getLogger("tokenmill")


class Loader(ABC):
    """An iterable of batches, as dicts of NumPy arrays. Each pass over it is the next epoch."""

    _collate: Collate

    def __init__(self, settings: FeedSettings, shared_bytes: int = 0) -> None:
        self._settings, self._epoch_state = settings, EpochState(shared_bytes)
        self._lookahead: Lookahead | None = None  # of the current pass
        self._states_loaded = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lookahead": None}

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _batches_for(self, start: LoaderPosition, worker: LoaderWorker) -> Iterator[tuple[Batch, tuple[int, ...]]]:
        """Yield this worker's batches, each with the cursor after it."""

    @abstractmethod
    def _state_at(self, position: LoaderPosition, worker: LoaderWorker) -> dict[str, Any]:
        """The state of the whole loader at a position, or of one of torchdata's workers."""

    @abstractmethod
    def _restore(self, saved: Mapping[str, Any], worker: LoaderWorker, data: Data) -> LoaderPosition:
        """Check that a state fits this loader, restore its other fields, and return its position."""

    def __iter__(self) -> Iterator[Batch]:
        yield from self._iterate_pass(LoaderWorker())

    def _iterate_pass(self, worker: LoaderWorker, lookahead: Lookahead | None = None) -> Iterator[Batch]:
        number, start = self._epoch_state.begin_pass(worker)
        self._lookahead, states_loaded = lookahead, self._states_loaded

        def batches() -> Iterator[Batch]:
            for batch, cursor in self._batches_for(start, worker):
                self._epoch_state.record_batch_given(number, worker, cursor)
                yield batch
                if self._states_loaded != states_loaded:  # the next pass would give the same rows again
                    return
            if not (worker.num_workers or lookahead):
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
        epoch, start = check_count("epoch", epoch), self._epoch_state.next_pass_start()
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
        return self._state_at(self._position(taken), LoaderWorker())

    def _position(self, taken: int | None) -> LoaderPosition:
        """The place after the batches that the loop has taken."""
        if taken is None and (ahead := self._lookahead):
            if ahead.has_ended():
                return self._epoch_state.next_pass_start()
            taken = max(self._epoch_state.batches_given - 1, 0) // ahead.batches * ahead.batches
        return self._epoch_state.position(taken)

    def load_state_dict(self, state: Mapping[str, Any], *, data: Data = "saved") -> None:
        """Make the next pass go on from a place that `state_dict` returned. Later passes are whole epochs.

        A pass that is under way ends. A loader of `load` may have other ranks, batch size, shares, datasets and
        exclusions than the one that saved the state.

        Args:
            state: What `state_dict` returned.
            data: "saved" goes back to the version of each dataset that the state was saved on. "current" goes on over
                the latest, whose new shards join what is left of the epoch.

        Example:
            >>> loader = tokenmill.load("out", batch_size=8, shuffle=True)
            >>> batch = next(iter(loader))
            >>> resumed = tokenmill.load("out", batch_size=8, shuffle=True)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> len(list(resumed)) == len(loader) - 1
            True
        """
        self._resume(state, LoaderWorker(), data)

    def _resume(self, state: Mapping[str, Any], worker: LoaderWorker, data: Data) -> None:
        if data not in get_args(Data):
            raise InputError('give "saved" or "current".', place=f"data={data!r:.40}")
        if not isinstance(state, Mapping) or state.get("version") not in range(1, STATE_VERSION + 1):
            raise InputError("That is no state of a loader of this release.", "Pass what state_dict() returned.")
        position = self._restore(state, worker, data)
        self._states_loaded += 1
        (self._epoch_state.resume_worker if worker.num_workers else self._epoch_state.set_next_pass_start)(position)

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


def check_count(what: str, value: Any) -> int:
    """The number of a step, an epoch or a row as an int. Raises InputError if it is none."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= operator.index(value) < 2**40:
        raise InputError(f"{value!r:.40} is no {what}.", "Give a whole number, counted from 0.")
    return operator.index(value)
