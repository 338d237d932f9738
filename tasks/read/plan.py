"""Plan files into partitions. The plan follows from the files and the settings alone."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from tokenmill.tasks.errors import InputError
from tokenmill.tasks.files import File
from tokenmill.tasks.read import sqlite
from tokenmill.tasks.read.formats import FORMATS
from tokenmill.tasks.read.partition import Partition, Piece
from tokenmill.tasks.read.request import SOURCE, Request
from tokenmill.tasks.setting_types import flag_of
from tokenmill.tasks.settings import ReadSettings

CHECKED_FILES = 100  # before work starts; the others are checked as they are read
# A small corpus has a partition for each file, so that a new or changed file leaves the others' shards alone.
UNGROUPED_FILES = 100
FILES_IN_A_GROUP = 2000  # on average, however small they are
FORMAT_FLAGS = {
    "split_by": ("text",),
    "delimiter": ("csv", "tsv"),
    "no_quotes": ("csv", "tsv"),
    "table": ("sqlite",),
    "query": ("sqlite",),
}


def check_files(files: Sequence[File], request: Request) -> tuple[Request, list[str]]:
    """Refuse missing columns. Returns the request with its kept columns typed, and notes for the user."""
    heads, notes = [], list[str]()
    for file in files[:CHECKED_FILES]:
        head = FORMATS[file.format].head(file, request)
        notes += head.notes
        if head.columns is not None:
            request.require_columns(file.path, head.columns, is_sparse=head.is_sparse)
            heads.append(head.columns)
    if heads:
        request.require_columns(files[0].path, dict.fromkeys(name for columns in heads for name in columns))
    return with_kept_types(request, heads), notes


def check_flags(settings: ReadSettings, formats: Collection[str]) -> None:
    """A flag that no input can obey, such as a query on Parquet, would be ignored in silence."""
    for name, wanted in FORMAT_FLAGS.items():
        if getattr(settings, name) != ReadSettings.model_fields[name].default and not set(wanted) & set(formats):
            raise InputError(
                f"{flag_of(name)} is for {wanted[0]} files, and no input is one. Drop it, or pass --format."
            )


def with_kept_types(request: Request, heads: Sequence[Mapping[str, pa.DataType]]) -> Request:
    def type_of(name: str) -> pa.DataType:
        schemas = [pa.schema([(name, columns[name])]) for columns in heads if name != SOURCE and name in columns]
        try:
            kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type if schemas else pa.null()
        except pa.ArrowException:
            return pa.string()
        return pa.string() if kind == pa.null() else kind

    return replace(request, kept=tuple((name, type_of(name)) for name in dict.fromkeys(request.settings.keep)))


def plan_files(files: Sequence[File], request: Request, size: int, *, roughly: bool = False) -> Iterator[Partition]:
    """Lazily, since finding the borders in a large CSV file or table takes a pass over it.

    `roughly` spares a table that pass, at the price of uneven partitions.
    """
    return (Partition(index, pieces) for index, pieces in enumerate(_groups(files, request, size, roughly)))


def _groups(files: Iterable[File], request: Request, size: int, roughly: bool) -> Iterator[tuple[Piece, ...]]:
    group: list[Piece] = []
    weight = 0
    for number, file in enumerate(files):
        # The text in Parquet can be far larger than the file.
        if file.size > size or file.format == "sqlite" or (file.format == "parquet" and file.size > size // 4):
            if group:
                yield tuple(group)
            group, weight = [], 0
            split = sqlite.split_roughly if roughly and file.format == "sqlite" else FORMATS[file.format].split
            yield from ((piece,) for piece in split(file, request, size))
            continue
        group.append(Piece(file, file.size))
        share = max(file.size, size // FILES_IN_A_GROUP)
        weight += share
        # A group ends where a hash of the name says, so that one new file does not regroup the rest.
        ends_here = zlib.crc32(file.name.encode(errors="surrogateescape")) * 0x9E3779B1 % 2**32 < 2**32 * share / size
        if number < UNGROUPED_FILES or ends_here or weight >= 4 * size:
            yield tuple(group)
            group, weight = [], 0
    if group:
        yield tuple(group)
