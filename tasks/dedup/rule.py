"""When one record duplicates another: the fields that are compared, and the verdict on a pair of sketches.

A **field** is a text that must be near its counterpart for two records to be near. Each column of ids is one, and a
masked row has two more: its prompt and its trained text. An **answer** is a field that a model learns to write.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tokenmill.tasks.common.arrays import Floats, Ints
from tokenmill.tasks.dedup.records import ComparedDataset
from tokenmill.tasks.dedup.sketches import CLASSES, LABELS, SIZES, TEXT, Sketches
from tokenmill.tasks.shape.columns import Objective

RULE_VERSION = 3  # of the rule. It is in every receipt's key, so a rerun redoes what another rule has decided.

WHOLE, PROMPT, TRAINED = range(3)  # the fields of a masked row
CHOSEN, REJECTED = 1, 2  # those of a preference, after its prompt
TARGET = 1

# Verdicts: what a record is to an earlier one, the strongest first. A CONFLICT is the same text or a near one, with
# other labels. UNKNOWN stands for a pair that has not been compared.
EQUAL, NEAR, CONFLICT, UNKNOWN, DISTINCT = range(5)


@dataclass(frozen=True)
class DuplicateRule:
    """How a run compares records. It follows from the source, and the datasets of `--against` are read alike."""

    near: float | None
    objective: Objective | None
    text_count: int
    has_classes: bool  # for the row or for its words
    may_share_boilerplate: bool
    first_source_row: int  # the rows before it are those of `--against`

    @classmethod
    def for_source(cls, source: ComparedDataset, near: float | None) -> Self:
        """The rule for deduplicating this dataset."""
        texts, has_classes = len(source.text_columns), bool(source.class_columns)
        return cls(near, source.stored.objective, texts, has_classes, source.may_share_boilerplate, source.first_row)

    @property
    def has_labels(self) -> bool:
        """Whether records with the same text can still differ: in a class, a mask, or the answer that is chosen."""
        return self.has_classes or self.objective in (Objective.MASKED, Objective.PREFERENCE)

    @property
    def needs_sketches(self) -> bool:
        """Whether a link needs a check. Without one, it joins equal records."""
        return self.near is not None or self.has_labels

    @property
    def field_count(self) -> int:
        """How many fields a sketch has."""
        return 0 if self.near is None else 3 if self.objective is Objective.MASKED else self.text_count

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
        return self.objective is Objective.MASKED and self.first_source_row > 0

    @property
    def hashing_facts(self) -> tuple[object, ...]:
        """All that decides a record's keys and its sketch. How many rows `--against` has does not."""
        return (
            self.near,
            self.objective,
            self.text_count,
            self.has_classes,
            self.may_share_boilerplate,
            self.compares_whole_rows,
        )

    def splits_lines(self, field: int) -> bool:
        """Whether each line of a field is a segment, as in a prompt. A special token always ends one."""
        return bool(self.answers or self.has_classes or self.may_share_boilerplate) and field not in self.answers

    def compare(self, sketches: Sketches, records: Ints, earlier: Ints) -> Ints:
        """The verdict on each record and an earlier one, by their rows. Labels do not count for `--against`."""
        ones, others = np.searchsorted(sketches.rows, records), np.searchsorted(sketches.rows, earlier)
        is_same, is_against = sketches.heads[ones] == sketches.heads[others], earlier < self.first_source_row
        verdicts = np.full(len(records), DISTINCT)
        if self.near is not None:
            straight = self._least_similarity(sketches, ones, others, self.fields, self.fields)
            swapped = whole = np.zeros(len(records))
            if self.objective is Objective.PREFERENCE:
                swapped = self._least_similarity(sketches, ones, others, self.fields, [0, REJECTED, CHOSEN])
            if self.compares_whole_rows:
                whole = self._least_similarity(sketches, ones, others, [WHOLE], [WHOLE]) * is_against
            labels_agree = is_against | (is_same[:, CLASSES] & (straight >= swapped))
            is_near = np.maximum(straight, np.maximum(swapped, whole)) >= self.near
            verdicts[is_near] = np.where(labels_agree, NEAR, CONFLICT)[is_near]
        return np.where(
            is_same[:, TEXT].all(axis=1), np.where(is_against | is_same[:, LABELS], EQUAL, CONFLICT), verdicts
        )

    def _least_similarity(
        self, sketches: Sketches, ones: Ints, others: Ints, fields: list[int], counterparts: list[int]
    ) -> Floats:
        from tokenmill.tasks.dedup.minhash import estimate_jaccard  # it loads Numba

        # One changed word in a long prompt may be a typo, or the whole question about a passage. Only a long answer
        # that is near too can tell, so what prompts share counts for no more than the answers' length.
        answer_lengths = sketches.heads[ones, SIZES][:, self.answers].sum(axis=1) if self.answers else np.inf
        least = np.ones(len(ones))
        for own, other in zip(fields, counterparts, strict=True):
            most_shared = 0 if self.may_share_boilerplate else np.inf if own in self.answers else answer_lengths
            numbers = ones * self.field_count + own, others * self.field_count + other
            least = np.minimum(least, estimate_jaccard(sketches.samples, *numbers, most_shared))
        return least
