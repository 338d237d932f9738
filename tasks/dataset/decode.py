"""Decode rows for people: the text of their ids, which parts of it are trained, and the names of their labels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, NamedTuple

import pyarrow as pa
from tokenizers import Tokenizer

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.dataset.manifest import Manifest, listed_shards, read_manifest, read_tokenizer_json
from tokenmill.tasks.dataset.stored import StoredDataset, open_shard
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.shape.columns import (
    ATTENTION_MASK,
    IGNORED_LABEL,
    LABELS,
    PREFERENCE_NAMES,
    Column,
    ColumnRole,
    Objective,
)

Row = Mapping[str, Any]


class Passage(NamedTuple):
    """Some consecutive tokens as text."""

    text: str
    is_trained: bool


@dataclass(frozen=True)
class RowDecoder:
    """Decodes the rows of one dataset."""

    tokenizer: Tokenizer | None  # None for a text dataset, which has no column of ids
    columns: Sequence[Column]
    objective: Objective | None
    classes: Sequence[str] | None

    def rows(self, batches: Iterable[pa.RecordBatch], count: int) -> list[dict[str, Any]]:
        """Each row's `columns`, their `decoded` text, and for fine-tuning data that text as `passages`."""
        rows = (batch.slice(index, 1).to_pylist()[0] for batch in batches for index in range(len(batch)))
        return list(map(self._described, islice(rows, count)))

    def passages(self, row: Row, column: Column) -> list[Passage]:
        """The text of a column of ids, with special tokens and no padding, cut where training starts or ends."""
        ids = row[column.name]
        if column.role is ColumnRole.TARGET:
            return [Passage(self._text([token for token in ids if token != IGNORED_LABEL]), True)]
        is_answer = self.objective is Objective.PREFERENCE and column.prefix != f"{PREFERENCE_NAMES[0]}_"
        has_mask = self.objective in (Objective.MASKED, Objective.WORD_LABELS)
        are_trained = [label != IGNORED_LABEL for label in row[LABELS.name]] if has_mask else [is_answer] * len(ids)
        are_tokens = row.get(column.prefix + ATTENTION_MASK.kind) or [1] * len(ids)
        places = [place for place, is_token in enumerate(are_tokens) if is_token]
        passages, before = [], list[int]()
        for is_trained, run in groupby(places, are_trained.__getitem__):
            # A decoder may drop the space at the start of a text, so the token before is decoded too.
            own = [ids[place] for place in run]
            passages.append(Passage(self._text(before + own).removeprefix(self._text(before)), is_trained))
            before = own[-1:]
        return passages

    def _described(self, row: Row) -> dict[str, Any]:
        texts = (column for column in self.columns if column.role in (ColumnRole.IDS, ColumnRole.TARGET))
        passages = {column.name: self.passages(row, column) for column in texts}
        decoded = {name: "".join(passage.text for passage in found) for name, found in passages.items()}
        if self.classes and self.objective is Objective.WORD_LABELS:
            decoded[LABELS.name] = " ".join(self.classes[label] for label in row[LABELS.name] if label != IGNORED_LABEL)
        elif self.classes:
            decoded[LABELS.name] = self.classes[row[LABELS.name]]
        listed = {name: [passage._asdict() for passage in found] for name, found in passages.items()}
        return {"columns": row, "decoded": decoded} | ({"passages": listed} if self.objective else {})

    def _text(self, ids: Sequence[int]) -> str:
        assert self.tokenizer
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))


def read_batches(folder: Folder, start: int = 0) -> Iterator[pa.RecordBatch]:
    """The rows from `start` on, a row group at a time. Earlier row groups are not read."""
    for shard in listed_shards(folder):
        if start >= shard["rows"]:
            start -= shard["rows"]
            continue
        with open_shard(folder, shard["name"]) as parquet:
            for number, (rows, _) in enumerate(shard["row_groups"]):
                if start < rows:
                    yield parquet.read(number).rows[start:]
                start = max(start - rows, 0)


def load_saved_tokenizer(folder: Folder) -> Tokenizer:
    """The tokenizer that is saved with a dataset."""
    return Tokenizer.from_buffer(read_tokenizer_json(folder))


def load_decoder(dataset: StoredDataset, manifest: Manifest) -> RowDecoder:
    """The decoder of a dataset's rows."""
    tokenizer = None if dataset.is_text else load_saved_tokenizer(dataset.folder)
    return RowDecoder(tokenizer, dataset.columns, dataset.objective, manifest["classes"])


def read_decoded(folder: Folder, start: int, count: int) -> list[dict[str, Any]]:
    """Up to `count` rows from `start` on, with their ids decoded, for `tokenmill inspect`."""
    manifest = read_manifest(folder)
    if start and start >= (rows := manifest["totals"]["rows"]):
        raise InputError(f"--start {start} is past the end: {folder} has {plural(rows, 'row')}, counted from 0.")
    try:
        return load_decoder(StoredDataset.of(folder, manifest), manifest).rows(read_batches(folder, start), count)
    except pa.ArrowException as error:
        raise InputError(f"{folder} has a damaged shard ({error}).", "Find it with: tokenmill verify") from None
