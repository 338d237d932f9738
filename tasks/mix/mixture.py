"""The datasets of a mixture, the columns that they have in common, and each one's share of the tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import fsum
from typing import Self

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.errors import InputError, did_you_mean, quote_names
from tokenmill.tasks.dataset.check import check_same_tokenizer
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.dataset.manifest import Manifest, read_manifest
from tokenmill.tasks.dataset.row_groups import RowGroupTable
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.dataset.text import check_tokenized
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.shape.columns import DOCUMENT_LENGTHS, ColumnRole

DATASET = pa.field("_dataset", pa.string())
SHARE_DIGITS = 15  # so that 7 and 3 give the very same mixture as 0.7 and 0.3


@dataclass(frozen=True)
class SourceDataset:
    """A dataset that rows are drawn from."""

    name: str | None  # None if it is loaded by itself
    manifest: Manifest
    stored: StoredDataset
    table: RowGroupTable

    @classmethod
    def open(cls, folder: Folder, name: str | None = None) -> Self:
        """Open the dataset in a folder."""
        check_tokenized(folder, manifest := read_manifest(folder))
        return cls(name, manifest, StoredDataset.of(folder, manifest), RowGroupTable.of(folder))

    def stored_columns(self, schema: pa.Schema) -> list[str]:
        """The columns of a mixture to read from this dataset. A `_dataset` of its own is replaced by its name."""
        names = [name for name in schema.names if name in self.stored.schema.names]
        return [name for name in names if name != DATASET.name or self.name is None]

    def conform_rows(self, rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        """Add the columns of a mixture's schema that these rows lack."""

        def column(field: pa.Field) -> pa.Array:
            if field.name in rows.schema.names:
                return rows[field.name]
            if field.name == DATASET.name:
                return pa.repeat(pa.scalar(self.name, field.type), len(rows))
            # Beside packed rows, a row that is not packed is one document.
            lengths = self.stored.lengths_in(rows).astype(np.int32)
            return pa.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32), lengths, field.type)

        return pa.RecordBatch.from_arrays(list(map(column, schema)), schema=schema)


# What the datasets of a mixture must agree on, and how a message says it.
MATCHING_PROPERTIES: dict[str, Callable[[SourceDataset], object]] = {
    "objective": lambda source: str(source.stored.objective or "plain text"),
    "padding": lambda source: "padded" if source.stored.is_padded else "not padded",
    "side of padding": lambda source: "left" if source.stored.pads_left else "right",
    "columns of ids": lambda source: quote_names(source.stored.id_columns),
    "classes": lambda source: source.manifest["classes"],
}


@dataclass(frozen=True)
class Mixture:
    """Datasets that can be mixed. They are sorted by name, so the order in which they were given does not matter."""

    sources: Mapping[str, SourceDataset]

    @classmethod
    def open(cls, folders: Mapping[str, Folder]) -> Self:
        """Open the datasets in some folders. Raises InputError if their rows do not go together."""
        sources = {name: SourceDataset.open(folders[name], name) for name in sorted(folders)}
        check_same_tokenizer(folders.values())
        first, *others = sources.values()
        for source in sources.values():
            if not source.table.total("tokens"):
                raise InputError(f"{output_root(source.stored.folder)} has no tokens.", "Leave it out of the mixture.")
        for other in others:
            _check_compatible(first, other)
        return cls(sources)

    @property
    def tokens(self) -> dict[str, int]:
        """The number of tokens in each dataset."""
        return {name: source.table.total("tokens") for name, source in self.sources.items()}

    @property
    def identities(self) -> dict[str, str]:
        """A hash of each dataset's content, which does not depend on where it lies."""
        return {name: source.table.identity for name, source in self.sources.items()}

    @property
    def first(self) -> SourceDataset:
        """The first dataset, which stands for all in the properties that they must share."""
        return next(iter(self.sources.values()))

    @property
    def stored(self) -> StoredDataset:
        """Describe the mixture's rows: the columns that all the datasets have, and the name of each row's dataset."""
        datasets = [source.stored for source in self.sources.values()]
        first = datasets[0]
        shared = [column for column in first.columns if all(column in other.columns for other in datasets)]
        fields = [column.field for column in shared if column.name != DATASET.name]
        if any(dataset.is_packed for dataset in datasets) and not all(dataset.is_packed for dataset in datasets):
            fields.append(DOCUMENT_LENGTHS.field)
        kept = [field.name for field in fields if field.name in first.kept]
        has_lineage = all(dataset.has_lineage for dataset in datasets)
        return replace(first, schema=pa.schema([*fields, DATASET]), kept=(*kept, DATASET.name), has_lineage=has_lineage)

    def dropped_column_warnings(self, roles: Sequence[ColumnRole] = tuple(ColumnRole)) -> list[str]:
        """A warning if columns with these roles are lost, since some dataset lacks them."""
        columns = (column for source in self.sources.values() for column in source.stored.columns)
        lost = {column.name for column in columns if column.role in roles} - {*self.stored.schema.names}
        cause = "Not every dataset has these columns with the same type, so the mixture leaves them out"
        return [f"{cause}: {quote_names(sorted(lost))}."] if lost else []


def _check_compatible(one: SourceDataset, other: SourceDataset) -> None:
    for trait, value_of in MATCHING_PROPERTIES.items():
        if value_of(one) != value_of(other):
            raise InputError(
                f"The datasets {one.name!r} and {other.name!r} differ in their {trait}: {value_of(one)} against "
                f"{value_of(other)}.",
                "Tokenize both in the same way.",
            )


def token_shares(asked: Mapping[str, float], tokens: Mapping[str, int], flag: str = "--share") -> dict[str, float]:
    """Each dataset's share, so that all add up to 1. `tokens` is the size of each.

    The datasets that have no share of their own divide the rest by their sizes.
    """
    for name in (name for name in asked if name not in tokens):
        remedy = did_you_mean(name, tokens)
        raise InputError(
            f"there is no such dataset. The datasets are: {quote_names(tokens)}.", remedy, place=f"{flag} {name!r}"
        )
    total, others = fsum(asked.values()), {name: size for name, size in tokens.items() if name not in asked}
    if not others and not total:
        raise InputError("every share is 0.", "Give at least one dataset a larger share.", place=flag)
    if not others:
        return {name: _round_share(asked[name] / total) for name in tokens}
    if _round_share(total) >= 1:
        raise InputError(
            f"the shares add up to {total:g}, which leaves nothing for {quote_names(others)}.",
            "Give every dataset a share, or give shares that add up to less than 1.",
            place=flag,
        )
    rest = {name: (1 - total) * size / sum(others.values()) for name, size in others.items()}
    return {name: _round_share((rest | dict(asked))[name]) for name in tokens}


def _round_share(share: float) -> float:
    return float(f"{share:.{SHARE_DIGITS}g}")


def tokens_without_repeats(shares: Mapping[str, float], tokens: Mapping[str, int]) -> float:
    """The size of the mixture at which the first dataset runs out."""
    return min(tokens[name] / share for name, share in shares.items() if share)


def repeat_warnings(taken: Mapping[str, float], tokens: Mapping[str, int]) -> Iterator[str]:
    """A warning for each dataset that a mixture goes through more than once, as it takes this many tokens of each."""
    for name, own in taken.items():
        if (epochs := round(own / tokens[name], 2)) > 1:
            yield f"The mixture goes through {name!r} {epochs:,g} times, since that has only {tokens[name]:,} tokens."


def left_out_warnings(taken: Mapping[str, float], tokens: Mapping[str, int]) -> Iterator[str]:
    """For a mixture that ends when the first dataset runs out: a warning if that leaves out most of the tokens."""
    mixed = [name for name in taken if taken[name]]
    if (part := sum(taken.values()) / sum(tokens[name] for name in mixed)) < 0.5:
        first = max(mixed, key=lambda name: taken[name] / tokens[name])
        lost = ", ".join(f"{tokens[name] - round(taken[name]):,} of {name!r}" for name in mixed if name != first)
        yield (
            f"The mixture ends when {first!r} runs out, so it has only {part:.2%} of the tokens, and leaves out "
            f"{lost}. Pass --tokens to go on and repeat {first!r}, or lower its share."
        )
