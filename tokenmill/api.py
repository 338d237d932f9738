"""The flows as functions. Each takes its command's flags as keywords."""

import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from tokenizers import Tokenizer

from tokenmill.dataset import Dataset
from tokenmill.execute import execute, output_folder
from tokenmill.tasks.encode.load import TOKENIZER_FILE
from tokenmill.tasks.settings import Settings, keywords
from tokenmill.tasks.store.folder import Folder

Output = str | os.PathLike[str]
F = TypeVar("F", bound=Callable[..., Any])


def _taking_settings(function: F) -> F:
    """So that `help` and a notebook's completion show each setting."""
    signature = inspect.signature(function)
    own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    for name, field in keywords(function.__name__).items():
        default = inspect.Parameter.empty if field.is_required() else field.default
        own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
    function.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
    return function


@overload
def tokenize(
    source: Any, *, tokenizer: Any, output: Output, dry_run: Literal[False] = False, **settings: Any
) -> Dataset: ...
@overload
def tokenize(
    source: Any, *, tokenizer: Any, output: Output, dry_run: Literal[True], **settings: Any
) -> dict[str, Any]: ...
@_taking_settings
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
    data: Dataset = _dataset(*_call("tokenize", source, output, client, settings, tokenizer=tokenizer))
    return data


@_taking_settings
def train(
    source: Any = None,
    *,
    output: Output,
    tokenizer: Any = None,
    trainer: Any = None,
    like: Any = None,
    preset: Literal["gpt2", "llama3", "bert"] | None = None,
    client: Any = None,
    **settings: Any,
) -> Any:
    """Train a BPE or a WordPiece, save it in `output`, and return it as a `tokenizers.Tokenizer`.

    Call it again to resume, or to get another `vocab_size` with no new count.

    Args:
        source: Anything that `tokenize` reads, a generator of texts or of lists of texts included.
        output: The tokenizer's folder. The word counts are kept in it too.
        tokenizer: An untrained `tokenizers.Tokenizer`, to train as its own `train` would. It is left unchanged.
        trainer: A `BpeTrainer` or a `WordPieceTrainer`. Keywords such as `vocab_size` override its options.
        like: In place of `tokenizer`: one whose steps and special tokens to copy, by name or as an object.
        preset: In place of either. The default is "gpt2".
        client: A Dask client to count on, in place of a local cluster.
        **settings: Each flag of `tokenmill train`, with underscores for dashes.
    """
    if source is None and isinstance(settings.get("counts"), str | os.PathLike | list):
        source, settings["counts"] = settings["counts"], True
    if getattr(trainer, "show_progress", None) is False:
        settings.setdefault("quiet", True)
    recipe = {"tokenizer": tokenizer, "trainer": trainer, "like": like, "preset": preset}
    folder, summary = _call("train", source, output, client, settings, **recipe)
    if summary.get("dry_run"):
        return summary
    with folder.reading(TOKENIZER_FILE) as handle:
        return Tokenizer.from_buffer(handle.read())


@_taking_settings
def shuffle(dataset: Output | Dataset, *, output: Output, client: Any = None, **settings: Any) -> Any:
    """Write a dataset's rows in a random order, which follows from `seed`, and return that `Dataset`."""
    return _dataset(*_call("shuffle", dataset, output, client, settings))


@_taking_settings
def split(dataset: Output | Dataset, *, output: Output, client: Any = None, **settings: Any) -> Any:
    """Split a dataset by `fraction={"validation": 0.01}`, and return each `Dataset` by name. The rest is "train"."""
    folder, summary = _call("split", dataset, output, client, settings)
    return summary if summary.get("dry_run") else {name: Dataset(folder / name) for name in summary["splits"]}


@_taking_settings
def pack(dataset: Output | Dataset, *, output: Output, client: Any = None, **settings: Any) -> Any:
    """Pack a dataset's documents into rows of `length`, and return that `Dataset`."""
    return _dataset(*_call("pack", dataset, output, client, settings))


@_taking_settings
def export(dataset: Output | Dataset, *, output: Output, client: Any = None, **settings: Any) -> dict[str, Any]:
    """Write a dataset in the format `to="megatron"` or `to="datatrove"`, and return the summary."""
    return _call("export", dataset, output, client, settings)[1]


@_taking_settings
def run(job: Output, *, client: Any = None, **settings: Any) -> dict[str, Any]:
    """Run a job file, and return the summary. The keywords override the run settings at its top."""
    from tokenmill.job import run_job

    summary = run_job(os.fspath(job), client, settings, is_command=False)
    for warning in summary["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return summary


def _call(
    command: str, source: Any, output: Output, client: Any, options: dict[str, Any], **arguments: Any
) -> tuple[Folder, dict[str, Any]]:
    settings = Settings.parse(options, command)
    summary = execute(settings, source, output, client, False, **arguments)
    for warning in summary["warnings"]:
        warnings.warn(warning, stacklevel=3)
    return output_folder(output, settings.run), summary


def _dataset(folder: Folder, summary: dict[str, Any]) -> Any:
    return summary if summary.get("dry_run") else Dataset(folder)
