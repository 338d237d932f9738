"""Run flows for the command and for Python: with a worker pool, a memory meter, live progress and a summary."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from distributed import Client
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tokenmill import display
from tokenmill.dataset import DatasetLike, dataset_folder, named_datasets, to_folder
from tokenmill.flows.command import Command, DatasetRequest, Request, TextRequest
from tokenmill.flows.commands import load_command
from tokenmill.flows.context import FlowContext
from tokenmill.flows.monitor.progress import COMPLETE, STOPPED, MemoryMeter, Progress, ProgressSnapshot
from tokenmill.flows.runtime.collections import choose_client, default_client
from tokenmill.flows.runtime.forking import ClusterHost
from tokenmill.flows.runtime.pool import WorkerPool, open_pool
from tokenmill.flows.transaction import Plan, transact
from tokenmill.tasks.common.errors import InputChanged, InputError, TokenmillError
from tokenmill.tasks.config.groups import RunSettings
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.summary import DryRun, Summary
from tokenmill.tasks.encode.cache import cache_home
from tokenmill.tasks.encode.load import TOKENIZER_FILE
from tokenmill.tasks.io.disk_index import DiskIndex
from tokenmill.tasks.io.files import is_within, redact_credentials
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sources.sql.connect import is_database_url, redact_database_url

if TYPE_CHECKING:
    from tokenmill.flows.commands.compare import Comparison

RESTARTS = 4
UNUSED_CLIENT = "A default Dask client exists, but this run uses a local cluster of its own. Pass client= to use yours."

BAR_SECONDS, LINE_SECONDS = 0.2, 10.0


@dataclass(frozen=True)
class Runner:
    """Runs one flow, or the steps of a job, on one pool."""

    pool: WorkerPool
    disk_index: DiskIndex

    @property
    def progress(self) -> Progress:
        """Where the flows say how far they have come."""
        return self.pool.progress

    def context(self, settings: Settings, output: Any) -> FlowContext:
        """All that a flow is given, beside its request."""
        return FlowContext(settings, to_output_folder(output, settings.run), self.pool, self.disk_index)

    def run(self, context: FlowContext, request: Request) -> Summary | DryRun:
        """Plan and run a command, and do so again if a database changes under it."""
        restarts = RESTARTS if isinstance(request, TextRequest) and request.can_be_read_again else 0
        while True:
            try:
                return self._run_once(context, request)
            except InputChanged as error:
                if not restarts:
                    raise TokenmillError(error.with_flags(), "Once the database is at rest, rerun to resume.") from None
                self.progress.say(f"{error.with_flags()} Starting over, and keeping what has not changed.")
            restarts -= 1
            self.pool.release()  # on the user's cluster, the tasks of that attempt end at their next batch
            if self.progress.partitions:  # with none done, the next attempt would build on the output that it replaces
                context = replace(context, settings=context.settings.updated(RunSettings, overwrite=False))

    def _run_once(self, context: FlowContext, request: Request) -> Summary | DryRun:
        settings = context.settings
        self.progress.begin_step(settings.command, str(context.output))
        last_stage = STOPPED
        try:
            with context.resources, live_progress(self.progress, quiet=settings.run.quiet):
                command = load_command(settings.command)
                plan = command.plan(context, request)
                result = _dry_run(command, plan) if settings.run.dry_run else transact(context, plan)
            last_stage = COMPLETE
        finally:
            self.pool.end_step(last_stage)
        if not settings.run.quiet:
            display.say(display.describe(settings.command, result))
        return result


def _dry_run(command: Command[Any], plan: Plan) -> DryRun:
    return plan.dry_run() | {"redone_in_full": list(filter(None, [command.redone_in_full]))}


def to_output_folder(output: Any, run: RunSettings) -> Folder:
    """The output, with the storage options that are meant for it."""
    return to_folder(output, run.output_storage_option or run.storage_option)


def dataset_request(settings: Settings, datasets: Any, against: Sequence[DatasetLike] = ()) -> DatasetRequest:
    """Find the folders that a command is to read: one dataset or several as `mix` takes them, and `--against`."""
    run = settings.run
    named = named_datasets(datasets) if load_command(settings.command).reads_several else {"": datasets}
    folders = {name: dataset_folder(dataset, run.storage_option) for name, dataset in named.items()}
    return DatasetRequest(folders, [dataset_folder(dataset, run.storage_option) for dataset in against])


def check_working_folders(run: RunSettings, dataset: Folder) -> None:
    """Raise InputError if the spill folder or the cache lies in a dataset, whose readers would take it for data."""
    dataset = output_root(dataset)
    for name, place in (("--spill-dir", run.spill_dir), ("TOKENMILL_CACHE", str(cache_home()))):
        if place and is_within(place, dataset.url):
            raise InputError(f"{name} {place} is, or is inside, {dataset}.", "Give it a folder of its own.")


@contextmanager
def open_runner(
    run: RunSettings, client: Client | None, *, is_command: bool, runs_one_flow: bool, host: ClusterHost | None = None
) -> Iterator[Runner]:
    """A runner whose local cluster, if it starts one, ends with the block."""
    with MemoryMeter(count_caller=is_command, session=host.pid if host else None) as meter:
        progress = Progress(meter, say=(lambda _: None) if run.quiet else display.say)
        if client is None and not run.scheduler and default_client():
            progress.say(UNUSED_CLIENT)
        with (
            open_pool(run, client, progress, runs_one_flow=runs_one_flow, host=host) as pool,
            DiskIndex(pool.scratch) as disk_index,
        ):
            yield Runner(pool, disk_index)


def execute(
    settings: Settings,
    request: Request,
    output: Any,
    client: Client | None,
    *,
    is_command: bool,
    host: ClusterHost | None = None,
) -> Summary | DryRun:
    """Run one command, and conclude it. `host` is a local cluster's process that has started early."""
    check_working_folders(settings.run, to_output_folder(output, settings.run))
    if settings.dropped:
        check_working_folders(settings.run, to_output_folder(settings.dropped, settings.run))
    if isinstance(request, DatasetRequest):
        for dataset in (*request.datasets.values(), *request.against):
            check_working_folders(settings.run, dataset)
    elif client is None and not settings.run.scheduler:
        client = choose_client(request.source, settings.run)
    with open_runner(settings.run, client, is_command=is_command, runs_one_flow=True, host=host) as runner:
        result = runner.run(runner.context(settings, output), request)
    print_result(result, settings.run, is_command=is_command)
    return result


def print_result(result: Summary | DryRun, run: RunSettings, *, is_command: bool) -> None:
    """Print the warnings and the JSON. That comes last, so it is also the last line of a log of both streams."""
    if is_command:
        for warning in result["warnings"]:
            display.say(f"Warning: {warning}")
    if run.json_:
        display.print_json(result)


def _render_progress_bar(snapshot: ProgressSnapshot) -> Table:
    row = Table.grid(padding=(0, 1))
    bar = ProgressBar(total=None if snapshot.share is None else 1, completed=snapshot.share or 0, width=20)
    row.add_row(Text(snapshot.stage), bar, Text(str(snapshot)))
    return row


@contextmanager
def live_progress(progress: Progress, *, quiet: bool) -> Iterator[None]:
    """Show the progress on standard error: a bar on a terminal or in a notebook, else a line now and then."""
    console, stop = Console(stderr=True), threading.Event()

    def log_lines() -> None:
        while not stop.wait(LINE_SECONDS):
            snapshot = progress.snapshot()
            progress.say(f"{snapshot.stage}: {snapshot}")

    with ExitStack() as stack:
        if not quiet and (console.is_interactive or _has_widgets(console)):
            live = Live(
                console=console,
                get_renderable=lambda: _render_progress_bar(progress.snapshot()),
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


def run_comparison(inputs: Any, tokenizers: Any, settings: Settings, *, is_command: bool) -> "Comparison":
    """Measure each tokenizer on each input. Either is a path or a name, a list of those, or a dict by name."""
    from tokenmill.flows.commands import compare  # as every command is, it is imported only when it runs

    inputs, tokenizers = _by_name(inputs, "input"), _by_name(tokenizers, "tokenizer")
    for name in inputs if is_command else ():
        if os.path.exists(os.path.join(name, TOKENIZER_FILE)):
            raise InputError(f"{name} is a tokenizer, and not an input.", "Put --tokenizer before each tokenizer.")
    with open_runner(settings.run, None, is_command=is_command, runs_one_flow=True) as runner:
        context = runner.context(settings, runner.pool.scratch / "compare")
        runner.progress.begin_step(settings.command, ", ".join(inputs))
        with context.resources, live_progress(runner.progress, quiet=settings.run.quiet):
            return compare.run(context, inputs, tokenizers)


def _by_name(given: Any, kind: str) -> dict[str, Any]:
    items = given if isinstance(given, list | tuple | Mapping) else [given]
    if not items:
        raise InputError(f"There is no {kind} to compare.", "Give at least one.")
    if isinstance(items, Mapping):
        return {str(name): item for name, item in items.items()}
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise InputError(f"Each {kind} that is an object needs a name.", "Pass a dict, such as {'mine': ...}.")
    return {
        redact_database_url(item) if is_database_url(item) else redact_credentials(os.fspath(item)): item
        for item in items
    }
