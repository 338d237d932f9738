"""How much memory a run is using, now and over time."""

import threading
import time
from typing import Any, Self

import psutil

from tokenmill.tasks.common.system import measure_memory

SAMPLE_SECONDS = 0.1
MOST_SPANS = 400


class _History:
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
    """Samples the memory of this process and of those that it starts from now on."""

    def __init__(self, *, count_caller: bool) -> None:
        self._process = psutil.Process()
        self._others = set(self._process.children(recursive=True))
        self._baseline = 0 if count_caller else measure_memory(self._process)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="tokenmill-meter", daemon=True)
        self.now = self.peak = 0
        self.cluster_bytes = 0  # what the workers of the user's cluster hold
        self.begin_history()

    def begin_history(self) -> None:
        """Start a new, empty history, as each step of a job does."""
        self._history = _History(time.monotonic())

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
