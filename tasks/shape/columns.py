"""Every column that tokenmill makes, declared once. Shaping, packing, exporting and collating all work from these."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.tasks.arrays import Flags, Ints
from tokenmill.tasks.encode.template import Template

IGNORED_LABEL = -100


class Role(Enum):
    """What a column means to a model."""

    IDS = auto()
    MASK = auto()
    SEGMENTS = auto()
    LABELS = auto()
    LENGTH = auto()
    DOCUMENTS = auto()  # where a packed row's documents end
    RECORD = auto()  # one value for each record: a kept column, a class or a score


class RowParts(NamedTuple):
    """Some rows, from which each column is made. A row is one run for each slot of the template, then the padding."""

    ids: Ints
    template: Template
    runs: Ints  # the length of each run, by row

    def by_run(self, values: Sequence[int], padding: int, dtype: np.typing.DTypeLike) -> Ints:
        """A value for each token, from one for each slot of the template."""
        return np.repeat(np.tile(np.array([*values, padding], dtype), len(self.runs)), self.runs.ravel())

    @property
    def lengths(self) -> Ints:
        """The tokens of each row, without padding."""
        lengths: Ints = self.runs[:, :-1].sum(axis=1)
        return lengths


@dataclass(frozen=True)
class Column:
    """The declaration of a column."""

    kind: str  # its name, if the rows have only one text
    type: pa.DataType
    role: Role
    is_per_token: bool = False
    padding: int = 0  # for a column that is per token. The ids are padded with the tokenizer's own pad token.
    survives_packing: bool = False
    make: Callable[[RowParts], Ints] | None = None
    prefix: str = ""  # tells the columns of several texts apart

    @property
    def name(self) -> str:
        """Its name in the dataset."""
        return self.prefix + self.kind

    @property
    def field(self) -> pa.Field:
        """Its Arrow field."""
        return pa.field(self.name, self.type)


def causal_labels(ids: Ints, is_padding: Flags, dtype: np.typing.DTypeLike) -> Ints:
    """The labels of a language model that learns every token."""
    labels = ids.astype(dtype)
    labels[is_padding] = IGNORED_LABEL
    return labels


def _ids(rows: RowParts) -> Ints:
    return rows.ids


def _attention_mask(rows: RowParts) -> Ints:
    return rows.by_run([1] * len(rows.template), ATTENTION_MASK.padding, np.int8)


def _token_type_ids(rows: RowParts) -> Ints:
    return rows.by_run([slot.type_id for slot in rows.template], TOKEN_TYPE_IDS.padding, np.int8)


def _length(rows: RowParts) -> Ints:
    return rows.lengths


def _labels(rows: RowParts) -> Ints:
    is_padding = rows.by_run([0] * len(rows.template), 1, np.int8).view(np.bool_)
    return causal_labels(rows.ids, is_padding, np.int32)


# The type of the ids depends on the size of the vocabulary.
INPUT_IDS = Column("input_ids", pa.list_(pa.uint32()), Role.IDS, True, survives_packing=True, make=_ids)
# A packed row has no padding, and is not a pair.
ATTENTION_MASK = Column("attention_mask", pa.list_(pa.int8()), Role.MASK, True, make=_attention_mask)
TOKEN_TYPE_IDS = Column("token_type_ids", pa.list_(pa.int8()), Role.SEGMENTS, True, make=_token_type_ids)
LENGTH = Column("length", pa.int32(), Role.LENGTH, survives_packing=True, make=_length)
LABELS = Column("labels", pa.list_(pa.int32()), Role.LABELS, True, IGNORED_LABEL, survives_packing=True, make=_labels)
DOCUMENT_LENGTHS = Column("document_lengths", pa.list_(pa.int32()), Role.DOCUMENTS)

COLUMNS = (INPUT_IDS, ATTENTION_MASK, TOKEN_TYPE_IDS, LENGTH, LABELS, DOCUMENT_LENGTHS)


def columns_of(schema: pa.Schema, kept: Collection[str]) -> tuple[Column, ...]:
    """The declaration of each column of a dataset. A kept column is the user's, whatever its name."""
    made = [name for name in schema.names if name not in kept]
    prefixes = [name.removesuffix(INPUT_IDS.kind) for name in made if name.endswith(INPUT_IDS.kind)]
    declared = {prefix + column.kind: replace(column, prefix=prefix) for prefix in prefixes for column in COLUMNS}

    def declaration(field: pa.Field) -> Column:
        column = declared.get(field.name) if field.name in made else None
        # `--label` writes one number for each row under the name `labels`.
        if column and pa.types.is_list(column.type) == pa.types.is_list(field.type):
            return replace(column, type=field.type)
        return Column(field.name, field.type, Role.RECORD)

    return tuple(map(declaration, schema))
