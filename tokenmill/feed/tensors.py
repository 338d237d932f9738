"""Batches as tensors, and a loader as a PyTorch dataset. Only this module imports PyTorch."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from tokenmill.feed.blocks import Batch
from tokenmill.feed.epoch_state import EpochState, LoaderPosition, LoaderWorker, Lookahead
from tokenmill.feed.state import Data


class _Loader(Protocol):
    """What a `TorchLoader` needs of the `loader.Loader` that makes it."""

    _epoch_state: EpochState
    _lookahead: Lookahead | None
    _states_loaded: int

    def __len__(self) -> int: ...
    def set_epoch(self, epoch: int) -> None: ...
    def state_dict(self, taken: int | None = None) -> dict[str, Any]: ...
    def _iterate_pass(self, worker: LoaderWorker, lookahead: Lookahead | None = None) -> Iterator[Batch]: ...
    def _state_at(self, position: LoaderPosition, worker: LoaderWorker) -> dict[str, Any]: ...
    def _resume(self, state: Mapping[str, Any], worker: LoaderWorker, data: Data) -> None: ...


class TorchLoader(IterableDataset[Batch]):
    """What `Loader.torch` returns: the loader's batches as tensors, with its place in shared memory."""

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader
        self._wrapper: Any = None  # the DataLoader of accelerate that is about to make a pass
        self._is_saved_by_wrapper = False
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
        return map(to_tensors, self._loader._iterate_pass(worker) if worker.num_workers else self._iterate_here())

    def _iterate_here(self) -> Iterator[Batch]:
        wrapper, self._wrapper = self._wrapper, None
        self._is_saved_by_wrapper = bool(wrapper is not None and wrapper.use_stateful_dataloader)
        yield from self._loader._iterate_pass(LoaderWorker(), None if wrapper is None else _lookahead_of(wrapper))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, as `Loader.set_epoch` does."""
        self._wrapper = _find_accelerate_wrapper(self)
        # accelerate calls this as each pass begins, with a count of its own from 0, which would undo a loaded state.
        if self._wrapper is None or not self._loader._states_loaded:
            self._loader.set_epoch(epoch)

    def state_dict(self, taken: int | None = None) -> dict[str, Any]:
        """The place after the last batch, as `Loader.state_dict` gives it.

        torchdata's `StatefulDataLoader` calls it in each worker, and gets that worker's own place.
        """
        if (worker := _this_worker()).num_workers:
            return self._loader._state_at(self._loader._epoch_state.worker_position(worker), worker)
        if self._is_saved_by_wrapper and taken is None and (ahead := self._loader._lookahead) and not ahead.has_ended():
            taken = self._loader._epoch_state.batches_given  # accelerate asks before it reads ahead
        return self._loader.state_dict(taken)

    def load_state_dict(self, state: Mapping[str, Any], *, data: Data = "saved") -> None:
        """Make the next pass go on from a saved place, as `Loader.load_state_dict` does."""
        self._loader._resume(state, _this_worker(), data)


def _find_accelerate_wrapper(dataset: TorchLoader) -> Any:
    """The DataLoader of accelerate that is iterating this dataset, or None."""
    if "accelerate.state" not in sys.modules:
        return None
    wrapper = sys.modules["accelerate.state"].GradientState().active_dataloader
    inner = getattr(wrapper, "dataset", None)
    return wrapper if inner is dataset or getattr(inner, "dataset", None) is dataset else None


def _lookahead_of(wrapper: Any) -> Lookahead:
    """Where accelerate divides the batches among the processes itself, it takes one for each."""
    divider = wrapper.dataset if hasattr(wrapper.dataset, "num_processes") else wrapper
    is_divided = not getattr(divider, "split_batches", True)
    processes = getattr(divider, "state", divider).num_processes if is_divided else 1
    return Lookahead((wrapper.batch_size or 1) * processes, lambda: bool(wrapper.end_of_dataloader))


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
