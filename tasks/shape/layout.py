"""The shape of the rows: their columns, their special tokens and their lengths."""

from dataclasses import dataclass

import pyarrow as pa

from tokenmill.tasks.encode.tokenizer_info import Template
from tokenmill.tasks.shape.columns import Column, Objective

UNBOUNDED = 2**62


@dataclass(frozen=True)
class OutputColumns:
    """One column of ids, and those that go with it."""

    sequences: tuple[int, ...]  # which of the record's texts fill it: one, or a pair
    template: Template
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
