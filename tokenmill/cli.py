"""The `tokenmill` command. Its flags come from the settings, and the rest is imported only when it runs."""

import io
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NoReturn, get_args, get_origin

import click

from tokenmill import display
from tokenmill.interrupts import stop_quietly_on_signals
from tokenmill.tasks.errors import InputError, TokenmillError
from tokenmill.tasks.settings import GROUPS, RunSettings, Settings, flag_of, format_setting, keywords
from tokenmill.tasks.units import format_bytes, plural

if TYPE_CHECKING:
    from tokenmill.tasks.store.folder import Folder

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _option(name: str) -> click.Option:
    field = keywords()[name]
    extra, help = field.json_schema_extra, field.description
    if field.annotation is bool:
        return click.Option([flag_of(name)], is_flag=True, help=help)
    literals = (kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal)
    metavar = extra["metavar"] or "|".join(get_args(next(literals)))
    if field.default:
        help += f" Default: {(format_bytes if metavar == 'SIZE' else format_setting)(field.default)}."
    return click.Option([flag_of(name)], metavar=metavar, multiple=extra["repeatable"], help=help)


def _with_settings(*names: str) -> Decorator:
    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        for name in reversed(names):
            function.__dict__.setdefault("__click_params__", []).append(_option(name))
        return function

    return decorate


class GroupedCommand(click.Command):
    """Lists its flags under the heading of their group of settings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        headings = {name: group.__doc__ for group in GROUPS for name in keywords([group])}
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                sections.setdefault(headings.get(parameter.name or "") or "Options", []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="tokenmill")
def cli() -> None:
    """Tokenize a corpus of any size to Parquet, inside a memory ceiling, with the same ids as Hugging Face."""


@cli.command(cls=GroupedCommand)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--tokenizer", metavar="NAME_OR_PATH", required=True, help="A Hub name, a folder or a tokenizer.json.")
@click.option("--output", metavar="DIR", required=True, help="The dataset's folder.")
@_with_settings(*keywords())
def tokenize(inputs: tuple[str, ...], tokenizer: str, output: str, **options: Any) -> None:
    """Tokenize files, folders, globs or URLs into Parquet shards. Run it again to resume."""
    settings = Settings.parse({name: value for name, value in options.items() if value != ()})
    from tokenmill.api import run_tokenize

    _, summary = run_tokenize(inputs, tokenizer, output, None, settings, count_caller=True)
    for warning in summary["warnings"]:
        display.say(f"Warning: {warning}")


def _dataset_command(function: Callable[..., None]) -> click.Command:
    return cli.command()(click.argument("path", metavar="DIR")(_with_settings("storage_option", "json")(function)))


def _folder(path: str, storage_option: tuple[str, ...]) -> "Folder":
    from tokenmill.dataset import folder_at

    return folder_at(path, RunSettings.pick({"storage_option": storage_option}).storage_option)


@_dataset_command
def status(path: str, storage_option: tuple[str, ...], json: bool) -> None:
    """Show what a dataset holds, or how far its run has come. Exits with 1 if it is not complete."""
    from tokenmill.tasks.store.check import status_of

    facts = status_of(_folder(path, storage_option))
    display.print_json(facts) if json else print(display.describe_status(facts))
    sys.exit(0 if facts["complete"] else 1)


@_dataset_command
def verify(path: str, storage_option: tuple[str, ...], json: bool) -> None:
    """Check every shard against the manifest. Exits with 1 if any is wrong."""
    from tokenmill.tasks.store.check import problems_of
    from tokenmill.tasks.store.manifest import read_manifest

    folder = _folder(path, storage_option)
    manifest = read_manifest(folder)
    problems, totals = list(problems_of(folder, manifest)), manifest["totals"]
    if json:
        display.print_json(
            {"ok": not problems, "problems": problems, "shards": totals["shards"], "rows": totals["rows"]}
        )
    if problems:
        found = "".join(f"\n  {problem}" for problem in problems)
        raise TokenmillError(
            f"{folder} is damaged:{found}\nRerun the command that made it. If a file stays wrong, delete it first."
        )
    if not json:
        print(f"{folder} is sound: {plural(totals['shards'], 'shard')}, {plural(totals['rows'], 'row')}.")


@_dataset_command
@click.option("--rows", type=click.IntRange(1), default=5, metavar="N", help="How many rows to show. Default: 5.")
@click.option("--start", type=click.IntRange(0), default=0, metavar="N", help="The first row to show, counting from 0.")
@click.option("--full", is_flag=True, help="Show long rows whole.")
def inspect(path: str, storage_option: tuple[str, ...], json: bool, rows: int, start: int, full: bool) -> None:
    """Show rows, with their ids decoded back to text."""
    from tokenmill.tasks.store.rows import read_decoded

    found = read_decoded(_folder(path, storage_option), start, rows)
    if json:
        display.print_json({"start": start, "rows": found})
    else:
        print("\n".join(display.describe_rows(found, start, None if full else display.SHOWN_CHARS)))


def _fail(message: str, code: int) -> NoReturn:
    display.say(message)
    sys.exit(code)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # rows can hold any character, whatever the locale
    stop_quietly_on_signals()
    try:
        cli(prog_name="tokenmill", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        _fail("Stopped. Rerun the command to resume.", 1)
    except TokenmillError as error:
        if os.environ.get("TOKENMILL_DEBUG"):
            raise
        _fail(f"Error: {error}", 2 if isinstance(error, InputError) else 1)
