"""What a report tells beyond the totals: a sample of the rows, each input's share, and the counts of `--by`."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.common.arrays import lengths_to_offsets, string_buffers
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import MB
from tokenmill.tasks.dataset.decode import Passage, RowDecoder, load_decoder
from tokenmill.tasks.dataset.manifest import Manifest, is_text_dataset, listed_shards, read_manifest
from tokenmill.tasks.dataset.receipts import read_receipts
from tokenmill.tasks.dataset.stored import RowGroup, StoredDataset, list_row_groups, unpadded_lengths
from tokenmill.tasks.dataset.text import REASON, TEXT
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.shape.columns import ATTENTION_MASK, IGNORED_LABEL, LABELS, Column, ColumnRole, Objective

SAMPLED_BYTES, SAMPLED_GROUPS = 256 * MB, 500  # of row groups, which are read one at a time
LONG_ROW_BYTES = 16 * MB  # such a row has a shard to itself, so the manifest knows its length
SHOWN_ROWS, SHOWN_TOKENS, MASKED_TOKENS = 6, 120, 1000
SHOWN_BYTES = 500  # of a row of a text dataset
MOST_INPUTS = 40
MOST_VALUES, SHOWN_VALUES, VALUE_CHARS = 100_000, 100, 200  # of the column of `--by`


class Excerpt(NamedTuple):
    """The start of one row's ids, decoded for the report."""

    row: int
    column: str
    length: int
    passages: list[Passage]
    is_cut: bool


class DatasetSample(NamedTuple):
    """The lengths of the sampled rows, and excerpts from a few of them."""

    rows: int
    lengths: dict[str, Counter[int]]  # by column of ids without padding, or in bytes of text
    excerpts: list[Excerpt]


def sample_dataset(folder: Folder, manifest: Manifest) -> DatasetSample:
    """Sample row groups at even steps through the dataset, or all of a small one."""
    stored, sums = StoredDataset.of(folder, manifest), Counter[str]()
    decoder = load_decoder(stored, manifest)
    labels = [
        column.name
        for column in stored.columns
        if column.role in (ColumnRole.LABELS, ColumnRole.TARGET) and stored.objective
    ]
    for group in list_row_groups(folder):
        sums.update(groups=1, size=group.size)
    step = max(-(-sums["size"] // SAMPLED_BYTES), -(-sums["groups"] // SAMPLED_GROUPS), 1)
    groups = list(islice(list_row_groups(folder), 0, None, step))
    *starts, rows = lengths_to_offsets(np.array([group.rows for group in groups], np.int64)).tolist()
    shown = sorted({rows * number // SHOWN_ROWS for number in range(SHOWN_ROWS)})
    sample = DatasetSample(rows, {name: Counter() for name in stored.id_columns or [TEXT.name]}, [])
    masks = stored.mask_columns
    tokens = {shard["name"]: shard["tokens"] for shard in listed_shards(folder) if shard["rows"] == 1}
    for group, start in zip(groups, starts, strict=True):
        if group.shard in tokens and group.size > LONG_ROW_BYTES and len(stored.id_columns) == 1 and not masks:
            sample.lengths[stored.id_columns[0]][tokens[group.shard]] += 1
            continue
        if stored.is_text:
            _sample_texts(stored, group, [row - start for row in shown if start <= row < start + group.rows], sample)
            continue
        batch = stored.read(group, [*stored.id_columns, *masks.values(), *labels])
        lengths = {name: unpadded_lengths(batch, name, masks.get(name)) for name in stored.id_columns}
        for name, found in lengths.items():
            sample.lengths[name].update(found.tolist())
        for row in (row - start for row in shown if start <= row < start + group.rows):
            sample.excerpts.extend(make_excerpts(decoder, batch.slice(row, 1), group.first_row + row))
    return sample


def _sample_texts(stored: StoredDataset, group: RowGroup, shown: list[int], sample: DatasetSample) -> None:
    if group.rows == 1 and group.size > LONG_ROW_BYTES:
        sample.lengths[TEXT.name][group.size] += 1
        return
    data, offsets = string_buffers(stored.read(group, [TEXT.name])[TEXT.name])
    sample.lengths[TEXT.name].update((lengths := np.diff(offsets)).tolist())
    for row in shown:
        start = data[offsets[row] : offsets[row + 1]][:SHOWN_BYTES].tobytes().decode(errors="ignore")
        length = int(lengths[row])
        sample.excerpts.append(
            Excerpt(group.first_row + row, TEXT.name, length, [Passage(start, False)], length > SHOWN_BYTES)
        )


def make_excerpts(decoder: RowDecoder, row: pa.RecordBatch, number: int, most: int = SHOWN_TOKENS) -> Iterator[Excerpt]:
    """The start of each text of one row. Of masked data more is shown, since a prompt comes first."""
    most = MASKED_TOKENS if decoder.objective is Objective.MASKED else most
    for column in (column for column in decoder.columns if column.role in (ColumnRole.IDS, ColumnRole.TARGET)):
        places = _token_places(row, column)
        names = [column.name, *[LABELS.name] * (decoder.objective in (Objective.MASKED, Objective.WORD_LABELS))]
        start = {name: row[name][0].values[places.start :][: min(len(places), most)].to_pylist() for name in names}
        yield Excerpt(number, column.name, len(places), decoder.passages(start, column), len(places) > most)


def _token_places(row: pa.RecordBatch, column: Column) -> range:
    """Where a row's tokens lie among its padding."""
    mask, ids = column.prefix + ATTENTION_MASK.kind, row[column.name][0].values
    if column.role is ColumnRole.TARGET:
        return range(np.count_nonzero(ids.to_numpy() != IGNORED_LABEL))
    if mask not in row.schema.names or not len(ids):
        return range(len(ids))
    are_tokens = row[mask][0].values.to_numpy()
    return range(first := int(are_tokens.argmax()), first + np.count_nonzero(are_tokens))


def counts_by_input(folder: Folder) -> dict[str, Counter[str]]:
    """The receipts' counts, summed by input file, or by folder once there are too many files.

    Small files that shared a partition count under their folder.
    """
    found = defaultdict[str, Counter[str]](Counter)
    depth = None  # how many parts of a path are kept, once that is limited
    for receipt in (receipt for receipt, _ in read_receipts(folder) if receipt["inputs"]):
        parts = zip(*(path.split("/") for path in receipt["inputs"]), strict=False)
        shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, parts)]
        found[_shorten_input_path(shared, len(receipt["inputs"]) > 1, depth)].update(receipt["counts"])
        while len(found) > MOST_INPUTS:
            depth = max(place.removesuffix("/*").count("/") for place in found)
            finer, found = found, defaultdict(Counter)
            for place, counts in finer.items():
                found[_shorten_input_path(place.removesuffix("/*").split("/"), place.endswith("/*"), depth)].update(
                    counts
                )
    return dict(sorted(found.items()))


def _shorten_input_path(parts: list[str], is_folder: bool, depth: int | None) -> str:
    return "/".join(parts[:depth]) + "/*" * (is_folder or len(parts[:depth]) < len(parts))


class ValueCounts(TypedDict):
    """The rows that have one value. Their size is in tokens, or in bytes of text."""

    value: str | None
    rows: int
    size: int
    skipped: dict[str, int]


class Breakdown(TypedDict):
    """The most frequent values of a column, and then all the others together."""

    column: str
    unit: str  # of the sizes
    values: list[ValueCounts]
    other_values: int
    others: ValueCounts


def break_down(folder: Folder, column: str, dropped: Folder | None) -> Breakdown:
    """Count all the rows by a column, and by their reasons too those of the `dropped` dataset."""
    found = defaultdict[str | None, Counter[str]](Counter)
    skipped = defaultdict[str | None, Counter[str]](Counter)
    for values, rows, size in _count_groups(folder, [column]):
        found[values[0]].update(rows=rows, size=size)
        _check_value_count(folder, column, len(found))
    for (value, reason), rows, _ in _count_groups(dropped, [column, REASON]) if dropped else ():
        skipped[value][str(reason)] += rows
        found[value].update(rows=0)
        _check_value_count(folder, column, len(found))

    def total(value: str | None, values: Sequence[str | None]) -> ValueCounts:
        sums = sum((found[one] for one in values), Counter[str]())
        reasons = sum((skipped[one] for one in values), Counter[str]())
        return ValueCounts(value=value, rows=sums["rows"], size=sums["size"], skipped=dict(reasons.most_common()))

    ranked = sorted(found, key=lambda value: (-found[value]["rows"] - skipped[value].total(), str(value)))
    shown, others = ranked[:SHOWN_VALUES], ranked[SHOWN_VALUES:]
    unit = "bytes" if is_text_dataset(read_manifest(folder)) else "tokens"
    counts = [total(value, [value]) for value in shown]
    return Breakdown(column=column, unit=unit, values=counts, other_values=len(others), others=total(None, others))


def _count_groups(folder: Folder, columns: Sequence[str]) -> Iterator[tuple[list[Any], int, int]]:
    """For each row group, each set of values in these columns with its rows and their size."""
    stored = StoredDataset.of(folder, read_manifest(folder))
    if pa.types.is_nested(stored.schema.field(columns[0]).type):
        raise InputError(f"--by {columns[0]!r} holds lists or objects.", "Name a column of plain values.")
    names = [*columns, *(column.name for column in stored.text_columns), *stored.mask_columns.values()]
    for group in list_row_groups(folder):
        rows = stored.read(group, list(dict.fromkeys(names)))
        sizes = pc.binary_length(rows[stored.text_columns[0].name]) if stored.is_text else stored.lengths_in(rows)
        keys = {f"key{number}": rows[name] for number, name in enumerate(columns)}
        table = pa.table(keys | {"size": np.asarray(sizes, np.int64)})
        for sums in (
            table.group_by(list(keys), use_threads=False).aggregate([("size", "sum"), ([], "count_all")]).to_pylist()
        ):
            values = [None if sums[key] is None else str(sums[key])[:VALUE_CHARS] for key in keys]
            yield values, sums["count_all"], sums["size_sum"]


def _check_value_count(folder: Folder, column: str, count: int) -> None:
    if count > MOST_VALUES:
        raise InputError(
            f"{column!r} has over {MOST_VALUES:,} values in {folder}.", "Name a column with fewer, such as a language."
        )
