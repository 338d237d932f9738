"""On the scheduler: what the dashboard's page and the metrics both show. Each driver sends a snapshot every second."""

import time
from typing import Any, NamedTuple

from tokenmill.flows.monitor.progress import COMPLETE, STOPPED, Snapshot

EXTENSION = "tokenmill"  # the key of the snapshots among the scheduler's extensions
SILENT_SECONDS = 10
KEPT_STEPS = 20


class StepStatus(NamedTuple):
    """The last snapshot of a step, and how many seconds ago it arrived."""

    snapshot: Snapshot
    age: float

    @property
    def is_silent(self) -> bool:
        """Whether snapshots of an unfinished step have stopped arriving, as when its driver is killed or cut off."""
        return self.age > SILENT_SECONDS and self.snapshot.stage not in (COMPLETE, STOPPED)


class WorkerRow(NamedTuple):
    """One worker's state, as the dashboard and the metrics show it."""

    name: str
    status: str
    tasks: int
    memory_bytes: int
    limit_bytes: int
    spilled_bytes: int

    @property
    def share(self) -> float:
        """The fraction of its memory limit that the worker uses, or 0 if it has no limit."""
        return self.memory_bytes / self.limit_bytes if self.limit_bytes else 0


def steps_on(scheduler: Any) -> list[StepStatus]:
    """The last snapshot for each output, the newest first."""
    steps = (
        StepStatus(snapshot, time.monotonic() - when) for snapshot, when in scheduler.extensions[EXTENSION].values()
    )
    return sorted(steps, key=lambda step: step.age + step.snapshot.seconds)


def record(last: dict[str, tuple[Snapshot, float]], snapshot: dict[str, Any]) -> None:
    """Keep the snapshot that a driver has sent."""
    last.pop(snapshot["output"], None)
    last[snapshot["output"]] = Snapshot(**snapshot), time.monotonic()
    if len(last) > KEPT_STEPS:
        del last[next(iter(last))]


def workers_on(scheduler: Any) -> list[WorkerRow]:
    """The scheduler's workers, those nearest to their memory limit first."""
    rows = (
        WorkerRow(
            str(worker.name),
            worker.status.name,
            len(worker.processing),
            worker.memory.process,
            worker.memory_limit or 0,
            worker.memory.spilled,
        )
        for worker in scheduler.workers.values()
    )
    return sorted(rows, key=lambda row: (-round(row.share, 1), row.name))
