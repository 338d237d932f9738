"""Run flows for the command and for Python: with a cluster, a memory meter, live progress and a summary."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from tokenmill import display
from tokenmill.dataset import folder_at
from tokenmill.flows.call import Call, Summary
from tokenmill.flows.cluster import Cluster, cluster_for
from tokenmill.flows.machine import Meter
from tokenmill.flows.progress import COMPLETE, STOPPED, Progress
from tokenmill.live import live_progress
from tokenmill.tasks.settings import COMMANDS, ReadSettings, RunSettings, Settings
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.shelves import Shelves


@dataclass(frozen=True)
class Executor:
    cluster: Cluster
    shelves: Shelves

    @property
    def progress(self) -> Progress:
        return self.cluster.progress

    def call(self, settings: Settings, source: Any, output: Any, **arguments: Any) -> Call:
        if ReadSettings not in COMMANDS[settings.command].groups:
            source = folder_at(source, settings.run.storage_option)
        return Call(settings, source, output_folder(output, settings.run), arguments, self.cluster, self.shelves)

    def run(self, call: Call) -> Summary:
        settings, end = call.settings, STOPPED
        self.progress.begin_step(settings.command, str(call.output))
        try:
            with call.claims, live_progress(self.progress, quiet=settings.run.quiet):
                summary: Summary = import_module(f"tokenmill.flows.{settings.command}").run(call)
            end = COMPLETE
        finally:
            self.cluster.end_step(end)
        if not settings.run.quiet:
            display.say(display.describe(settings.command, summary))
        return summary


def output_folder(output: Any, run: RunSettings) -> Folder:
    return folder_at(output, run.output_storage_option or run.storage_option)


@contextmanager
def executor(run: RunSettings, client: Any, *, is_command: bool) -> Iterator[Executor]:
    with Meter(count_caller=is_command) as meter:
        progress = Progress(meter, say=(lambda _: None) if run.quiet else display.say)
        with cluster_for(run, client, progress) as cluster, Shelves(cluster.scratch) as shelves:
            yield Executor(cluster, shelves)


def execute(settings: Settings, source: Any, output: Any, client: Any, is_command: bool, **arguments: Any) -> Summary:
    """One flow on a cluster of its own."""
    with executor(settings.run, client, is_command=is_command) as ready:
        summary = ready.run(ready.call(settings, source, output, **arguments))
    return conclude(summary, settings.run, is_command=is_command)


def conclude(summary: Summary, run: RunSettings, *, is_command: bool) -> Summary:
    """The JSON comes last, so it is also the last line of a log that holds both streams."""
    for warning in summary["warnings"] if is_command else ():
        display.say(f"Warning: {warning}")
    if run.json_:
        display.print_json(summary)
    return summary
