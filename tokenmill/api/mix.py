"""The function that makes one dataset from several."""

from typing import TYPE_CHECKING, Literal, Unpack, overload

from tokenmill.api.call import Path, call, dataset_or_estimates, taking_settings
from tokenmill.dataset import Dataset
from tokenmill.keywords import (
    MixKeywords,
)
from tokenmill.named_datasets import Datasets, named_datasets
from tokenmill.tasks.dataset.summary import DryRun

if TYPE_CHECKING:
    from distributed import Client


@overload
def mix(
    datasets: Datasets,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[False] = False,
    **settings: Unpack[MixKeywords],
) -> Dataset: ...
@overload
def mix(
    datasets: Datasets,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: Literal[True],
    **settings: Unpack[MixKeywords],
) -> DryRun: ...
@overload
def mix(
    datasets: Datasets,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: bool,
    **settings: Unpack[MixKeywords],
) -> Dataset | DryRun: ...
@taking_settings
def mix(
    datasets: Datasets,
    *,
    output: Path,
    client: "Client | None" = None,
    dry_run: bool = False,
    **settings: Unpack[MixKeywords],
) -> Dataset | DryRun:
    """Write several datasets as one, in which each has its share of the tokens throughout, and return that.

    Args:
        datasets: Each dataset's folder or `Dataset` by its name. All must have the same tokenizer.
        output: The mixture's folder.
        client: A Dask client to run on, in place of a local cluster.
        dry_run: Only make the checks, and return the plan as a dict.
        **settings: Each flag of `tokenmill mix`, such as `share` and `tokens`.

    Example:
        >>> mixed = tokenmill.mix({"web": "out", "code": "out"}, share={"web": 0.7, "code": 0.3}, output="mixed")
        >>> round(mixed.summary["datasets"]["web"]["share"], 1)
        0.7
    """
    return dataset_or_estimates(*call("mix", named_datasets(datasets), output, client, dry_run, settings))
