"""The second task of `dedup`: link the records of a bucket range that share a key, and whose signatures roughly agree.

A key may have millions of entries. So each is compared only with the key's first and with the one before it, and only
those two are held.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.tasks.common.arrays import Ints, coalesce_batches, lengths_to_offsets
from tokenmill.tasks.common.memory import ReportProgress, TaskMemory, clear_thread_cache
from tokenmill.tasks.common.units import KiB, MiB
from tokenmill.tasks.dataset.parts import Part, commit_part, new_sink, open_part
from tokenmill.tasks.dataset.receipts import Receipt, write_receipt
from tokenmill.tasks.dedup.keys import ROW, SIGNATURE
from tokenmill.tasks.dedup.minhash import are_signatures_similar
from tokenmill.tasks.derive.spec import DeriveSpec
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sort import KEY, BucketRange, read_buckets

RANGE_BYTES = 24 * MiB  # of entries, which are held up to three times while they are sorted
CHUNK_BYTES = 4 * MiB
COMPARED_ENTRIES = 4096  # at a time, at some 700 bytes each
SIMILARITY_MARGIN = 0.08  # two standard errors of a signature's estimate, so that the sketches decide the close cases

RowPairs = NDArray[np.int64]  # of two columns

PAIR_BYTES = 16
CHUNK_PAIRS = 2**18  # 4 MiB


def link_candidate_duplicates(
    spec: DeriveSpec, near: float | None, buckets: BucketRange, memory: TaskMemory, report: ReportProgress
) -> Receipt:
    """Write the links of a bucket range as a part. A link is a record and an earlier one."""
    clear_thread_cache()  # the detokenizer has done its work
    threshold = near - SIMILARITY_MARGIN if near else 1.0
    with new_sink(spec.output) as sink:
        chunks = chain.from_iterable(map(_split_into_chunks, read_buckets(spec.output, buckets, report)))
        for links in find_links(coalesce_batches(chunks, CHUNK_BYTES), threshold):
            sink.write(links.tobytes())
    return write_receipt(spec.output, spec.key(buckets.key), (), 0, parts=[commit_part(spec.output, sink, ".links")])


def _split_into_chunks(entries: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """One bucket can be most of its file, if many records are the same."""
    step = max(len(entries) * CHUNK_BYTES // entries.nbytes, 1)
    return (entries[start : start + step] for start in range(0, len(entries), step))


def find_links(chunks: Iterable[pa.RecordBatch], threshold: float) -> Iterator[RowPairs]:
    """The links among some entries, which come in the order of their records."""
    held = None
    for chunk in chunks:
        entries = chunk if held is None else pa.concat_batches([held, chunk])
        order = np.argsort(entries[KEY].to_numpy(), kind="stable")
        keys = entries[KEY].to_numpy()[order]
        is_first = np.append(True, keys[1:] != keys[:-1])
        places = np.flatnonzero(~is_first & (order >= len(entries) - len(chunk)))
        key_starts = np.flatnonzero(is_first)
        firsts = key_starts[np.searchsorted(key_starts, places) - 1]
        for start in range(0, len(places), COMPARED_ENTRIES):
            new, first = places[start : start + COMPARED_ENTRIES], firsts[start : start + COMPARED_ENTRIES]
            yield _link_similar(entries, order[new], order[first], order[new - 1], threshold)
        is_last = np.append(is_first[1:], True)
        held = entries.take(order[is_first | is_last])


def _link_similar(entries: pa.RecordBatch, new: Ints, firsts: Ints, previous: Ints, threshold: float) -> RowPairs:
    column = entries[SIGNATURE]
    signatures = np.frombuffer(column.buffers()[1], np.uint8, column.nbytes).reshape(len(entries), -1)
    ones, others = np.append(new, new[previous != firsts]), np.append(firsts, previous[previous != firsts])
    rows = entries[ROW].to_numpy()
    is_link = are_signatures_similar(signatures[ones], signatures[others], threshold) & (rows[ones] != rows[others])
    return stack_pairs(rows[ones[is_link]], rows[others[is_link]])


def stack_pairs(firsts: Ints, seconds: Ints) -> RowPairs:
    """Two arrays side by side."""
    return np.column_stack([firsts, seconds]).astype(np.int64, copy=False)


def read_pairs(folder: Folder, part: Part) -> Iterator[RowPairs]:
    """The pairs of a part, a chunk at a time."""
    if part["bytes"]:
        with open_part(folder, part) as handle:
            while len(pairs := _read_pair_chunk(handle, CHUNK_PAIRS)):
                yield pairs


def _read_pair_chunk(handle: IO[bytes], count: int) -> RowPairs:
    return np.frombuffer(handle.read(count * PAIR_BYTES), np.int64).reshape(-1, 2)


class SpillingPairQueue:
    """Takes pairs in any order, and gives them back by the block of rows that their first number lies in.

    It spills to the temporary files of an output.
    """

    def __init__(self, folder: Folder, block_rows: int) -> None:
        self._folder = folder
        self._block_rows = block_rows
        self._held: list[RowPairs] = []
        self._held_pairs = 0
        self._files: list[tuple[str, Ints]] = []  # each with where in it each block starts

    def add(self, pairs: RowPairs) -> None:
        """Add some pairs."""
        self._held.append(pairs)
        self._held_pairs += len(pairs)
        if self._held_pairs >= CHUNK_PAIRS:
            self._spill()

    def read_block(self, block: int) -> Iterator[RowPairs]:
        """A block's pairs so far, in chunks of a few times CHUNK_PAIRS at most."""
        self._spill()
        chunk: list[RowPairs] = []
        for name, starts in [file for file in self._files if block + 1 < len(file[1])]:
            if count := int(starts[block + 1] - starts[block]):
                with self._folder.reading(name, 64 * KiB) as handle:
                    handle.seek(int(starts[block]) * PAIR_BYTES)
                    chunk.append(_read_pair_chunk(handle, count))
            if sum(map(len, chunk)) >= CHUNK_PAIRS:
                yield np.concatenate(chunk)
                chunk = []
        if chunk:
            yield np.concatenate(chunk)

    def _spill(self) -> None:
        if self._held_pairs:
            pairs = np.concatenate(self._held)
            blocks = pairs[:, 0] // self._block_rows
            with self._folder.writing(name := self._folder.temporary_name()) as handle:
                handle.write(pairs[np.argsort(blocks, kind="stable")].tobytes())
            self._files.append((name, lengths_to_offsets(np.bincount(blocks))))
        self._held, self._held_pairs = [], 0
