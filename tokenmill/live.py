"""Show a run's progress on standard error: a bar on a terminal or in a notebook, else a line now and then."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import NamedTuple

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tokenmill.flows.progress import Progress
from tokenmill.tasks.units import format_bytes, format_seconds

BAR_SECONDS, LINE_SECONDS = 0.2, 10.0


class Reading(NamedTuple):
    stage: str
    share: float | None
    figures: str


def reading_of(progress: Progress, now: float) -> Reading:
    (work, tokens), total = progress.done, progress.total_bytes
    done, figures = work + progress.reused_bytes, []
    # Rates count from the first report, since the cluster's start says nothing of them.
    since, before, tokens_before = progress.first_report or (now, 0, 0)
    if progress.unit:
        figures.append(f"{done:,} of {total:,} {progress.unit}")
    elif done or total:
        figures.append(format_bytes(done) + (f" of {format_bytes(total)}" if total else ""))
    if now > since and tokens > tokens_before:
        figures.append(f"{(tokens - tokens_before) / (now - since) / 1e6:.1f}M tokens/s")
    figures.append(f"memory {format_bytes(progress.meter.now)}")
    if total and work > before:
        figures.append(f"{format_seconds(max(total - done, 0) * (now - since) / (work - before))} left")
    return Reading(progress.stage, min(done / total, 1) if total else None, ", ".join(figures))


def _bar(reading: Reading) -> Table:
    row = Table.grid(padding=(0, 1))
    bar = ProgressBar(total=None if reading.share is None else 1, completed=reading.share or 0, width=20)
    row.add_row(Text(reading.stage), bar, Text(reading.figures))
    return row


@contextmanager
def live_progress(progress: Progress, *, quiet: bool) -> Iterator[None]:
    console, stop = Console(stderr=True), threading.Event()

    def log_lines() -> None:
        while not stop.wait(LINE_SECONDS):
            reading = reading_of(progress, time.monotonic())
            progress.say(f"{reading.stage}: {reading.figures}")

    with ExitStack() as stack:
        if not quiet and (console.is_interactive or _has_widgets(console)):
            live = Live(
                console=console,
                get_renderable=lambda: _bar(reading_of(progress, time.monotonic())),
                refresh_per_second=1 / BAR_SECONDS,
                transient=True,
                redirect_stdout=False,
            )
            stack.enter_context(live)
            stack.callback(setattr, progress, "on_stage", progress.on_stage)
            progress.on_stage = live.refresh  # so that a short stage shows too
        elif not quiet:
            threading.Thread(target=log_lines, name="tokenmill-progress", daemon=True).start()
            stack.callback(stop.set)
        yield


def _has_widgets(console: Console) -> bool:
    """A notebook can redraw a bar only through ipywidgets."""
    return console.is_jupyter and find_spec("ipywidgets") is not None
