"""Every column that tokenmill makes, declared once with how it is made. Packing and collating work from these too.

A `RowLayout` puts the columns together with the rows' special tokens and lengths.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.tasks.common.arrays import Bools, Ints, TokenValues, gather_ranges, lengths_to_offsets
from tokenmill.tasks.encode.protocol import IS_ADDED, REPORTED_ENDS, REPORTED_STARTS, WORDS

if TYPE_CHECKING:  # it loads Jinja, which a reader of datasets does not need
    from tokenmill.tasks.encode.tokenizer_info import Template

IGNORED_LABEL = -100
NO_WORD = -1
PREFERENCE_NAMES = ("prompt", "chosen", "rejected")

UNBOUNDED = 2**62


class TokenSlices(NamedTuple):
    """For each row, which of a text's tokens it takes."""

    texts: TokenValues
    starts: Ints
    lengths: Ints

    def slice_rows(self, start: int, end: int) -> "TokenSlices":
        """The slices of the rows from `start` up to `end`."""
        return TokenSlices(self.texts, self.starts[start:end], self.lengths[start:end])

    def flatten(self, name: str | None = None) -> Ints:
        """The ids of all the slices, back to back, or their values of this name."""
        values = self.texts.tokens.ids if name is None else self.texts.values[name]
        return gather_ranges(values, self.starts, self.lengths)


class RowSegments(NamedTuple):
    """Some rows, from which each column is made. A row is one run for each slot of the template, and one of padding."""

    ids: Ints
    texts: Sequence[TokenSlices]
    template: "Template"
    runs: Ints  # the length of each run, by row. The padding's is the last.
    pads_left: bool

    @property
    def lengths(self) -> Ints:
        """The tokens of each row, without padding."""
        lengths: Ints = self.runs[:, :-1].sum(axis=1)
        return lengths

    def fill_by_slot(self, values: Sequence[int], padding: int, dtype: np.typing.DTypeLike) -> Ints:
        """Give each token the value of its slot of the template, or `padding`."""
        by_slot, runs = np.array([*values, padding], dtype), self.runs
        if self.pads_left:
            by_slot, runs = np.roll(by_slot, 1), np.roll(runs, 1, axis=1)
        return np.repeat(np.tile(by_slot, len(runs)), runs.ravel())

    def fill_from_texts(
        self, name: str | None, values: Sequence[int], padding: int, dtype: np.typing.DTypeLike
    ) -> Ints:
        """Give each token of a text its value of this name, or its id, and any other token the value of its slot."""
        if len(self.template) == 1 and not self.runs[:, -1].any():
            return self.texts[0].flatten(name).astype(dtype, copy=False)
        array = self.fill_by_slot(values, padding, dtype)
        if len(self.runs) == 1:  # a row by itself may be very long, and needs no mask
            starts = lengths_to_offsets(self.runs[0]) + self.pads_left * self.runs[0, -1]
            for slot, start, length in zip(self.template, starts, self.runs[0], strict=False):
                if slot.sequence is not None:
                    array[start : start + length] = self.texts[slot.sequence].flatten(name)
            return array
        for index, text in enumerate(self.texts):
            is_text = self.fill_by_slot([slot.sequence == index for slot in self.template], False, bool)
            array[is_text] = text.flatten(name)
        return array

    def gather_values(self, name: str, elsewhere: int) -> Ints:
        """The texts' values of this name, with `elsewhere` for special tokens and padding."""
        return self.fill_from_texts(name, [elsewhere] * len(self.template), elsewhere, np.int32)


def build_row_segments(
    texts: Sequence[TokenSlices], template: "Template", padded_length: int | None, pad_id: int, *, pads_left: bool
) -> RowSegments:
    """Put the slices of one or two texts into a template."""
    runs = np.ones((len(texts[0].lengths), len(template) + 1), np.int64)
    for place, slot in enumerate(template):
        if slot.sequence is not None:
            runs[:, place] = texts[slot.sequence].lengths
    ids = texts[0].texts.tokens.ids
    parts = RowSegments(ids, texts, template, runs, pads_left)
    runs[:, -1] = 0 if padded_length is None else padded_length - parts.lengths
    return parts._replace(ids=parts.fill_from_texts(None, [slot.token_id for slot in template], pad_id, ids.dtype))


class ColumnRole(Enum):
    """What a column means to a model."""

    IDS = auto()
    MASK = auto()
    SEGMENTS = auto()
    LABELS = auto()
    TARGET = auto()  # labels with a length of their own
    ALIGNMENT = auto()  # where a token comes from, which is for the user and not for a model
    LENGTH = auto()
    DOCUMENTS = auto()  # where a packed row's documents end
    RECORD = auto()  # one value for each record: a kept column, a class or a score


class Objective(StrEnum):
    """What fine-tuning data is for, where its columns alone do not tell. A manifest records it."""

    MASKED = auto()  # `labels` are the ids, but for those that are not trained
    PREFERENCE = auto()
    TARGET = auto()  # `labels` are the ids of another text
    WORD_LABELS = auto()


@dataclass(frozen=True)
class Column:
    """The declaration of a column."""

    kind: str  # its name, if the rows have only one text
    type: pa.DataType
    role: ColumnRole
    is_per_token: bool = False
    padding: int = 0  # for a column that is per token. The ids are padded with the tokenizer's own pad token.
    survives_packing: bool = False
    make: Callable[[RowSegments], Ints | pa.Array] | None = None
    prefix: str = ""  # tells the columns of several texts apart
    alias: str = ""  # its whole name, where trainers expect another than the usual one

    @property
    def name(self) -> str:
        """Its name in the dataset."""
        return self.alias or self.prefix + self.kind

    @property
    def field(self) -> pa.Field:
        """Its Arrow field."""
        return pa.field(self.name, self.type)


def make_causal_labels(ids: Ints, is_padding: Bools, dtype: np.typing.DTypeLike) -> Ints:
    """The labels of a language model that learns every token."""
    labels = ids.astype(dtype)
    labels[is_padding] = IGNORED_LABEL
    return labels


def _make_input_ids(rows: RowSegments) -> Ints:
    return rows.ids


def _make_attention_mask(rows: RowSegments) -> Ints:
    return rows.fill_by_slot([1] * len(rows.template), ATTENTION_MASK.padding, np.int8)


def _make_token_type_ids(rows: RowSegments) -> Ints:
    return rows.fill_by_slot([slot.type_id for slot in rows.template], TOKEN_TYPE_IDS.padding, np.int8)


def _make_lengths(rows: RowSegments) -> Ints:
    return rows.lengths


def _make_labels(rows: RowSegments) -> Ints:
    is_padding = rows.fill_by_slot([0] * len(rows.template), 1, np.int8).view(np.bool_)
    return make_causal_labels(rows.ids, is_padding, np.int32)


def _copy_given_labels(rows: RowSegments) -> Ints:
    return rows.gather_values(LABELS.kind, IGNORED_LABEL)


def _make_offset_mapping(rows: RowSegments) -> pa.Array:
    pairs = np.column_stack([rows.gather_values(REPORTED_STARTS, 0), rows.gather_values(REPORTED_ENDS, 0)]).ravel()
    return pa.ListArray.from_arrays(np.arange(0, len(pairs) + 1, 2, dtype=np.int32), pairs)


def _make_word_ids(rows: RowSegments) -> pa.Array:
    words = rows.gather_values(WORDS, NO_WORD)
    return pa.array(words, mask=words == NO_WORD)


def _make_special_tokens_mask(rows: RowSegments) -> Ints:
    by_slot = [slot.sequence is None for slot in rows.template]
    if IS_ADDED in rows.texts[0].texts.values:
        return rows.fill_from_texts(IS_ADDED, by_slot, SPECIAL_TOKENS_MASK.padding, np.int8)
    return rows.fill_by_slot(by_slot, SPECIAL_TOKENS_MASK.padding, np.int8)


# The type of the ids depends on the size of the vocabulary.
INPUT_IDS = Column(
    "input_ids", pa.list_(pa.uint32()), ColumnRole.IDS, True, survives_packing=True, make=_make_input_ids
)
# A packed row has no padding, and is not a pair.
ATTENTION_MASK = Column("attention_mask", pa.list_(pa.int8()), ColumnRole.MASK, True, make=_make_attention_mask)
TOKEN_TYPE_IDS = Column("token_type_ids", pa.list_(pa.int8()), ColumnRole.SEGMENTS, True, make=_make_token_type_ids)
LENGTH = Column("length", pa.int32(), ColumnRole.LENGTH, survives_packing=True, make=_make_lengths)
LABELS = Column(
    "labels", pa.list_(pa.int32()), ColumnRole.LABELS, True, IGNORED_LABEL, survives_packing=True, make=_make_labels
)
DOCUMENT_LENGTHS = Column("document_lengths", pa.list_(pa.int32()), ColumnRole.DOCUMENTS)

OFFSET_MAPPING = Column(
    "offset_mapping", pa.list_(pa.list_(pa.int32())), ColumnRole.ALIGNMENT, True, make=_make_offset_mapping
)
WORD_IDS = Column("word_ids", pa.list_(pa.int32()), ColumnRole.ALIGNMENT, True, NO_WORD, make=_make_word_ids)
SPECIAL_TOKENS_MASK = Column(
    "special_tokens_mask",
    pa.list_(pa.int8()),
    ColumnRole.ALIGNMENT,
    True,
    1,
    survives_packing=True,
    make=_make_special_tokens_mask,
)

COLUMNS = (
    *(INPUT_IDS, ATTENTION_MASK, TOKEN_TYPE_IDS, LENGTH, LABELS, DOCUMENT_LENGTHS),
    *(OFFSET_MAPPING, WORD_IDS, SPECIAL_TOKENS_MASK),
)
GIVEN_LABELS = replace(LABELS, make=_copy_given_labels)  # by a renderer
TARGET_LABELS = replace(LABELS, role=ColumnRole.TARGET, survives_packing=False)


def emitted_column_kind(emitted: str) -> str:
    """The kind of column that a word of `--emit` asks for."""
    return OFFSET_MAPPING.kind if emitted == "offsets" else emitted


def add_column_prefix(column: Column, prefix: str, objective: Objective | None) -> Column:
    """Return a column's declaration for the text whose columns have this prefix."""
    is_renamed = objective is Objective.PREFERENCE and column.role is ColumnRole.IDS
    return replace(column, prefix=prefix, alias=f"{prefix}ids" if is_renamed else "")


def describe_columns(
    schema: pa.Schema, kept: Collection[str], objective: Objective | None = None
) -> tuple[Column, ...]:
    """The declaration of each column of a dataset. A kept column is the user's, whatever its name."""
    made = [name for name in schema.names if name not in kept]
    prefixes = [name.removesuffix(INPUT_IDS.kind) for name in made if name.endswith(INPUT_IDS.kind)]
    if objective is Objective.PREFERENCE:
        prefixes = [f"{name}_" for name in PREFERENCE_NAMES]
    possible = [add_column_prefix(column, prefix, objective) for prefix in prefixes for column in COLUMNS]
    declared = {column.name: column for column in possible}
    if objective is Objective.TARGET:
        declared[TARGET_LABELS.name] = TARGET_LABELS

    def declaration(field: pa.Field) -> Column:
        column = declared.get(field.name) if field.name in made else None
        # `--label` writes one number for each row under the name `labels`.
        if column and pa.types.is_list(column.type) == pa.types.is_list(field.type):
            return replace(column, type=field.type)
        return Column(field.name, field.type, ColumnRole.RECORD)

    return tuple(map(declaration, schema))


def count_trained_tokens(rows: pa.RecordBatch, objective: Objective) -> int:
    """How many tokens of some rows a loss is computed on."""
    if objective is Objective.PREFERENCE:
        return sum(len(rows[f"{name}_ids"].flatten()) for name in PREFERENCE_NAMES[1:])
    return int(np.count_nonzero(rows[LABELS.name].flatten().to_numpy() != IGNORED_LABEL))


@dataclass(frozen=True)
class OutputColumns:
    """One column of ids, and those that go with it."""

    sequences: tuple[int, ...]  # which of the record's texts fill it: one, or a pair
    template: "Template"
    columns: tuple[Column, ...]
    max_length: int | None
    min_length: int = 0
    truncates_left: bool = False
    pads_left: bool = False

    @property
    def special_token_count(self) -> int:
        """How many special tokens the template adds to a row."""
        return sum(slot.sequence is None for slot in self.template)

    @property
    def most_text_tokens(self) -> int:
        """How many tokens of text a row holds."""
        return UNBOUNDED if self.max_length is None else self.max_length - self.special_token_count


@dataclass(frozen=True)
class RowLayout:
    """How ids become rows: the columns, the special tokens, and the handling of overflow and padding."""

    outputs: tuple[OutputColumns, ...]
    overflow: str = "truncate"
    stride: int = 0
    pad_id: int | None = None  # None for no padding
    objective: Objective | None = None
    joint_length: int | None = None  # for preferences: the most ids in the prompt and one answer together
    truncates_prompt_first: bool = False  # to reach that length

    @property
    def fields(self) -> list[pa.Field]:
        """The Arrow fields of all the outputs' columns."""
        return [column.field for output in self.outputs for column in output.columns]
