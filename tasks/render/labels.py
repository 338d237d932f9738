"""Labels become numbers. Which numbers depends on all of them, so the whole input is looked at first."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.errors import InputError, listing

MOST_CLASSES = 100_000
INTEGER = r"^[+-]?\d{1,18}$"
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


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
        words = [name for name in names if not re.match(NUMBER, name)]
        folded = Counter(name.casefold() for name in names)
        if 0 < 2 * len(words) < len(names):
            return [f"The labels are numbers but for {listing(words, 5)}, so all were taken for names and renumbered."]
        if twins := [name for name in names if folded[name.casefold()] > 1]:
            return [f"These labels differ only in case, and are different classes: {listing(twins, 6)}."]
        return []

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
    """Keep the labels as numbers if all are, and else make them classes. Too many classes raise InputError."""
    if seen.numbers:
        return Labels("int64" if seen.integers else "float32")
    if len(seen.names) > MOST_CLASSES:
        raise InputError(
            f"--label {column!r} has over {MOST_CLASSES:,} values, and not all are numbers: {listing(seen.names, 3)}. "
            "Name a column of classes or scores, or copy this one with --keep."
        )
    return Labels("int64", tuple(sorted(seen.names)))
