"""The test sets of `--decontaminate`. The driver checks and counts their items, and each worker builds the index."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from tokenmill.tasks.chat.conversation import USER
from tokenmill.tasks.chat.messages import ROLES, is_message
from tokenmill.tasks.cleaning.decontaminate import NGRAM_WORDS, NgramIndex, count_test_items
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError, RecordFault
from tokenmill.tasks.common.memory import UNLIMITED
from tokenmill.tasks.config.formats import ROLE_FIELDS
from tokenmill.tasks.config.groups import ReadSettings
from tokenmill.tasks.config.values import split_path_and_column
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.any_format import load_format
from tokenmill.tasks.sources.cells import NOT_UNICODE, join_strings, python_cells
from tokenmill.tasks.sources.find import find_files
from tokenmill.tasks.sources.fingerprints import checking_unchanged
from tokenmill.tasks.sources.partition import Partition, Piece
from tokenmill.tasks.sources.plan import check_files
from tokenmill.tasks.sources.request import ReadRequest

LONGEST_ITEM_CHARS = 500_000
ITEM_TOO_LONG = RecordFault(f"the item has over {LONGEST_ITEM_CHARS:,} characters", "Split it into several")
RESAVE = "Save the test set as JSON Lines, with an item on each line."
HOLDS_RECORDS = RecordFault("the item is a list of records, which may each be an item", RESAVE.rstrip("."))
MOST_NGRAMS = 2**30  # the index numbers the words in 32 bits


class EvalSet(NamedTuple):
    """A test set: its files, and the column that has its items."""

    name: str
    files: tuple[File, ...]
    column: str


@dataclass(frozen=True)
class EvalSets:
    """The test sets of a run, once they have been checked. It is small, and is sent with each task."""

    sets: tuple[EvalSet, ...]
    digest: str  # of the items
    counts: Mapping[str, int] = field(compare=False)  # see `count_test_items`
    notes: tuple[str, ...]  # warnings for the user

    @property
    def files(self) -> list[File]:
        """The files of all the sets."""
        return [file for eval_set in self.sets for file in eval_set.files]


def open_eval_sets(words: Sequence[str], options: Mapping[str, Any]) -> EvalSets:
    """Find and read the test sets that some values of `--decontaminate` name. Raises InputError for a bad one."""
    sets, notes = [], []
    for path, column in map(split_path_and_column, words):
        try:
            found = find_files([path], request := _build_request(column), options, None)
            notes += found.notes + check_files(found.files, request)[1]
        except InputError as error:
            cause, remedy, place = error.args
            needs_flag = re.search(r"--(?!decontaminate)", remedy)  # those say how to read the input alone
            raise InputError(cause, RESAVE if needs_flag else remedy, place).within("--decontaminate") from None
        sets.append(EvalSet(found.files[0].found_in, tuple(found.files), column))
    digests, totals = [], dict[str, int]()
    for eval_set in sets:
        digest, counts = _measure(eval_set)
        digests.append(digest)
        totals = {name: totals.get(name, 0) + count for name, count in counts.items()}
    if totals["ngrams"] > MOST_NGRAMS:
        raise InputError(f"The test sets have over {MOST_NGRAMS:,} n-grams.", "Name fewer with --decontaminate.")
    return EvalSets(tuple(sets), stable_hash(digests), totals, tuple(notes))


@lru_cache(1)
def load_index(eval_sets: EvalSets) -> NgramIndex:
    """Build the index of the items, or return the one that this process has."""
    batches = (items for eval_set in eval_sets.sets for items in _read_items(eval_set))
    return NgramIndex(batches, eval_sets.counts["ngrams"])


def _build_request(column: str) -> ReadRequest:
    flags = {column: "--decontaminate PATH:COLUMN"}
    return ReadRequest(ReadSettings(), (column,), flags, skip_empty=True, has_splits=True, is_transformed=True)


def _measure(eval_set: EvalSet) -> tuple[str, Mapping[str, int]]:
    digests = []

    def hashed(items: list[str]) -> list[str]:
        digests.append(stable_hash(items))
        return items

    counts = count_test_items(map(hashed, _read_items(eval_set)))
    if not counts["ngrams"]:
        raise InputError(
            f"no item in the column {eval_set.column!r} has {NGRAM_WORDS} words, so no record could be found.",
            "Name another column, as in PATH:COLUMN.",
            place=f"--decontaminate {eval_set.name}",
        )
    return stable_hash(digests), counts


def _read_items(eval_set: EvalSet) -> Iterator[list[str]]:
    """The items, a batch at a time. A bad one stops the run, since its copies would stay in the data."""
    request = _build_request(eval_set.column)
    for file in eval_set.files:
        piece, format = Piece(file, file.size), load_format(file.format)
        with checking_unchanged(Partition(0, (piece,))):
            for batch in format.read(piece, request, UNLIMITED):
                faults = {row: fault for row, fault in batch.faults.items() if not fault.is_drop}
                cells = python_cells(batch.columns[eval_set.column])
                items = [join_strings(_find_user_turns(cell) or cell) for cell in cells]
                for row, (cell, item) in enumerate(zip(cells, items, strict=True)):
                    if isinstance(cell, bytes) and cell != item.encode():
                        faults[row] = NOT_UNICODE._replace(remedy="Save the file as UTF-8").about("the item")
                    elif len(item) > LONGEST_ITEM_CHARS:
                        faults[row] = ITEM_TOO_LONG
                    elif isinstance(cell, list) and cell and isinstance(cell[0], dict) and not is_message(cell[0]):
                        faults[row] = HOLDS_RECORDS
                for row in sorted(faults):
                    [place] = format.locate(piece, request, [int(batch.positions[row])])
                    raise faults[row].as_error(f"The test set {file.path}, {place}")
                yield [item for row, item in enumerate(items) if row not in batch.faults]


def _find_user_turns(cell: Any) -> list[Any]:
    """The user's messages, if a cell is a conversation. Beside a long answer, they would be under half of the item."""
    messages = [one for one in cell if isinstance(one, dict)] if isinstance(cell, list) else []
    return [one for one in messages if any(ROLES.get(str(one.get(name)).lower()) == USER for name in ROLE_FIELDS)]
