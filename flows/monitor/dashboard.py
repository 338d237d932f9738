"""On the scheduler: tokenmill's page of Dask's dashboard, and its Prometheus metrics beside Dask's own."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from dask.utils import key_split
from distributed import SchedulerPlugin
from tornado.web import Application, RequestHandler

from tokenmill.flows.monitor.progress import COMPLETE, STOPPED, ProgressSnapshot

PAGE = "tokenmill"
SNAPSHOT_TOPIC = "tokenmill-snapshots"  # of the events that each driver sends every second
SILENT_SECONDS = 10
KEPT_STEPS = 20
SHOWN_WORKERS = 200
# Dask's pages with logs, exceptions or code. They may quote a record, or the arguments of a task.
PRIVATE_PAGES = r"/(?:info/(?!main/workers|worker/)|exceptions|individual-exceptions|eventstream).*"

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


class StepStatus(NamedTuple):
    """The last snapshot of a step, and how many seconds ago it arrived."""

    snapshot: ProgressSnapshot
    age: float

    @property
    def is_silent(self) -> bool:
        """Whether snapshots of an unfinished step have stopped arriving, as when its driver is killed or cut off."""
        return self.age > SILENT_SECONDS and self.snapshot.stage not in (COMPLETE, STOPPED)


class WorkerStatus(NamedTuple):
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


class DashboardPlugin(SchedulerPlugin):
    """Keeps each output's last snapshot. The driver registers it as it connects, so a scheduler needs no setup."""

    name = "tokenmill"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        """Add the page to the scheduler's web server."""
        self.scheduler = scheduler
        self._snapshots: dict[str, tuple[ProgressSnapshot, float]] = {}  # by output, with the time of arrival
        scheduler.http_application.add_handlers(".*", [(f".*/{PAGE}", _Page, {"plugin": self})])

    def log_event(self, topic: str, msg: Any) -> None:
        """Keep a snapshot that a driver has sent."""
        if topic != SNAPSHOT_TOPIC:
            return
        self._snapshots.pop(msg["output"], None)
        self._snapshots[msg["output"]] = ProgressSnapshot(**msg), time.monotonic()
        if len(self._snapshots) > KEPT_STEPS:
            del self._snapshots[next(iter(self._snapshots))]
        _metrics.serve(self)
        key_split.cache_clear()  # Dask would otherwise keep the split keys of 100,000 finished tasks

    def step_statuses(self) -> list[StepStatus]:
        """List the last snapshot for each output, the newest step first."""
        steps = (StepStatus(snapshot, time.monotonic() - when) for snapshot, when in self._snapshots.values())
        return sorted(steps, key=lambda step: step.age + step.snapshot.seconds)

    def worker_statuses(self) -> list[WorkerStatus]:
        """List the scheduler's workers, those nearest to their memory limit first."""
        rows = (
            WorkerStatus(
                str(worker.name),
                worker.status.name,
                len(worker.processing),
                worker.memory.process,
                worker.memory_limit or 0,
                worker.memory.spilled,
            )
            for worker in self.scheduler.workers.values()
        )
        return sorted(rows, key=lambda row: (-round(row.share, 1), row.name))


class _Page(RequestHandler):
    def initialize(self, plugin: DashboardPlugin) -> None:
        self._plugin = plugin

    def get(self) -> None:
        from tokenmill.flows.monitor.pages import render

        steps, workers = self._plugin.step_statuses(), self._plugin.worker_statuses()
        has_dask_pages = bool(self._plugin.scheduler.http_application.applications)
        self.write(
            render("dashboard", steps=steps, workers=workers, shown=SHOWN_WORKERS, has_dask_pages=has_dask_pages)
        )


class _ForbiddenPage(RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.finish("tokenmill closes this page, which could quote records. The run prints its errors.")


def close_private_pages(scheduler: Any) -> None:
    """Keep the corpus from the other users of the machine, who can all open a local cluster's dashboard."""
    scheduler.http_application.add_handlers(".*", [(PRIVATE_PAGES, _ForbiddenPage)])


class _FirstDaskPage(RequestHandler):
    def initialize(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def get(self) -> None:
        from distributed.dashboard.scheduler import connect

        pages = self._scheduler.http_application
        if self.application in pages.applications:
            pages.applications.remove(self.application)
            connect(pages, self._scheduler.http_server, self._scheduler)
        self.redirect("/" + (self.request.uri or "").lstrip("/\\"))


def serve_dask_pages_on_demand(scheduler: Any) -> None:
    """Add Dask's own pages when one is first asked for. Importing Bokeh would be a tenth of a cluster's start."""
    scheduler.http_application.add_application(Application([(".*", _FirstDaskPage, {"scheduler": scheduler})]))


class _MetricsCollector:
    """A process has one Prometheus registry, so this serves the scheduler that last got a snapshot."""

    plugin: DashboardPlugin | None = None

    def serve(self, plugin: DashboardPlugin) -> None:
        from prometheus_client import REGISTRY

        is_first, self.plugin = self.plugin is None, plugin
        if is_first:
            REGISTRY.register(self)

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        assert self.plugin
        steps, labels = self.plugin.step_statuses(), ["output", "command"]
        for name, field, help in STEP_METRICS:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"tokenmill_{name}", help, labels=labels)
            for step in steps:
                if (value := getattr(step.snapshot, field)) is not None:
                    family.add_metric([step.snapshot.output, step.snapshot.command], value)
            yield family
        stage = GaugeMetricFamily("tokenmill_stage", "1 for the stage that a step is in.", labels=[*labels, "stage"])
        age = GaugeMetricFamily("tokenmill_silence_seconds", "Since the driver last sent news.", labels=labels)
        skipped = CounterMetricFamily("tokenmill_skipped_records", "Records skipped.", labels=[*labels, "reason"])
        for snapshot, seconds in steps:
            stage.add_metric([snapshot.output, snapshot.command, snapshot.stage.split()[0].lower()], 1)
            age.add_metric([snapshot.output, snapshot.command], seconds)
            for reason, count in ({"bad_record": 0} | snapshot.skipped).items():
                skipped.add_metric([snapshot.output, snapshot.command, reason], count)
        yield from (stage, age, skipped)
        workers = self.plugin.worker_statuses()
        for name, field, help in WORKER_METRICS:
            family = GaugeMetricFamily(f"tokenmill_worker_{name}", help, labels=["worker"])
            for worker in workers:
                family.add_metric([worker.name], getattr(worker, field))
            yield family


_metrics = _MetricsCollector()
