"""Decode rows for people: the text of their ids, which parts of it are trained, and the names of their labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, NamedTuple

import pyarrow as pa
from tokenizers import Tokenizer

from tokenmill.tasks.shape.columns import (
    ATTENTION_MASK,
    IGNORED_LABEL,
    LABELS,
    PREFERENCE_NAMES,
    Column,
    Objective,
    Role,
)

Row = Mapping[str, Any]


class Passage(NamedTuple):
    """Some consecutive tokens as text."""

    text: str
    is_trained: bool


@dataclass(frozen=True)
class RowDecoder:
    """Decodes the rows of one dataset."""

    tokenizer: Tokenizer
    columns: Sequence[Column]
    objective: Objective | None
    classes: Sequence[str] | None

    def rows(self, batches: Iterable[pa.RecordBatch], count: int) -> list[dict[str, Any]]:
        """Each row's `columns`, their `decoded` text, and for fine-tuning data that text as `passages`."""
        rows = (batch.slice(index, 1).to_pylist()[0] for batch in batches for index in range(len(batch)))
        return list(map(self._described, islice(rows, count)))

    def passages(self, row: Row, column: Column) -> list[Passage]:
        """The text of a column of ids, with special tokens and no padding, cut where training starts or ends."""
        ids = row[column.name]
        if column.role is Role.TARGET:
            return [Passage(self._text([token for token in ids if token != IGNORED_LABEL]), True)]
        is_answer = self.objective is Objective.PREFERENCE and column.prefix != f"{PREFERENCE_NAMES[0]}_"
        has_mask = self.objective in (Objective.MASKED, Objective.WORD_LABELS)
        are_trained = [label != IGNORED_LABEL for label in row[LABELS.name]] if has_mask else [is_answer] * len(ids)
        are_tokens = row.get(column.prefix + ATTENTION_MASK.kind) or [1] * len(ids)
        places = [place for place, is_token in enumerate(are_tokens) if is_token]
        passages, before = [], list[int]()
        for is_trained, run in groupby(places, are_trained.__getitem__):
            # A decoder may drop the space at the start of a text, so the token before is decoded too.
            own = [ids[place] for place in run]
            passages.append(Passage(self._text(before + own).removeprefix(self._text(before)), is_trained))
            before = own[-1:]
        return passages

    def _described(self, row: Row) -> dict[str, Any]:
        texts = (column for column in self.columns if column.role in (Role.IDS, Role.TARGET))
        passages = {column.name: self.passages(row, column) for column in texts}
        decoded = {name: "".join(passage.text for passage in found) for name, found in passages.items()}
        if self.classes and self.objective is Objective.WORD_LABELS:
            decoded[LABELS.name] = " ".join(self.classes[label] for label in row[LABELS.name] if label != IGNORED_LABEL)
        elif self.classes:
            decoded[LABELS.name] = self.classes[row[LABELS.name]]
        listed = {name: [passage._asdict() for passage in found] for name, found in passages.items()}
        return {"columns": row, "decoded": decoded} | ({"passages": listed} if self.objective else {})

    def _text(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))
