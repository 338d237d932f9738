"""What holds for a file of any format: it may be a Git LFS pointer, and its folders may give it columns.

Hive, Spark and pyarrow write such a column's value in a folder's name, as in `lang=en/`.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import cast
from urllib.parse import unquote

import pyarrow as pa

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.config.formats import FORMATS
from tokenmill.tasks.io.files import File, storage_errors
from tokenmill.tasks.sources.formats.chunks import is_seekable_utf8
from tokenmill.tasks.sources.partition import Piece, RawBatch
from tokenmill.tasks.sources.protocol import FileHead, Format
from tokenmill.tasks.sources.request import ReadRequest

POINTER_START = b"version https://git-lfs.github.com/spec/v1"
POINTER_BYTES = range(120, 200)  # that line, a SHA-256 and a size. Files of other sizes are spared the look.

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
COMPARED_FILES = 100  # as many as have their columns checked before work starts


@dataclass(frozen=True)
class FormatWrapper:
    """A `Format` that does what all formats share, and leaves the rest to one format's module."""

    module: Format

    def head(self, file: File, request: ReadRequest) -> FileHead:
        """The file's own columns, and those of its path."""
        refuse_lfs_pointer(file)
        head = self.module.head(file, _without_path_columns(file, request))
        if head.columns is None:
            return head
        return replace(head, columns={**head.columns, **{name: pa.string() for name, _ in file.path_columns}})

    def split(self, file: File, request: ReadRequest, size: int) -> Iterator[Piece]:
        """Pieces of about `size` bytes."""
        refuse_lfs_pointer(file)
        return self.module.split(file, _without_path_columns(file, request), size)

    def needs_extracts(self, file: File, request: ReadRequest) -> bool:
        """Whether the file can only be read from its start, so that `split` has to copy its pieces."""
        if hasattr(self.module, "needs_extracts"):
            return bool(self.module.needs_extracts(file, request))
        return FORMATS[file.format].is_text and not is_seekable_utf8(file, request)

    def read(self, piece: Piece, request: ReadRequest, memory: TaskMemory) -> Iterator[RawBatch]:
        """The piece's records, with the columns of its path."""
        refuse_lfs_pointer(piece.file)
        batches = self.module.read(piece, _without_path_columns(piece.file, request), memory)
        return map(partial(_with_path_values, piece.file), batches) if piece.file.path_columns else batches

    def locate(self, piece: Piece, request: ReadRequest, positions: Sequence[int]) -> list[str]:
        """The positions of bad records in words."""
        return self.module.locate(piece, _without_path_columns(piece.file, request), positions)


def load_format(name: str) -> FormatWrapper:
    """Import the module of a choice of `--format`, and add what all formats share."""
    return FormatWrapper(cast(Format, import_module(f"{__package__}.formats.{FORMATS[name].module}")))


def refuse_lfs_pointer(file: File) -> None:
    """Raise InputError if the file is the stand-in that Git leaves for content which was never fetched."""
    if file.size not in POINTER_BYTES:
        return
    with storage_errors(file.url), file.open() as handle:
        start = handle.read(len(POINTER_START))
    if start == POINTER_START:
        raise InputError(
            f"{file.path} is a Git LFS pointer, and not the data.", "Run `git lfs pull` in its repository."
        )


def _without_path_columns(file: File, request: ReadRequest) -> ReadRequest:
    return request.without(dict(file.path_columns)) if file.path_columns else request


def _with_path_values(file: File, batch: RawBatch) -> RawBatch:
    values = {name: pa.repeat(pa.scalar(value, pa.string()), batch.size) for name, value in file.path_columns}
    return replace(batch, columns={**batch.columns, **values})


def with_path_columns(files: list[File], request: ReadRequest) -> list[File]:
    """Give the files the wanted columns that their folders name, and that the files themselves lack.

    All of them are wanted if all columns are read, as they are for a user's function.
    """
    named = {name for file in files for name in _values_in(file, None if request.reads_all else request.columns)}
    if not named or (not request.reads_all and named.issuperset(request.text_columns)):
        return files
    stored = _stored_columns(files[:COMPARED_FILES], request.without(named))
    lacking = [name for name in named if name.casefold() not in stored]
    return [replace(file, path_columns=tuple(_values_in(file, lacking).items())) for file in files]


def _stored_columns(files: Sequence[File], request: ReadRequest) -> set[str]:
    heads = (load_format(file.format).head(file, request) for file in files)
    return {name.casefold() for head in heads for name in head.columns or ()}


def _values_in(file: File, names: Collection[str] | None) -> dict[str, str | None]:
    if "=" not in file.path or FORMATS[file.format].is_database:  # no tool partitions a database by folders
        return {}
    pairs = (folder.split("=", 1) for folder in file.path.split("/")[:-1] if "=" in folder)
    values = {unquote(name): None if value == HIVE_NULL else unquote(value) for name, value in pairs}
    return {name: value for name, value in values.items() if names is None or name in names}
