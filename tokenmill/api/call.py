"""What the functions share: their keywords, how they run a flow, and what they return."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tokenmill.dataset import Dataset, DatasetLike, Datasets
from tokenmill.execute import dataset_request, execute, to_output_folder
from tokenmill.flows.command import TextRequest
from tokenmill.flows.commands import load_command
from tokenmill.tasks.config.settings import CommandSchema, Settings
from tokenmill.tasks.dataset.summary import DryRun, Summary
from tokenmill.tasks.io.folder import Folder

if TYPE_CHECKING:
    from distributed import Client

Path = str | os.PathLike[str]
F = TypeVar("F", bound=Callable[..., Any])


def taking_settings(schema: CommandSchema) -> Callable[[F], F]:
    """A decorator that spells the keywords out in the signature, so that `help` and a notebook show each one."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        for name, field in schema.keywords.items():
            if name not in signature.parameters:
                default = inspect.Parameter.empty if field.is_required() else field.default
                own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
        function.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
        return function

    return decorate


def call(
    command: str,
    source: TextRequest | DatasetLike | Datasets,
    output: Path,
    client: "Client | None",
    dry_run: bool,
    options: Mapping[str, Any],
    against: Sequence[DatasetLike] = (),
) -> tuple[Folder, Summary | DryRun]:
    """Run a command, and return its output's folder and its result. Its warnings go to the caller's caller."""
    settings = Settings.parse({**options, "dry_run": dry_run}, load_command(command).schema)
    request = source if isinstance(source, TextRequest) else dataset_request(settings, source, against)
    result = execute(settings, request, output, client, is_command=False)
    for warning in result["warnings"]:
        warnings.warn(warning, stacklevel=3)
    return to_output_folder(output, settings.run), result


def dataset_or_estimates(folder: Folder, result: Summary | DryRun) -> Dataset | DryRun:
    """The dataset that a flow has written, or the result of its dry run."""
    return cast(DryRun, result) if "dry_run" in result else Dataset(folder)


def splits_or_estimates(folder: Folder, result: Summary | DryRun) -> dict[str, Dataset] | DryRun:
    """The splits that a flow has written, by their names, or the result of its dry run."""
    if "dry_run" in result:
        return cast(DryRun, result)
    return {name: Dataset(folder / name) for name in cast(Summary, result)["splits"]}
