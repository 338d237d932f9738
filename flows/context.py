"""What every flow is given, and how it reports on its run."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import cast

from tokenmill.flows.monitor.progress import Progress
from tokenmill.flows.output.lease import Lease, is_leased, lease_wait_seconds
from tokenmill.flows.output.resume import EarlierRuns, find_earlier_runs
from tokenmill.flows.output.swap import swap
from tokenmill.flows.runtime.child import run_in_child
from tokenmill.flows.runtime.pool import WorkerPool
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.dataset.history import is_swapping
from tokenmill.tasks.dataset.summary import DryRun, RunFacts
from tokenmill.tasks.encode.cache import compiling_notice, is_compiled
from tokenmill.tasks.io.disk_index import DiskIndex
from tokenmill.tasks.io.files import absolute_url
from tokenmill.tasks.io.folder import Folder


@dataclass(frozen=True)
class FlowContext:
    """One run of a command: its settings, its output, and the pool that it runs on."""

    settings: Settings
    output: Folder
    pool: WorkerPool
    disk_index: DiskIndex
    started: float = field(default_factory=time.monotonic)
    resources: ExitStack = field(default_factory=ExitStack)  # leases and connections; whoever runs the flow closes it

    @property
    def progress(self) -> Progress:
        """Where the flow says how far it has come."""
        return self.pool.progress

    @property
    def dropped(self) -> Folder | None:
        """The folder of `--dropped`, which has the output's storage options."""
        return Folder(absolute_url(path), self.output.options) if (path := self.settings.dropped) else None

    def find_earlier_runs(self, folder: Folder | None = None, kind: str | None = None) -> EarlierRuns:
        """Find the runs of this command on the output, or those of some `kind` on another folder that it writes.

        The checks are to see the folder at rest, so this first waits out another run if it may, and completes a swap.
        """
        run, folder = self.settings.run, folder or self.output
        if not run.dry_run and (is_swapping(folder) or (lease_wait_seconds() and is_leased(folder))):
            with Lease(folder, self.progress.say):
                if is_swapping(folder):
                    swap(folder)
        earlier = find_earlier_runs(folder, self.disk_index, overwrite=run.overwrite)
        return earlier.matching_command(kind or self.settings.command)

    def compile_once(self, kernels: object, compile: Callable[[], None], purpose: str) -> None:
        """Fill this machine's cache with some kernels, unless it has them, so that no worker has to compile."""
        if not is_compiled(kernels):
            self.progress.begin("Compiling", None)
            self.progress.say_once(compiling_notice(purpose))
            self.pool.prepare_for_loading(expects_kernels=True)
            run_in_child("compiles", self.pool.scratch, compile)

    def facts(
        self, warnings: Iterable[str], reused: int = 0, engine: str | None = None, engine_reason: str | None = None
    ) -> RunFacts:
        """The facts of this run so far."""
        now = self.progress.snapshot()
        return {
            "partitions_reused": reused,
            "engine": engine,
            "engine_reason": engine_reason,
            "workers": self.pool.most_workers,
            "workers_lost": now.workers_lost,
            "retries": now.retries,
            "memory_bytes": self.pool.budget.ceiling if self.pool.budget else None,
            "peak_memory_bytes": self.progress.meter.peak,
            "seconds": round(time.monotonic() - self.started, 2),
            "warnings": list(warnings),
        }

    def dry_run(self, partitions: int | None, input_bytes: int | None, facts: RunFacts) -> DryRun:
        """The result of a dry run that has no estimates."""
        plan = {"dry_run": True, "output": str(self.output), "partitions": partitions, "input_bytes": input_bytes}
        return cast(DryRun, {**plan, "records": None, "rows": None, "tokens": None, "skipped": {}, **facts})
