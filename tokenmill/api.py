"""The flows as functions. Each takes its command's flags as keywords."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, cast, overload

from tokenizers import Tokenizer

from tokenmill.dataset import Dataset, as_input
from tokenmill.execute import execute, output_folder
from tokenmill.keywords import (
    ExportKeywords,
    PackKeywords,
    ReadKeywords,
    RunKeywords,
    ShuffleKeywords,
    SplitKeywords,
    TokenizeKeywords,
    TrainKeywords,
)
from tokenmill.tasks.dataset.summary import DryRun, Summary
from tokenmill.tasks.encode.load import TOKENIZER_FILE
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.settings import Settings, keywords

if TYPE_CHECKING:
    from dask.bag import Bag
    from distributed import Client

Path = str | os.PathLike[str]
Preset = Literal["gpt2", "llama3", "bert"]
F = TypeVar("F", bound=Callable[..., Any])


def _taking_settings(function: F) -> F:
    """Spell the keywords out in the signature, so that `help` and a notebook's completion show each one."""
    signature = inspect.signature(function)
    own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    for name, field in keywords(function.__name__).items():
        if name not in signature.parameters:
            default = inspect.Parameter.empty if field.is_required() else field.default
            own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
    function.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
    return function


@overload
def tokenize(
    source: Any,
    *,
    tokenizer: Any,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[False] = False,
    splits: Literal[False] = False,
    **settings: Unpack[TokenizeKeywords],
) -> Dataset: ...
@overload
def tokenize(
    source: Any,
    *,
    tokenizer: Any,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[False] = False,
    splits: Literal[True],
    **settings: Unpack[TokenizeKeywords],
) -> dict[str, Dataset]: ...
@overload
def tokenize(
    source: Any,
    *,
    tokenizer: Any,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[True],
    splits: bool = False,
    **settings: Unpack[TokenizeKeywords],
) -> DryRun: ...
@overload
def tokenize(
    source: Any,
    *,
    tokenizer: Any,
    output: Path,
    client: "Client | None" = None,
    dry_run: bool,
    splits: Literal[False] = False,
    **settings: Unpack[TokenizeKeywords],
) -> Dataset | DryRun: ...
@_taking_settings
def tokenize(
    source: Any,
    *,
    tokenizer: Any,
    output: Path,
    client: "Client | None" = None,
    dry_run: bool = False,
    splits: bool = False,
    **settings: Unpack[TokenizeKeywords],
) -> Dataset | dict[str, Dataset] | DryRun:
    """Tokenize a corpus into a folder of Parquet shards, and return that dataset. Call it again to resume.

    Args:
        source: A path, a glob, a URL or a list of them. Or a query from `tokenmill.sql`. Or a Dask Bag, DataFrame or
            Series. Or data in memory: a frame, a series, a dict of columns, an Arrow table, a `datasets.Dataset` or
            an iterator.
        tokenizer: A Hub name, a folder, a `tokenizer.json`, or a tokenizer of transformers or tokenizers.
        output: The dataset's folder.
        client: A Dask client to run on, in place of a local cluster.
        dry_run: Write nothing, and return estimates as a dict.
        splits: The source holds train, validation and test, as files with those names or as a dict. Returns each
            split's dataset by its name.
        **settings: Each flag of `tokenmill tokenize`, with underscores for dashes.

    Raises:
        InputError: The call is wrong, the input is bad, or your own function raised an exception.
        TokenmillError: The run failed in another way.

    Example:
        >>> data = tokenmill.tokenize("corpus/", tokenizer="openai-community/gpt2", output="ids", memory="2GB")
        >>> first_ids = data[0]["input_ids"]
    """
    options = {**settings, "splits": splits}
    folder, result = _call("tokenize", as_input(source), output, client, dry_run, options, tokenizer=tokenizer)
    return (_splits_or_estimates if splits else _dataset_or_estimates)(folder, result)


@overload
def train(
    source: Any = None,
    *,
    output: Path,
    tokenizer: Any = None,
    trainer: Any = None,
    like: Any = None,
    preset: Preset | None = None,
    client: "Client | None" = None,
    dry_run: Literal[False] = False,
    **settings: Unpack[TrainKeywords],
) -> Tokenizer: ...
@overload
def train(
    source: Any = None,
    *,
    output: Path,
    tokenizer: Any = None,
    trainer: Any = None,
    like: Any = None,
    preset: Preset | None = None,
    client: "Client | None" = None,
    dry_run: Literal[True],
    **settings: Unpack[TrainKeywords],
) -> DryRun: ...
@overload
def train(
    source: Any = None,
    *,
    output: Path,
    tokenizer: Any = None,
    trainer: Any = None,
    like: Any = None,
    preset: Preset | None = None,
    client: "Client | None" = None,
    dry_run: bool,
    **settings: Unpack[TrainKeywords],
) -> Tokenizer | DryRun: ...
@_taking_settings
def train(
    source: Any = None,
    *,
    output: Path,
    tokenizer: Any = None,
    trainer: Any = None,
    like: Any = None,
    preset: Preset | None = None,
    client: "Client | None" = None,
    dry_run: bool = False,
    **settings: Unpack[TrainKeywords],
) -> Tokenizer | DryRun:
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
        dry_run: Only make the checks, and return the plan as a dict.
        **settings: Each flag of `tokenmill train`, with underscores for dashes.

    Example:
        >>> tokenizer = tokenmill.train("corpus/", vocab_size=1000, output="tok")
        >>> tokenizer.get_vocab_size()
        1000
    """
    if source is None and isinstance(settings.get("counts"), str | os.PathLike | list):
        source, settings["counts"] = settings["counts"], True
    if getattr(trainer, "show_progress", None) is False:
        settings.setdefault("quiet", True)
    recipe = {"tokenizer": tokenizer, "trainer": trainer, "like": like, "preset": preset}
    folder, result = _call("train", as_input(source), output, client, dry_run, settings, **recipe)
    if "dry_run" in result:
        return cast(DryRun, result)
    with folder.reading(TOKENIZER_FILE) as handle:
        return Tokenizer.from_buffer(handle.read())


@overload
def shuffle(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[False] = False,
    **settings: Unpack[ShuffleKeywords],
) -> Dataset: ...
@overload
def shuffle(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[True],
    **settings: Unpack[ShuffleKeywords],
) -> DryRun: ...
@overload
def shuffle(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: bool,
    **settings: Unpack[ShuffleKeywords],
) -> Dataset | DryRun: ...
@_taking_settings
def shuffle(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: bool = False,
    **settings: Unpack[ShuffleKeywords],
) -> Dataset | DryRun:
    """Write a dataset's rows in a random order, which follows from `seed`, and return the new dataset.

    Example:
        >>> shuffled = tokenmill.shuffle("out", output="shuffled", seed=1)
    """
    return _dataset_or_estimates(*_call("shuffle", dataset, output, client, dry_run, settings))


@overload
def split(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[False] = False,
    **settings: Unpack[SplitKeywords],
) -> dict[str, Dataset]: ...
@overload
def split(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[True],
    **settings: Unpack[SplitKeywords],
) -> DryRun: ...
@overload
def split(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: bool,
    **settings: Unpack[SplitKeywords],
) -> dict[str, Dataset] | DryRun: ...
@_taking_settings
def split(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: bool = False,
    **settings: Unpack[SplitKeywords],
) -> dict[str, Dataset] | DryRun:
    """Split a dataset by record, and return each split by its name. What `fraction` leaves over is "train".

    Example:
        >>> splits = tokenmill.split("out", output="splits", fraction={"validation": 0.2})
        >>> sorted(splits)
        ['train', 'validation']
    """
    return _splits_or_estimates(*_call("split", dataset, output, client, dry_run, settings))


@overload
def pack(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[False] = False,
    **settings: Unpack[PackKeywords],
) -> Dataset: ...
@overload
def pack(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[True],
    **settings: Unpack[PackKeywords],
) -> DryRun: ...
@overload
def pack(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: bool,
    **settings: Unpack[PackKeywords],
) -> Dataset | DryRun: ...
@_taking_settings
def pack(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: bool = False,
    **settings: Unpack[PackKeywords],
) -> Dataset | DryRun:
    """Pack a dataset's documents into rows of `length` tokens, and return the new dataset.

    Example:
        >>> packed = tokenmill.pack("out", output="packed", length=128)
        >>> len(packed[0]["input_ids"])
        128
    """
    return _dataset_or_estimates(*_call("pack", dataset, output, client, dry_run, settings))


@overload
def export(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[False] = False,
    **settings: Unpack[ExportKeywords],
) -> Summary: ...
@overload
def export(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[True],
    **settings: Unpack[ExportKeywords],
) -> DryRun: ...
@overload
def export(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: bool,
    **settings: Unpack[ExportKeywords],
) -> Summary | DryRun: ...
@_taking_settings
def export(
    dataset: Path | Dataset,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: bool = False,
    **settings: Unpack[ExportKeywords],
) -> Summary | DryRun:
    """Write a dataset in the format `to="megatron"` or `to="datatrove"`, and return the summary.

    Example:
        >>> summary = tokenmill.export("out", output="megatron", to="megatron")
    """
    return _call("export", dataset, output, client, dry_run, settings)[1]


@_taking_settings
def run(
    job: Path, *, client: "Client | None" = None, dry_run: bool = False, **settings: Unpack[RunKeywords]
) -> Summary:
    """Run a job file's steps in order, and return the summary. The keywords override the run settings at its top.

    Example:
        >>> summary = tokenmill.run("job.yaml", memory="2GB")
        >>> [step["command"] for step in summary["steps"]]
        ['tokenize', 'pack']
    """
    from tokenmill.job import run_job

    summary = run_job(os.fspath(job), client, {**settings, "dry_run": dry_run}, is_command=False)
    for warning in summary["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return summary


@_taking_settings
def read(source: Any, **settings: Unpack[ReadKeywords]) -> "Bag":
    """Any input of `tokenize` as a Dask Bag of dicts, in input order. Files are read only when the bag is computed.

    A record has every column, unless `text` or `keep` names the ones that you want.

    Args:
        source: Anything that `tokenize` reads.
        **settings: The flags of `tokenmill tokenize` that read and filter, and `partition_size`.

    Example:
        >>> bag = tokenmill.read("corpus/", where="lang == en")
        >>> sorted(bag.take(1)[0])
        ['id', 'lang', 'text', 'title']
    """
    from tokenmill.flows.read import bag_of_records

    return bag_of_records(as_input(source), Settings.parse(settings, "read"))


def _call(
    command: str,
    source: Any,
    output: Path,
    client: "Client | None",
    dry_run: bool,
    options: Mapping[str, Any],
    **arguments: Any,
) -> tuple[Folder, Summary | DryRun]:
    settings = Settings.parse({**options, "dry_run": dry_run}, command)
    result = execute(settings, source, output, client, arguments, is_command=False)
    for warning in result["warnings"]:
        warnings.warn(warning, stacklevel=3)
    return output_folder(output, settings.run), result


def _dataset_or_estimates(folder: Folder, result: Summary | DryRun) -> Dataset | DryRun:
    return cast(DryRun, result) if "dry_run" in result else Dataset(folder)


def _splits_or_estimates(folder: Folder, result: Summary | DryRun) -> dict[str, Dataset] | DryRun:
    if "dry_run" in result:
        return cast(DryRun, result)
    return {name: Dataset(folder / name) for name in cast(Summary, result)["splits"]}
