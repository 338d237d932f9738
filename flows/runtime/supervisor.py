"""Poll the cluster once a second: check new workers, restart stuck ones, and send the dashboard the run's progress.

It runs on the client's event loop, so it goes on while the driver waits for a task or reads its input.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Collection
from contextlib import suppress
from importlib.metadata import version
from typing import Any, Self

from distributed import Client

from tokenmill.flows.monitor.dashboard import SNAPSHOT_TOPIC, DashboardPlugin
from tokenmill.flows.monitor.progress import Progress
from tokenmill.flows.runtime.subprocesses import kill_worker
from tokenmill.flows.runtime.worker import STALLED
from tokenmill.tasks.common.errors import TokenmillError
from tokenmill.tasks.common.system import check_versions, installed_versions
from tokenmill.tasks.common.units import format_seconds

WorkerInfo = dict[str, Any]  # a worker, as the scheduler describes it

POLL_SECONDS = 1.0
PAUSED_SECONDS = 10  # time enough to spill, which is all that could wake a worker that runs nothing
REQUEST_SECONDS = 5
NOTICE_SECONDS = 1.5  # for the driver to withdraw a partition that it gives up, before another worker gets it
LAST_REQUEST_SECONDS = 2
CONNECTION_LOST = "The connection to the cluster was lost.", "Rerun the command to resume."


def _would_lose_data(addresses: Collection[str], dask_scheduler: Any) -> bool:
    """On the scheduler: whether only these workers hold data that Dask cannot compute again, such as scattered data."""
    ending = {worker for address, worker in dask_scheduler.workers.items() if address in addresses}
    waiting, seen = [task for worker in ending for task in worker.has_what], set()
    while waiting:
        if (task := waiting.pop()) in seen or not ending.issuperset(task.who_has or ()):
            continue
        if task.run_spec is None or task.has_lost_dependencies:
            return True
        seen.add(task)
        waiting += task.dependencies
    return False


class Supervisor:
    """Watches a cluster in the background for as long as its `with` block lasts."""

    def __init__(self, client: Client, progress: Progress, stall_seconds: float, *, is_local: bool) -> None:
        self._client: Any = client  # on its own loop its methods are coroutines, which its types do not say
        self._progress, self._stall_seconds, self._is_local = progress, stall_seconds, is_local
        self._answer_seconds = max(stall_seconds, 60)  # for the scheduler
        self.workers: dict[str, WorkerInfo] = {}
        self.stall_counts = Counter[str]()  # by the name of the partition
        self.protects_results = False  # a worker that holds any is not ours to restart
        self._unchanged_since: dict[str, tuple[object, float]] = {}  # by worker: its state, and since when
        self._restarted: set[str] = set()
        self._requests: set[asyncio.Future[Any]] = set()
        self._failure: TokenmillError | None = None

    def __enter__(self) -> Self:
        try:
            self._client.sync(self._start, callback_timeout=self._answer_seconds)
        except OSError:
            raise TokenmillError(*CONNECTION_LOST) from None
        self.check()
        self._polling = asyncio.run_coroutine_threadsafe(self._keep_polling(), self._client.loop.asyncio_loop)
        return self

    def __exit__(self, *_: object) -> None:
        self._polling.cancel()
        if self._requests:  # such as a restart, without which a stuck worker would outlast the run
            with suppress(Exception):
                self._client.sync(self._finish_requests, callback_timeout=NOTICE_SECONDS + LAST_REQUEST_SECONDS)

    def check(self) -> None:
        """Raise the error that the background watch has found, if there is one."""
        if self._failure:
            raise self._failure

    def send_snapshot_now(self) -> None:
        """Send a snapshot to the scheduler at once, since the next periodic one may miss the end of a step."""
        with suppress(Exception):  # the cluster may be why it has ended
            self._client.sync(self._send_snapshot, callback_timeout=LAST_REQUEST_SECONDS)

    async def _start(self) -> None:
        if not self._is_local:
            # A task that cannot be unpickled would end its process, so this uses the standard library alone.
            found = {}
            for name in installed_versions():
                with suppress(ImportError):
                    found[name] = await self._client.run_on_scheduler(version, name)
            check_versions("The scheduler", found, installed_versions())
        await self._client.register_plugin(DashboardPlugin())
        await self._poll()
        await self._finish_requests()

    async def _finish_requests(self) -> None:
        await asyncio.gather(*self._requests)

    async def _keep_polling(self) -> None:
        while not self._failure:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await asyncio.wait_for(self._poll(), self._answer_seconds)
            except Exception:  # a client that has lost its scheduler fails in many ways
                self._failure = TokenmillError(*CONNECTION_LOST)

    async def _poll(self) -> None:
        workers: dict[str, WorkerInfo] = (await self._client.scheduler.identity(n_workers=-1))["workers"]
        if (new := list(workers.keys() - self.workers.keys())) and not self._is_local:
            self._send_in_background(self._check_worker_versions(new))
        for address in self.workers.keys() - workers.keys():
            self._progress.workers_lost += 1
            self._unchanged_since.pop(address, None)
        self.workers = workers
        self._restarted &= workers.keys()
        for address in workers.keys() - self._restarted:
            if cause := self._find_problem(address, workers[address]):
                await self._restart_or_fail(address, cause)
        if not self._is_local:
            self._progress.meter.cluster_bytes = sum(info["metrics"].get("memory", 0) for info in workers.values())
        await self._send_snapshot()

    async def _restart_or_fail(self, address: str, cause: str) -> None:
        ending = {address, *self._restarted}
        if self._is_protected(self.workers[address]) or (
            not self._is_local and await self._client.run_on_scheduler(_would_lose_data, ending)
        ):
            self._failure = TokenmillError(
                f"The worker {address} {cause}. It holds results that may be yours, so it was not restarted.",
                "Restart it, or give the workers more memory, and rerun to resume.",
            )
            return
        self._progress.say(f"Restarting the worker {address}, which {cause}.")
        self._restarted.add(address)
        self._send_in_background(self._restart(address))

    def _is_protected(self, info: WorkerInfo) -> bool:
        return self.protects_results and bool(info["metrics"].get("task_counts", {}).get("memory"))

    async def _send_snapshot(self) -> None:
        await self._client.log_event(SNAPSHOT_TOPIC, self._progress.snapshot()._asdict())

    def _find_problem(self, address: str, info: WorkerInfo) -> str | None:
        metrics, now, stall = info["metrics"], time.monotonic(), format_seconds(self._stall_seconds)
        is_paused = self._is_paused_idle(info)
        state = "paused" if is_paused else info["last_seen"]
        if self._unchanged_since.get(address, (None,))[0] != state:
            self._unchanged_since[address] = state, now
        patience = PAUSED_SECONDS if is_paused and not self._is_protected(info) else self._stall_seconds
        if now - self._unchanged_since[address][1] > patience:
            return "is paused at its memory limit, and runs nothing" if is_paused else f"has not answered for {stall}"
        for label in metrics.get(STALLED, ()):
            self.stall_counts[label] += 1
            return f"has made no progress on {label}"
        return None

    def _is_paused_idle(self, info: WorkerInfo) -> bool:
        """Whether a worker is paused and runs nothing.

        One that holds results, which may be someone else's, counts only if the run cannot do without it.
        """
        tasks = info["metrics"].get("task_counts", {})
        if info["status"] != "paused" or tasks.get("executing"):
            return False
        is_needed = tasks.get("ready") or not any(other["status"] == "running" for other in self.workers.values())
        return bool(is_needed or not tasks.get("memory"))

    def _send_in_background(self, request: Awaitable[None]) -> None:
        """Run a request in the background, since a stuck worker could hold it up."""
        self._requests.add(task := asyncio.ensure_future(request))
        task.add_done_callback(self._requests.discard)

    async def _restart(self, address: str) -> None:
        await asyncio.sleep(NOTICE_SECONDS)
        with suppress(Exception):
            if self.workers[address]["nanny"]:
                await asyncio.wait_for(self._client.run(kill_worker, workers=[address], nanny=True), REQUEST_SECONDS)
                return
        # With no nanny that answers, its tasks go to others. Whatever started it may start another.
        with suppress(Exception):  # the next poll finds out that the scheduler is gone
            await self._client.scheduler.unregister(address=address, stimulus_id=f"tokenmill-{time.time()}")

    async def _check_worker_versions(self, addresses: list[str]) -> None:
        found: dict[str, dict[str, Any]] = {}
        with suppress(Exception):  # one that is busy or leaving is still checked by each task that it runs
            for name in installed_versions():
                asking = self._client.run(version, name, workers=addresses, on_error="return")
                for address, seen in (await asyncio.wait_for(asking, REQUEST_SECONDS)).items():
                    if isinstance(seen, str | ImportError):
                        found.setdefault(address, dict(installed_versions()))[name] = seen
        try:
            for address, versions in found.items():
                check_versions(f"The worker {address}", versions, installed_versions())
        except TokenmillError as error:
            self._failure = error
