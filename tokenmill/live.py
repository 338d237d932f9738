"""Show a run's progress on standard error: a bar on a terminal or in a notebook, else a line now and then."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tokenmill.flows.monitor.progress import Progress, Snapshot

BAR_SECONDS, LINE_SECONDS = 0.2, 10.0


def _bar(snapshot: Snapshot) -> Table:
    row = Table.grid(padding=(0, 1))
    bar = ProgressBar(total=None if snapshot.share is None else 1, completed=snapshot.share or 0, width=20)
    row.add_row(Text(snapshot.stage), bar, Text(str(snapshot)))
    return row


@contextmanager
def live_progress(progress: Progress, *, quiet: bool) -> Iterator[None]:
    """Show the progress for as long as the block lasts, unless `quiet` is set."""
    console, stop = Console(stderr=True), threading.Event()

    def log_lines() -> None:
        while not stop.wait(LINE_SECONDS):
            snapshot = progress.snapshot()
            progress.say(f"{snapshot.stage}: {snapshot}")

    with ExitStack() as stack:
        if not quiet and (console.is_interactive or _has_widgets(console)):
            live = Live(
                console=console,
                get_renderable=lambda: _bar(progress.snapshot()),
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
