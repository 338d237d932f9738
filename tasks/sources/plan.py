"""Plan files into partitions. The plan follows from the files and the settings alone."""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

import pyarrow as pa

from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.common.units import MB
from tokenmill.tasks.config.formats import FORMATS
from tokenmill.tasks.config.groups import ReadSettings
from tokenmill.tasks.config.values import keyword_to_flag
from tokenmill.tasks.io.compression import MAGIC_BYTES, detect_compression
from tokenmill.tasks.io.files import File, storage_errors
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sources.any_format import load_format
from tokenmill.tasks.sources.formats.chunks import PEEK_BYTES
from tokenmill.tasks.sources.partition import Partition, Piece
from tokenmill.tasks.sources.request import ReadRequest

CHECKED_FILES = 100  # before work starts; the others are checked as they are read
# A corpus of few files has a partition for each, so that a new or changed file leaves the others' shards alone.
UNGROUPED_FILES = 100
FILES_IN_A_GROUP = 2000  # on average, however small they are
INPUT_KINDS = {  # that obey each setting, for messages
    "field": "JSON files",
    "column_names": "csv, conll and xlsx files",
    "table": "sqlite files, database servers and xlsx files",
    "query": "sqlite files and database servers",
}


def check_files(files: Sequence[File], request: ReadRequest) -> tuple[list[Mapping[str, pa.DataType]], list[str]]:
    """Refuse missing columns. Returns the columns of the first files, and notes for the user."""
    heads, paths = [], []
    notes: list[str] = []
    for file in files[:CHECKED_FILES]:
        head = load_format(file.format).head(file, request)
        notes += head.notes
        if head.columns is not None:
            request.require_columns(file.path, head.columns, is_sparse=head.is_sparse)
            heads.append(head.columns)
            paths.append(file.path)
    if heads:
        request.require_columns(files[0].path, dict.fromkeys(name for columns in heads for name in columns))
    for name in request.text_columns if request.reads_all else ():
        lacking = [path for path, columns in zip(paths, heads, strict=True) if name not in columns]
        if 0 < len(lacking) < len(paths):
            notes.append(f"These files lack the column {name!r}, so it is null for them: {quote_names(lacking, 5)}.")
    return heads, notes


def check_format_flags(settings: ReadSettings, formats: Collection[str], *, is_server: bool = False) -> None:
    """Refuse a flag that no input can obey, such as a query on Parquet, which would be ignored in silence."""
    if settings.key and (settings.query or not is_server):
        raise InputError("--key is for a table on a database server, and no input is one.", "Drop it.")
    obeyed = {name for format in (["sqlite"] if is_server else formats) for name in FORMATS[format].settings}
    for format, kind in FORMATS.items():
        for name in kind.settings:
            if name not in obeyed and getattr(settings, name) != ReadSettings.model_fields[name].default:
                kinds = INPUT_KINDS.get(name, f"{format} files")
                raise InputError(
                    f"{keyword_to_flag(name)} is for {kinds}, and no input is one.", "Drop it, or pass --format."
                )


def count_ungrouped_files(total: int, *, keep_missing: bool) -> int:
    """How many of an output's `total` input files, from the first, get a partition of their own."""
    if keep_missing:  # the rows of a file that is gone could not be told from those of one that has changed
        return total
    return UNGROUPED_FILES if total <= UNGROUPED_FILES else 0


def may_share_partition(file: File, size: int) -> bool:
    """Whether a file is one that is grouped with its neighbours into partitions of `size` bytes, and not split."""
    # The text in these can be far larger than the file.
    largest = size // 4 if file.format in ("parquet", "warc") else size
    return file.size <= largest and not FORMATS[file.format].is_database


def file_to_extract(files: Sequence[File], request: ReadRequest, size: int) -> File | None:
    """The file that is most of the input and cannot be split, if there is one. It would leave all workers but one idle.

    Others are left whole, since the workers read several of them faster than the driver could.
    """
    file = max(files, key=lambda file: file.size, default=None)
    if not file or file.size <= size // 4 or 2 * file.size <= sum(other.size for other in files):
        return None
    return file if load_format(file.format).needs_extracts(file, request) else None


def extraction_memory(file: File | None) -> int:
    """The memory that extracting a file takes in the driver: a decompressor's window, or a long cell several times."""
    if file is None:
        return 0
    with storage_errors(file.url), file.open(PEEK_BYTES) as handle:
        compressions = {detect_compression(handle.read(MAGIC_BYTES)), file.member and file.member.compression}
    is_light = not FORMATS[file.format].is_database and compressions.isdisjoint(("xz", "zstd"))
    return (20 if is_light else 130) * MB


def plan_files(
    files: Sequence[File],
    request: ReadRequest,
    size: int,
    *,
    ungrouped: int = UNGROUPED_FILES,
    extracts: Mapping[str, Folder] = {},
    unread: Collection[str] = (),
) -> Iterator[Partition]:
    """Split and group files into partitions of about `size` bytes.

    They are made lazily, since finding the borders in a large CSV file or table takes a pass over it. The first
    `ungrouped` files share no partition. `extracts` has the folder for the temporary pieces of a `file_to_extract`, by
    its path. The files whose paths are in `unread` get no partition, and none reaches across them.
    """
    indexes = count()
    group: list[Piece] = []
    weight = 0
    for number, file in enumerate(files):
        if not may_share_partition(file, size) or file.path in extracts or file.path in unread:
            if group:
                yield Partition(next(indexes), tuple(group))
            group, weight = [], 0
            if file.path in unread:
                continue
            pieces = load_format(file.format).split(file, replace(request, extract_to=extracts.get(file.path)), size)
            yield from (Partition(next(indexes), (piece,)) for piece in pieces)
            continue
        group.append(Piece(file, file.size))
        share = max(file.size, size // FILES_IN_A_GROUP)
        weight += share
        # A group ends where a hash of the name says, so that one new file does not regroup the rest.
        ends_here = zlib.crc32(file.name.encode(errors="surrogateescape")) * 0x9E3779B1 % 2**32 < 2**32 * share / size
        if number < ungrouped or ends_here or weight >= 4 * size:
            yield Partition(next(indexes), tuple(group))
            group, weight = [], 0
    if group:
        yield Partition(next(indexes), tuple(group))
