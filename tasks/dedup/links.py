"""The second and third tasks of `dedup`: link the records that share a key, and check each link against the sketches.

A **link** is a record and an earlier one. A key may have millions of entries, so each is linked only to the key's first
and to the one before it, and only those two are held. Many keys can give the same link, so the links are sorted by
their records before they are checked.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Ints, coalesce_batches, split_by_weight
from tokenmill.tasks.common.hashing import splitmix64
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory, clear_thread_cache
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.dataset.parts import HashingSink, Part, PartRange, commit_part, new_sink, read_part_ranges
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.dedup.keys import REST_OF_HASH
from tokenmill.tasks.dedup.rule import DISTINCT, DuplicateRule
from tokenmill.tasks.dedup.sketches import HELD_BYTES, SketchStore, count_sample_bytes
from tokenmill.tasks.derive.spec import DeriveSpec
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sort import KEY, ROW, BucketRange, read_buckets, write_keyed_rows

RANGE_BYTES = 24 * MiB  # of entries or links, which are held up to three times while they are sorted
CHUNK_BYTES = 4 * MiB
NEIGHBOURS = 1024  # rows whose links have one key, so that one task reads their sketches in one piece
CHECKED_LINKS = 2**15  # at a time, at some 300 bytes each

EARLIER = "earlier"
RowPairs = NDArray[np.int64]  # of two columns
ROW_BITS = 40  # in a checked link, the verdict stands above the earlier row's bits. That of equal records is 0.
PAIR_BYTES = 16
CHUNK_PAIRS = 2**18  # 4 MiB


def link_candidates(
    spec: DeriveSpec, rule: DuplicateRule, buckets: BucketRange, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """Write the links of a bucket range of entries: as bucket files, or as a part of pairs if they need no check."""
    clear_thread_cache()  # the detokenizer has done its work
    chunks = chain.from_iterable(map(_split_into_chunks, read_buckets(spec.output, buckets, report)))
    found = (pairs[pairs[:, 0] >= rule.first_source_row] for pairs in find_links(coalesce_batches(chunks, CHUNK_BYTES)))
    if rule.needs_sketches:
        parts = write_keyed_rows(spec.output, map(_add_sort_key, filter(len, found)))
    else:
        parts = [commit_part(write_pairs(spec.output, found), ".links")]
    return write_receipt(spec.output, spec.key(buckets.key), (), 0, parts=parts)


def _split_into_chunks(entries: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """One bucket can be most of its file, if many records are the same."""
    step = max(len(entries) * CHUNK_BYTES // entries.nbytes, 1)
    return (entries[start : start + step] for start in range(0, len(entries), step))


def find_links(chunks: Iterable[pa.RecordBatch]) -> Iterator[RowPairs]:
    """The links among some entries. Those that have the same key come in the order of their records."""
    held = None
    for chunk in chunks:
        entries = chunk if held is None else pa.concat_batches([held, chunk])
        keys, rows = entries[KEY].to_numpy(), entries[ROW].to_numpy()
        order = np.argsort(keys, kind="stable")
        is_first = np.append(True, np.diff(keys[order]) != 0)
        places = np.flatnonzero(~is_first & (order >= len(entries) - len(chunk)))
        key_starts = np.flatnonzero(is_first)
        new, firsts, previous = (
            order[places],
            order[key_starts[np.searchsorted(key_starts, places) - 1]],
            order[places - 1],
        )
        ones, others = np.append(new, new[previous != firsts]), np.append(firsts, previous[previous != firsts])
        is_link = rows[ones] != rows[others]
        if REST_OF_HASH in entries.schema.names:
            is_link &= entries[REST_OF_HASH].to_numpy()[ones] == entries[REST_OF_HASH].to_numpy()[others]
        yield stack_pairs(rows[ones[is_link]], rows[others[is_link]])
        held = entries.take(order[is_first | np.append(is_first[1:], True)])


def _add_sort_key(links: RowPairs) -> pa.RecordBatch:
    records, earlier = np.ascontiguousarray(links.T)
    return pa.record_batch({KEY: splitmix64(records // NEIGHBOURS), ROW: records, EARLIER: earlier})


def check_links(
    spec: DeriveSpec,
    rule: DuplicateRule,
    store: SketchStore,
    buckets: BucketRange,
    memory: TaskMemory,
    report: ReportProgress,
) -> Receipt:
    """Compare the two records of each link of a bucket range, and write the links that hold, with their verdicts."""
    links = _read_distinct_links(spec.output, buckets, report)

    def checked() -> Iterator[RowPairs]:
        for start in range(0, len(links), CHECKED_LINKS):
            chunk = links[start : start + CHECKED_LINKS]
            rows, places = np.unique(chunk, return_inverse=True)
            heads, places = store.read_heads(rows), places.reshape(-1, 2)
            for first, end in split_by_weight(count_sample_bytes(heads)[places].sum(axis=1), HELD_BYTES):
                needed, (records, earlier) = np.unique(places[first:end]), chunk[first:end].T
                verdicts = rule.compare(store.read(rows[needed], heads[needed], memory), records, earlier)
                yield stack_pairs(records, verdicts << ROW_BITS | earlier)[verdicts != DISTINCT]
                report(buckets.size * (start + end) // len(links), 0)

    part = commit_part(write_pairs(spec.output, checked()), ".links")
    return write_receipt(spec.output, spec.key(buckets.key), (), 0, parts=[part])


def _read_distinct_links(folder: Folder, buckets: BucketRange, report: ReportProgress) -> RowPairs:
    links = np.zeros((0, 2), np.int64)
    for batch in coalesce_batches(read_buckets(folder, buckets, lambda *_: report(0, 0)), RANGE_BYTES // 2):
        links = sort_distinct_pairs(
            np.concatenate([links, stack_pairs(batch[ROW].to_numpy(), batch[EARLIER].to_numpy())])
        )
    return links


def stack_pairs(firsts: Ints, seconds: Ints) -> RowPairs:
    """Two arrays side by side."""
    return np.column_stack([firsts, seconds]).astype(np.int64, copy=False)


def sort_distinct_pairs(pairs: RowPairs) -> RowPairs:
    """Some pairs in order, each once."""
    pairs = pairs[np.lexsort(pairs.T[::-1])]
    return pairs[np.diff(pairs, axis=0, prepend=-1).any(axis=1)]


def write_pairs(folder: Folder, chunks: Iterable[RowPairs]) -> HashingSink:
    """Write pairs to a sink, and close it."""
    with new_sink(folder) as sink:
        for pairs in chunks:
            sink.write(pairs.tobytes())
    return sink


def read_pairs(folder: Folder, parts: Iterable[Part]) -> Iterator[RowPairs]:
    """The pairs of some parts, a chunk at a time."""
    step = CHUNK_PAIRS * PAIR_BYTES
    chunks = (
        PartRange(part, at, min(at + step, part["bytes"])) for part in parts for at in range(0, part["bytes"], step)
    )
    return (np.frombuffer(data, np.int64).reshape(-1, 2) for _, data in read_part_ranges(folder, chunks))
