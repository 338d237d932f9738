"""Which epoch a pass is, and how far it has come, in one array of integers that a DataLoader's workers can share.

A DataLoader never tells its dataset that an epoch has begun: it only has each worker iterate a copy. So the workers
count the passes here. Each writes only its own row, so they need no lock. A **slot** is one worker's share of a
pass, and a **cursor** is where a stream's slot goes on from.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill.tasks.common.arrays import Bytes
from tokenmill.tasks.common.errors import InputError

MOST_WORKERS = 128
RECENT = 64  # batches of each worker whose cursors are remembered, since workers run ahead of the loop
CURSOR_FIELDS = 5

LAYOUT = np.dtype(
    [
        # Where the pass after number `before` starts.
        *[(name, "i8") for name in ("before", "epoch", "batches", "slots", "first_shard")],
        ("cursors", "i8", (MOST_WORKERS, CURSOR_FIELDS)),
        # By worker. A ticket is the number of its pass << 32 | what the workers of that pass have in common.
        *[(name, "i8", MOST_WORKERS) for name in ("ticket", "workers", "given")],
        # For a worker that was resumed by itself: 1 more than the batches before its first round. Otherwise 0.
        ("resumed", "i8", MOST_WORKERS),
        ("recent", "i8", (MOST_WORKERS, RECENT, CURSOR_FIELDS)),
        # Of the origin that follows these fields, as bytes: its checksum, or 0 if there is none, and its length.
        *[(name, "i8") for name in ("checksum", "length")],
    ]
)
WORDS = LAYOUT.itemsize // 8


class LoaderPosition(NamedTuple):
    """A position in a loader's batches, from which a pass can start."""

    epoch: int
    batches: int = 0  # of that epoch, that are done
    cursors: tuple[tuple[int, ...], ...] = ()  # by slot
    first_shard: int = 0  # the one that gives the next batch


class LoaderWorker(NamedTuple):
    """One of a DataLoader's workers, or by default the caller's own process."""

    number: int = 0
    num_workers: int = 0  # how many there are: none for a pass in the caller's own process
    seed: int = 0

    @property
    def shard_count(self) -> int:
        """How many slots the pass has: one for each worker, and at least one."""
        return self.num_workers or 1


class Lookahead(NamedTuple):
    """How a wrapper in this process, such as accelerate's, reads ahead of the loop."""

    batches: int  # of the loader's that make one of its own. It holds one of those beyond the loop's.
    has_ended: Callable[[], bool]  # whether the loop has got its last one


class EpochState:
    """A loader's position: where its next pass starts, and how many batches each worker has given in this one."""

    def __init__(self, origin_bytes: int = 0) -> None:
        self.memory: Any = np.zeros(WORDS + origin_bytes // 8, np.int64)  # or a tensor in shared memory
        self._own_start = LoaderPosition(0)  # of the pass that this process is in
        self._is_resuming = False

    def fresh_copy(self) -> "EpochState":
        """One of the same size, at the start."""
        return EpochState(self._shared_origin.nbytes)

    @property
    def _shared_origin(self) -> Bytes:
        return np.asarray(self.memory)[WORDS:].view(np.uint8)

    @property
    def origin_checksum(self) -> int:
        """A number that changes with the shared origin, and is 0 if there is none."""
        return int(self._state["checksum"])

    def share_origin(self, data: bytes) -> None:
        """Leave a loaded state's origin for the other processes. If it does not fit, one that asks gets an error."""
        if len(data) <= len(self._shared_origin):
            self._shared_origin[: len(data)] = np.frombuffer(data, np.uint8)
        self._state["length"], self._state["checksum"] = len(data), xxh3_64_intdigest(data) >> 2 | 1

    def read_origin(self) -> bytes:
        """The origin that was last shared."""
        if self._state["length"] > len(self._shared_origin):
            raise InputError(
                "The loaded state is too large to reach the DataLoader's workers.", "Use num_workers=0 for this epoch."
            )
        return self._shared_origin[: self._state["length"]].tobytes()

    @property
    def _state(self) -> Any:
        return np.asarray(self.memory)[:WORDS].view(LAYOUT)[0]

    @property
    def _latest_pass(self) -> int:
        return int(self._state["ticket"].max()) >> 32

    @property
    def was_resumed_by_workers(self) -> bool:
        """Whether each worker of the current pass was given its own place, as torchdata does it."""
        state, number = self._state, self._latest_pass
        return number != state["before"] and bool(state["resumed"][state["ticket"] >> 32 == number].any())

    @property
    def batches_before_resuming(self) -> int:
        """The batches before such a pass. Each worker starts at a whole round, so some are a round ahead of others."""
        is_in = self._state["ticket"] >> 32 == self._latest_pass
        return int((self._state["resumed"][is_in] - 1).sum()) // int(is_in.sum())

    def reached(self) -> LoaderPosition:
        """The epoch of the current pass and the batches given in it, even if the loop has not taken them all yet."""
        state, number = self._state, self._latest_pass
        if number == state["before"]:
            return self.next_pass_start()
        start = self._pass_start(number)
        before = self.batches_before_resuming if self.was_resumed_by_workers else start.batches
        return LoaderPosition(start.epoch, before + self.batches_given)

    @property
    def batches_given(self) -> int:
        """The batches that all the workers have given in the current pass."""
        return int(self._state["given"][self._state["ticket"] >> 32 == self._latest_pass].sum())

    def set_next_pass_start(self, position: LoaderPosition) -> None:
        """Set where the next pass starts."""
        state = self._state
        state["before"], state["epoch"], state["batches"] = self._latest_pass, position.epoch, position.batches
        state["slots"], state["first_shard"] = len(position.cursors), position.first_shard
        for slot, cursor in enumerate(position.cursors):
            state["cursors"][slot] = cursor

    def next_pass_start(self) -> LoaderPosition:
        """Where the next pass starts."""
        return self._pass_start(self._latest_pass + 1)

    def begin_pass(self, worker: LoaderWorker) -> tuple[int, LoaderPosition]:
        """Join the pass that other workers have begun, or begin the next. Returns its number and its start."""
        if worker.num_workers > MOST_WORKERS:
            raise InputError(f"A loader serves at most {MOST_WORKERS} workers.", "Lower num_workers.")
        state, common = self._state, hash((worker.num_workers, worker.seed)) % 2**32
        latest = int(state["ticket"].max())
        has_begun = worker.num_workers and latest % 2**32 == common and state["ticket"][worker.number] != latest
        number = (latest >> 32) + (not has_begun)
        state["workers"][worker.number], state["given"][worker.number] = worker.num_workers, 0
        state["resumed"][worker.number] = self._own_start.batches + 1 if self._is_resuming else 0
        state["ticket"][worker.number] = number << 32 | common
        if self._is_resuming:
            state["before"], state["epoch"] = number - 1, self._own_start.epoch  # for the passes after this one
        else:
            self._own_start = self._pass_start(number)
        self._is_resuming = False
        return number, self._own_start

    def resume_worker(self, position: LoaderPosition) -> None:
        """Make this worker alone start its next pass at a place that `worker_position` returned."""
        self._own_start, self._is_resuming = position, True

    def worker_position(self, worker: LoaderWorker) -> LoaderPosition:
        """The position from which this worker gives its next batch. It says nothing of the other workers."""
        start, given = self._own_start, int(self._state["given"][worker.number])
        cursors = list(start.cursors or [(0,) * CURSOR_FIELDS] * worker.shard_count)
        if given and len(cursors) == worker.shard_count:
            cursors[(start.first_shard + worker.number) % worker.shard_count] = self._cursor_after(worker.number, given)
        return start._replace(batches=start.batches + given * worker.shard_count, cursors=tuple(cursors))

    def record_batch_given(self, number: int, worker: LoaderWorker, cursor: tuple[int, ...]) -> None:
        """Record that a worker has given one more batch of pass `number`, and its cursor after that batch."""
        state = self._state
        if state["ticket"][worker.number] >> 32 == number:  # an older pass may still be running
            state["recent"][worker.number, state["given"][worker.number] % RECENT, : len(cursor)] = cursor
            state["given"][worker.number] += 1

    def finish_pass(self, number: int) -> None:
        """End a pass, so that the place is the start of the next epoch.

        Only the caller's own process knows when the loop has seen the end.
        """
        if number == self._latest_pass > self._state["before"]:
            self.set_next_pass_start(self.next_pass_start())

    def position(self, taken: int | None) -> LoaderPosition:
        """The place after `taken` batches of the current pass, or after all those given so far if that is None."""
        state, number = self._state, self._latest_pass
        if number == state["before"] and (taken or 0) >= 0:
            return self.next_pass_start()
        start, is_in = self._pass_start(number), state["ticket"] >> 32 == number
        workers = int(state["workers"][is_in].max())
        if self.was_resumed_by_workers:
            start = start._replace(batches=self.batches_before_resuming)
        given = (state["given"] * is_in)[: workers or 1]
        if taken is None and workers:
            raise InputError(
                "A DataLoader's workers run ahead of the loop, so only it knows its place.",
                "Call state_dict(taken=N), with the number of batches that it has taken in this pass.",
            )
        taken = int(given[0]) if taken is None else taken
        if not 0 <= taken <= given.sum():
            raise InputError(
                f"taken={taken}, but this pass has given {given.sum():,} batches.", "Count from its start."
            )
        counts, last = _batches_by_worker(given, taken)
        cursors = list(start.cursors or [(0,) * CURSOR_FIELDS] * len(given))
        for worker, count in enumerate(counts):
            if given[worker] - count >= RECENT:
                raise InputError(
                    f"Batch {taken:,} is too far behind the workers.", "Save sooner, or lower prefetch_factor."
                )
            if count and len(cursors) == len(given):
                cursors[(start.first_shard + worker) % len(given)] = self._cursor_after(worker, count)
        return LoaderPosition(
            start.epoch, start.batches + taken, tuple(cursors), (start.first_shard + last + 1) % len(given)
        )

    def _cursor_after(self, worker: int, batches: int) -> tuple[int, ...]:
        return tuple(self._state["recent"][worker, (batches - 1) % RECENT].tolist())

    def _pass_start(self, number: int) -> LoaderPosition:
        state = self._state
        if later := max(number - int(state["before"]) - 1, 0):
            return LoaderPosition(int(state["epoch"]) + later)
        cursors = tuple(map(tuple, state["cursors"][: state["slots"]].tolist()))
        return LoaderPosition(int(state["epoch"]), int(state["batches"]), cursors, int(state["first_shard"]))


def _batches_by_worker(given: Any, taken: int) -> tuple[list[int], int]:
    """How many batches came from each worker, and which gave the last. One that has run out is passed over."""
    rounds = bisect_right(range(int(given.max()) + 1), taken, key=lambda count: int(np.minimum(given, count).sum())) - 1
    counts = np.minimum(given, rounds)
    ahead = np.flatnonzero(given > rounds)[: taken - counts.sum()]
    counts[ahead] += 1
    return counts.tolist(), int(ahead[-1]) if len(ahead) else -1
