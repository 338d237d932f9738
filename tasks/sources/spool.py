"""The spool: records that come from a stream are written to temporary files, a partition to a file.

So a partition stays a small descriptor, the driver holds one batch at a time, and a worker's death loses nothing.
The hash of a file is its stamp, so a rerun recognizes a partition by its content.

A file is a series of frames, each after its length. A batch takes two: an Arrow schema and an Arrow batch if it was
converted before it was spooled, or else an empty frame and a pickle.
"""

import hashlib
import io
import pickle
from collections.abc import Iterator, Sequence

import numpy as np
import orjson
import pyarrow as pa

from tokenmill.tasks.common.errors import InputError, RecordFault, TokenmillError
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.io.files import File, storage_errors
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sources.cells import to_canonical_array
from tokenmill.tasks.sources.partition import Cells, Partition, Piece, RawBatch
from tokenmill.tasks.sources.request import ReadRequest

FORMAT = "spool"
COST = 3  # the batch, and its texts once more if they are joined or filtered
POSITION, FAULT = "position", "fault"

Frames = tuple[bytes | pa.Buffer, bytes | pa.Buffer]


def spool(batches: Iterator[RawBatch], path: str, size: int, folder: Folder) -> Iterator[Partition]:
    """Partitions of about `size` bytes. Each is written only when it is asked for."""
    frames = map(_serialize, batches)
    for index, first in enumerate(frames):
        yield Partition(index, (_write_spool_file(first, frames, path, size, folder),))


def spool_whole(batches: Iterator[RawBatch], path: str, folder: Folder) -> Piece:
    """All the batches as one piece, which may be empty."""
    frames = map(_serialize, batches)
    return _write_spool_file(next(frames, None), frames, path, float("inf"), folder)


def placeholder_piece(path: str, size: int = 0, keys: tuple[int, ...] = ()) -> Piece:
    """A piece that stands for records which are in no file yet."""
    return Piece(File(path, path, 0, "", FORMAT, ""), size, keys=keys)


def remove_spooled_files(partition: Partition, folder: Folder) -> None:
    """Remove a partition's spool files and extracts, if it has any."""
    for piece in partition.pieces:
        if piece.extract:
            folder.remove(piece.extract.file.name)
        elif piece.file.format == FORMAT and piece.file.url:
            folder.remove(piece.file.name)


def read(piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
    """The batches as they were spooled."""
    is_verified = False
    with storage_errors(piece.file.url), piece.file.open() as handle:

        def next_frame() -> bytes:
            size = int.from_bytes(handle.read(8), "little")
            memory.require_for_record(size, COST)
            return handle.read(size)

        while handle.tell() < piece.size:
            if schema := next_frame():
                yield _from_arrow(schema, next_frame(), handle.tell())
                continue
            if not is_verified:
                _verify_checksum(piece.file)
                is_verified = True
            yield _from_pickle(next_frame(), handle.tell())


def locate(piece: Piece, request: ReadRequest, positions: Sequence[int]) -> list[str]:
    """Describe positions by their row.

    A piece of a Dask collection has the number of its partition as its key, and counts its own rows.
    """
    partition = "".join(f"partition {number}, " for number in piece.keys)
    return [f"{partition}row {position}" for position in positions]


def _write_spool_file(frames: Frames | None, more: Iterator[Frames], path: str, size: float, folder: Folder) -> Piece:
    name = folder.temporary_name()
    digest = hashlib.sha256()
    written = 0
    failure = None
    with folder.writing(name) as sink:
        while frames is not None:
            for frame in frames:
                sink.write(len(frame).to_bytes(8, "little"))
                sink.write(frame)
                digest.update(frame)
                written += 8 + len(frame)
            try:
                frames = next(more, None) if written < size else None
            except OSError as error:  # from the caller's generator, and not to be taken for a fault of this file
                frames, failure = None, error
    if failure:
        raise failure
    return Piece(File(path, name, written, digest.hexdigest(), FORMAT, folder.url_of(name), folder.options), written)


def _serialize(batch: RawBatch) -> Frames:
    return _to_arrow(batch) if batch.is_converted else (b"", _to_pickle(batch))


def _to_arrow(batch: RawBatch) -> Frames:
    stored = (fault and orjson.dumps(tuple(fault)) for fault in map(batch.faults.get, range(batch.size)))
    faults = pa.array(list(stored), pa.string()) if batch.faults else pa.nulls(batch.size, pa.string())
    table = pa.record_batch({**batch.columns, POSITION: pa.array(batch.positions, pa.int64()), FAULT: faults})
    table = table.take(np.arange(len(table)))  # which drops whatever else lies in the buffers of a slice
    return table.schema.serialize(), _to_stream(table) if _has_dictionary(table.schema) else table.serialize()


def _has_dictionary(schema: pa.Schema) -> bool:
    """Whether a batch needs a whole stream, since its own message leaves the values of a dictionary out."""
    return any("dictionary<" in str(kind) for kind in schema.types)


def _to_stream(table: pa.RecordBatch) -> bytes:
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_batch(table)
    return sink.getvalue()


def _from_arrow(header: bytes, data: bytes, done_bytes: int) -> RawBatch:
    if _has_dictionary(schema := pa.ipc.read_schema(pa.py_buffer(header))):
        table = pa.ipc.open_stream(data).read_next_batch()
    else:
        table = pa.ipc.read_record_batch(pa.py_buffer(data), schema)
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    positions = columns.pop(POSITION).to_numpy()
    stored = columns.pop(FAULT)
    faults = {
        row: RecordFault(*orjson.loads(stored[row].as_py())) for row in np.flatnonzero(stored.is_valid()).tolist()
    }
    return RawBatch(columns, positions, done_bytes, faults, "row", is_converted=True)


def _to_pickle(batch: RawBatch) -> bytes:
    columns = {
        name: cells if isinstance(cells, list) else _pack_arrow_cells(cells) for name, cells in batch.columns.items()
    }
    sink = io.BytesIO()
    pickler = pickle.Pickler(sink, protocol=5)
    pickler.fast = True  # with its memo, equal values would give other bytes when they are one object
    try:
        pickler.dump(
            (columns, batch.positions.tolist(), dict(batch.faults), batch.unit, batch.present, batch.has_filled_nulls)
        )
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"A record from {batch.unit} {batch.positions[0]} on cannot be pickled ({error}).", "Pass plain values."
        ) from None
    return sink.getvalue()


def _from_pickle(data: bytes, done_bytes: int) -> RawBatch:
    stored, positions, faults, unit, present, is_filled = pickle.loads(data)
    columns = {name: cells if isinstance(cells, list) else _unpack_arrow_cells(cells) for name, cells in stored.items()}
    return RawBatch(
        columns, np.array(positions, np.int64), done_bytes, faults, unit, present=present, has_filled_nulls=is_filled
    )


def _pack_arrow_cells(cells: Cells) -> bytes:
    """A pickled Arrow array would hold all of the array that it is a slice of."""
    table = pa.record_batch({"cells": to_canonical_array(cells)})
    return _to_stream(table.take(np.arange(len(table))))


def _unpack_arrow_cells(data: bytes) -> pa.Array:
    return pa.ipc.open_stream(data).read_next_batch()["cells"]


def _verify_checksum(file: File) -> None:
    """Unpickling runs code, so a file that has lain in the output folder must be the one that was written."""
    digest = hashlib.sha256()
    with file.open() as handle:
        while header := handle.read(8):
            digest.update(handle.read(min(int.from_bytes(header, "little"), file.size)))
    if digest.hexdigest() != file.stamp:
        raise TokenmillError(f"The temporary file {file.name} was changed during the run.", "Rerun to resume.")
