"""Data in memory reaches the workers through files in the output's hidden folder, a partition to a file.

So a partition stays a small descriptor, the driver holds one batch at a time, and a worker's death loses nothing.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenmill.tasks.files import File, naming
from tokenmill.tasks.read.memory import MEMORY
from tokenmill.tasks.read.partition import Partition, Piece, Rows
from tokenmill.tasks.read.request import Request
from tokenmill.tasks.read.typed import typed
from tokenmill.tasks.room import Room
from tokenmill.tasks.store.folder import Folder

FORMAT = "spool"
COST = 3  # the batch, and its texts once more if they are joined or filtered


def spool(rows: Iterator[Rows], request: Request, size: int, folder: Folder) -> Iterator[Partition]:
    """Each partition is written when it is asked for, and stamped with a hash of its content."""
    batches = (typed(run, request, MEMORY) for run in rows)
    for index, first in enumerate(batches):
        name, digest, written, failure = folder.temporary_name(), hashlib.sha256(), 0, None
        with folder.writing(name) as sink:
            batch: pa.RecordBatch | None = first
            while batch is not None:
                # Taking every row drops whatever else lies in the buffers of a slice.
                for part in (batch.schema.serialize(), batch.take(np.arange(len(batch))).serialize()):
                    sink.write(len(part).to_bytes(8, "little"))
                    sink.write(part)
                    digest.update(part)
                    written += 8 + len(part)
                try:
                    batch = next(batches, None) if written < size else None
                except OSError as error:  # from the caller's generator, and not to be taken for a fault of this file
                    batch, failure = None, error
        if failure:
            raise failure
        file = File(MEMORY, name, written, digest.hexdigest(), FORMAT, folder.url_of(name), folder.options)
        yield Partition(index, (Piece(file, written),))


def unspool(piece: Piece, room: Room) -> Iterator[tuple[pa.RecordBatch, int]]:
    """The batches of a spooled partition, each with the bytes read so far."""
    with naming(piece.file.url), piece.file.open() as handle:

        def part() -> pa.Buffer:
            size = int.from_bytes(handle.read(8), "little")
            room.require_for_record(size, COST)
            return pa.py_buffer(handle.read(size))

        while handle.tell() < piece.size:
            schema = pa.ipc.read_schema(part())
            yield pa.ipc.read_record_batch(part(), schema), handle.tell()
