"""Partitions that wait on disk between the survey and the main pass, so that the driver's memory stays constant."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tokenmill.tasks.io.disk_index import DiskIndex, DiskList
from tokenmill.tasks.io.files import File
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sources import spool
from tokenmill.tasks.sources.partition import Extract, Partition, Piece


class StoredPlan:
    """A list of partitions in the on-disk index. URLs and storage options can hold secrets, and are not written."""

    def __init__(self, disk_index: DiskIndex, files: Sequence[File], spool_folder: Folder) -> None:
        self._pickles = DiskList[str](disk_index)
        self._files = {file.path: file for file in files}
        self._spool_folder = spool_folder
        self.size = 0

    def add(self, partition: Partition) -> Partition:
        """Add a partition at the end, and return it."""
        bare = replace(partition, pieces=tuple(map(_without_secrets, partition.pieces)))
        self._pickles.append(pickle.dumps(bare).hex())
        self.size += partition.size
        return partition

    def __iter__(self) -> Iterator[Partition]:
        for text in self._pickles:
            bare: Partition = pickle.loads(bytes.fromhex(text))
            yield replace(bare, pieces=tuple(_with_files(piece, self._whole) for piece in bare.pieces))

    def _whole(self, file: File) -> File:
        if file.format not in (spool.FORMAT, Extract.FORMAT):
            return self._files[file.path]
        if file.format == spool.FORMAT and not file.stamp:  # it stands for a partition of a bag
            return file
        return replace(file, url=self._spool_folder.url_of(file.name), options=self._spool_folder.options)


def _without_secrets(piece: Piece) -> Piece:
    return _with_files(piece, lambda file: File(file.path, file.name, file.size, file.stamp, file.format, ""))


def _with_files(piece: Piece, change: Callable[[File], File]) -> Piece:
    extract = piece.extract and replace(piece.extract, file=change(piece.extract.file))
    return replace(piece, file=change(piece.file), extract=extract)
