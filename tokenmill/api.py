"""`tokenmill.tokenize`, which the command calls too."""

import inspect
import os
import warnings
from typing import Any, Literal, overload

from tokenmill import display
from tokenmill.dataset import Dataset, folder_at
from tokenmill.flows.dry_run import dry_run
from tokenmill.flows.machine import Meter
from tokenmill.flows.plan import planned
from tokenmill.flows.progress import Progress
from tokenmill.flows.tokenize import tokenize as tokenize_flow
from tokenmill.live import live_progress
from tokenmill.tasks.settings import Settings, keywords

Output = str | os.PathLike[str]


@overload
def tokenize(
    source: Any, *, tokenizer: Any, output: Output, dry_run: Literal[False] = False, **settings: Any
) -> Dataset: ...
@overload
def tokenize(
    source: Any, *, tokenizer: Any, output: Output, dry_run: Literal[True], **settings: Any
) -> dict[str, Any]: ...
def tokenize(
    source: Any, *, tokenizer: Any, output: Output, client: Any = None, **settings: Any
) -> Dataset | dict[str, Any]:
    """Tokenize a corpus into a folder of Parquet shards, and return that dataset. Call it again to resume.

    Args:
        source: A path, a glob, a URL or a list of them. Or data in memory: a frame, a series, a dict of
            columns, an Arrow table, a `datasets.Dataset` or an iterator.
        tokenizer: A Hub name, a folder, a `tokenizer.json`, or a tokenizer of transformers or tokenizers.
        output: The dataset's folder.
        client: A Dask client to run on, in place of a local cluster.
        **settings: Each flag of `tokenmill tokenize`, with underscores for dashes. With `dry_run=True`
            nothing is written, and the estimates come back as a dict.

    Raises:
        InputError: The call is wrong or the input is bad.
        TokenmillError: The run failed in another way.
    """
    result, summary = run_tokenize(source, tokenizer, output, client, Settings.parse(settings), count_caller=False)
    for warning in summary["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return summary if result is None else result


def run_tokenize(
    source: Any, tokenizer: Any, output: Output, client: Any, settings: Settings, *, count_caller: bool
) -> tuple[Dataset | None, dict[str, Any]]:
    """The dataset, unless this is a dry run, and the summary."""
    run, dataset = settings.run, None
    folder = folder_at(output, run.output_storage_option or run.storage_option)
    with Meter(count_caller=count_caller) as meter:
        progress = Progress(meter, say=(lambda _: None) if run.quiet else display.say)
        with (
            live_progress(progress, quiet=run.quiet),
            planned(source, tokenizer, folder, client, settings, progress) as plan,
        ):
            if run.dry_run:
                summary = dry_run(plan, progress)
            else:
                tokenize_flow(plan, progress)
                dataset = Dataset(folder)
                summary = dataset.summary
    if run.json_:
        display.print_json(summary)
    if not run.quiet:
        display.say(display.describe_dry_run(summary) if run.dry_run else display.describe_run(summary))
    return dataset, summary


def _list_settings_in_signature() -> None:
    """So that `help` and a notebook's completion show each setting."""
    signature = inspect.signature(tokenize)
    own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    more = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
        for name, field in keywords().items()
    ]
    tokenize.__signature__ = signature.replace(parameters=own + more)  # type: ignore[attr-defined]


_list_settings_in_signature()
