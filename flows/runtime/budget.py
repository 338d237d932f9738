"""From a memory ceiling to workers and their limits. Policy only: nothing here starts a process."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import WORKING_BYTES, TaskMemory
from tokenmill.tasks.common.system import can_fork
from tokenmill.tasks.common.units import GB, MB, plural

if TYPE_CHECKING:  # the scheduler imports this module, and has no use for pydantic
    from tokenmill.tasks.config.groups import RunSettings

DEFAULT_SHARE = 0.7  # of the memory that is free
SMALL_BYTES = 8 * MB  # of an input that a cluster, or compiling, would only delay
KILL_SHARE = 0.95  # of its limit, at which the nanny restarts a worker

DRIVER_BYTES = 225 * MB  # this process (75), the scheduler's (65), and the fork server with its imports (85)
DASK_PAGES_BYTES = 30 * MB  # Bokeh, which Dask's own pages of the dashboard need and ours does not
# A worker's figures are resident sizes, since those are what its nanny holds to the limit.
BARE_WORKER_BYTES = 125 * MB  # Python, Dask, Arrow, and pandas, which Arrow imports
NUMBA_BYTES = 58 * MB
# Of those two, what a forked worker shares with its parents, and the code of libraries. That counts against the
# worker's limit, and not against the ceiling.
SHARED_BYTES, SHARED_NUMBA_BYTES = 70 * MB * can_fork(), 34 * MB * can_fork()
USER_IMPORTS_BYTES = 35 * MB  # for the libraries of a user's function or collection, such as dask.dataframe
SMALL_CACHE_BYTES = 11 * MB  # the compiled engine's word cache
CACHE_GROWTH_BYTES = 33 * MB  # what it takes on top, in a worker that still has ROOMY_BYTES for its task
ROOMY_BYTES = 250 * MB
FILE_BYTES = 3000  # for each input file, while it is matched with the last run's, or each shard in a shuffle's plan
MEMBER_BYTES = 600  # more for a file in an archive
LOADING_BYTES = 800 * MB  # for the process that loads a tokenizer, whose size is not known until it has
USER_CODE_BYTES = 60 * MB  # a batch as Python objects, before and after a user's function. Its own needs come on top.
COLLECTION_BYTES = 60 * MB  # dask.dataframe and the user's graph, in the scheduler
REMOTE_BYTES = 70 * MB  # s3fs and its buffers, in each process that opens a URL
DATABASE_BYTES = 35 * MB  # SQLAlchemy, its driver and the fetched rows, in each process that reads a table


@dataclass(frozen=True)
class MemoryNeeds:
    """The memory that a flow's processes hold before they read anything."""

    worker_bytes: int
    driver_bytes: int = DRIVER_BYTES
    startup_bytes: int = 0  # the peak before there are workers
    has_kernels: bool = False
    shared_bytes: int = 0  # the part of `worker_bytes` that a local worker shares with the driver's other processes
    thread_bytes: int = 0  # the part of `worker_bytes` that each further thread needs again


def memory_needs(
    *,
    reference_bytes: int,
    compiled: bool,
    remote: bool,
    cleaning_bytes: int = 0,
    database: bool = False,
    files: int = 0,
    members: int = 0,
    user_code: bool = False,
    collection: bool = False,
    loaded_bytes: int = 0,
    extracting_bytes: int = 0,
) -> MemoryNeeds:
    """Estimate a flow's memory from the size of its tokenizer and from what else it uses.

    `reference_bytes` is the tokenizer's size in a worker, and `loaded_bytes` in `tokenizers`, if that is more.
    `members` is how many of the `files` lie in archives. `cleaning_bytes` is what a worker holds to clean text.
    """
    thread = reference_bytes + compiled * SMALL_CACHE_BYTES + user_code * USER_CODE_BYTES
    clients = remote * REMOTE_BYTES + database * DATABASE_BYTES
    listing = files * FILE_BYTES + members * MEMBER_BYTES
    # transformers builds a tokenizer more than once as it loads it.
    return MemoryNeeds(
        BARE_WORKER_BYTES + compiled * NUMBA_BYTES + clients + user_code * USER_IMPORTS_BYTES + cleaning_bytes + thread,
        DRIVER_BYTES + clients + collection * COLLECTION_BYTES + listing + extracting_bytes,
        startup_bytes=300 * MB + listing + max(reference_bytes, loaded_bytes) * 3 // 2,
        has_kernels=compiled,
        shared_bytes=SHARED_BYTES + compiled * SHARED_NUMBA_BYTES,
        thread_bytes=thread,
    )


@dataclass(frozen=True)
class MemoryBudget:
    """How a memory ceiling is divided between the driver and the local workers."""

    ceiling: int
    workers: int  # at most
    needs: MemoryNeeds
    fixed_limit: int | None = None
    has_dask_pages: bool = False  # there is room for them in the dashboard

    def worker_memory_limit(self, workers: int) -> int:
        """Each worker's memory limit, when there are this many workers."""
        left = self.ceiling - self.needs.driver_bytes - self.has_dask_pages * DASK_PAGES_BYTES
        return self.fixed_limit or left // workers + self.needs.shared_bytes

    def suggest_flags(self, free_bytes: int) -> str:
        """The flags that would give one worker this much memory for its task."""
        limit = required_worker_limit(self.needs, free_bytes)
        total = self.needs.driver_bytes + DASK_PAGES_BYTES + limit - self.needs.shared_bytes
        ceiling = f"--memory {format_size_flag(total + 10 * MB)}"
        return f"--workers 1 --worker-memory {format_size_flag(limit, MB)} {ceiling}" if self.fixed_limit else ceiling


def required_worker_limit(needs: MemoryNeeds, free_bytes: int, threads: int = 1) -> int:
    """The memory limit that a worker needs so that each of its threads has `free_bytes` for a task."""
    if needs.has_kernels and free_bytes > ROOMY_BYTES:
        free_bytes += CACHE_GROWTH_BYTES
    return math.ceil((needs.worker_bytes + (threads - 1) * needs.thread_bytes + threads * free_bytes) / KILL_SHARE)


def task_memory_for_limit(limit: int, threads: int, needs: MemoryNeeds, kill_share: float = KILL_SHARE) -> TaskMemory:
    """What one task may use, on a worker with this limit."""
    free_bytes = (limit * kill_share - needs.worker_bytes - (threads - 1) * needs.thread_bytes) / threads
    if not needs.has_kernels:
        return TaskMemory(free_bytes)
    if free_bytes < ROOMY_BYTES + CACHE_GROWTH_BYTES:
        return TaskMemory(min(free_bytes, ROOMY_BYTES), has_small_cache=True)
    return TaskMemory(free_bytes - CACHE_GROWTH_BYTES)


def format_size_flag(size: int, step: int = 50 * MB) -> str:
    """Round a size up, and spell it as a flag takes it, such as 450MB or 1.5GB."""
    size = math.ceil(size / step) * step
    return f"{size / GB:g}GB" if size >= GB else f"{size // MB}MB"


def plan_budget(run: "RunSettings", needs: MemoryNeeds, *, cores: int, free_bytes: int) -> MemoryBudget:
    """Divide the memory ceiling on this machine. Raises InputError if the ceiling is too small."""
    least = required_worker_limit(needs, WORKING_BYTES)
    if run.worker_memory and run.worker_memory < least:
        raise InputError(
            "--worker-memory is too small for this tokenizer.", f"Give at least {format_size_flag(least)}."
        )
    each = (run.worker_memory or least) - needs.shared_bytes
    smallest = max(needs.driver_bytes + each * (run.workers or 1), needs.startup_bytes)
    ceiling = run.memory or max(int(free_bytes * DEFAULT_SHARE), min(smallest, free_bytes))
    if ceiling < smallest:
        cause = (
            f"--memory {format_size_flag(ceiling, MB)}"
            if run.memory
            else f"The free memory, {format_size_flag(ceiling, MB)},"
        )
        if ceiling < MB:
            cause = f"--memory {ceiling}, which is in bytes as it has no unit,"
        fewer = ", or fewer --workers" if (run.workers or 1) > 1 else ""
        raise InputError(
            f"{cause} is too small for this tokenizer, this input and {plural(run.workers or 1, 'worker')}.",
            f"Use --memory {format_size_flag(smallest)}{fewer}.",
        )
    workers = run.workers or min(cores, (ceiling - needs.driver_bytes) // each)
    has_dask_pages = needs.driver_bytes + DASK_PAGES_BYTES + each * workers <= ceiling
    return MemoryBudget(ceiling, workers, needs, run.worker_memory, has_dask_pages)
