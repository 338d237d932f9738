"""How far a run has come. Flows write it, and whatever displays it takes a snapshot."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import psutil

from tokenmill.tasks.common.system import group_processes, measure_memory
from tokenmill.tasks.common.units import format_bytes, format_seconds
from tokenmill.tasks.io import s3

COMPLETE, STOPPED = "Complete", "Stopped"

SAMPLE_SECONDS = 0.1
MOST_SPANS = 400


class _MemoryHistory:
    """The peak memory of each span of time. The spans double in length whenever there are too many."""

    def __init__(self, started: float) -> None:
        self._started, self.seconds = started, SAMPLE_SECONDS
        self.peaks: dict[int, tuple[int, ...]] = {}

    def add(self, now: float, *values: int) -> None:
        if len(self.peaks) >= MOST_SPANS:
            old, self.peaks, self.seconds = self.peaks, {}, 2 * self.seconds
            for span, peaks in old.items():
                self._raise_peaks(span // 2, peaks)
        self._raise_peaks(int((now - self._started) / self.seconds), values)

    def _raise_peaks(self, span: int, values: tuple[int, ...]) -> None:
        self.peaks[span] = tuple(map(max, values, self.peaks.get(span, values)))


class MemoryMeter:
    """Samples the memory of this process and of those that it starts from now on, or has started in `session`."""

    def __init__(self, *, count_caller: bool, session: int | None = None) -> None:
        self._process = psutil.Process()
        children = self._process.children(recursive=True)
        adopted = group_processes(os.getsid).get(session, ()) if session else ()
        self._others = {child for child in children if child.pid not in adopted}
        self._baseline = 0 if count_caller else measure_memory(self._process)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="tokenmill-meter", daemon=True)
        self.now = self.peak = 0
        self.cluster_bytes = 0  # what the workers of the user's cluster hold
        self.begin_history()

    def begin_history(self) -> None:
        """Start a new, empty history, as each step of a job does."""
        self._history = _MemoryHistory(time.monotonic())

    def history(self) -> dict[str, Any]:
        """List the start of each span of time, with the peak memory on this machine and on the user's cluster."""
        spans = [(round(span * self._history.seconds, 2), *peaks) for span, peaks in self._history.peaks.copy().items()]
        return {name: [span[at] for span in spans] for at, name in enumerate(("seconds", "local", "cluster"))}

    def _watch(self) -> None:
        pause = 0.0
        while not self._stop.wait(pause):
            started = time.thread_time()
            ours = {self._process, *self._process.children(recursive=True)} - self._others
            self.now = max(sum(map(measure_memory, ours)) - self._baseline, 0)
            self.peak = max(self.peak, self.now)
            self._history.add(time.monotonic(), self.now, self.cluster_bytes)
            # The kernel walks every page to give PSS. This keeps that to a fortieth of a core.
            pause = max(SAMPLE_SECONDS, 40 * (time.thread_time() - started))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()


class ProgressSnapshot(NamedTuple):
    """One moment of a step. The terminal, the dashboard and Prometheus all show this."""

    command: str
    output: str
    seconds: float
    stage: str
    unit: str | None  # what the stage counts, if not bytes
    done: int
    total: int | None
    seconds_left: float | None
    partitions: int
    tokens: int
    tokens_per_second: float | None
    memory_bytes: int
    retries: int
    workers_lost: int
    skipped: dict[str, int]

    @property
    def share(self) -> float | None:
        """The fraction of the stage that is done, or None if its total is not known."""
        return 1 if self.stage == COMPLETE else min(self.done / self.total, 1) if self.total else None

    @property
    def amount(self) -> str:
        """How much of the stage is done, in words, such as "1.2 GB of 4 GB"."""
        if self.unit:
            return f"{self.done:,} of {self.total:,} {self.unit}"
        whole = f" of {format_bytes(self.total)}" if self.total else ""
        return format_bytes(self.done) + whole if self.done or whole else ""

    def __str__(self) -> str:
        counts = {"skipped": sum(self.skipped.values()), "retried": self.retries, "workers lost": self.workers_lost}
        figures = (
            self.amount,
            self.tokens_per_second and f"{self.tokens_per_second / 1e6:.1f}M tokens/s",
            f"memory {format_bytes(self.memory_bytes)}",
            *(f"{name} {count:,}" for name, count in counts.items() if count),
            self.seconds_left is not None and f"{format_seconds(self.seconds_left)} left",
        )
        return ", ".join(filter(None, figures))  # type: ignore[arg-type]


@dataclass
class Progress:
    """The counters of the current step, which flows update and displays read through `snapshot`."""

    meter: MemoryMeter
    say: Callable[[str], None]
    on_stage: Callable[[], None] = lambda: None
    _running: dict[int, tuple[int, int]] = field(default_factory=dict)  # by partition: bytes and tokens
    _said: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.begin_step("", "")

    def say_once(self, text: str) -> None:
        """Say something, unless an earlier step of the job has."""
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def begin_step(self, command: str, output: str) -> None:
        """Reset the counters for a new command, or for the next step of a job."""
        self._command, self._output, self._started = command, output, time.monotonic()
        self.retries, self.workers_lost, self.skipped = 0, 0, Counter[str]()
        self._earlier_s3_retries = s3.retry_count()
        self.meter.begin_history()
        self.begin("Starting", None)

    def begin(self, stage: str, total: int | None, unit: str | None = None, *, reused: int = 0) -> None:
        """Start a stage of the step. `total` is its size, in bytes unless `unit` names something else.

        `reused` is the part of that which is done already.
        """
        self.stage, self._total, self._unit, self.reused_bytes, self.partitions = stage, total, unit, reused, 0
        self._first_report: tuple[float, int, int] | None = None  # the time of the first report, and the work then
        self._running, self._finished = {}, (0, 0)
        self.on_stage()

    def start_partition(self, partition: int) -> None:
        """Record that a partition has been submitted."""
        self._running[partition] = (0, 0)

    def update_partition(self, partition: int, done_bytes: int, tokens: int, retries: int = 0) -> None:
        """Record how far a running partition has come, and add the requests that it has retried."""
        self.retries += retries
        if partition in self._running:  # a report can arrive after the result
            self._running[partition] = (done_bytes, tokens)
            self._first_report = self._first_report or (time.monotonic(), *self._work_done())

    def finish_partition(self, partition: int, done_bytes: int, tokens: int, retries: int = 0) -> None:
        """Record that a partition has ended, and add its bytes and tokens to the stage's totals."""
        self.retries += retries
        self._running.pop(partition, None)
        self._finished = (self._finished[0] + done_bytes, self._finished[1] + tokens)
        self._first_report = self._first_report or (time.monotonic(), *self._work_done())

    def _work_done(self) -> tuple[int, int]:
        """The bytes and tokens of this run's own work."""
        parts = [self._finished, *self._running.copy().values()]
        return sum(part[0] for part in parts), sum(part[1] for part in parts)

    def snapshot(self) -> ProgressSnapshot:
        """The current state of the step, with its rate and the time left."""
        now, (work, tokens), total = time.monotonic(), self._work_done(), self._total
        done, is_running = work + self.reused_bytes, self.stage not in (COMPLETE, STOPPED)
        # Rates count from the first report, since the cluster's start says nothing of them.
        since, work_before, tokens_before = self._first_report or (now, work, tokens)
        has_pace = is_running and work > work_before and now > since
        return ProgressSnapshot(
            command=self._command,
            output=self._output,
            seconds=now - self._started,
            stage=self.stage,
            unit=self._unit,
            done=done,
            total=total,
            seconds_left=max(total - done, 0) * (now - since) / (work - work_before) if total and has_pace else None,
            partitions=self.partitions,
            tokens=tokens,
            tokens_per_second=(tokens - tokens_before) / (now - since) if has_pace and tokens > tokens_before else None,
            memory_bytes=self.meter.now,
            retries=self.retries + s3.retry_count() - self._earlier_s3_retries,
            workers_lost=self.workers_lost,
            skipped=dict(self.skipped),
        )
