"""`find`: the records of a dataset that hold some text. The ids are spelt as bytes by a table, and searched."""

import tempfile
from collections.abc import Iterator
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.common.arrays import Tokens, TokenValues, lengths_to_offsets, tokens_from_arrow
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.dataset.decode import load_saved_tokenizer
from tokenmill.tasks.dataset.lineage import ENTRY, WHOLE, no_lineage_error
from tokenmill.tasks.dataset.manifest import Manifest, window_info
from tokenmill.tasks.dataset.row_groups import RowGroupTable
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.dataset.trace import TracedRecord, describe_records
from tokenmill.tasks.dedup.detokenize import FastDetokenizer, load_detokenizer
from tokenmill.tasks.io.disk_index import DiskIndex, DiskMap
from tokenmill.tasks.shape.columns import DOCUMENT_LENGTHS, Column

DESCRIBED_RECORDS = 10_000  # at a time, since each time reads the list of the input files

Match = tuple[int, tuple[Any, ...]]  # a row, and the fields of a record's entry in its lineage
# One of the pieces that a record is cut into: its record and column, its match, and its first and last bytes in hex.
Edges = tuple[str, Match, str, str | None]


def find_records(dataset: StoredDataset, manifest: Manifest, text: str) -> Iterator[TracedRecord]:
    """Each record whose tokens spell the text, once, even if the text lies across the end of a row."""
    if not dataset.has_lineage:
        raise no_lineage_error(dataset.folder)
    spelling = load_detokenizer(dataset.folder, is_text=dataset.is_text)
    wanted, stride = _spell_query(dataset, spelling, text), (window_info(manifest) or {"stride": 0})["stride"]

    def records() -> Iterator[TracedRecord]:
        with tempfile.TemporaryDirectory(prefix="tokenmill-") as scratch, DiskIndex(Path(scratch)) as disk_index:
            matches = _once_for_each_record(_search(dataset, spelling, wanted, stride, disk_index), disk_index)
            while some := list(islice(matches, DESCRIBED_RECORDS)):
                entries = np.array([tuple(entry) for _, entry in some], ENTRY)
                yield from describe_records(dataset.folder, np.array([row for row, _ in some]), entries)

    return records()


def _spell_query(dataset: StoredDataset, spelling: FastDetokenizer, text: str) -> bytes:
    """The text as the dataset would spell it, such as in lower case if the tokenizer is uncased."""
    if not isinstance(text, str) or not text.strip() or text != text.encode(errors="replace").decode():
        raise InputError(f"{text!r:.60} is no text to find.", "Give some characters other than spaces.")
    if dataset.is_text:
        return text.encode()
    tokenizer = load_saved_tokenizer(dataset.folder)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    ids = np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int64)
    spelt: bytes = spelling.spell(Tokens(ids, np.array([0, len(ids)])))[0].as_py()
    if spelling.is_unknown[ids].any() or not spelt.strip():
        raise InputError(
            f"The dataset's tokenizer has no token for some of {text!r:.60}, so its rows cannot show that text.",
            "Find a part of it.",
        )
    spelt = spelt if text[0].isspace() else spelt.lstrip()
    return spelt if text[-1].isspace() else spelt.rstrip()


def _search(
    dataset: StoredDataset, spelling: FastDetokenizer, wanted: bytes, stride: int, disk_index: DiskIndex
) -> Iterator[Match]:
    """The matches within a row, and then those across rows. For these, the edges of cut records are sorted on disk."""
    table, edges, reach = RowGroupTable.of(dataset.folder), DiskMap[Edges](disk_index), len(wanted) - 1
    columns = dataset.text_columns
    names = [*(column.name for column in columns), *dataset.mask_columns.values()]
    for group, entry in enumerate(table.groups):
        rows, lineage = (
            table.read(entry, names + [DOCUMENT_LENGTHS.name] * dataset.is_packed),
            table.read_lineage(group),
        )
        entries, numbers = lineage.entries, table.borders[group] + lineage.rows
        cut = np.flatnonzero(entries["start"] != WHOLE)
        for column in columns:
            texts = _extract_texts(dataset, rows, column)
            for found in np.flatnonzero(pc.match_substring(spelling.spell(texts), wanted)).tolist():
                yield int(numbers[found]), entries[found].tolist()
            if not (len(cut) and reach):
                continue
            if not dataset.is_packed:  # each window has special tokens of its own, and repeats the end of the last
                texts = texts.where(~spelling.is_special[texts.ids])
                repeated = np.minimum(texts.lengths, stride * (entries["start"] > 0))
                texts = TokenValues(texts).sliced(repeated, texts.lengths - repeated).tokens
            for found, data in zip(cut.tolist(), spelling.spell(texts).take(cut).to_pylist(), strict=True):
                match = int(numbers[found]), entries[found].tolist()
                record = f"{_record_key(match)} {column.name}"
                first, last = (data[:reach], data[-reach:].hex()) if len(data) > reach else (data, None)
                edges[f"{record} {entries['start'][found]:016x}"] = record, match, first.hex(), last
    yield from _search_across_rows(edges, wanted)


def _extract_texts(dataset: StoredDataset, rows: pa.RecordBatch, column: Column) -> Tokens:
    """The ids of each of the lineage's entries, without padding."""
    tokens = dataset.unpadded_tokens(rows, column)
    if dataset.is_packed:
        return Tokens(tokens.ids, lengths_to_offsets(tokens_from_arrow(rows[DOCUMENT_LENGTHS.name]).ids))
    return tokens


def _search_across_rows(edges: DiskMap[Edges], wanted: bytes) -> Iterator[Match]:
    for _, pieces in groupby(edges.values(), itemgetter(0)):
        before = b""
        for _, match, first, last in pieces:
            if wanted in (joined := before + bytes.fromhex(first)):
                yield match
            before = joined[-len(wanted) :] if last is None else bytes.fromhex(last)


def _once_for_each_record(matches: Iterator[Match], disk_index: DiskIndex) -> Iterator[Match]:
    seen = DiskMap[bool](disk_index)
    for match in matches:
        if not seen.get(key := _record_key(match)):
            seen[key] = True
            yield match


def _record_key(match: Match) -> str:
    record, file, position, *_ = match[1]
    return f"{record:x} {file:x} {position}"
