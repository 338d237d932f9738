"""Fit a saved state to a loader whose data or settings may have changed since."""

import operator
from collections.abc import Collection, Iterator, Mapping
from itertools import product

from tokenmill.feed.epoch_state import LoaderPosition
from tokenmill.feed.order import SampledDataset
from tokenmill.feed.settings import LoadSettings
from tokenmill.feed.state import UNNAMED, DatasetProgress, LoaderState, Progress
from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.dataset.history import version_folder
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.row_groups import find_identical_version
from tokenmill.tasks.io.folder import Folder

Datasets = Mapping[str, SampledDataset]


def check_order_is_same(state: LoaderState, settings: LoadSettings, datasets: Datasets) -> None:
    """Raise InputError if a setting has changed on which the meaning of the state depends."""
    now = {"seed": settings.seed, "shuffle": settings.shuffle, "tokenizer": tokenizer_digest(datasets)}
    changes = {name: (getattr(state, name), value) for name, value in now.items() if getattr(state, name) != value}
    if changes:
        raise _other_settings_error(changes, "Resume as it was saved, or start an epoch with set_epoch().")


def tokenizer_digest(datasets: Datasets) -> str:
    """What a state knows the tokenizer by."""
    return next(iter(datasets.values())).manifest["tokenizer"]["sha256"][:16]


def match_names(saved: Mapping[str, DatasetProgress], datasets: Datasets) -> dict[str, str]:
    """The name that each dataset has in a state, if it is there. One that has been renamed is known by its content."""

    def is_identical(name: str, old: str) -> bool:
        return saved[old].identity == datasets[name].table.identity

    def shares_shards(name: str, old: str) -> bool:
        return any(not given.keys().isdisjoint(datasets[name].shard_keys) for given in saved[old].given)

    names: dict[str, str] = {}
    for is_same in (
        lambda name, old: name == old and is_identical(name, old),
        is_identical,
        operator.eq,
        shares_shards,
    ):
        for name, old in product(datasets, saved):
            if name not in names and old not in names.values() and is_same(name, old):
                names[name] = old
    if not names:
        changes = {"datasets": (_describe_names(saved), _describe_names(datasets))}
        raise _other_settings_error(changes, "Keep at least one of them, under its name.")
    return names


def _describe_names(names: Collection[str]) -> str:
    return "one by itself" if UNNAMED in names and len(names) == 1 else quote_names(sorted({*names} - {UNNAMED}))


def find_saved_versions(
    identities: Mapping[str, str], datasets: Datasets, pinned: Collection[str]
) -> dict[str, Folder]:
    """The folders of the versions that a state was saved on, for the datasets that have another version open."""
    folders, changes = {}, {}
    for name, identity in identities.items():
        if (table := datasets[name].table).identity == identity:
            continue
        if name not in pinned and (folder := find_identical_version(table.folder, identity)):
            folders[name] = folder
        else:
            changes[f"dataset {name!r}" if name else "dataset"] = identity, table.identity
    if changes:
        raise _other_settings_error(
            changes,
            'Pass data="current" to go on over the data as it is now. If the dataset has kept the state\'s version, '
            "load it with no version= to go back to that.",
        )
    return folders


def find_latest_versions(datasets: Datasets, pinned: Collection[str]) -> dict[str, Folder]:
    """The folder of each dataset's latest version, unless the user has named a version."""
    outputs = {name: output_root(dataset.table.folder) for name, dataset in datasets.items() if name not in pinned}
    return {name: version_folder(output, None) for name, output in outputs.items()}


def _other_settings_error(changes: Mapping[str, tuple[object, object]], remedy: str) -> InputError:
    lines = "".join(f"\n  {name}: was {before}, now {now}" for name, (before, now) in changes.items())
    return InputError(f"The state was saved with other settings or data:{lines}\n", remedy)


def plan_new_origin(state: LoaderState, names: Mapping[str, str], datasets: Datasets, *, is_mixture: bool) -> Progress:
    """The progress that a state holds, as the origin of a loader with other data or settings."""
    progress = {old: absent for old, absent in state.datasets.items() if old not in names.values()}
    for name, dataset in datasets.items():
        saved = state.datasets[names[name]] if name in names else DatasetProgress(identity="", epoch=0)
        given = [dataset.encode_places(dataset.decode_places(places)) for places in saved.given]
        progress[name] = saved.model_copy(update={"identity": dataset.table.identity, "given": given})
    if is_mixture:
        epoch, batches = state.origin.epoch if state.is_mixture else 0, state.step
    else:
        epoch, batches = (progress[UNNAMED].epoch, 0) if state.is_mixture else (state.epoch, state.batches)
    return Progress(step=state.step, epoch=epoch, batches=batches, datasets=progress)


def rewritten_shard_warnings(state: LoaderState, names: Mapping[str, str], datasets: Datasets) -> Iterator[str]:
    """Say how many rows may come twice, since they were given from shards that are gone."""
    for name, old in names.items():
        shards = {*datasets[name].shard_keys}
        gone = (borders for given in state.datasets[old].given for key, borders in given.items() if key not in shards)
        if rows := sum(sum(borders[1::2]) - sum(borders[::2]) for borders in gone):
            yield (
                f"Up to {plural(rows, 'row')} of {output_root(datasets[name].table.folder)} may repeat in this epoch. "
                "They came from shards that have since been rewritten or removed, and a rewritten shard is new data."
            )


def position_in_pass(state: LoaderState, settings: LoadSettings, origin: Progress) -> LoaderPosition:
    """Where a loader with this origin goes on. A mixture's `steps` divide its one sequence of batches into passes."""
    if state.is_mixture == settings.is_mixture and state.steps == settings.steps:
        return LoaderPosition(state.epoch, state.batches)
    if settings.steps:
        return LoaderPosition(*divmod(state.step, settings.steps))
    return LoaderPosition(origin.epoch, state.step if settings.is_mixture else origin.batches)
