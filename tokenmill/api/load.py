"""The functions that feed a model: `load` from a dataset or a mixture of several, and `stream` from raw input."""

import copy
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Literal, Unpack, overload

from tokenmill.dataset import DatasetLike, dataset_folder, dataset_to_input, is_pinned, named_datasets
from tokenmill.feed.exclude import Exclude, read_record_ids
from tokenmill.feed.from_dataset import DatasetLoader
from tokenmill.feed.from_mixture import MixtureLoader
from tokenmill.feed.loader import Loader
from tokenmill.feed.settings import ColumnSettings, FeedSettings, LoadSettings, check_settings
from tokenmill.feed.state import UNNAMED
from tokenmill.keywords import StreamKeywords
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.config.settings import STREAM, Settings


class _Default(Enum):
    """Tells a `batch_size` that was left out from one of 32, which `global_batch_size` could contradict."""

    BATCH_SIZE = 32

    def __repr__(self) -> str:
        return str(self.value)


@overload
def load(
    dataset: DatasetLike,
    *,
    batch_size: int | Literal[_Default.BATCH_SIZE] | None = _Default.BATCH_SIZE,
    global_batch_size: int | None = None,
    batch_tokens: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    rank: int = 0,
    world_size: int = 1,
    drop_last: bool | None = None,
    exclude: Exclude | None = None,
    emit: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    padding_free: bool = False,
    version: int | None = None,
    storage_option: Mapping[str, Any] | None = None,
) -> DatasetLoader: ...
@overload
def load(
    dataset: Mapping[str, DatasetLike],
    *,
    batch_size: int | Literal[_Default.BATCH_SIZE] | None = _Default.BATCH_SIZE,
    global_batch_size: int | None = None,
    batch_tokens: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    rank: int = 0,
    world_size: int = 1,
    drop_last: bool | None = None,
    share: Mapping[str, float] | Mapping[int, Mapping[str, float]] | None = None,
    ramp: bool = False,
    steps: int | None = None,
    exclude: Exclude | None = None,
    emit: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    padding_free: bool = False,
    storage_option: Mapping[str, Any] | None = None,
) -> MixtureLoader: ...
def load(
    dataset: DatasetLike | Mapping[str, DatasetLike],
    *,
    batch_size: int | Literal[_Default.BATCH_SIZE] | None = _Default.BATCH_SIZE,
    global_batch_size: int | None = None,
    batch_tokens: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    rank: int = 0,
    world_size: int = 1,
    drop_last: bool | None = None,
    share: Mapping[str, float] | Mapping[int, Mapping[str, float]] | None = None,
    ramp: bool = False,
    steps: int | None = None,
    exclude: Exclude | None = None,
    emit: str | Sequence[str] = (),
    keep: str | Sequence[str] = (),
    padding_free: bool = False,
    version: int | None = None,
    storage_option: Mapping[str, Any] | None = None,
) -> DatasetLoader | MixtureLoader:
    """Padded batches from a dataset or a mixture, in bounded memory. Each pass over a dataset is an epoch.

    Args:
        dataset: Its folder, on a disk or behind a URL, or a `Dataset`. Or a dict of those by name, to mix them.
        batch_size: Rows in a batch, on each rank. None gives single rows, for a collator of your own.
        global_batch_size: In place of `batch_size`: rows in a step, over all ranks. Each step then holds the same
            rows for any `world_size` that divides it.
        batch_tokens: In place of both: batches of rows of like length, with at most so many tokens once padded.
        shuffle: Give each epoch an order of its own, which follows from `seed`. A mixture is always shuffled.
        rank: Which of `world_size` processes this is. All take the same number of steps.
        drop_last: Give only full batches. The default is True with several ranks or `global_batch_size`.
        share: Each dataset's share of a mixture's tokens, or a dict of such shares by the step from which they hold.
            The default is by their sizes.
        ramp: Move from the shares of one step of that schedule to those of the next in a straight line.
        steps: The batches in each pass over a mixture. Without it, a mixture never ends.
        exclude: Records of which no token is to be served: their ids, or a file of JSON lines with `id`.
        emit: "labels" or "length", to make them if the dataset has none.
        keep: Which of the dataset's kept columns to include.
        padding_free: Join each batch into one row, whose documents a model of transformers keeps apart.
        version: An earlier version that `keep_versions` has kept. The default is the latest, or that of a saved state.

    Example:
        >>> loader = tokenmill.load("out", batch_size=8, shuffle=True, emit="labels")
        >>> sorted(next(iter(loader)))
        ['attention_mask', 'input_ids', 'labels']
    """
    is_default, is_mixture = batch_size is _Default.BATCH_SIZE, isinstance(dataset, Mapping)
    settings = check_settings(
        LoadSettings,
        batch_size=_Default.BATCH_SIZE.value if is_default else batch_size,
        batch_tokens=batch_tokens,
        shuffle=shuffle,
        seed=seed,
        rank=rank,
        world_size=world_size,
        drop_last=drop_last,
        steps=steps,
        ramp=ramp,
        is_mixture=is_mixture,
    )
    if batch_tokens is not None and not (is_default and global_batch_size is None):
        raise InputError("batch_tokens decides the rows of each batch.", "Drop batch_size and global_batch_size.")
    if global_batch_size is not None:
        settings = _divided(global_batch_size, settings, has_batch_size=not is_default)
    drops_last = settings.world_size > 1 or settings.is_global if drop_last is None else settings.drop_last
    settings = settings.model_copy(update={"drop_last": drops_last, "shuffle": settings.shuffle or is_mixture})
    columns = ColumnSettings.pick({"emit": emit, "keep": keep, "padding_free": padding_free}, spell=str)
    options = storage_option or {}
    excluded = read_record_ids(exclude, options)

    if isinstance(dataset, Mapping):
        if version is not None:
            raise InputError("version= is for one dataset.", "In a mixture, pass tokenmill.open(path, version=N).")
        named = named_datasets(dataset)
        folders = {name: dataset_folder(one, options) for name, one in named.items()}
        pinned = [name for name in named if is_pinned(named[name])]
        return MixtureLoader(folders, settings, columns, excluded, pinned, copy.deepcopy(share))
    if isinstance(dataset, list | tuple) or share is not None or steps is not None or ramp:
        raise InputError(
            "A mixture, which alone takes share=, ramp= and steps=, is a dict such as {'web': DIR, 'code': DIR}."
        )
    pinned = [UNNAMED] if version is not None or is_pinned(dataset) else []
    return DatasetLoader({UNNAMED: dataset_folder(dataset, options, version)}, settings, columns, excluded, pinned)


def _divided(global_batch_size: object, settings: LoadSettings, *, has_batch_size: bool) -> LoadSettings:
    """The settings with each rank's part of the global batch as its batch size."""
    total = FeedSettings.pick({"batch_size": global_batch_size}, spell=lambda _: "global_batch_size").rows_per_step
    size, rest = divmod(total, settings.world_size)
    if rest:
        raise InputError(
            f"global_batch_size {total:,} cannot be divided among {settings.world_size:,} ranks.",
            "Choose a multiple of every world_size that you will use.",
        )
    if has_batch_size and settings.batch_size != size:
        raise InputError(
            f"global_batch_size {total:,} gives each of {plural(settings.world_size, 'rank')} a batch of {size:,}, and "
            f"batch_size is {settings.batch_size}.",
            "Drop batch_size.",
        )
    return settings.model_copy(update={"batch_size": size, "is_global": True})


def stream(
    source: Any,
    *,
    tokenizer: Any,
    batch_size: int | None = 32,
    shuffle: bool = False,
    seed: int = 0,
    rank: int = 0,
    world_size: int = 1,
    drop_last: bool = False,
    steps: int | None = None,
    **settings: Unpack[StreamKeywords],
) -> Loader:
    """The batches of `load`, straight from raw input, with no cluster and nothing written.

    Args:
        source: Anything that `tokenize` reads.
        tokenizer: As for `tokenize`.
        batch_size: Rows in a batch, on each rank. None gives single rows, for a collator of your own.
        shuffle: Give each epoch an order of its own, which follows from `seed`.
        rank: Which of `world_size` processes this is.
        drop_last: Give only full batches.
        steps: Make each pass this many full batches, going round the input as often as that takes.
        **settings: The flags of `tokenmill tokenize` that read, filter and shape, and `engine`, `max_bad_records`
            and `storage_option`. A `map` function runs in the process that iterates the loader.

    Example:
        >>> loader = tokenmill.stream("corpus/", tokenizer="openai-community/gpt2", max_length=16, batch_size=4)
        >>> next(iter(loader))["input_ids"].shape
        (4, 16)
    """
    feed = check_settings(
        FeedSettings,
        batch_size=batch_size,
        shuffle=shuffle,
        seed=seed,
        rank=rank,
        world_size=world_size,
        drop_last=drop_last,
        steps=steps,
    )
    from tokenmill.feed.from_text import TextLoader  # it imports Dask, which `load` does without

    return TextLoader(dataset_to_input(source), tokenizer, feed, Settings.parse(settings, STREAM))
