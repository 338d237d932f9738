"""On the scheduler: the tokenmill page of Dask's dashboard, and the metrics beside Dask's own at /metrics.

Each driver sends it a reading every second.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from dask.utils import key_split
from tornado.web import RequestHandler

from tokenmill.flows.progress import COMPLETE, STOPPED, Reading

PAGE = "tokenmill"
SILENT_SECONDS = 10
KEPT_STEPS, SHOWN_WORKERS = 20, 200


class Step(NamedTuple):
    reading: Reading
    age: float

    @property
    def is_silent(self) -> bool:
        """Its driver was killed, or is cut off."""
        return self.age > SILENT_SECONDS and self.reading.stage not in (COMPLETE, STOPPED)


class WorkerRow(NamedTuple):
    name: str
    status: str
    tasks: int
    memory_bytes: int
    limit_bytes: int
    spilled_bytes: int

    @property
    def share(self) -> float:
        return self.memory_bytes / self.limit_bytes if self.limit_bytes else 0


def steps_on(scheduler: Any) -> list[Step]:
    """The last reading for each output, the newest first."""
    steps = (Step(reading, time.monotonic() - when) for reading, when in scheduler.extensions[PAGE].values())
    return sorted(steps, key=lambda step: step.age + step.reading.seconds)


def _record(last: dict[str, tuple[Reading, float]], reading: dict[str, Any]) -> None:
    last.pop(reading["output"], None)
    last[reading["output"]] = Reading(**reading), time.monotonic()
    if len(last) > KEPT_STEPS:
        del last[next(iter(last))]
    key_split.cache_clear()  # it would keep the keys of 100,000 finished tasks


def workers_on(scheduler: Any) -> list[WorkerRow]:
    """The fullest first."""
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


class _Page(RequestHandler):
    def initialize(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def get(self) -> None:
        from tokenmill.flows.pages import render

        steps, workers = steps_on(self._scheduler), workers_on(self._scheduler)
        self.write(render("dashboard", steps=steps, workers=workers, shown=SHOWN_WORKERS))


class _Metrics:
    """A process has one registry, so this serves the scheduler that it was last given."""

    scheduler: Any = None

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        steps, labels = steps_on(self.scheduler), ["output", "command"]
        for name, field, help in STEP_METRICS:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"tokenmill_{name}", help, labels=labels)
            for step in steps:
                if (value := getattr(step.reading, field)) is not None:
                    family.add_metric([step.reading.output, step.reading.command], value)
            yield family
        stage = GaugeMetricFamily("tokenmill_stage", "1 for the stage that a step is in.", labels=[*labels, "stage"])
        age = GaugeMetricFamily("tokenmill_silence_seconds", "Since the driver last sent news.", labels=labels)
        skipped = CounterMetricFamily("tokenmill_skipped_records", "Records skipped.", labels=[*labels, "reason"])
        for reading, seconds in steps:
            stage.add_metric([reading.output, reading.command, reading.stage.split()[0].lower()], 1)
            age.add_metric([reading.output, reading.command], seconds)
            for reason, count in ({"bad_record": 0} | reading.skipped).items():
                skipped.add_metric([reading.output, reading.command, reason], count)
        yield from (stage, age, skipped)
        workers = workers_on(self.scheduler)
        for name, field, help in WORKER_METRICS:
            family = GaugeMetricFamily(f"tokenmill_worker_{name}", help, labels=["worker"])
            for worker in workers:
                family.add_metric([worker.name], getattr(worker, field))
            yield family


STEP_METRICS = (
    ("progress_ratio", "share", "The share of the current stage that is done."),
    ("remaining_seconds", "seconds_left", "The time left in the current stage."),
    ("partitions_total", "partitions", "Partitions done or reused in the current stage."),
    ("tokens_total", "tokens", "Tokens written in the current stage."),
    ("retries_total", "retries", "Partitions and S3 requests that were tried again."),
    ("workers_lost_total", "workers_lost", "Workers that died, left or were restarted."),
    ("local_memory_bytes", "memory_bytes", "The memory of the driver and of any local workers."),
)
WORKER_METRICS = (
    ("memory_bytes", "memory_bytes", "The memory of a worker's process."),
    ("memory_limit_bytes", "limit_bytes", "A worker's limit, or 0 for none."),
    ("spilled_bytes", "spilled_bytes", "What a worker has spilled to disk."),
)
_metrics = _Metrics()


def install(dask_scheduler: Any) -> None:
    """The driver runs this as it connects, so a scheduler needs no configuration."""
    from prometheus_client import REGISTRY

    is_first, _metrics.scheduler = _metrics.scheduler is None, dask_scheduler
    if PAGE in dask_scheduler.extensions:
        return
    last = dask_scheduler.extensions.setdefault(PAGE, {})
    dask_scheduler.handlers["tokenmill_record"] = lambda reading: _record(last, reading)
    if is_first:
        REGISTRY.register(_metrics)
    application = dask_scheduler.http_application
    application.add_handlers(".*", [(f".*/{PAGE}", _Page, {"scheduler": dask_scheduler})])
    # Dask has no hook for its navigation bar. If this misses, the page is still there.
    with suppress(Exception):
        status = application.applications[0].applications["/status"].application.handlers[0]
        status._func.args[1]["pages"].insert(1, PAGE)
