"""Where tasks run: on a local cluster, started when the first task needs it, or on the user's own."""

import os
import ssl
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import dask
from dask.system import CPU_COUNT
from distributed import Client, Security
from distributed.client import ClosedClientError
from distributed.comm.addressing import get_address_host, parse_address
from distributed.comm.core import CommClosedError, FatalCommClosedError

from tokenmill.flows.monitor.dashboard import PAGE
from tokenmill.flows.monitor.progress import Progress
from tokenmill.flows.runtime.budget import (
    DEFAULT_SHARE,
    DRIVER_BYTES,
    LOADING_BYTES,
    MemoryBudget,
    MemoryNeeds,
    format_size_flag,
    plan_budget,
    required_worker_limit,
    task_memory_for_limit,
)
from tokenmill.flows.runtime.forking import ClusterHost, make_scratch_folder
from tokenmill.flows.runtime.local import start_local_cluster
from tokenmill.flows.runtime.supervisor import CONNECTION_LOST, Supervisor
from tokenmill.flows.runtime.worker import WorkerRequirements
from tokenmill.tasks.common.errors import InputError, TokenmillError
from tokenmill.tasks.common.memory import UNLIMITED, WORKING_BYTES, TaskMemory, release_free_memory
from tokenmill.tasks.common.system import available_memory, installed_versions
from tokenmill.tasks.common.units import format_bytes, format_seconds, plural
from tokenmill.tasks.config.groups import RunSettings
from tokenmill.tasks.io.files import full_disk_errors, redact_credentials, storage_errors
from tokenmill.tasks.io.folder import Folder

CONNECT_SECONDS = 30
WORKERLESS_SECONDS = 600
ENCRYPTED = ("tls", "wss")
CERTIFICATES = "distributed.comm.tls.ca-file, and client.cert and client.key beside it, in Dask's configuration"


@dataclass(frozen=True)
class Workload:
    """What a flow's tasks do beside our own work, as far as the pool must know."""

    user_code: str = ""  # in words, for messages
    reads_collection: bool = False  # whose partitions the user's workers may hold, so that they must not be restarted


class WorkerPool:
    """The workers that flows run on: a local cluster sized to the memory budget, or the user's cluster."""

    def __init__(
        self,
        run: RunSettings,
        client: Client | None,
        scratch: Path,
        progress: Progress,
        *,
        runs_one_flow: bool = False,
        host: ClusterHost | None = None,
    ) -> None:
        _check_choice_of_cluster(run, client)
        self.scratch = scratch  # a local folder that goes when the run ends
        self.needs = MemoryNeeds(0)
        self.progress, self.requirements = progress, WorkerRequirements(installed_versions(), run.stall_timeout)
        self._run, self._external_client = run, client
        self._free_bytes = available_memory()
        self._stack = ExitStack()
        self._client: Client | None = None
        self._supervisor: Supervisor | None = None
        self._cluster_process: ClusterHost | None = None
        self._spare_host = host  # which has started before it is needed
        self._workers, self._limit = 0, 0
        self._workerless_since: float | None = None
        self._runs_one_flow = runs_one_flow  # and so no later one needs the memory that this process keeps
        self.is_inline = False  # the tasks run in this process, with no cluster
        self._most_workers = 0
        self.budget: MemoryBudget | None = None
        self.workload = Workload()

    @property
    def most_workers(self) -> int:
        """The most workers that have run at once."""
        return 1 if self.is_inline else self._most_workers

    @property
    def is_external(self) -> bool:
        """Whether the cluster is the user's own, and not a local one."""
        return bool(self._external_client or self._run.scheduler)

    @property
    def may_run_inline(self) -> bool:
        """Whether a small input may do without a cluster, since the user has said nothing about one."""
        run, usual = self._run, RunSettings.model_fields["dashboard"].default
        wants_cluster = self.is_external or run.workers or run.worker_memory or run.dashboard not in (usual, "off")
        return self._runs_one_flow and not wants_cluster

    def run_inline(self) -> None:
        """Run all later tasks in this process."""
        self.is_inline = True
        self._close_spare_host()

    def require_output(self, output: Folder, lease_path: str) -> None:
        """Have each worker check that it sees the lease in the output, before it runs a task of this flow."""
        self.requirements = self.requirements._replace(output=output, lease_path=lease_path)

    @property
    def widest_task_memory(self) -> TaskMemory:
        """What a task may use if it has this machine's whole budget to itself."""
        return (
            task_memory_for_limit(self.budget.worker_memory_limit(1), 1, self.budget.needs)
            if self.budget
            else UNLIMITED
        )

    @property
    def ceiling(self) -> int:
        """The memory ceiling in bytes, for all that runs on this machine."""
        return self.budget.ceiling if self.budget else self._run.memory or int(self._free_bytes * DEFAULT_SHARE)

    @property
    def worker_limit(self) -> int:
        """The most workers that a local cluster may have, or 1 on the user's cluster."""
        return self.budget.workers if self.budget else 1

    def set_budget(self, needs: MemoryNeeds, workload: Workload | None = None) -> None:
        """Set the memory budget for a flow.

        Call it before the flow's first task. The last flow's workers are kept if they have enough memory for both
        flows.
        """
        self.workload = workload or Workload()
        if self.is_external:
            self.needs = needs
            return
        self.budget = plan_budget(self._run, needs, cores=CPU_COUNT, free_bytes=self._free_bytes)
        # What a flow has loaded stays in its workers.
        both = replace(
            needs,
            worker_bytes=max(needs.worker_bytes, self.needs.worker_bytes),
            has_kernels=needs.has_kernels or self.needs.has_kernels,
            shared_bytes=self.needs.shared_bytes,
        )
        most = replace(self.budget, needs=both).worker_memory_limit(self._workers or 1)
        if self._workers and required_worker_limit(both, WORKING_BYTES) <= self._limit <= most:
            self.needs = both
        else:
            self.release()
            self.needs = needs

    def make_room_for(self, size: int) -> None:
        """End the local cluster, unless a process of this size fits beside it."""
        if self.needs.driver_bytes + self._workers * (self.needs.worker_bytes + WORKING_BYTES) + size > self.ceiling:
            self.release()
            self._close_spare_host()

    def prepare_for_loading(self, *, expects_kernels: bool) -> None:
        """Make room for a process that loads a tokenizer or compiles. If more is left, start the cluster beside it."""
        self.make_room_for(LOADING_BYTES)
        has_host = self.is_external or self.is_inline or self._cluster_process or self._spare_host
        if not (has_host or self._run.dry_run) and self.ceiling >= DRIVER_BYTES + LOADING_BYTES:
            self._spare_host = ClusterHost(self.scratch, has_kernels=expects_kernels)

    def _close_spare_host(self) -> None:
        if self._spare_host:
            self._spare_host.close()
            self._spare_host = None

    def release(self) -> None:
        """End the local cluster. The next task starts another."""
        if self._cluster_process:
            self._stack.close()
            self._cluster_process, self._client, self._supervisor, self._workers, self._limit = None, None, None, 0, 0

    def client(self, tasks: int) -> Client:
        """Return a client for this many tasks at once, as far as the budget allows. It starts a cluster if need be."""
        if self.budget and self._workers < (workers := min(tasks, self.budget.workers)):
            self._start_local_cluster(self.budget, workers)
        elif self._client is None:
            link = self._supervise(self._external_client or self._connect(str(self._run.scheduler))).dashboard_link
            self.progress.say(f"Running on your cluster. Dashboard: {link.removesuffix('/status')}/{PAGE}")
        assert self._client
        return self._client

    def count_threads(self) -> int:
        """Count the tasks that can run at once, as workers come and go. Raises if the cluster is of no use."""
        assert self._supervisor
        if self._cluster_process:
            self._cluster_process.check()
        self._supervisor.protects_results = self.workload.reads_collection and self.is_external
        self._supervisor.check()
        workers = self._supervisor.workers
        self._most_workers = max(self._most_workers, len(workers))
        if not workers:
            self._wait_for_workers()
            return 0
        self._workerless_since = None
        for limit, threads in {(info["memory_limit"], info["nthreads"]) for info in workers.values()}:
            if limit and task_memory_for_limit(limit, threads, self.needs).free_bytes < 0:
                raise InputError(
                    f"A worker has a memory limit of {format_bytes(limit)} for {plural(threads, 'thread')}, which is "
                    "too small for this step.",
                    f"Give each {format_size_flag(required_worker_limit(self.needs, WORKING_BYTES, threads))}.",
                )
        return sum(info["nthreads"] for info in workers.values())

    def _wait_for_workers(self) -> None:
        seconds = self._run.cluster_timeout or WORKERLESS_SECONDS
        if self._workerless_since is None:
            self._workerless_since = time.monotonic()
            if not self._cluster_process:
                self.progress.say(f"Waiting up to {format_seconds(seconds)} for a worker.")
        elif time.monotonic() - self._workerless_since > seconds:
            raise TokenmillError(
                f"The cluster has had no worker for {format_seconds(seconds)}.",
                "Start some, or raise --cluster-timeout, and rerun.",
            )

    @property
    def stall_counts(self) -> Counter[str]:
        """How often each partition's worker was restarted for lack of progress, by the partition's name."""
        return self._supervisor.stall_counts if self._supervisor else Counter()

    def end_step(self, stage: str) -> None:
        """Publish a step's last stage to the dashboard, and clear the state that belonged to that step."""
        self.progress.stage, self.requirements = stage, self.requirements._replace(output=None, lease_path="")
        self.workload = Workload()
        self.stall_counts.clear()
        if self._supervisor:
            self._supervisor.send_snapshot_now()

    def use_one_large_worker(self) -> bool:
        """Restart the local cluster with one worker that has all the memory. False if that gains nothing."""
        if not self.budget or (self.budget.worker_memory_limit(1) <= self._limit and self.needs == self.budget.needs):
            return False
        self._start_local_cluster(self.budget, 1)
        return True

    def memory_remedy(self, free_bytes: int) -> str:
        """The advice, for an error message, on how to give one task this much memory."""
        if self.budget:
            return f"Rerun with {self.budget.suggest_flags(free_bytes)}"
        limit = required_worker_limit(self.needs, free_bytes)
        return f"Rerun on workers with a memory limit of {format_size_flag(limit)} a thread"

    def _start_local_cluster(self, budget: MemoryBudget, workers: int) -> None:
        self.release()
        self.needs = budget.needs  # new workers hold nothing of an earlier flow
        limit = self._limit = budget.worker_memory_limit(workers)
        start = partial(
            start_local_cluster,
            workers,
            limit,
            self._run.dashboard,
            self.scratch,
            shared_bytes=self.needs.shared_bytes,
            has_dask_pages=budget.has_dask_pages,
        )
        release_free_memory()  # of the planning
        if self._spare_host and self._spare_host.has_kernels != self.needs.has_kernels:
            self._close_spare_host()  # the budget takes Numba to be shared, or not to be there
        self._cluster_process = self._spare_host or ClusterHost(self.scratch, has_kernels=self.needs.has_kernels)
        self._spare_host = None
        address, security, dashboard = self._stack.enter_context(self._cluster_process).call(start)
        self._supervise(self._connect(address, security))
        self._workers = workers
        ceiling = format_bytes(budget.ceiling)
        link = f" Dashboard: {dashboard}/{PAGE}" if dashboard else ""
        self.progress.say(
            f"{plural(workers, 'worker')} of up to {format_bytes(limit)}, under a memory ceiling of {ceiling}.{link}"
        )

    def _supervise(self, client: Client) -> Client:
        supervisor = Supervisor(client, self.progress, self._run.stall_timeout, is_local=bool(self._cluster_process))
        self._client, self._supervisor = client, self._stack.enter_context(supervisor)
        return client

    def _connect(self, address: str, security: Security | None = None) -> Client:
        client = connect(address, (self._run.scheduler and self._run.cluster_timeout) or CONNECT_SECONDS, security)
        self._stack.callback(client.close)
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self._close_spare_host()


@contextmanager
def open_pool(
    run: RunSettings, client: Client | None, progress: Progress, *, runs_one_flow: bool, host: ClusterHost | None
) -> Iterator[WorkerPool]:
    """Open a pool with a new scratch folder. The folder and any local cluster end with the block.

    A `host` that has started early brings its own folder.
    """
    with storage_errors(parent := os.path.abspath(run.spill_dir or tempfile.gettempdir())):
        os.makedirs(parent, exist_ok=True)
        scratch = nullcontext(str(host.scratch)) if host else make_scratch_folder(parent)
    with (
        scratch as path,
        full_disk_errors(path),
        WorkerPool(run, client, Path(path), progress, runs_one_flow=runs_one_flow, host=host) as pool,
    ):
        try:
            yield pool
        except (ClosedClientError, CommClosedError):
            raise TokenmillError(*CONNECTION_LOST) from None


def _check_choice_of_cluster(run: RunSettings, client: object) -> None:
    if client is not None and (not isinstance(client, Client) or client.asynchronous or client.status != "running"):
        raise InputError("client= takes a running, synchronous distributed.Client.", "For an address, use scheduler=.")
    if run.scheduler:
        try:
            get_address_host(run.scheduler)
        except ValueError as error:  # a client that has failed on it would hang as Python exits
            raise InputError(
                f"{error}.", "Give tcp:// or tls://HOST:PORT.", place=f"--scheduler {redact_credentials(run.scheduler)}"
            ) from None
    if client is not None and run.scheduler:
        raise InputError("client= and scheduler= both name a cluster.", "Give one of them.")
    if (client is not None or run.scheduler) and (run.workers or run.worker_memory):
        raise InputError(
            "--workers and --worker-memory size a local cluster, and yours keeps its own size.", "Drop them."
        )


def connect(address: str, seconds: float, security: Security | None = None) -> Client:
    """Connect to a scheduler, which has this long to answer. With no `security`, Dask's configuration applies."""
    place, is_tls = redact_credentials(address), parse_address(address)[0] in ENCRYPTED
    if not (security or dask.config.get("distributed.client.security-loader", None)):  # which brings certificates
        _check_certificates(place)
    try:
        client: Client = Client(address, timeout=seconds, set_as_default=False, security=security)
    except FatalCommClosedError as error:
        cause = getattr(error.__cause__, "reason", None) or str(error).rstrip(". ")
        if "UNKNOWN_CA" in cause:  # the scheduler's alert, which arrives only if it wins against the reset
            cause = "it does not trust the client's certificate"
        raise InputError(f"The TLS handshake with {place} failed: {cause}.", f"Check {CERTIFICATES}.") from None
    except OSError:
        hint = "One that does not trust the client's certificate" if is_tls else "One that requires tls://"
        raise TokenmillError(
            f"No Dask scheduler has answered at {place} in {format_seconds(seconds)}.",
            f"Check --scheduler, or raise --cluster-timeout. {hint} does not answer either.",
        ) from None
    return client


def _check_certificates(place: str) -> None:
    security = Security()
    if security.require_encryption and parse_address(place)[0] == "tcp":
        raise InputError(f"Dask's configuration requires encryption, and {place} has none.", "Give a tls:// address.")
    try:
        context = security.get_connection_args("client")["ssl_context"]
    except (ssl.SSLError, OSError) as error:
        raise InputError(f"The certificates cannot be loaded: {error.strerror}.", f"Check {CERTIFICATES}.") from None
    if parse_address(place)[0] == "tls" and context is None:
        raise InputError(f"{place} needs a client certificate, and none is set.", f"Set {CERTIFICATES}.")
