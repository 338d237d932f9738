"""A complete dataset, as Python sees it."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tokenmill.tasks.errors import InputError, TokenmillError
from tokenmill.tasks.files import absolute
from tokenmill.tasks.store.check import summary_of
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.manifest import listed, read_manifest

if TYPE_CHECKING:
    import datasets


class Dataset:
    """What `tokenmill.open` and the flows return. It holds no rows in memory."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._manifest = read_manifest(folder)
        self._summary = summary_of(folder, self._manifest)

    def __len__(self) -> int:
        return int(self._summary["rows"])

    def __repr__(self) -> str:
        return f"<tokenmill.Dataset at {self._folder}: {len(self):,} rows of {', '.join(self._manifest['columns'])}>"

    @property
    def summary(self) -> dict[str, Any]:
        """The object that `--json` prints: the totals, and the facts of the run that completed the dataset."""
        return self._summary

    @property
    def files(self) -> list[str]:
        """The shards, in input order."""
        return [f"{self._folder}/{shard['name']}" for shard in listed(self._folder, "shards")]

    @property
    def classes(self) -> list[str] | None:
        """The name of each number in `labels`, if `label` was a column of names."""
        classes: list[str] | None = self._manifest["classes"]
        return classes

    def to_hf(self) -> "datasets.Dataset":
        """The rows as a `datasets.Dataset`, which that library copies to its cache and maps from there."""
        try:
            import datasets
        except ImportError:
            raise TokenmillError("to_hf() needs the datasets library. Run: pip install datasets") from None
        import pyarrow.parquet as pq

        shards = list(listed(self._folder, "shards"))
        if not len(self):  # the library refuses files with no rows
            with self._folder.reading(shards[0]["name"]) as handle:
                return datasets.Dataset(pq.read_table(handle))
        urls, options = [self._folder.url_of(shard["name"]) for shard in shards], dict(self._folder.options) or None
        return datasets.load_dataset("parquet", data_files=urls, split="train", storage_options=options)


def folder_at(path: str | os.PathLike[str] | Dataset, options: Mapping[str, Any]) -> Folder:
    if isinstance(path, Dataset):
        return path._folder
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"{path!r} is no folder for a dataset. Give a path or a URL.")
    return Folder(absolute(os.fspath(path)), options)


def open(path: str | os.PathLike[str], *, storage_option: Mapping[str, Any] | None = None) -> Dataset:
    """Open a complete dataset. Raises InputError for a folder that is none, or whose run has not finished."""
    return Dataset(folder_at(path, storage_option or {}))
