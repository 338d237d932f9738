"""Hold the processes that a local worker starts to that worker's memory limit, and end them when it ends.

Dask's nanny looks at the worker alone, and a user's function may start a pool or any program.
This module imports nothing heavy, since a nanny keeps whatever it loads.
"""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

import psutil
from distributed import Nanny, Worker

from tokenmill.flows.runtime.forking import WORKER_NAME
from tokenmill.tasks.common.system import group_processes, kill_all, measure_memory, name_this_process

POLL_SECONDS = 0.05
PAUSE_PER_CPU_SECOND = 20  # on a machine with many processes, looking takes at most a twentieth of a core


def dask_setup(worker: Worker) -> None:
    """Dask calls this in each new worker. Its own process group holds even the subprocesses whose parent has gone."""
    os.setpgid(0, 0)
    name_this_process(WORKER_NAME)


def watch_subprocesses(nannies: Collection[Nanny], limit: int) -> NoReturn:
    """Kill a worker that holds over `limit` bytes together with its subprocesses. Its nanny starts another."""
    known: dict[int, set[psutil.Process]] = {}  # by the id of the worker that started them
    last_seen: object = None
    while True:
        started = time.thread_time()
        workers = {nanny.pid for nanny in nannies} - {None}
        # Finding a worker's descendants reads every process's status, so it is done only when one has come or gone.
        is_changed, last_seen = (seen := (workers, psutil.pids())) != last_seen, seen
        groups = group_processes(os.getpgid) if is_changed else {}
        for pid in workers | known.keys():
            family = {process for process in known.pop(pid, ()) if process.is_running()}
            family.update(_with_descendants(groups.get(pid, ())))
            if pid not in workers or (len(family) > 1 and sum(map(measure_memory, family)) > limit):
                kill_all(family)
            if pid in workers:
                known[pid] = family
        time.sleep(max(POLL_SECONDS, PAUSE_PER_CPU_SECOND * (time.thread_time() - started)))


def kill_worker(dask_worker: Nanny) -> None:
    """Kill a nanny's worker with its subprocesses, so that the nanny starts another.

    After Dask's own, gentle restart of a busy worker, the nanny often closes instead.
    """
    worker = psutil.Process(dask_worker.pid)
    kill_all([worker, *worker.children(recursive=True)])


def _with_descendants(pids: Collection[int]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for pid in pids:
        with suppress(psutil.Error):
            if (process := psutil.Process(pid)) not in found:
                found.update([process, *process.children(recursive=True)])
    return found
