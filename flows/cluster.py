"""Where tasks run: on a local cluster, started when the first task needs it, or on the user's own."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Self

from dask.system import CPU_COUNT
from distributed import Client

from tokenmill.flows.budget import DEFAULT_SHARE, Budget, Needs, budget_of, flag_value, limit_for
from tokenmill.flows.child import Child
from tokenmill.flows.local import start_local_cluster
from tokenmill.flows.machine import free_memory
from tokenmill.tasks.errors import InputError, TokenmillError
from tokenmill.tasks.files import naming, redacted
from tokenmill.tasks.room import WORKING_BYTES
from tokenmill.tasks.settings import RunSettings
from tokenmill.tasks.units import format_bytes, format_seconds, plural

CONNECT_SECONDS = 30
WORKERLESS_SECONDS = 600
VERSION = version("tokenmill")
LOST = "The connection to the cluster was lost. Rerun the command to resume."


class Cluster:
    def __init__(self, run: RunSettings, client: Client | None, scratch: Path, say: Callable[[str], None]) -> None:
        _check_choice_of_cluster(run, client)
        self.scratch = scratch  # a local folder that goes when the run ends
        self.needs = Needs(0)
        self._run, self._theirs, self._say = run, client, say
        self._free_bytes = free_memory()
        self._stack = ExitStack()
        self._client: Client | None = None
        self._host: Child | None = None
        self._next_host: Child | None = None
        self._workers, self._limit, self._last_worker = 0, 0, time.monotonic()
        self.most_workers = 0  # that ran at once
        self.budget: Budget | None = None

    @property
    def ceiling(self) -> int:
        """For all that runs on this machine."""
        return self.budget.ceiling if self.budget else self._run.memory or int(self._free_bytes * DEFAULT_SHARE)

    def prepare(self) -> None:
        """Have the process for a local cluster load Dask, which takes a second that can pass during other work."""
        if not (self._theirs or self._run.scheduler or self._host or self._next_host):
            imports = ["distributed", *["distributed.dashboard.scheduler"] * (self._run.dashboard != "off")]
            self._next_host = Child("hosts the cluster", self.scratch, imports)

    def size_for(self, needs: Needs) -> None:
        """Call before a flow's first task. Workers stay from the last flow if they have room for both."""
        if self._theirs or self._run.scheduler:
            self.needs = needs
            return
        self.budget = budget_of(self._run, needs, cores=CPU_COUNT, free_bytes=self._free_bytes)
        # What a flow has loaded stays in its workers.
        both = replace(needs, worker_bytes=max(needs.worker_bytes, self.needs.worker_bytes))
        if self._workers and limit_for(both, WORKING_BYTES) <= self._limit <= self.budget.limit(self._workers):
            self.needs = both
        else:
            self.release()
            self.needs = needs

    def make_room(self, size: int) -> None:
        """End the local workers, unless a process of this size fits beside them."""
        if self.needs.driver_bytes + self._workers * (self.needs.worker_bytes + WORKING_BYTES) + size > self.ceiling:
            self.release()

    def release(self) -> None:
        """End the local cluster. The next task starts another."""
        if self._host:
            self._stack.close()
            self._host, self._client, self._workers, self._limit = None, None, 0, 0

    def client(self, tasks: int) -> Client:
        """A client for at least this many tasks at once, as far as the budget allows."""
        if self.budget and self._workers < (workers := min(tasks, self.budget.workers)):
            self._start(self.budget, workers)
        elif self._client is None:
            self._client = self._theirs or self._connect(str(self._run.scheduler))
            self._last_worker = time.monotonic()
            _check_versions(self._client)
            self._say(f"Running on your cluster. Dashboard: {self._client.dashboard_link}")
        assert self._client
        return self._client

    def threads(self) -> int:
        """How many tasks can run at once, which changes as workers come and go. Raises if the cluster is lost."""
        if self._host:
            self._host.check()
        try:
            threads: dict[str, int] = self.client(1).nthreads()
        except OSError:
            raise TokenmillError(LOST) from None
        self.most_workers = max(self.most_workers, len(threads))
        if threads:
            self._last_worker = time.monotonic()
        elif time.monotonic() - self._last_worker > WORKERLESS_SECONDS:
            raise TokenmillError(
                f"The cluster has had no worker for {format_seconds(WORKERLESS_SECONDS)}. Start some, and rerun."
            )
        return sum(threads.values())

    def widen(self) -> bool:
        """Give all the memory to one worker. False if that gains nothing."""
        if not self.budget or self.budget.limit(1) <= self._limit:
            return False
        self._start(self.budget, 1)
        return True

    def remedy(self, room_bytes: int) -> str:
        if self.budget:
            return f"Rerun with {self.budget.remedy(room_bytes)}"
        return f"Rerun on workers with a memory limit of {flag_value(limit_for(self.needs, room_bytes))} a thread"

    def _start(self, budget: Budget, workers: int) -> None:
        self.release()
        limit = self._limit = budget.limit(workers)
        start = partial(start_local_cluster, workers, limit, self._run.dashboard, self.scratch)
        self.prepare()
        self._host, self._next_host = self._next_host, None
        assert self._host
        address, dashboard = self._stack.enter_context(self._host).call(start)
        self._client, self._workers = self._connect(address), workers
        ceiling = format_bytes(budget.ceiling)
        link = f" Dashboard: {dashboard}" if dashboard else ""
        self._say(
            f"{plural(workers, 'worker')} of up to {format_bytes(limit)}, under a memory ceiling of {ceiling}.{link}"
        )

    def _connect(self, address: str) -> Client:
        try:
            client: Client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except ValueError as error:
            raise InputError(f"--scheduler {redacted(address)}: {error}. Give tcp://HOST:PORT.") from None
        except OSError:
            raise TokenmillError(f"No Dask scheduler answers at {redacted(address)}. Check --scheduler.") from None
        self._stack.callback(client.close)
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if self._next_host:
                self._next_host.close()


@contextmanager
def cluster_for(run: RunSettings, client: Client | None, say: Callable[[str], None]) -> Iterator[Cluster]:
    with naming(parent := os.path.abspath(run.spill_dir or tempfile.gettempdir())):
        os.makedirs(parent, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="tokenmill-", dir=parent, ignore_cleanup_errors=True)
    with scratch as path, Cluster(run, client, Path(path), say) as cluster:
        yield cluster


def _check_versions(client: Client) -> None:
    """A task that a worker cannot unpickle would end that worker."""
    try:
        found = {"The scheduler": client.run_on_scheduler(version, "tokenmill")}
    except ImportError as error:
        found = {"The scheduler": error}
    found |= {f"The worker {name}": seen for name, seen in client.run(version, "tokenmill", on_error="return").items()}
    for place, seen in found.items():
        if seen != VERSION and not isinstance(seen, OSError):  # one that is leaving does not matter
            has = f"tokenmill {seen}" if isinstance(seen, str) else "no tokenmill"
            raise InputError(f"{place} has {has}, and this process has {VERSION}. Install the same one everywhere.")


def _check_choice_of_cluster(run: RunSettings, client: object) -> None:
    if client is not None and (not isinstance(client, Client) or client.asynchronous or client.status != "running"):
        raise InputError("client= takes a running, synchronous distributed.Client. For an address, use scheduler=.")
    if client is not None and run.scheduler:
        raise InputError("client= and scheduler= both name a cluster. Give one of them.")
    if (client is not None or run.scheduler) and (run.workers or run.worker_memory):
        raise InputError("--workers and --worker-memory size a local cluster, and yours keeps its own size. Drop them.")
