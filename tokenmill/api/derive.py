"""The functions that make a dataset, or an export, from datasets."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Unpack, overload

from tokenmill.api.call import Path, call, dataset_or_estimates, splits_or_estimates, taking_settings
from tokenmill.dataset import Dataset, DatasetLike, Datasets, listed_datasets
from tokenmill.flows.commands import load_command
from tokenmill.keywords import (
    DedupKeywords,
    ExportKeywords,
    MixKeywords,
    PackKeywords,
    ShuffleKeywords,
    SplitKeywords,
)
from tokenmill.tasks.dataset.summary import DryRun, Summary

if TYPE_CHECKING:
    from distributed import Client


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
@taking_settings(load_command("shuffle").schema)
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
    return dataset_or_estimates(*call("shuffle", dataset, output, client, dry_run, settings))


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
@taking_settings(load_command("split").schema)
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
    return splits_or_estimates(*call("split", dataset, output, client, dry_run, settings))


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
@taking_settings(load_command("pack").schema)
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
    return dataset_or_estimates(*call("pack", dataset, output, client, dry_run, settings))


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
@taking_settings(load_command("export").schema)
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
    return call("export", dataset, output, client, dry_run, settings)[1]


@overload
def dedup(
    dataset: Path | Dataset,
    *,
    output: Path,
    against: DatasetLike | Sequence[DatasetLike] | None = None,
    client: "Client | None" = None,
    dry_run: Literal[False] = False,
    **settings: Unpack[DedupKeywords],
) -> Dataset: ...
@overload
def dedup(
    dataset: Path | Dataset,
    *,
    output: Path,
    against: DatasetLike | Sequence[DatasetLike] | None = None,
    client: "Client | None" = None,
    dry_run: Literal[True],
    **settings: Unpack[DedupKeywords],
) -> DryRun: ...
@overload
def dedup(
    dataset: Path | Dataset,
    *,
    output: Path,
    against: DatasetLike | Sequence[DatasetLike] | None = None,
    client: "Client | None" = None,
    dry_run: bool,
    **settings: Unpack[DedupKeywords],
) -> Dataset | DryRun: ...
@taking_settings(load_command("dedup").schema)
def dedup(
    dataset: Path | Dataset,
    *,
    output: Path,
    against: DatasetLike | Sequence[DatasetLike] | None = None,
    client: "Client | None" = None,
    dry_run: bool = False,
    **settings: Unpack[DedupKeywords],
) -> Dataset | DryRun:
    """Write a dataset without its duplicates, and return the new dataset. The first of each stays.

    A record goes only if it duplicates one that stays. Records with the same text and other labels or masks all stay,
    and the summary counts them as `conflicts`.

    Args:
        dataset: Its folder, or a `Dataset`. It must not be packed yet.
        output: The new dataset's folder. `.tokenmill/duplicates.jsonl` in it pairs each removed record with the one
            that stays for it.
        against: One or more datasets, such as a test set. A record that is also in one of them is removed.
        client: A Dask client to run on, in place of a local cluster.
        dry_run: Only make the checks, and return the plan as a dict.
        **settings: Each flag of `tokenmill dedup`. With `near=0.8`, similar records are duplicates too.

    Example:
        >>> unique = tokenmill.dedup("out", output="unique", near=0.8)
        >>> len(unique) <= len(tokenmill.open("out"))
        True
    """
    others = listed_datasets(against)
    return dataset_or_estimates(*call("dedup", dataset, output, client, dry_run, settings, against=others))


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
@taking_settings(load_command("mix").schema)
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
    return dataset_or_estimates(*call("mix", datasets, output, client, dry_run, settings))
