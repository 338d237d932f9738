"""A dataset's rows as the records that `dedup` compares: without padding, and with each record's windows together."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Ints, Tokens, TokenValues, tokens_from_arrow
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory
from tokenmill.tasks.dataset.manifest import Manifest, listed_shards, window_info
from tokenmill.tasks.dataset.shards import CONTINUES, ShardEntry
from tokenmill.tasks.dataset.stored import READ_COST, StoredDataset, require_read_memory
from tokenmill.tasks.derive.spec import ShardRange
from tokenmill.tasks.encode.protocol import drop_last_id
from tokenmill.tasks.encode.unicode import UNSPACED_SCRIPTS
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.render.text_template import parse_text_template
from tokenmill.tasks.shape.columns import IGNORED_LABEL, LABELS, Column, ColumnRole, Objective

SHINGLE_WORDS = 5
_UNSPACED = "".join(f"{chr(first)}-{chr(last)}" for first, last in UNSPACED_SCRIPTS)
WORD = rf"[^\s{_UNSPACED}]+|\S"  # as `shingles.py` finds them


class RecordTokens(NamedTuple):
    """Some whole records. Record i has the rows from `borders[i]` to `borders[i + 1]`."""

    texts: list[Tokens]  # the ids of each row, for each text that a row has
    classes: list[Tokens]  # the class or the score of each row, or those of its words
    mask: Tokens | None  # of masked data: 1 for each id that is trained, and 0 for the others
    borders: Ints


@dataclass(frozen=True)
class ComparedDataset:
    """A dataset whose records are compared: the source, or one of `--against`."""

    stored: StoredDataset
    first_row: int  # the rows of all the compared datasets are numbered as one sequence
    eos_id: int | None  # which is left out at the end of a row, so that `--append-eos` makes no difference
    stride: int
    has_windows: bool
    lacks_special_tokens: bool  # as far as the manifest says
    may_share_boilerplate: bool  # likewise. See the function of that name.

    @classmethod
    def of(cls, folder: Folder, manifest: Manifest, first_row: int) -> Self:
        """Describe the dataset in a folder. Raises InputError if its records cannot be told apart."""
        stored, windows = StoredDataset.of(folder, manifest), window_info(manifest)
        if stored.is_packed:
            raise InputError(f"{folder} is packed, so a row is no record.", "Deduplicate before you pack.")
        if windows and not windows["are_in_order"]:
            raise InputError(f"{folder} holds windows in a random order.", "Deduplicate before you shuffle or mix.")
        if windows and not all("windows" in shard for shard in listed_shards(folder) if shard["rows"]):
            raise InputError(
                f"{folder} holds windows, and the release that wrote it did not note which belong together.",
                "Tokenize it again with --overwrite.",
            )
        eos_id = manifest["eos_id"] if manifest.get("has_separator") else None
        stride = windows["stride"] if windows else 0
        lacks_special_tokens = bool(manifest["settings"].get("no_special_tokens"))
        return cls(
            stored, first_row, eos_id, stride, bool(windows), lacks_special_tokens, may_share_boilerplate(manifest)
        )

    @property
    def text_columns(self) -> list[Column]:
        """The columns that are compared."""
        return self.stored.text_columns

    @property
    def class_columns(self) -> list[Column]:
        """The column of `--label` or `--word-labels`, if there is one."""
        role = ColumnRole.LABELS if self.stored.objective is Objective.WORD_LABELS else ColumnRole.RECORD
        made = (column for column in self.stored.columns if column.name not in self.stored.kept)
        return [column for column in made if column.name == LABELS.name and column.role is role]

    def partitions(self, shards: Iterable[ShardEntry]) -> Iterator[ShardRange]:
        """One partition for each shard, except that shards which share a record stay together."""
        first_row = self.first_row
        for index, together in enumerate(_group_shards_sharing_records(shards)):
            yield ShardRange(index, tuple(together), sum(shard["bytes"] for shard in together), first_row)
            first_row += sum(shard["rows"] for shard in together)

    def batches(self, partition: ShardRange, memory: TaskMemory, report: ReportProgress) -> Iterator[pa.RecordBatch]:
        """A partition's rows, in batches that hold whole records."""
        begun: list[pa.RecordBatch] = []  # the rows of a record that may go on

        def release() -> pa.RecordBatch:
            joined = pa.concat_batches(begun)
            begun.clear()
            return joined

        groups = chain.from_iterable(self.stored.groups(shard, memory, report) for shard in partition.shards)
        for rows in groups:
            if CONTINUES not in rows.schema.names:
                yield rows
                continue
            if len(starts := find_record_borders(rows)[:-1]):
                begun.append(rows[: starts[-1]])
                rows = rows[starts[-1] :]
                yield from filter(len, [release()])
            begun.append(rows)
            if not memory.fits(READ_COST * (size := sum(part.nbytes for part in begun))):
                begun.clear()
                require_read_memory(memory, size + _measure_rest_of_record(groups))  # to ask for enough at once
        if begun:
            yield release()

    def split_into_records(self, batch: pa.RecordBatch, count: int) -> Iterator[RecordTokens]:
        """The records of one of `batches`, `count` at a time."""
        all_borders = find_record_borders(batch)
        for start in range(0, len(all_borders) - 1, count):
            borders = all_borders[start : start + count + 1]
            rows = batch[borders[0] : borders[-1]]
            texts, mask = self.extract_texts(rows), None
            classes = [self._extract_labels(rows, texts[0]) for _ in self.class_columns]
            if self.stored.objective is Objective.MASKED:
                labels = self._extract_labels(rows, texts[0])
                mask = Tokens((labels.ids != IGNORED_LABEL).view(np.uint8), labels.offsets)
            yield RecordTokens(texts, classes, mask, borders - borders[0])

    def extract_texts(self, rows: pa.RecordBatch) -> list[Tokens]:
        """The ids of each text column, without padding and without a last EOS."""
        return [drop_last_id(self.stored.unpadded_tokens(rows, column), self.eos_id) for column in self.text_columns]

    def _extract_labels(self, rows: pa.RecordBatch, text: Tokens) -> Tokens:
        """Each row's one label, or a label for each id of its `text`."""
        if not pa.types.is_list(rows[LABELS.name].type):
            return Tokens(rows[LABELS.name].to_numpy(), np.arange(len(rows) + 1))
        labels = tokens_from_arrow(rows[LABELS.name])
        for mask in self.stored.mask_columns.values():
            labels = labels.where(tokens_from_arrow(rows[mask]).ids != 0)
        return TokenValues(labels).sliced(np.zeros(len(rows), np.int64), text.lengths.astype(np.int64)).tokens


def _measure_rest_of_record(groups: Iterable[pa.RecordBatch]) -> int:
    """The bytes of the row groups up to the one in which the next record begins."""
    size = 0
    for rows in groups:
        size += rows.nbytes
        if len(find_record_borders(rows)) > 1:
            break
    return size


def find_record_borders(rows: pa.RecordBatch) -> Ints:
    """The rows at which records begin, and then the number of rows."""
    if CONTINUES not in rows.schema.names:
        return np.arange(len(rows) + 1)
    return np.append(np.flatnonzero(rows[CONTINUES].to_numpy() == 0), len(rows))


def may_share_boilerplate(manifest: Manifest) -> bool:
    """Whether a text may have a part that records share, with nothing in its ids to show where that ends.

    It may if it is a pair, if it is labelled and made of several columns, or if its template has a shingle of its own.
    """
    settings = manifest["settings"]
    answers = filter(None, map(settings.get, ("completion", "chosen", "rejected", "target")))
    templates = [parse_text_template("--text", word) for word in (*(settings.get("text") or ()), *answers)]
    is_labelled_join = settings.get("label") and any(len(template.columns) > 1 for template in templates)
    literals = (text for template in templates for text, _ in template.parts)
    has_boilerplate = any(len(re.findall(WORD, text)) >= SHINGLE_WORDS for text in literals)
    return bool(manifest.get("joins_columns") or settings.get("text_pair") or is_labelled_join or has_boilerplate)


def _group_shards_sharing_records(shards: Iterable[ShardEntry]) -> Iterator[list[ShardEntry]]:
    together: list[ShardEntry] = []
    for shard in (shard for shard in shards if shard["rows"]):
        if together and not shard.get("continues"):
            yield together
            together = []
        together.append(shard)
    if together:
        yield together
