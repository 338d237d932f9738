"""On the scheduler: tokenmill's Prometheus metrics, which are served beside Dask's own at /metrics."""

from collections.abc import Iterator
from typing import Any

from tokenmill.flows.monitor.status import steps_on, workers_on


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


def serve_metrics(scheduler: Any) -> None:
    """Have /metrics show this scheduler's runs."""
    from prometheus_client import REGISTRY

    is_first = _metrics.scheduler is None
    _metrics.scheduler = scheduler
    if is_first:
        REGISTRY.register(_metrics)
