"""The memory that one task may use.

Ordinary batches have fixed budgets and always fit. A single large record cannot be batched, so each stage
asks for what it is about to allocate. The answer never changes the output: the flow gives a refused partition
to a larger worker, or stops the run with a ceiling that works.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

from tokenmill.tasks.common.units import MB, format_bytes

# One batch being read (15), a group of pieces in the reference engine (35), its rows (20), a row group (30).
WORKING_BYTES = 100 * MB
# What a byte of a record can cost by the time it is written, if it turns out to be a token.
WORST_COST = 16
# New objects between two passes of the garbage collector. At Python's 700, it takes a fifth of the start-up.
COLLECTION_THRESHOLD = 20_000

# How a task tells whoever runs it the input bytes and the tokens that it has done so far.
# It is also the sign of life that keeps its worker from being restarted, and raises if the run has been stopped.
ReportProgress = Callable[[int, int], None]

T = TypeVar("T")

_thread = threading.local()


class OutOfMemory(Exception):
    """A task needs `needed_bytes` for `what`, which is more than its worker can give it.

    `text_bytes` is the size of the long text that it is needed for, if any, by which later stages can add their needs.
    """

    def __init__(self, needed_bytes: int, what: str, text_bytes: int = 0) -> None:
        super().__init__(needed_bytes, what, text_bytes)
        self.needed_bytes, self.what, self.text_bytes = needed_bytes, what, text_bytes


@dataclass(frozen=True)
class TaskMemory:
    """The bytes that one task may use. WORKING_BYTES always fit, however small `free_bytes` is."""

    free_bytes: float = float("inf")
    has_small_cache: bool = False  # there is no room for the compiled engine's larger word cache, which is faster

    def fits(self, size: int) -> bool:
        """Whether the task may use this many bytes."""
        return size <= max(self.free_bytes, WORKING_BYTES)

    def require(self, size: int, what: str, text_bytes: int = 0) -> None:
        """Raise OutOfMemory unless the task may use this many bytes. `what` names their use in the message."""
        if not self.fits(size):
            raise OutOfMemory(size, what, text_bytes)

    def require_for_record(self, size: int, cost: int) -> None:
        """Raise OutOfMemory unless the task can read a record of this size, at `cost` bytes of memory for each byte.

        A refusal asks for enough to get through the later stages too.
        """
        if not self.fits(size * cost):
            raise OutOfMemory(size * WORST_COST, f"a record of {format_bytes(size)}", size)


UNLIMITED = TaskMemory()


def release_free_memory() -> None:
    """Give the system back what this process has freed, after work that will not come again."""
    import pyarrow as pa

    pa.system_memory_pool().release_unused()  # it trims the heap that all libraries share


def thread_cached(key: object, build: Callable[[], T]) -> T:
    """Keep what is slow to build, such as an encoder, from one of a worker thread's tasks to the next.

    A thread keeps one object, and drops it before it builds that for another `key`.
    """
    if getattr(_thread, "key", None) != key:
        clear_thread_cache()
        _thread.value, _thread.key = build(), key
        release_free_memory()
    return cast(T, _thread.value)


def clear_thread_cache() -> None:
    """Free this thread's object."""
    _thread.key = _thread.value = None
