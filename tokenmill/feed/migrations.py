"""Work out which rows a state of an earlier release stands for. Those states hold only a count of batches.

Each of the three loaders of that time had an order of its own, which is followed here up to that count.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tokenmill.feed.order import Ranges, SampledDataset, order_in_group
from tokenmill.feed.resume import tokenizer_digest
from tokenmill.feed.state import UNNAMED, DatasetProgress, LoaderState, Progress
from tokenmill.tasks.common.arrays import Ints, lengths_to_offsets, split_by_weight
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.hashing import length_balanced_order, permutation
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.row_groups import find_identical_version
from tokenmill.tasks.mix.lane import Lane, RowStream, TokenClock, split_into_streams
from tokenmill.tasks.mix.mixture import SourceDataset

WINDOW_BYTES, ROW_BYTES = 64 * MiB, 24  # by which the loader for `batch_size` divided the rows that it shuffled
REMEDY = "Load it on that data once, and save it again. The new state takes other data."

GivenRows = tuple[int, int, Ints | None]  # an epoch, a row group, and rows of that group, or None for all of them


def saved_identities(state: Mapping[str, Any], datasets: Mapping[str, SampledDataset]) -> dict[str, str]:
    """The identity of each dataset that an old state was saved on. Raises InputError if the loader lacks one."""
    identities = {UNNAMED: state["dataset"]} if "dataset" in state else state.get("datasets")
    if not isinstance(identities, Mapping):
        raise InputError("That is no state of load.", "Pass the state of a stream to a stream.")
    if not identities.keys() <= datasets.keys():
        raise InputError(
            "An earlier release saved the state with other datasets, and its order depends on all of them.", REMEDY
        )
    return dict(identities)


def upgrade_state(state: Mapping[str, Any], opened: Mapping[str, SampledDataset]) -> LoaderState:
    """Today's state for an old one. It takes the versions that the state was saved on, whichever are `opened`."""
    datasets = {}
    for name, identity in saved_identities(state, opened).items():
        datasets[name] = dataset = opened[name]
        if dataset.table.identity != identity:
            if not (folder := find_identical_version(dataset.table.folder, identity)):
                raise InputError(
                    f"An earlier release saved the state on {identity} of {output_root(dataset.table.folder)}, which "
                    f"now has {dataset.table.identity}. Its order depends on that version, which has not been kept.",
                    REMEDY,
                )
            datasets[name] = SampledDataset(**vars(SourceDataset.open(folder, dataset.name)), excluded={})
    try:
        progress = _upgrade_mixture(state, datasets) if "datasets" in state else _upgrade_one(state, datasets[UNNAMED])
        settings = {"seed": state["seed"], "shuffle": state.get("shuffle", True), "steps": state.get("steps")}
    except (KeyError, TypeError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"The state is damaged ({error!r}).", "Pass what state_dict() returned.") from None
    others = {
        "tokenizer": tokenizer_digest(datasets),
        "is_mixture": "datasets" in state,
        "plan": "",
        "origin": progress,
    }
    return LoaderState.parse(
        dict(progress) | settings | others | {"epoch": state["epoch"], "batches": state["batches"]}
    )


def _upgrade_one(state: Mapping[str, Any], dataset: SampledDataset) -> Progress:
    epoch, batches, total = state["epoch"], state["batches"], dataset.table.total("rows")
    size = state.get("global_batch_size") or (state["batch_size"] or 1) * state["world_size"]
    steps = total // size if state["drop_last"] else -(-total // size)
    used, given = min(steps * size, total), list[GivenRows]()
    if "global_batch_size" in state:
        lanes = _count_old_lanes(size, len(dataset.table.groups))
        for stream in split_into_streams(dataset, lanes, (state["seed"], epoch) if state["shuffle"] else None, used):
            cursor = min(batches * size // lanes, stream.rows_before_epoch(1))
            given += ((epoch, group, rows) for _, group, rows in _given_by_stream(stream, 0, cursor))
    else:
        for rank in range(ranks := state["world_size"]):
            first, last = used * rank // ranks, used * (rank + 1) // ranks
            cursor = max(min(first + batches * size // ranks, last - (steps - batches)), min(first + batches, last))
            given += _given_by_rank(state, dataset, first, min(cursor, last), last)
    rows_given = epoch * used + min(batches * size, used)
    own = _to_progress(dataset, given, state["seed"] if state["shuffle"] else None, epoch, rows_given)
    return Progress(step=epoch * steps + batches, epoch=epoch, batches=batches, datasets={UNNAMED: own})


def _given_by_rank(
    state: Mapping[str, Any], dataset: SampledDataset, first: int, cursor: int, last: int
) -> Iterator[GivenRows]:
    """A rank had a range of the rows of the shuffled groups, and shuffled those a window at a time."""
    shuffle, seed, epoch, table = state["shuffle"], state["seed"], state["epoch"], dataset.table
    numbers = permutation(len(table.groups), seed, epoch) if shuffle else np.arange(len(table.groups))
    bounds = lengths_to_offsets(table.groups["rows"][numbers])
    low, high = np.searchsorted(bounds, first, "right") - 1, np.searchsorted(bounds, last)
    numbers, bounds = numbers[low:high], bounds[low : high + 1]
    groups = table.groups[numbers]

    def own_rows(index: int) -> Ints:
        group, start, end = groups[index], first - bounds[index], last - bounds[index]
        if not shuffle or (start <= 0 and group["rows"] <= end):
            return np.arange(group["rows"])[max(start, 0) : end]
        seeds = seed, epoch, group[["shard", "number", "rows", "bytes"]].tolist()
        return permutation(group["rows"], *seeds)[max(start, 0) : end]

    for start, end in split_by_weight(groups["bytes"] + ROW_BYTES * groups["rows"], WINDOW_BYTES if shuffle else 0):
        if (at := int(max(bounds[start], first))) >= cursor:
            return
        if first <= bounds[start] and bounds[end] <= cursor:
            yield from ((epoch, number, None) for number in numbers[start:end].tolist())
            continue
        rows = list(map(own_rows, range(start, end)))
        is_given = np.zeros(count := sum(map(len, rows)), np.bool_)
        is_given[(permutation(count, seed, epoch, at) if shuffle else np.arange(count))[: cursor - at]] = True
        masks = np.split(is_given, np.cumsum(list(map(len, rows)))[:-1])
        yield from (
            (epoch, int(numbers[n]), own[mask]) for n, own, mask in zip(range(start, end), rows, masks, strict=True)
        )


def _upgrade_mixture(state: Mapping[str, Any], datasets: Mapping[str, SampledDataset]) -> Progress:
    names, origin, size = sorted(datasets), state["origin"], state["global_batch_size"]
    step = state["epoch"] * (state["steps"] or 0) + state["batches"]
    count = _count_old_lanes(size, sum(len(dataset.table.groups) for dataset in datasets.values()))
    streams = [split_into_streams(datasets[name], count, (state["seed"], name, origin["deal"])) for name in names]
    shares, clocks = [state["share"][name] for name in names], list(map(TokenClock, streams))
    lanes = (
        Lane(own, shares, origin["cursors"][lane], lane / count, clocks)
        for lane, own in enumerate(zip(*streams, strict=True))
    )
    cursors = zip(*(lane.cursors_after((step - origin["step"]) * size // count) for lane in lanes), strict=True)
    progress = {}
    for name, own_streams, own_cursors in zip(names, streams, cursors, strict=True):
        pairs = list(zip(own_streams, own_cursors, strict=True))
        epoch = min(next(stream.slices_from(cursor))[0] for stream, cursor in pairs)
        given = [rows for stream, cursor in pairs for rows in _given_by_stream(stream, epoch, cursor)]
        progress[name] = _to_progress(datasets[name], given, state["seed"], epoch, sum(own_cursors))
    return Progress(step=step, epoch=origin["deal"], batches=step, datasets=progress)


def _count_old_lanes(global_batch_size: int, groups: int) -> int:
    return max(lanes for lanes in range(1, 17 if groups >= 128 else 9) if global_batch_size % lanes == 0)


def _given_by_stream(stream: RowStream, first_epoch: int, cursor: int) -> Iterator[GivenRows]:
    """The rows that a lane gave of one dataset, from the start of an epoch up to a cursor."""
    source, done = stream.source, stream.rows_before_epoch(first_epoch)
    slices = stream.slices_from(done)
    while done < cursor:
        epoch, group, places = next(slices)
        entry, places = source.table.groups[group], places[: cursor - done]
        done += len(places)
        if len(places) == entry["rows"]:
            yield epoch, group, None
        elif stream.seeds is None:
            yield epoch, group, np.array(places)
        else:
            rows = source.table.read(entry, [*source.stored.id_columns, *source.stored.mask_columns.values()])
            yield (
                epoch,
                group,
                length_balanced_order(source.stored.lengths_in(rows), *stream.seeds, epoch, group)[places],
            )


def _to_progress(
    dataset: SampledDataset, given: list[GivenRows], seed: int | None, first_epoch: int, rows_given: int
) -> DatasetProgress:
    """Turn rows into the places that they have in today's order."""
    table, ranges = dataset.table, defaultdict[int, list[Ints]](list)
    for epoch, group, rows in given:
        start, end = table.borders[group : group + 2]
        if rows is None:
            ranges[epoch].append(np.array([[start, end]]))
            continue
        group_seed = None if seed is None else int(dataset.group_seeds(seed, epoch)[group])
        order = order_in_group(dataset.read_row_lengths(group)[:, 0], group_seed)
        ranges[epoch].append(start + np.flatnonzero(np.isin(order, rows))[:, None] + [0, 1])
    epochs = range(first_epoch, max(ranges, default=first_epoch) + 1)
    places = (Ranges.of(*np.concatenate([np.empty((0, 2), np.int64), *ranges[epoch]]).T) for epoch in epochs)
    return DatasetProgress(
        identity=table.identity,
        epoch=first_epoch,
        given=list(map(dataset.encode_places, places)),
        rows_given=rows_given,
    )
