"""Parquet, split between row groups and streamed within them. Only the wanted columns are read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.tasks.common.arrays import coalesce_batches
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.common.units import KiB, MiB, format_bytes
from tokenmill.tasks.io import thrift
from tokenmill.tasks.io.files import File, is_storage_failure, storage_errors
from tokenmill.tasks.sources.batches import arrow_to_raw_batches
from tokenmill.tasks.sources.cells import canonical_arrow_type, widen_dictionaries
from tokenmill.tasks.sources.objects import INDEX, arrow_field_types
from tokenmill.tasks.sources.partition import BATCH_BYTES, Piece, RawBatch
from tokenmill.tasks.sources.protocol import FileHead
from tokenmill.tasks.sources.protocol import locate_rows as locate
from tokenmill.tasks.sources.request import ReadRequest

__all__ = ["head", "locate", "read", "split"]

# pyarrow batches by rows, and no statistic tells how long the next ones are. So take few, and join them.
STEP_ROWS = 64
TRAILER_BYTES = 8  # the footer's length and the magic

ByteRange = tuple[int, int]


SMALL_CHUNK_BYTES = 16 * MiB  # fits whatever its pages are, so its headers are not worth the reads
TINY_CHUNK_BYTES = 256 * KiB
HEADER_BYTES = 64 * KiB

# Field numbers in parquet.thrift. The header of each kind of page starts with its count of values.
UNCOMPRESSED_SIZE, COMPRESSED_SIZE, DATA_HEADER, DICTIONARY_HEADER, DATA_HEADER_V2, VALUE_COUNT = 2, 3, 5, 7, 8, 1


class PageCosts(NamedTuple):
    """The memory that reading one column chunk takes."""

    page_bytes: int  # the largest page
    held_bytes: int  # the reader's buffers
    row_bytes: int  # the mean, in the page where that is highest


def page_costs(handle: IO[bytes], chunk: Any) -> PageCosts:
    """Estimate a column chunk's costs from the headers of its pages, or from its size if it is small.

    A page is decompressed whole, and only its own header gives its size.
    """
    size = chunk.total_uncompressed_size
    whole = PageCosts(size, 3 * size, size // max(chunk.num_values, 1))
    is_small = size <= SMALL_CHUNK_BYTES
    # A dictionary can hold one long text that a thousand rows repeat.
    if is_small and (size <= TINY_CHUNK_BYTES or not chunk.has_dictionary_page):
        return whole
    at = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    end, resume = at + chunk.total_compressed_size, handle.tell()
    page = compressed = dictionary = row = 0
    try:
        while at < end:
            handle.seek(at)
            header, length = thrift.decode(handle.read(HEADER_BYTES))
            size, stored = header[UNCOMPRESSED_SIZE], header[COMPRESSED_SIZE]
            kind = header[next((n for n in (DATA_HEADER, DATA_HEADER_V2) if n in header), DICTIONARY_HEADER)]
            page, compressed = max(page, size), max(compressed, stored)
            row = max(row, size // max(kind[VALUE_COUNT], 1))
            if DICTIONARY_HEADER in header:
                dictionary = size  # pyarrow keeps a copy until the column ends
            if is_small:
                return whole._replace(row_bytes=max(row, whole.row_bytes))
            at += length + max(stored, 0)
    except (LookupError, TypeError, RecursionError):
        return whole  # pyarrow will say what is wrong with it, if anything is
    finally:
        handle.seek(resume)
    return PageCosts(page, page + compressed + dictionary, row)


@contextmanager
def _open_parquet(file: File) -> Iterator[tuple[pq.ParquetFile, IO[bytes]]]:
    with storage_errors(file.url), file.open() as raw:
        handle = file.observe(raw)
        try:
            # Without both of these, pyarrow reads a whole column chunk before it gives the first row.
            yield (
                pq.ParquetFile(handle, pre_buffer=False, buffer_size=BATCH_BYTES, page_checksum_verification=True),
                handle,
            )
        except (pa.ArrowInvalid, pa.ArrowIndexError, pa.ArrowNotImplementedError, OSError, UnicodeDecodeError) as error:
            if is_storage_failure(error):
                raise
            cause = str(error).strip().rstrip(".")
            raise InputError(f"{file.path} is not a whole Parquet file: {cause}.", "Fetch it again.") from None


def _wanted_columns(parquet: pq.ParquetFile, request: ReadRequest) -> list[str]:
    """The columns and nested fields to read. An item of a list takes the whole list."""
    present = arrow_field_types(parquet.schema_arrow)
    names = request.wanted({field.name: field.type for field in parquet.schema_arrow})
    return list(dict.fromkeys(name if name in present else INDEX.split(name)[0] for name in names))


def _column_chunks(group: Any, names: Sequence[str]) -> list[Any]:
    chunks = (group.column(index) for index in range(group.num_columns))
    prefixes = tuple(f"{name}." for name in names)
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]


def head(file: File, request: ReadRequest) -> FileHead:
    """The columns of the file's schema."""
    with _open_parquet(file) as (parquet, _):
        return FileHead(arrow_field_types(parquet.schema_arrow))


def split(file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
    """Split the file between row groups, into pieces whose wanted columns take about `size` bytes uncompressed."""
    with _open_parquet(file) as (parquet, _):
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
        names = _wanted_columns(parquet, request)
    weights = [sum(chunk.total_uncompressed_size for chunk in _column_chunks(group, names)) for group in groups]
    start = weight = 0
    total = max(sum(weights), 1)
    for end in range(1, len(groups) + 1):
        weight += weights[end - 1]
        if weight >= size or end == len(groups):
            yield Piece(file, file.size * weight // total, start, end)
            start, weight = end, 0


def byte_ranges(file: File, request: ReadRequest) -> tuple[ByteRange, list[list[ByteRange]]]:
    """Where the footer lies, and for each row group where the wanted columns do."""
    with _open_parquet(file) as (parquet, _):
        metadata, names = parquet.metadata, _wanted_columns(parquet, request)
    groups = [_column_chunks(metadata.row_group(index), names) for index in range(metadata.num_row_groups)]
    footer = max(file.size - metadata.serialized_size - TRAILER_BYTES, 0), file.size
    return footer, [[_byte_range(chunk, file.size) for chunk in chunks] for chunks in groups]


def _byte_range(chunk: Any, file_size: int) -> ByteRange:
    start = min(max(min(chunk.dictionary_page_offset or file_size, chunk.data_page_offset), 0), file_size)
    return start, min(start + max(chunk.total_compressed_size, 0), file_size)


def read(piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
    """The wanted columns of the piece's row groups."""
    with _open_parquet(piece.file) as (parquet, handle):
        request.require_columns(piece.file.path, arrow_field_types(parquet.schema_arrow))
        counts = [parquet.metadata.row_group(index).num_rows for index in range(parquet.num_row_groups)]
        groups = range(len(counts))[piece.start : piece.end]

        def read_columns(names: Sequence[str]) -> Iterator[pa.RecordBatch]:
            return (batch for group in groups for batch in _read_row_group(parquet, handle, group, names, memory))

        # Only its cells tell whether a column of text beside a conversation is metadata, as most are.
        texts = (field.name for field in parquet.schema_arrow if canonical_arrow_type(field.type) == pa.string())
        unsure = [name for name in texts if request.inspects(name) and not request.reads(name)]
        side = [name for name in unsure if any(request.reads(name, batch[0]) for batch in read_columns([name]))]
        batches = read_columns(_wanted_columns(parquet, request) + side)
        if any(widen_dictionaries(kind) != kind for kind in parquet.schema_arrow.types):
            batches = map(_widen_indices, batches)
        first, count = sum(counts[: piece.start]), max(sum(counts[piece.start : piece.end]), 1)
        yield from arrow_to_raw_batches(
            coalesce_batches(batches, BATCH_BYTES), request, first, lambda rows: piece.size * rows // count
        )


def _widen_indices(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch.cast(pa.schema(widen_dictionaries(pa.struct(batch.schema))))


def _read_row_group(
    parquet: pq.ParquetFile, handle: IO[bytes], group: int, names: Sequence[str], memory: TaskMemory
) -> Iterator[pa.RecordBatch]:
    costs = [page_costs(handle, chunk) for chunk in _column_chunks(parquet.metadata.row_group(group), names)]
    if not costs:
        raise pa.ArrowInvalid(f"row group {group} lacks the columns of the schema")
    held, row = sum(cost.held_bytes for cost in costs), sum(cost.row_bytes for cost in costs)
    memory.require(held + 3 * row, f"Parquet pages of {format_bytes(max(cost.page_bytes for cost in costs))}", row)
    step = min(max(4 * BATCH_BYTES // max(row, 1), 1), STEP_ROWS)
    stated, count = parquet.metadata.row_group(group).num_rows, 0

    def counted(batch: pa.RecordBatch) -> pa.RecordBatch:
        nonlocal count
        count += len(batch)
        for column in batch.columns:
            if pa.types.is_dictionary(column.type):  # the reader does not check its indices, but this does
                pa.DictionaryArray.from_arrays(column.indices, column.dictionary)
        return batch

    yield from map(counted, parquet.iter_batches(step, [group], names, use_threads=False))
    if count != stated:  # pyarrow passes over a page whose header is damaged
        raise pa.ArrowInvalid(f"row group {group} has {count:,} rows, where the footer says {stated:,}")
