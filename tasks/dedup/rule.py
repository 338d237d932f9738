"""When one record duplicates another: the fields that are compared, and the verdict on a pair of sketches.

A **field** is a text that must be near its counterpart for two records to be near. Each column of ids is one, and a
masked row has two more: its prompt and its trained text. An **answer** is a field that a model learns to write.
"""

from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import Self

from tokenmill.tasks.dedup.records import ComparedDataset
from tokenmill.tasks.dedup.sketches import RecordSketch, estimate_jaccard
from tokenmill.tasks.shape.columns import Objective

RULE_VERSION = 2  # of the rule. It is in every receipt's key, so a rerun redoes what another rule has decided.

WHOLE, PROMPT, TRAINED = range(3)  # the fields of a masked row
CHOSEN, REJECTED = 1, 2  # those of a preference, after its prompt
TARGET = 1


class DuplicateVerdict(Enum):
    """What a record is to an earlier one."""

    DISTINCT = auto()
    DUPLICATE = auto()
    CONFLICT = auto()  # the same text or a near one, with other labels


@dataclass(frozen=True)
class DuplicateRule:
    """How a run compares records. It follows from the source, and the datasets of `--against` are read alike."""

    near: float | None
    objective: Objective | None
    text_count: int
    has_classes: bool  # for the row or for its words
    may_share_boilerplate: bool
    has_against_datasets: bool

    @classmethod
    def for_source(cls, source: ComparedDataset, near: float | None) -> Self:
        """The rule for deduplicating this dataset."""
        texts, has_classes = len(source.text_columns), bool(source.class_columns)
        return cls(
            near, source.stored.objective, texts, has_classes, source.may_share_boilerplate, source.first_row > 0
        )

    @property
    def has_labels(self) -> bool:
        """Whether records with the same text can still differ: in a class, a mask, or the answer that is chosen."""
        return self.has_classes or self.objective in (Objective.MASKED, Objective.PREFERENCE)

    @property
    def needs_sketches(self) -> bool:
        """Whether a link needs a check. Without one, it joins equal records."""
        return self.near is not None or self.has_labels

    @property
    def fields(self) -> list[int]:
        """The numbers of the fields by which two records of the source are compared."""
        return [PROMPT, TRAINED] if self.objective is Objective.MASKED else list(range(self.text_count))

    @property
    def answers(self) -> list[int]:
        """The numbers of the fields that are answers."""
        answers = {Objective.MASKED: [TRAINED], Objective.PREFERENCE: [CHOSEN, REJECTED], Objective.TARGET: [TARGET]}
        return answers.get(self.objective, []) if self.objective else []

    @property
    def compares_whole_rows(self) -> bool:
        """Whether masked rows are also compared whole, since those of `--against` may have other masks."""
        return self.objective is Objective.MASKED and self.has_against_datasets

    def splits_lines(self, field: int) -> bool:
        """Whether each line of a field is a segment, as in a prompt. A special token always ends one."""
        return bool(self.answers or self.has_classes or self.may_share_boilerplate) and field not in self.answers

    def compare_sketches(self, record: RecordSketch, earlier: RecordSketch, *, is_against: bool) -> DuplicateVerdict:
        """Compare a record with an earlier one. Labels and masks do not count if that is one of `--against`."""
        if record.text_hash == earlier.text_hash:
            return (
                DuplicateVerdict.DUPLICATE
                if is_against or record.label_hash == earlier.label_hash
                else DuplicateVerdict.CONFLICT
            )
        if self.near is None:
            return DuplicateVerdict.DISTINCT
        straight = self._least_similarity(record, earlier, self.fields, self.fields)
        swapped = whole = 0.0
        if self.objective is Objective.PREFERENCE:
            swapped = self._least_similarity(record, earlier, self.fields, [0, REJECTED, CHOSEN])
        if is_against and self.compares_whole_rows:
            whole = self._least_similarity(record, earlier, [WHOLE], [WHOLE])
        if max(straight, swapped, whole) < self.near:
            return DuplicateVerdict.DISTINCT
        agree = record.class_hash == earlier.class_hash and straight >= swapped
        return DuplicateVerdict.DUPLICATE if is_against or agree else DuplicateVerdict.CONFLICT

    def _least_similarity(
        self, record: RecordSketch, earlier: RecordSketch, fields: list[int], counterparts: list[int]
    ) -> float:
        # One changed word in a long prompt may be a typo, or the whole question about a passage. Only a long answer
        # that is near too can tell, so what prompts share counts for no more than the answers' length.
        answer_length = sum(len(record.fields[answer]) for answer in self.answers) if self.answers else inf

        def most_shared(field: int) -> float:
            return 0 if self.may_share_boilerplate else inf if field in self.answers else answer_length

        return min(
            estimate_jaccard(record.fields[own], earlier.fields[other], most_shared(own))
            for own, other in zip(fields, counterparts, strict=True)
        )
