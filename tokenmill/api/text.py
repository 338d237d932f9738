"""The functions that read raw input."""

import os
import warnings
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast, overload

from tokenizers import Tokenizer

from tokenmill import display
from tokenmill.api.call import Path, call, dataset_or_estimates, splits_or_estimates, taking_settings
from tokenmill.dataset import Dataset, dataset_to_input
from tokenmill.execute import run_comparison
from tokenmill.flows.command import TextRequest
from tokenmill.flows.commands import load_command
from tokenmill.flows.commands.compare import TokenizerFit
from tokenmill.flows.commands.tokenize import TokenizeRequest
from tokenmill.keywords import (
    CleanKeywords,
    CompareKeywords,
    ReadKeywords,
    TokenizeKeywords,
    TrainKeywords,
)
from tokenmill.tasks.config.settings import CLEAN, COMPARE, READ, TOKENIZE, TRAIN, Settings
from tokenmill.tasks.dataset.summary import DryRun
from tokenmill.tasks.encode.load import TOKENIZER_FILE

if TYPE_CHECKING:
    from dask.bag import Bag
    from distributed import Client

Preset = Literal["gpt2", "llama3", "bert", "unigram"]


@overload
def clean(
    source: Any,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[False] = False,
    **settings: Unpack[CleanKeywords],
) -> Dataset: ...
@overload
def clean(
    source: Any, *, output: Path, client: "Client | None" = None, dry_run: bool, **settings: Unpack[CleanKeywords]
) -> Dataset | DryRun: ...
@taking_settings(CLEAN)
def clean(
    source: Any,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: bool = False,
    **settings: Unpack[CleanKeywords],
) -> Dataset | DryRun:
    """Filter a crawl or any other input, and return its text as a dataset. Call it again to resume.

    Args:
        source: Anything that `tokenize` reads, such as WARC files.
        output: The text dataset's folder.
        client: A Dask client to run on, in place of a local cluster.
        dry_run: Only make the checks, and return the plan as a dict.
        **settings: Each flag of `tokenmill clean`, with underscores for dashes.

    Example:
        >>> text = tokenmill.clean("corpus/", redact="email,ip", keep="id", output="text")
        >>> text.columns
        ['text', 'id']
    """
    request = TextRequest(dataset_to_input(source))
    return dataset_or_estimates(*call("clean", request, output, client, dry_run, settings))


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
@taking_settings(TOKENIZE)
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
    request = TokenizeRequest(dataset_to_input(source), tokenizer=tokenizer)
    folder, result = call("tokenize", request, output, client, dry_run, options)
    return (splits_or_estimates if splits else dataset_or_estimates)(folder, result)


@overload
def train(
    source: Any = None,
    *,
    output: Path,
    tokenizer: Any = None,
    trainer: Any = None,
    like: Any = None,
    preset: Preset | None = None,
    extend: Any = None,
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
    extend: Any = None,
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
    extend: Any = None,
    client: "Client | None" = None,
    dry_run: bool,
    **settings: Unpack[TrainKeywords],
) -> Tokenizer | DryRun: ...
@taking_settings(TRAIN)
def train(
    source: Any = None,
    *,
    output: Path,
    tokenizer: Any = None,
    trainer: Any = None,
    like: Any = None,
    preset: Preset | None = None,
    extend: Any = None,
    client: "Client | None" = None,
    dry_run: bool = False,
    **settings: Unpack[TrainKeywords],
) -> Tokenizer | DryRun:
    """Train a BPE, a WordPiece or a Unigram, save it in `output`, and return it as a `tokenizers.Tokenizer`.

    Call it again to resume, or to get another `vocab_size` with no new count.

    Args:
        source: Anything that `tokenize` reads, a generator of texts or of lists of texts included.
        output: The tokenizer's folder. The word counts are kept in it too.
        tokenizer: An untrained `tokenizers.Tokenizer`, to train as its own `train` would. It is left unchanged.
        trainer: A stock trainer for one of those models. Keywords such as `vocab_size` override its options.
        like: In place of `tokenizer`: one whose steps and special tokens to copy, by name or as an object.
        preset: In place of either. The default is "gpt2".
        extend: In place of those: a trained BPE that is to get `add_tokens` more tokens, by name or as an object.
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
    recipe = {"tokenizer": tokenizer, "trainer": trainer, "like": like, "preset": preset, "extend": extend}
    request = load_command("train").request(
        dataset_to_input(source), **recipe
    )  # only a run that trains imports its modules
    folder, result = call("train", request, output, client, dry_run, settings)
    if "dry_run" in result:
        return cast(DryRun, result)
    with folder.reading(TOKENIZER_FILE) as handle:
        return Tokenizer.from_buffer(handle.read())


@taking_settings(READ)
def read(source: Any, **settings: Unpack[ReadKeywords]) -> "Bag":
    """Any input of `tokenize` as a Dask Bag of dicts, in input order. Files are read only when the bag is computed.

    A record has every column, unless `text` or `keep` names the ones that you want.

    Args:
        source: Anything that `tokenize` reads.
        **settings: The flags of `tokenmill tokenize` that read, filter and clean, and `partition_size`.

    Example:
        >>> bag = tokenmill.read("corpus/", where="lang == en")
        >>> sorted(bag.take(1)[0])
        ['id', 'lang', 'text', 'title']
    """
    from tokenmill.flows.commands.read import bag_of_records

    return bag_of_records(dataset_to_input(source), Settings.parse(settings, READ))


@taking_settings(COMPARE)
def compare(source: Any, *, tokenizer: Any, **settings: Unpack[CompareKeywords]) -> list[TokenizerFit]:
    """Measure how well each tokenizer fits each input, and return a dict for each pair of them.

    Args:
        source: A path, a list of paths, or a dict from names to anything that `tokenize` reads.
        tokenizer: A name or a path, a list of those, or a dict from names to tokenizers of any kind.
        **settings: Each flag of `tokenmill compare`, with underscores for dashes.

    Example:
        >>> [fit] = tokenmill.compare({"greeting": {"text": ["Hello world"]}}, tokenizer="openai-community/gpt2")
        >>> fit["bytes_per_token"]
        5.5
    """
    parsed = Settings.parse(settings, COMPARE)
    result = run_comparison(source, tokenizer, parsed, is_command=False)
    for warning in result["warnings"]:
        warnings.warn(warning, stacklevel=2)
    if parsed.run.json_:
        display.print_json(result)
    return result["rows"]
