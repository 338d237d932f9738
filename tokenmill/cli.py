"""The `tokenmill` command. Its flags come from the settings, and the rest is imported only when it runs."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import click

from tokenmill import display
from tokenmill.flows.commands import COMMANDS, load_command
from tokenmill.tasks.common.errors import InputError, TokenmillError
from tokenmill.tasks.common.memory import COLLECTION_THRESHOLD
from tokenmill.tasks.common.units import format_bytes, plural
from tokenmill.tasks.config.groups import RunSettings
from tokenmill.tasks.config.settings import (
    CLEAN,
    COMPARE,
    RUN,
    TOKENIZE,
    TRAIN,
    CommandSchema,
    Settings,
    keyword_fields,
)
from tokenmill.tasks.config.values import format_setting, keyword_to_flag, literal_choices

if TYPE_CHECKING:
    from tokenmill.tasks.io.folder import Folder


EXAMPLE = "tokenmill tokenize corpus/ --tokenizer openai-community/gpt2 --output ids --memory 2GB"

# What most runs need. A command's help starts with its own flags and these.
COMMON = ("text", "chat", "max_length", "append_eos", "vocab_size", "memory", "dry_run", "overwrite")
FIRST_HEADING = "What most runs need"

RETRY_SECONDS = 0.05


def _make_click_option(name: str, field: Any) -> click.Option:
    extra, help = field.json_schema_extra, field.description
    if field.annotation is bool:
        return click.Option([keyword_to_flag(name)], is_flag=True, help=help)
    metavar = extra["metavar"] or "|".join(literal_choices(field.annotation))
    if field.default and not field.is_required():
        help += f" Default: {(format_bytes if metavar == 'SIZE' else format_setting)(field.default)}."
    return click.Option(
        [keyword_to_flag(name)], metavar=metavar, multiple=extra["repeatable"], required=field.is_required(), help=help
    )


def setting_flags(schema: CommandSchema, *only: str) -> list[click.Parameter]:
    """A flag for each of a command's settings, or just for those named in `only`."""
    fields = schema.keywords
    return [_make_click_option(name, fields[name]) for name in only or fields]


class SettingsCommand(click.Command):
    """A command with a flag for each setting. Its help lists the usual flags first, and the others by group."""

    def __init__(self, *arguments: Any, schema: CommandSchema, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.schema = schema
        self.params += setting_flags(schema)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the flags to the help, in one section for each group."""
        headings = {name: group.__doc__ for group in self.schema.groups for name in keyword_fields(group)}
        headings = {name: heading for name, heading in headings.items() if name not in COMMON}
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                sections.setdefault(headings.get(parameter.name or "") or FIRST_HEADING, []).append(record)
        for heading, records in sorted(sections.items(), key=lambda section: section[0] != FIRST_HEADING):
            with formatter.section(heading):
                formatter.write_dl(records)


class Commands(click.Group):
    """Commands that read datasets are stand-ins until one is named, since its flags take an import of Dask."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Find the command that a command line names, with its flags. Its cluster may start meanwhile."""
        if args[0] in COMMANDS:
            from tokenmill.flows.runtime.forking import start_host_early

            ctx.obj = ctx.with_resource(start_host_early(args))
        if args[0] in self.commands and not self.commands[args[0]].callback:
            self.add_command(_deriving_command(args[0]))
        return super().resolve_command(ctx, args)


def _command_help(name: str) -> str:
    return f"{COMMANDS[name]} Run it again to resume."


def _deriving_command(name: str) -> click.Command:
    """Make the command line of a command that reads datasets from what its module declares."""
    command = load_command(name)
    metavar, count = ("NAME=DIR...", -1) if command.reads_several else ("DIR", 1)
    parameters = [
        click.Argument(["datasets"], metavar=metavar, nargs=count, required=True),
        click.Option(["--output"], metavar="DIR", required=True, help="The folder to write."),
    ]
    if command.takes_against:
        help = "Also remove what this dataset has. Repeatable."
        parameters.append(click.Option(["--against"], metavar="DIR", multiple=True, help=help))

    def derive(datasets: str | tuple[str, ...], output: str, against: tuple[str, ...] = (), **options: Any) -> None:
        from tokenmill.execute import dataset_request, execute

        settings = _parse_settings(command.schema, options)
        request = dataset_request(settings, datasets, against)
        execute(settings, request, output, None, is_command=True, host=click.get_current_context().obj)

    return SettingsCommand(name, schema=command.schema, callback=derive, params=parameters, help=_command_help(name))


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="tokenmill")
def cli() -> None:
    """Tokenize a corpus of any size to Parquet, inside a memory ceiling, with the same ids as Hugging Face."""


@cli.command(cls=SettingsCommand, schema=TOKENIZE, help=f"{_command_help('tokenize')}\n\nFor example: {EXAMPLE}")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--tokenizer", metavar="NAME_OR_PATH", required=True, help="A Hub name, a folder or a tokenizer.json.")
@click.option("--output", metavar="DIR", required=True, help="The dataset's folder.")
def tokenize(inputs: tuple[str, ...], tokenizer: str, output: str, **options: Any) -> None:
    """Run `tokenize`, whose arguments differ from those of a command that reads datasets."""
    _execute_on_text(TOKENIZE, inputs, output, options, tokenizer=tokenizer)


@cli.command(cls=SettingsCommand, schema=CLEAN, help=_command_help("clean"))
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--output", metavar="DIR", required=True, help="The text dataset's folder.")
def clean(inputs: tuple[str, ...], output: str, **options: Any) -> None:
    """Run `clean`, whose arguments differ from those of a command that reads datasets."""
    _execute_on_text(CLEAN, inputs, output, options)


@cli.command(cls=SettingsCommand, schema=TRAIN, help=_command_help("train"))
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--output", metavar="DIR", required=True, help="The tokenizer's folder.")
@click.option("--like", metavar="NAME_OR_PATH", help="Copy this tokenizer's steps and special tokens.")
@click.option("--preset", metavar="gpt2|llama3|bert|unigram", help="A usual recipe, in place of --like. Default: gpt2.")
@click.option("--extend", metavar="NAME_OR_PATH", help="Add --add-tokens to this BPE, and keep every old id.")
def train(inputs: tuple[str, ...], output: str, **options: Any) -> None:
    """Run `train`, whose arguments differ from those of a command that reads datasets."""
    recipe = {name: options.pop(name) for name in ("like", "preset", "extend")}
    _execute_on_text(TRAIN, inputs, output, options, **recipe)


@cli.command(cls=SettingsCommand, schema=COMPARE)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--tokenizer", metavar="NAME_OR_PATH", required=True, multiple=True, help="One to measure. Repeatable.")
def compare(inputs: tuple[str, ...], tokenizer: tuple[str, ...], **options: Any) -> None:
    """Measure how well each tokenizer fits each input."""
    settings = _parse_settings(COMPARE, options)
    from tokenmill.execute import run_comparison

    result = run_comparison(inputs, tokenizer, settings, is_command=True)
    for warning in result["warnings"]:
        display.say(f"Warning: {warning}")
    display.print_json(result) if settings.run.json_ else display.show(display.describe_comparison(result["rows"]))


@cli.command(cls=SettingsCommand, schema=RUN)
@click.argument("job", metavar="JOB.yaml")
def run(job: str, **options: Any) -> None:
    """Run a job file's steps in order, on one cluster. The flags override the settings at its top."""
    from tokenmill.job import run_job

    run_job(job, None, options, is_command=True)


def _parse_settings(schema: CommandSchema, options: dict[str, Any]) -> Settings:
    given = {name: value for name, value in options.items() if value != () and value is not False}
    return Settings.parse(given, schema)


def _execute_on_text(
    schema: CommandSchema, inputs: tuple[str, ...], output: str, options: dict[str, Any], **arguments: str | None
) -> None:
    settings = _parse_settings(schema, options)
    from tokenmill.execute import execute

    request = load_command(schema.command).request(inputs, **arguments)
    execute(settings, request, output, None, is_command=True, host=click.get_current_context().obj)


def _dataset_command(function: Callable[..., None]) -> click.Command:
    command = cli.command()(click.argument("path", metavar="DIR")(function))
    command.params[1:1] = setting_flags(RUN, "storage_option", "json")
    return command


def _latest_version_folder(path: str, storage_option: tuple[str, ...]) -> "Folder":
    from tokenmill.tasks.dataset.history import version_folder

    return version_folder(_dataset_folder(path, storage_option), None)


def _dataset_folder(path: str, storage_option: tuple[str, ...]) -> "Folder":
    from tokenmill.dataset import to_folder

    if os.path.isfile(path):
        raise InputError(f"{path} is a file.", "Name the dataset's folder.")
    return to_folder(path, RunSettings.pick({"storage_option": storage_option}).storage_option)


@_dataset_command
def status(path: str, storage_option: tuple[str, ...], json: bool) -> None:
    """Show what a dataset holds, or how far its run has come. Exits with 1 if it is not complete."""
    from tokenmill.tasks.dataset.check import read_status

    facts = read_status(_dataset_folder(path, storage_option))
    display.print_json(facts) if json else display.show(display.describe_status(facts))
    sys.exit(0 if facts["complete"] else 1)


@_dataset_command
def verify(path: str, storage_option: tuple[str, ...], json: bool) -> None:
    """Check every shard against the manifest. Exits with 1 if any is wrong."""
    from tokenmill.tasks.dataset.check import find_problems
    from tokenmill.tasks.dataset.manifest import read_manifest

    folder = _dataset_folder(path, storage_option)
    manifest = read_manifest(folder, any_kind=True)
    problems, totals = list(find_problems(folder, manifest)), manifest["totals"]
    if json:
        display.print_json(
            {"ok": not problems, "problems": problems, "shards": totals["shards"], "rows": totals["rows"]}
        )
    if problems:
        found = "".join(f"\n  {problem}" for problem in problems)
        raise TokenmillError(
            f"{folder} is damaged:{found}\n",
            "Rerun the command that made it. If a file stays wrong, delete it first.",
        )
    if not json:
        held = f"{plural(totals['shards'], 'shard')}, {plural(totals['rows'], 'row')}"
        display.show(f"{folder} is sound: {'a tokenizer' if manifest['kind'] == 'train' else held}.")


@_dataset_command
@click.option("--rows", type=click.IntRange(1), default=5, metavar="N", help="How many rows to show. Default: 5.")
@click.option("--start", type=click.IntRange(0), default=0, metavar="N", help="The first row to show, counting from 0.")
@click.option("--full", is_flag=True, help="Show long rows whole.")
def inspect(path: str, storage_option: tuple[str, ...], json: bool, rows: int, start: int, full: bool) -> None:
    """Show rows, with their ids decoded back to text."""
    from tokenmill.tasks.dataset.decode import read_decoded
    from tokenmill.tasks.dataset.manifest import read_manifest

    found = read_decoded(folder := _latest_version_folder(path, storage_option), start, rows)
    fates = read_manifest(folder).get("input_columns", {})
    if json:
        display.print_json({"start": start, "rows": found} | ({"input_columns": fates} if fates else {}))
    else:
        shown = display.describe_rows(found, start, None if full else display.SHOWN_CHARS)
        display.show("\n".join([*display.describe_columns(fates), *shown]))


@_dataset_command
@click.option("--row", type=click.IntRange(0, 2**62), required=True, metavar="N", help="The row, counting from 0.")
def trace(path: str, storage_option: tuple[str, ...], json: bool, row: int) -> None:
    """Show the records in a row, as JSON lines: the id of each, and its file and position in the input."""
    from tokenmill.dataset import Dataset

    records = Dataset(_dataset_folder(path, storage_option)).trace(row)
    for line in [{"row": row, "records": records}] if json else records:
        display.print_json(line)


@_dataset_command
@click.argument("text", metavar="TEXT")
def find(path: str, storage_option: tuple[str, ...], json: bool, text: str) -> None:
    """Print a JSON line for each record that holds a text. A loader takes those lines as `exclude`."""
    from tokenmill.dataset import Dataset

    for record in Dataset(_dataset_folder(path, storage_option)).find(text):
        display.print_json(record)


@_dataset_command
@click.option("--output", metavar="FILE", help="A path or a URL. Default: NAME-report.html, in the working folder.")
@click.option("--by", metavar="COLUMN", help="Also count the rows by each value of this column.")
def report(path: str, storage_option: tuple[str, ...], json: bool, output: str | None, by: str | None) -> None:
    """Write one HTML page on a dataset, or on the steps of a job file in place of DIR. Prints the page's path."""
    if os.path.isfile(path) or (path.lower().endswith((".yaml", ".yml")) and not os.path.isdir(path)):
        from tokenmill.job import report_on_job

        facts = report_on_job(path, {"storage_option": storage_option}, output, by)
    else:
        from tokenmill.flows.monitor.report import write_report

        facts = write_report(_dataset_folder(path, storage_option), output, by)
    display.print_json(facts) if json else display.show(facts["report"])


for _name in COMMANDS.keys() - cli.commands.keys():
    cli.add_command(click.Command(_name, help=_command_help(_name)))


def stop_quietly_on_signals() -> None:
    """Make SIGINT and SIGTERM silence the logs and raise KeyboardInterrupt. A signal that is ignored stays so."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop_on_signal)
    sys.unraisablehook = _retry_lost_interrupt


def _stop_on_signal(*_: object) -> NoReturn:
    # Dask's calls are not safe to interrupt at every line, and its threads log a traceback for what is left half done.
    logging.disable()
    warnings.simplefilter("ignore")
    raise KeyboardInterrupt


def _retry_lost_interrupt(lost: Any) -> None:
    """Python prints and drops an exception that is raised inside a finalizer, such as that of a Dask future."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(RETRY_SECONDS, os.kill, [os.getpid(), signal.SIGTERM]).start()
    else:
        sys.__unraisablehook__(lost)


def _fail(message: str, code: int) -> NoReturn:
    display.say(message)
    sys.exit(code)


def main() -> None:
    """The command's entry point: run it, and turn errors and interrupts into a message and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # rows can hold any character, whatever the locale
    stop_quietly_on_signals()
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # its own allocator keeps what it has freed
    gc.set_threshold(COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)  # the collector's last passes would take a third of a second
    if not (is_debugging := os.environ.get("TOKENMILL_DEBUG")):
        logging.disable()  # Dask logs a traceback for much that the command explains or overcomes
    try:
        cli(prog_name="tokenmill", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        _fail(f"Stopped. Rerun the command{' without --overwrite' if '--overwrite' in sys.argv else ''} to resume.", 1)
    except TokenmillError as error:
        if is_debugging:
            raise
        _fail(f"Error: {error.with_flags()}", 2 if isinstance(error, InputError) else 1)
