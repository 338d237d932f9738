"""Batches as tensors, and a loader as a PyTorch dataset. Only this module imports PyTorch."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tokenmill.feed.blocks import Batch
from tokenmill.feed.epoch_state import EpochState, LoaderPosition, LoaderWorker


class _Loader(Protocol):
    """What a `TorchLoader` needs of the `loader.Loader` that makes it."""

    _epoch_state: EpochState

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Batch]: ...
    def set_epoch(self, epoch: int) -> None: ...
    def state_dict(self, taken: int | None = None) -> dict[str, Any]: ...
    def _iterate_pass(self, worker: LoaderWorker) -> Iterator[Batch]: ...
    def _state_at(self, position: LoaderPosition) -> dict[str, Any]: ...
    def _resume(self, state: Mapping[str, Any], worker: LoaderWorker) -> None: ...


class TorchLoader(IterableDataset[Batch]):
    """What `Loader.torch` returns: the loader's batches as tensors, with its place in shared memory."""

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader
        state = loader._epoch_state
        if not isinstance(state.memory, torch.Tensor):
            state.memory = torch.tensor(state.memory)
        state.memory.share_memory_()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy by plain pickle needs shared memory of its own. A spawned worker gets this one's."""
        return TorchLoader, (self._loader,)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        # A worker has to count the pass even if it is asked for no batch. In the main process, torchdata makes
        # iterators that it never uses, so there a pass begins with its first batch.
        worker = _this_worker()
        return map(to_tensors, self._loader._iterate_pass(worker) if worker.num_workers else self._loader)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, as `Loader.set_epoch` does."""
        self._loader.set_epoch(epoch)

    def state_dict(self, taken: int | None = None) -> dict[str, Any]:
        """The place after the last batch, as `Loader.state_dict` gives it.

        torchdata's `StatefulDataLoader` calls it in each worker, and gets that worker's own place.
        """
        if (worker := _this_worker()).num_workers:
            return self._loader._state_at(self._loader._epoch_state.worker_position(worker))
        return self._loader.state_dict(taken)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved place, as `Loader.load_state_dict` does."""
        self._loader._resume(state, _this_worker())


def _this_worker() -> LoaderWorker:
    info = get_worker_info()
    return LoaderWorker(info.id, info.num_workers, info.seed - info.id) if info else LoaderWorker()


def to_tensors(batch: Batch) -> Batch:
    """A batch with its arrays of numbers as tensors."""
    return {name: _tensor(value) for name, value in batch.items()}


def _tensor(value: Any) -> Any:
    """Numbers as a tensor. Any other value stays a Python object."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return value.tolist() if value.dtype == object else torch.from_numpy(np.asarray(value))
