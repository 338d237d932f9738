"""How far a run has come. Flows write it, and whatever displays it reads it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenmill.flows.machine import Meter


@dataclass
class Progress:
    meter: Meter
    say: Callable[[str], None]
    on_stage: Callable[[], None] = lambda: None
    stage: str = "Starting"
    total_bytes: int | None = None
    unit: str | None = None  # what the stage counts, if not bytes
    reused_bytes: int = 0
    first_report: tuple[float, int, int] | None = None  # its time, and `done` then
    _done: dict[int, tuple[int, int]] = field(default_factory=dict)  # by running partition: bytes and tokens
    _finished: tuple[int, int] = (0, 0)

    def begin(self, stage: str, total_bytes: int | None, unit: str | None = None) -> None:
        self.stage, self.total_bytes, self.unit, self.reused_bytes = stage, total_bytes, unit, 0
        self.first_report, self._done, self._finished = None, {}, (0, 0)
        self.on_stage()

    def start(self, partition: int) -> None:
        self._done[partition] = (0, 0)

    def update(self, partition: int, done_bytes: int, tokens: int) -> None:
        if partition in self._done:  # a report can arrive after the result
            self._done[partition] = (done_bytes, tokens)
            self.first_report = self.first_report or (time.monotonic(), *self.done)

    def finish(self, partition: int, done_bytes: int, tokens: int) -> None:
        self._done.pop(partition, None)
        self._finished = (self._finished[0] + done_bytes, self._finished[1] + tokens)
        self.first_report = self.first_report or (time.monotonic(), *self.done)

    @property
    def done(self) -> tuple[int, int]:
        """The bytes and tokens of this run's own work."""
        parts = [self._finished, *self._done.copy().values()]
        return sum(part[0] for part in parts), sum(part[1] for part in parts)
