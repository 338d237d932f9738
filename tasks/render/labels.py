"""Turn labels into numbers. The numbering depends on all the labels, so the whole input is scanned first."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.common.errors import InputError, RecordFault, quote_names
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.shape.columns import IGNORED_LABEL

MOST_CLASSES = 100_000
INTEGER = r"^[+-]?\d{1,18}$"
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
COMMA_NUMBER = r"[+-]?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+),\d+([eE][+-]?\d+)?|[+-]?\d{1,3}(,\d{3})+(\.\d+)?"
# As people write them: with any script's digits, with separators, or with a sign of a unit.
WRITTEN_NUMBER = r"[-+\u2212($€£¥ ]*\d[\d.,'\u2019\s]*[-%)$€£¥]?"
SCORE_MARK = r"\d[.,\uff0e]\d|[%$€£¥]"  # the number of a class has no fraction and no unit


@dataclass(frozen=True)
class LabelsSeen:
    """What is known of the labels so far: whether all are integers, whether all are numbers, and their names."""

    integers: bool = True
    numbers: bool = True
    names: frozenset[str] = frozenset()  # up to one more than MOST_CLASSES

    def __or__(self, other: "LabelsSeen") -> "LabelsSeen":
        names = self.names if len(self.names) > MOST_CLASSES else self.names | other.names
        return LabelsSeen(self.integers and other.integers, self.numbers and other.numbers, names)


def scan_labels(arrays: Iterable[pa.StringArray]) -> LabelsSeen:
    """Look through arrays of labels, or of lists of them, ignoring the whitespace around each."""
    seen = LabelsSeen()
    for array in arrays:
        names = pc.unique(pc.utf8_trim_whitespace(array.flatten() if pa.types.is_list(array.type) else array))
        matches = (pc.all(pc.match_substring_regex(names, form), min_count=0).as_py() for form in (INTEGER, NUMBER))
        seen |= LabelsSeen(next(matches), next(matches), frozenset(names.to_pylist()))
    return seen


@dataclass(frozen=True)
class LabelEncoder:
    """How labels become numbers: parsed as `dtype`, or numbered by their place in `classes`."""

    dtype: str
    classes: tuple[str, ...] | None = None  # a class's number is its place here
    is_given: bool = False  # by `--classes`
    unlabelled: str | None = None  # a value that probably stands for no label

    @property
    def warnings(self) -> list[str]:
        """Signs that dirty values have become classes of their own."""
        names = () if self.is_given else self.classes or ()
        return [*_renumbering_warnings(names), *_lookalike_warnings(names), *_no_label_warnings(self.unlabelled)]

    def encode(self, array: pa.StringArray) -> pa.Array:
        """The number of each label."""
        names = pc.utf8_trim_whitespace(array)
        if self.classes is None:
            return pc.ascii_ltrim(names, "+").cast(self.dtype)
        numbers = pc.index_in(names, pa.array(self.classes, pa.string()))
        if numbers.null_count:
            name = names.filter(numbers.is_null())[0].as_py()
            raise InputError(
                f"The label {name!r:.60} was not there when the input was read to find the classes.",
                "Make your function or collection give the same labels each time.",
            )
        return numbers.cast(self.dtype)

    def encode_lists(self, lists: pa.ListArray) -> pa.ListArray:
        """The number of each word's label."""
        numbers = self.encode(lists.flatten())
        if self.dtype != "int64" or pc.any(pc.greater_equal(pc.abs(numbers), 2**31)).as_py():
            raise InputError("--word-labels holds numbers that are no class numbers.", "Use small integers, or names.")
        return pa.ListArray.from_arrays(pc.subtract(lists.offsets, lists.offsets[0]), numbers.cast(pa.int32()))


def find_label_faults(settings: Settings, labels: pa.Array, inputs: Mapping[str, pa.Array]) -> dict[int, RecordFault]:
    """The records whose label is empty or not among `--classes`, or that lack exactly one label for each word."""
    column, classes, faults = settings.label_column, settings.read.classes, {}
    rows = np.arange(len(labels))
    if pa.types.is_list(labels.type):
        [words] = inputs.values()
        word_counts, counts = (pc.list_value_length(array).to_numpy() for array in (words, labels))
        for row in np.flatnonzero(word_counts != counts).tolist():
            cause = f"{column!r} has {plural(counts[row], 'label')} for {plural(word_counts[row], 'word')}"
            faults[row] = RecordFault(cause, "Give each word one")
        rows, labels = np.repeat(rows, counts), labels.flatten()
    names = pc.utf8_trim_whitespace(labels)
    for row in rows[np.flatnonzero(pc.equal(names, ""))].tolist():
        faults.setdefault(row, RecordFault(f"the label {column!r} is empty", "Give the record one"))
    for place in np.flatnonzero(pc.invert(pc.is_in(names, pa.array(classes)))).tolist() if classes else ():
        cause = f"the label {names[place].as_py()!r:.60} is not among --classes {quote_names(classes, 10)}"
        faults.setdefault(
            int(rows[place]), RecordFault(cause, "Add it there, drop --classes if the labels are numbers already")
        )
    return faults


def build_label_encoder(settings: Settings, seen: LabelsSeen) -> LabelEncoder:
    """Keep the labels as numbers if all are, and else make them classes.

    Raises InputError for too many classes, and for labels that may be classes or may be scores.
    """
    column = f"{'--label' if settings.read.label else '--word-labels'} {settings.label_column!r}"
    if settings.read.classes:
        return LabelEncoder("int64", settings.read.classes, is_given=True)
    if seen.numbers:
        return LabelEncoder("int64" if seen.integers else "float32", unlabelled=_find_no_label_value(seen.names))
    others = sorted(name for name in seen.names if not _is_number(name))
    if others and all(re.fullmatch(COMMA_NUMBER, name) for name in others):
        raise InputError(
            f"{column} holds numbers with a decimal comma or thousands commas: {quote_names(others, 3)}.",
            "Write them as 3.5 or 1234, in the file or with a --map function. If they are classes, add a letter.",
        )
    written = sorted(name for name in seen.names if _is_number(name) or re.fullmatch(WRITTEN_NUMBER, name))
    if 2 * len(written) > len(seen.names) and (scores := [name for name in written if re.search(SCORE_MARK, name)]):
        raise InputError(
            f"{column} holds scores such as {scores[0]!r}, but not only plain numbers: {quote_names(others, 3)}.",
            "Mend or drop those, in the file or with a --map function. If all are classes, list them in --classes.",
        )
    if len(seen.names) > MOST_CLASSES:
        raise InputError(
            f"{column} has over {MOST_CLASSES:,} values, and not all are numbers: {quote_names(seen.names, 3)}.",
            "Name a column of classes or scores, or copy this one with --keep.",
        )
    return LabelEncoder("int64", tuple(sorted(seen.names)), unlabelled=_find_no_label_value(seen.names))


def _is_number(name: str) -> bool:
    return bool(re.match(NUMBER, name, re.ASCII))


def _find_no_label_value(names: Iterable[str]) -> str | None:
    """The only negative value among whole numbers or names, as GLUE's -1 is. A loss leaves out -100 by itself."""
    numbers = {float(name) for name in names if _is_number(name)} - {IGNORED_LABEL}
    negative = [number for number in numbers if number < 0]
    return f"{negative[0]:.0f}" if len(negative) == 1 and all(map(float.is_integer, numbers)) else None


def _no_label_warnings(value: str | None) -> list[str]:
    if value is None:
        return []
    return [
        f"The label {value} often means unlabelled, and is written as a label here. If it does, drop those records "
        "with --where, or label such words -100. If it is a class, list all the classes in --classes."
    ]


def _renumbering_warnings(names: Sequence[str]) -> list[str]:
    odd = [name for name in names if not _is_number(name)]
    words = [name for name in odd if not re.fullmatch(WRITTEN_NUMBER, name)]
    if 0 < 2 * len(words) < len(names):
        return [f"The labels are numbers but for {quote_names(words, 5)}, so all were taken for names and renumbered."]
    if odd and not words:
        return [
            f"Labels such as {quote_names(odd, 3)} are not plain numbers, so all were taken for names and renumbered."
        ]
    return []


def _lookalike_warnings(names: Sequence[str]) -> list[str]:
    notes = []
    if twins := _find_lookalikes(names, str.casefold):
        notes.append(f"These labels differ only in case, and are different classes: {quote_names(twins, 6)}.")
    if twins := _find_lookalikes(names, partial(unicodedata.normalize, "NFKC")):
        spelt = ", ".join(f"{name!a:.80}" for name in twins[:6])  # they look the same unless they are escaped
        notes.append(
            f"These labels differ only in their Unicode form, such as a composed or a decomposed accent, and are "
            f"different classes: {spelt}. To merge them, normalize them in the file or with a --map function."
        )
    return notes


def _find_lookalikes(names: Sequence[str], fold: Callable[[str], str]) -> list[str]:
    counts = Counter(map(fold, names))
    return [name for name in names if counts[fold(name)] > 1]
