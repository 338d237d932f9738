"""What a report tells beyond the totals: the rows' lengths and text, from a sample, and each input's share."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import lengths_to_offsets, string_buffers
from tokenmill.tasks.common.units import MB
from tokenmill.tasks.dataset.decode import Passage, RowDecoder, load_decoder
from tokenmill.tasks.dataset.manifest import Manifest, listed_shards
from tokenmill.tasks.dataset.receipts import read_receipts
from tokenmill.tasks.dataset.stored import RowGroup, StoredDataset, list_row_groups, unpadded_lengths
from tokenmill.tasks.dataset.text import TEXT
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.shape.columns import ATTENTION_MASK, IGNORED_LABEL, LABELS, Column, ColumnRole, Objective

SAMPLED_BYTES, SAMPLED_GROUPS = 256 * MB, 500  # of row groups, which are read one at a time
LONG_ROW_BYTES = 16 * MB  # such a row has a shard to itself, so the manifest knows its length
SHOWN_ROWS, SHOWN_TOKENS, MASKED_TOKENS = 6, 120, 1000
SHOWN_BYTES = 500  # of a row of a text dataset
MOST_INPUTS = 40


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
