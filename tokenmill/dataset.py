"""A complete dataset, as Python sees it."""

import glob
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.feed.collate import Collator, add_document_borders, choose_pad_id
from tokenmill.feed.loader import check_count
from tokenmill.tasks.common.errors import InputError, TokenmillError, did_you_mean, quote_names
from tokenmill.tasks.dataset.check import read_summary
from tokenmill.tasks.dataset.history import current_folder, find_version, version_folder
from tokenmill.tasks.dataset.locate import locate_shard_urls
from tokenmill.tasks.dataset.manifest import Manifest, listed_shards, read_manifest
from tokenmill.tasks.dataset.row_groups import RowGroupTable, RowIndex
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.dataset.summary import Summary
from tokenmill.tasks.dataset.text import check_tokenized
from tokenmill.tasks.dataset.trace import TracedRecord, trace_rows
from tokenmill.tasks.io.files import absolute_url, redact_credentials
from tokenmill.tasks.io.folder import Folder

if TYPE_CHECKING:
    import dask.bag
    import dask.dataframe
    import datasets
    import pandas

Row = dict[str, Any]

ITERATED_ROWS = 256  # that are turned into Python objects at a time

NAMED = re.compile(r"(\w[\w.-]*)=(.*)", re.DOTALL)


class Dataset:
    """A dataset of ids or of text, which `tokenmill.open` and the flows return. It reads rows only when asked.

    Example:
        >>> data = tokenmill.open("out")
        >>> data.columns
        ['input_ids', 'id']
        >>> data[0]["id"], data[1:3]["id"]
        (0, [1, 2])
    """

    def __init__(self, folder: Folder, version: int | None = None) -> None:
        self._output = folder
        self._is_pinned = version is not None
        folder = version_folder(folder, version)
        self._manifest = read_manifest(folder)
        self._summary = read_summary(folder, self._manifest)

    def __len__(self) -> int:
        return self._summary["rows"]

    def __repr__(self) -> str:
        return f"<tokenmill.Dataset at {self._output}: {len(self):,} rows of {', '.join(self.columns)}>"

    def _repr_html_(self) -> str:
        from tokenmill.flows.monitor.report import make_preview

        return make_preview(self._folder, self._manifest)

    def __iter__(self) -> Iterator[Row]:
        for batch in self._rows.batches():
            for start in range(0, len(batch), ITERATED_ROWS):
                yield from batch.slice(start, ITERATED_ROWS).to_pylist()

    @overload
    def __getitem__(self, key: str) -> list[Any]: ...
    @overload
    def __getitem__(self, key: SupportsIndex | slice | Iterable[int]) -> Row: ...
    def __getitem__(self, key: str | SupportsIndex | slice | Iterable[int]) -> Row | list[Any]:
        """As in `datasets`: a number gives a row, a slice or a list gives a dict of columns, and a name a column."""
        if isinstance(key, str):
            cells: list[Any] = self._column(key).to_pylist()
            return cells
        if isinstance(key, slice):
            numbers: Iterable[int] = range(len(self))[key]
        elif isinstance(key, Iterable):
            numbers = self._row_numbers(list(key))
        else:
            row: Row = self._rows.take([self._row_number(key)]).to_pylist()[0]
            return row
        columns: Row = self._rows.take(numbers).to_pydict()
        return columns

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._manifest["columns"])

    @property
    def summary(self) -> Summary:
        """The object that `--json` prints: the totals, and the facts of the run that completed the dataset."""
        return self._summary

    @property
    def version(self) -> int:
        """Which version of the folder this is. The first is 1, and each rerun that changes the rows adds one."""
        return self._summary["version"]

    @property
    def files(self) -> list[str]:
        """The shards, in input order. URLs come without any credentials."""
        return list(map(redact_credentials, self._urls))

    @property
    def classes(self) -> list[str] | None:
        """The name of each number in `labels`, if `label` or `word_labels` held names."""
        return self._manifest["classes"]

    def trace(self, row: int) -> list[TracedRecord]:
        """The records in a row: the `id` of each, and its `source`, which is its file and its position there.

        Example:
            >>> [record["row"] for record in tokenmill.open("out").trace(2)]
            [2]
        """
        return trace_rows(RowGroupTable.of(self._rows.dataset.folder), np.array([check_count("row", row)]))

    def find(self, text: str) -> Iterator[TracedRecord]:
        """Each record that holds a text, as `trace` describes it. A loader takes these as `exclude`.

        Example:
            >>> list(tokenmill.open("out").find("a text that no record has"))
            []
        """
        from tokenmill.tasks.find import find_records

        return find_records(self._rows.dataset, self._manifest, text)

    def to_numpy(self, column: str = "input_ids") -> np.typing.NDArray[Any]:
        """One column, in memory. Integers come as int64, and lists of one length as a matrix.

        Example:
            >>> tokenmill.open("out").to_numpy("id")[:3]
            array([0, 1, 2])
        """
        cells = self._column(column)
        if not pa.types.is_list(cells.type):
            return _as_numpy(cells)
        lengths = np.unique(pc.list_value_length(cells).fill_null(0))
        if len(lengths) > 1:
            raise InputError(
                f"The rows of {column!r} have from {lengths[0]:,} to {lengths[-1]:,} items, so they make no matrix.",
                "Tokenize with max_length and pad, or use tokenmill.load, which pads each batch.",
            )
        return _as_numpy(pc.list_flatten(cells)).reshape(len(self), lengths[0] if len(lengths) else 0)

    def to_pandas(self) -> "pandas.DataFrame":
        """All the rows, in memory. A cell of ids is a NumPy array.

        Example:
            >>> list(tokenmill.open("out").to_pandas().columns)
            ['input_ids', 'id']
        """
        return pa.Table.from_batches(self._rows.batches(), self._rows.dataset.schema).to_pandas()

    def to_bag(self) -> "dask.bag.Bag":
        """The rows as a Dask Bag of dicts, in order, with a partition for each row group.

        Example:
            >>> tokenmill.open("out").to_bag().pluck("id").take(3)
            (0, 1, 2)
        """
        from tokenmill.flows.commands.read import bag_of_rows

        return bag_of_rows(self._rows.dataset, self._rows.groups())

    def to_dask(self) -> "dask.dataframe.DataFrame":
        """The rows as a Dask DataFrame, in order, with a partition for each shard.

        Example:
            >>> int(tokenmill.open("out").to_dask()["id"].min().compute())
            0
        """
        from tokenmill.flows.commands.read import frame_of_rows

        return frame_of_rows(self._rows.dataset, self._patterns)

    def to_hf(self) -> "datasets.Dataset":
        """The rows as a `datasets.Dataset`, which that library copies to its cache and maps from there.

        Packed rows gain `seq_lengths` and `position_ids`, by which trainers keep their documents apart.

        Example:
            >>> tokenmill.open("out").to_hf().column_names
            ['input_ids', 'id']
        """
        try:
            import datasets
        except ImportError:
            raise TokenmillError("to_hf() needs the datasets library.", "Run: pip install datasets") from None
        if not len(self):  # the library refuses files with no rows
            return datasets.Dataset(self._rows.dataset.schema.empty_table())
        options = dict(self._output.options) or None
        rows = datasets.load_dataset("parquet", data_files=self._patterns, split="train", storage_options=options)
        if not self._rows.dataset.is_packed:
            return rows
        return add_document_borders(rows, self._summary["tokens"] // len(self) + 1)

    def collator(self) -> Callable[[Sequence[Mapping[str, Any]]], dict[str, Any]]:
        """A `data_collator` for transformers' `Trainer`, which turns rows of `to_hf()` into PyTorch tensors.

        It pads each batch, and keeps the rows' `labels`. Rows with none get those of a language model. Packed rows are
        joined into one, whose documents do not see each other.

        Example:
            >>> collate = tokenmill.open("out").collator()
        """
        check_tokenized(self._output, self._manifest)
        return Collator.of(self._rows.dataset, choose_pad_id(self._manifest["pad_id"], self._manifest["eos_id"]))

    @property
    def _folder(self) -> Folder:
        """The folder that describes this version now. If it is gone, and was not asked for by number, the latest's."""
        if self._is_pinned:
            return version_folder(self._output, self.version)
        return find_version(self._output, self.version) or current_folder(self._output)

    @cached_property
    def _rows(self) -> RowIndex:
        folder = find_version(self._output, self.version)
        # A folder that was removed and written again starts from version 1 too.
        if not folder or _version_signature(read_manifest(folder)) != _version_signature(self._manifest):
            raise InputError(f"A run has changed {self._output} since it was opened.", "Open it again.")
        return RowIndex(StoredDataset.of(folder, self._manifest))

    @property
    def _urls(self) -> list[str]:
        folder = self._folder
        return locate_shard_urls(folder, (shard["name"] for shard in listed_shards(folder)))

    @property
    def _patterns(self) -> list[str]:
        """For libraries that take every name for a glob."""
        return list(map(glob.escape, self._urls))

    def _row_numbers(self, keys: list[Any]) -> list[int]:
        if len(keys) == len(self) and all(isinstance(key, bool | np.bool_) for key in keys):
            return [number for number, is_wanted in enumerate(keys) if is_wanted]
        return [self._row_number(key) for key in keys]

    def _row_number(self, key: Any) -> int:
        if isinstance(key, bool) or not hasattr(key, "__index__"):
            raise TypeError(
                f"A Dataset takes a row number, a slice, a list of numbers, a mask of all its rows or the name of a "
                f"column, and got {key!r:.40}."
            )
        number = operator.index(key)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no row {number:,}: the dataset has {len(self):,}, counted from 0.")
        return number % len(self)

    def _column(self, name: str) -> pa.ChunkedArray:
        if name not in self.columns:
            columns = quote_names(self.columns)
            raise InputError(
                f"{self._output} has no column {name!r}. It has: {columns}.", did_you_mean(name, self.columns)
            )
        kind = self._rows.dataset.schema.field(name).type
        return pa.chunked_array([batch[name] for batch in self._rows.batches([name])], kind)


DatasetLike = str | os.PathLike[str] | Dataset
Datasets = Mapping[str, DatasetLike] | Sequence[DatasetLike]


def open(
    path: str | os.PathLike[str], *, version: int | None = None, storage_option: Mapping[str, Any] | None = None
) -> Dataset:
    """Open a complete dataset. Raises InputError for a folder that is none, or whose run has not finished.

    Args:
        path: Its folder, on a disk or behind a URL.
        version: An earlier version that `keep_versions` has kept. The default is the latest.
        storage_option: The fsspec options for a URL.

    Example:
        >>> data = tokenmill.open("out")
        >>> len(data) == data.summary["rows"]
        True
    """
    return Dataset(to_folder(path, storage_option or {}), version)


def to_folder(path: DatasetLike, options: Mapping[str, Any]) -> Folder:
    """The folder that a path, a URL or a Dataset stands for."""
    if isinstance(path, Dataset):
        return path._output
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"{path!r} is no folder for a dataset.", "Give a path or a URL.")
    return Folder(absolute_url(os.fspath(path)), options)


def dataset_folder(path: DatasetLike, options: Mapping[str, Any], version: int | None = None) -> Folder:
    """The folder to read a dataset from: that of this version, else that of a Dataset's own, else the latest's."""
    if isinstance(path, Dataset) and version is None:
        return path._folder
    return version_folder(to_folder(path, options), version)


def is_pinned(dataset: DatasetLike) -> bool:
    """Whether the user has opened this dataset by its version, so that no other version may stand in for it."""
    return isinstance(dataset, Dataset) and dataset._is_pinned


def dataset_to_input(source: Any) -> Any:
    """A Dataset that is passed as raw input, as for `ids=`, is read as its Parquet files."""
    if not isinstance(source, Dataset):
        return source
    if source._manifest["is_padded"]:
        raise InputError(f"{source._output} is padded, and the padding would pass for text.", "Tokenize without pad.")
    if source._manifest.get("objective"):
        raise InputError(
            f"{source._output} is fine-tuning data, whose labels would be lost.", "Tokenize its input again."
        )
    return source._urls


def _version_signature(manifest: Manifest) -> list[Any]:
    """What stays the same within a version, even if a rerun has met more records that it skipped."""
    totals = manifest["totals"]
    return [manifest["columns"], manifest["classes"], totals["rows"], totals["tokens"], totals["output_bytes"]]


def _as_numpy(cells: pa.ChunkedArray) -> np.typing.NDArray[Any]:
    array: np.typing.NDArray[Any] = cells.to_numpy()
    return array.astype(np.int64) if array.dtype.kind in "iu" and array.dtype != np.uint64 else array


def listed_datasets(given: DatasetLike | Sequence[DatasetLike] | None) -> list[Any]:
    """None, one dataset or several, as a list."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def named_datasets(given: Datasets | DatasetLike) -> dict[str, DatasetLike]:
    """The datasets of a mixture by their names. In a list, each is `NAME=DIR`, or has the name of its folder."""
    pairs = given.items() if isinstance(given, Mapping) else map(_parse_named_dataset, listed_datasets(given))
    named: dict[str, DatasetLike] = {}
    for name, dataset in pairs:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise InputError(f"{name!r} is no name for a dataset.", "Give a word, such as 'web'.")
        if name in named:
            raise InputError(f"Two datasets have the name {name!r}.", "Give each its own, as in web=DIR code=DIR.")
        named[name] = dataset
    if not named:
        raise InputError("A mixture needs at least one dataset.")
    return named


def _parse_named_dataset(dataset: DatasetLike) -> tuple[str, DatasetLike]:
    if isinstance(dataset, str) and (match := NAMED.fullmatch(dataset)):
        return match[1], match[2]
    return str(to_folder(dataset, {})).rpartition("/")[2], dataset
