"""Labels become numbers. Which numbers depends on all of them, so the whole input is looked at first."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.errors import InputError, listing

MOST_CLASSES = 100_000
INTEGER = r"^[+-]?\d{1,18}$"
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
COMMA_NUMBER = r"[+-]?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+),\d+([eE][+-]?\d+)?|[+-]?\d{1,3}(,\d{3})+(\.\d+)?"
# As people write them: with any script's digits, with separators, or with a sign of a unit.
WRITTEN_NUMBER = r"[-+\u2212($€£¥ ]*\d[\d.,'\u2019\s]*[-%)$€£¥]?"


@dataclass(frozen=True)
class LabelsSeen:
    """What is known of the labels so far: whether all are integers, whether all are numbers, and their names."""

    integers: bool = True
    numbers: bool = True
    names: frozenset[str] = frozenset()  # up to one more than MOST_CLASSES

    def __or__(self, other: "LabelsSeen") -> "LabelsSeen":
        names = self.names if len(self.names) > MOST_CLASSES else self.names | other.names
        return LabelsSeen(self.integers and other.integers, self.numbers and other.numbers, names)


def labels_seen(arrays: Iterable[pa.StringArray]) -> LabelsSeen:
    """Look through arrays of labels, ignoring the whitespace around each."""
    seen = LabelsSeen()
    for array in arrays:
        names = pc.unique(pc.utf8_trim_whitespace(array))
        matches = (pc.all(pc.match_substring_regex(names, form), min_count=0).as_py() for form in (INTEGER, NUMBER))
        seen |= LabelsSeen(next(matches), next(matches), frozenset(names.to_pylist()))
    return seen


@dataclass(frozen=True)
class Labels:
    """How labels become numbers: parsed as `dtype`, or numbered by their place in `classes`."""

    dtype: str
    classes: tuple[str, ...] | None = None  # sorted; a class's number is its place here

    @property
    def warnings(self) -> list[str]:
        """Signs that dirty values have become classes of their own."""
        names = self.classes or ()
        return [*_notes_on_numbers(names), *_notes_on_twins(names)]

    def encode(self, array: pa.StringArray) -> pa.Array:
        """The number of each label."""
        names = pc.utf8_trim_whitespace(array)
        if self.classes is None:
            return pc.ascii_ltrim(names, "+").cast(self.dtype)
        numbers = pc.index_in(names, pa.array(self.classes, pa.string()))
        if numbers.null_count:
            name = names.filter(numbers.is_null())[0].as_py()
            raise InputError(
                f"The label {name!r:.60} was not there when the input was read to find the classes. "
                "Make your function or collection give the same labels each time."
            )
        return numbers.cast(self.dtype)


def labels_of(column: str, seen: LabelsSeen) -> Labels:
    """Keep the labels as numbers if all are, and else make them classes.

    Raises InputError for too many classes, and for numbers with commas, which can be read in several ways.
    """
    if seen.numbers:
        return Labels("int64" if seen.integers else "float32")
    others = sorted(name for name in seen.names if not _is_number(name))
    if others and all(re.fullmatch(COMMA_NUMBER, name) for name in others):
        raise InputError(
            f"--label {column!r} holds numbers with a decimal comma or thousands commas: {listing(others, 3)}. "
            "Write them as 3.5 or 1234, in the file or with a --map function. If they are classes, add a letter."
        )
    if len(seen.names) > MOST_CLASSES:
        raise InputError(
            f"--label {column!r} has over {MOST_CLASSES:,} values, and not all are numbers: {listing(seen.names, 3)}. "
            "Name a column of classes or scores, or copy this one with --keep."
        )
    return Labels("int64", tuple(sorted(seen.names)))


def _is_number(name: str) -> bool:
    return bool(re.match(NUMBER, name, re.ASCII))


def _notes_on_numbers(names: Sequence[str]) -> list[str]:
    odd = [name for name in names if not _is_number(name)]
    words = [name for name in odd if not re.fullmatch(WRITTEN_NUMBER, name)]
    if 0 < 2 * len(words) < len(names):
        return [f"The labels are numbers but for {listing(words, 5)}, so all were taken for names and renumbered."]
    if odd and not words:
        return [f"Labels such as {listing(odd, 3)} are not plain numbers, so all were taken for names and renumbered."]
    return []


def _notes_on_twins(names: Sequence[str]) -> list[str]:
    notes = []
    if twins := _twins(names, str.casefold):
        notes.append(f"These labels differ only in case, and are different classes: {listing(twins, 6)}.")
    if twins := _twins(names, partial(unicodedata.normalize, "NFKC")):
        spelt = ", ".join(f"{name!a:.80}" for name in twins[:6])  # they look the same unless they are escaped
        notes.append(
            f"These labels differ only in their Unicode form, such as a composed or a decomposed accent, and are "
            f"different classes: {spelt}. To merge them, normalize them in the file or with a --map function."
        )
    return notes


def _twins(names: Sequence[str], fold: Callable[[str], str]) -> list[str]:
    counts = Counter(map(fold, names))
    return [name for name in names if counts[fold(name)] > 1]
