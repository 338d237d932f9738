"""Temporary files of words and their counts, for passes over more words than memory holds.

A word is its text, or, once merging has begun, the bytes of its token ids. Either way it can be counted as it is.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Bools, Ints, Tokens, split_by_weight, string_buffers
from tokenmill.tasks.common.memory import ReportProgress
from tokenmill.tasks.common.units import KiB
from tokenmill.tasks.io.folder import Folder

SCHEMA = pa.schema([("word", pa.binary()), ("count", pa.int64())])  # of every table of words
LONGEST_WORD_BYTES = 16 * KiB  # a longer word is cut, so that no single one takes much of the table
BATCH_BYTES = 256 * KiB  # so that a batch has far fewer pairs than the table that counts them
ID_BYTES = 4


@dataclass(frozen=True)
class WordFile:
    """A temporary file of words and counts, which is one partition of a pass over the words."""

    index: int
    name: str
    size: int  # of its words, in bytes

    def __str__(self) -> str:
        return f"word file {self.index}"


def write_words(folder: Folder, index: int, batches: Iterable[pa.RecordBatch]) -> WordFile:
    """Write words to a new temporary file, in small batches."""
    name, size, options = folder.temporary_name(), 0, pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with folder.writing(name) as sink, pa.ipc.new_stream(sink, SCHEMA, options=options) as writer:
        for batch in filter(len, batches):
            _, offsets = string_buffers(batch["word"])
            size += int(offsets[-1])
            for start, end in split_by_weight(np.diff(offsets), BATCH_BYTES):
                writer.write_batch(batch[start:end])
    return WordFile(index, name, size)


def write_word_table(folder: Folder, words: pa.Table) -> WordFile:
    """Write a table of words to a new temporary file. The caller gives the file its index."""
    return write_words(folder, 0, words.to_batches())


def read_words(folder: Folder, file: WordFile, report: ReportProgress = lambda *_: None) -> Iterator[pa.RecordBatch]:
    """Read a file's words, a small batch at a time."""
    done = 0
    with folder.reading(file.name) as handle:
        for batch in pa.ipc.open_stream(handle, options=pa.ipc.IpcReadOptions(use_threads=False)):
            yield batch
            done += batch["word"].nbytes
            report(min(done, file.size), 0)


def unpack_token_ids(batch: pa.RecordBatch) -> Tokens:
    """Read the words of a batch that is spelled in token ids."""
    data, offsets = string_buffers(batch["word"])
    return Tokens(data.copy().view(np.int32), offsets.astype(np.int64) // ID_BYTES)


def pack_token_ids(words: Tokens, counts: Ints) -> pa.RecordBatch:
    """Make a batch of words that are spelled in token ids, less those that have no pair left to merge."""
    offsets, ids = (words.offsets * ID_BYTES).astype(np.int32), np.ascontiguousarray(words.ids, np.int32)
    column = pa.Array.from_buffers(pa.binary(), len(counts), [None, pa.py_buffer(offsets), pa.py_buffer(ids)])
    return pa.record_batch([column, counts], schema=SCHEMA).filter(words.lengths > 1)


def has_next_token(words: Tokens) -> Bools:
    """For each token, whether another follows it in its word."""
    flags = np.ones(len(words.ids), np.bool_)
    flags[words.offsets[1:] - 1] = False
    return flags
