"""The first task of `dedup`: give each record its keys, and write them as bucket files.

An **entry** is a key, the record that has it, and a signature. Every record has an entry for the 128-bit hash of its
ids, with one half as the key and the other as the signature. For near duplicates it also has one for each band.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from tokenmill.tasks.arrays import Bytes, Ints, Tokens, TokenValues, cut_by_weight
from tokenmill.tasks.dataset.manifest import saved_tokenizer
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.dedup import minhash
from tokenmill.tasks.dedup.records import ComparedDataset, Records
from tokenmill.tasks.dedup.spelling import Spelling
from tokenmill.tasks.dedup.words import shingles_of
from tokenmill.tasks.derive.spec import DeriveSpec, ShardRange
from tokenmill.tasks.memory import ReportProgress, TaskMemory
from tokenmill.tasks.resident import resident
from tokenmill.tasks.sort.keyed import KEY, write_keyed_rows

ROW, SIGNATURE = "row", "signature"
KEYED_RECORDS = 1024  # at a time, with up to 5 KB of entries each
HASHED_TOKENS = 2**16  # at a time, at some 200 bytes each. It keeps their shingles in the processor's cache.


def key_records(
    spec: DeriveSpec,
    dataset: ComparedDataset,
    near: float | None,
    tokenizer_digest: str,
    partition: ShardRange,
    memory: TaskMemory,
    report: ReportProgress,
) -> Receipt:
    """Write the entries of a partition's records, in the order of the records."""

    def entries() -> Iterator[pa.RecordBatch]:
        first_row = partition.first_row
        for rows in dataset.batches(partition, memory, report):
            records = dataset.records_in(rows)
            for start in range(0, len(records.borders) - 1, KEYED_RECORDS):
                some = records._replace(borders=records.borders[start : start + KEYED_RECORDS + 1])
                if near is None:
                    yield _exact_entries(some, first_row)
                else:
                    spelling = resident(("spelling", tokenizer_digest), lambda: Spelling(saved_tokenizer(spec.output)))
                    yield _near_entries(some, first_row, near, spelling, dataset.stride)
            first_row += len(rows)

    return write_receipt(spec.output, spec.key_of(partition), (), 0, parts=write_keyed_rows(spec.output, entries()))


def _entries(keys: Ints, rows: Ints, signatures: Bytes) -> pa.RecordBatch:
    data = pa.py_buffer(np.ascontiguousarray(signatures))
    column = pa.Array.from_buffers(pa.binary(signatures.shape[1]), len(keys), [None, data])
    return pa.record_batch({KEY: np.ascontiguousarray(keys), ROW: rows, SIGNATURE: column})


def _hashes_of(records: Records) -> tuple[NDArray[np.uint64], Bytes]:
    """The two halves of each record's 128-bit hash."""
    digests = [b""] * (len(records.borders) - 1)
    for ids, offsets in records.texts:
        data, ranges = ids.data, pairwise(offsets[records.borders].tolist())
        own = [xxh3_128_digest(data[start:end]) for start, end in ranges]
        digests = list(map(xxh3_128_digest, map(bytes.__add__, digests, own))) if digests[0] else own
    hashes = np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 16)
    return hashes.view(np.uint64)[:, 0], hashes[:, 8:]


def _exact_entries(records: Records, first_row: int) -> pa.RecordBatch:
    keys, signatures = _hashes_of(records)
    return _entries(keys, first_row + records.borders[:-1], signatures)


def _near_entries(records: Records, first_row: int, near: float, spelling: Spelling, stride: int) -> pa.RecordBatch:
    exact_keys, exact_signatures = _hashes_of(records)
    minima = _minima_of(records, spelling, stride)
    keys = np.column_stack([exact_keys, minhash.band_keys(minima, near)])
    signatures = np.repeat(minhash.signatures_of(minima)[:, None], keys.shape[1], axis=1)
    signatures[:, 0] = np.tile(exact_signatures, minhash.SIGNATURE_BYTES // exact_signatures.shape[1])

    # A record with no words needs no bands, and neither does a copy of one that has them.
    is_first = np.zeros(len(keys), np.bool_)
    is_first[np.unique(exact_keys, return_index=True)[1]] = True
    is_wanted = np.ones(keys.shape, np.bool_)
    is_wanted[:, 1:] = (is_first & (minima != minhash.NO_SHINGLE).any(axis=1))[:, None]
    rows = np.repeat(first_row + records.borders[:-1], is_wanted.sum(axis=1))
    return _entries(keys[is_wanted], rows, signatures[is_wanted])


def _minima_of(records: Records, spelling: Spelling, stride: int) -> minhash.Minima:
    """The MinHash values of each record, over the shingles of all its texts."""
    minima = np.full((len(records.borders) - 1, minhash.HASHES), minhash.NO_SHINGLE)
    for tokens in records.texts:
        for owners, pieces in _pieces(_running_text(tokens, records.borders, spelling, stride)):
            found = minhash.minima_of(shingles_of(spelling.texts_of(pieces)))
            minima[owners] = np.minimum(minima[owners], found)
    return minima


def _running_text(tokens: Tokens, borders: Ints, spelling: Spelling, stride: int) -> Tokens:
    """Each record's ids as they were before they became rows: no special tokens, and nothing twice."""
    offsets = tokens.offsets[borders[0] : borders[-1] + 1]
    rows = Tokens(tokens.ids[offsets[0] : offsets[-1]], offsets - offsets[0])
    rows = rows.where(~spelling.is_special[rows.ids])
    borders = borders - borders[0]
    if stride:
        repeated = np.minimum(rows.lengths, stride)
        repeated[borders[:-1]] = 0
        rows = TokenValues(rows).sliced(repeated, rows.lengths - repeated).tokens
    return Tokens(rows.ids, rows.offsets[borders])


def _pieces(texts: Tokens) -> Iterator[tuple[slice, Tokens]]:
    """The texts, HASHED_TOKENS at a time, and which ones they are.

    A longer text is cut anywhere, which changes five shingles in some ten thousand.
    """
    for first, end in cut_by_weight(texts.lengths, HASHED_TOKENS):
        ids = texts.ids[texts.offsets[first] : texts.offsets[end]]
        offsets = texts.offsets[first : end + 1] - texts.offsets[first]
        for start in range(0, len(ids), HASHED_TOKENS):
            piece = ids[start : start + HASHED_TOKENS]
            yield slice(first, end), Tokens(piece, np.minimum(offsets, len(piece)))
