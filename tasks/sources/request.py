"""Which columns a source has to read from each record."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, TypeAlias

import pyarrow as pa

from tokenmill.tasks.common.errors import InputError, did_you_mean, quote_names
from tokenmill.tasks.config.groups import ReadSettings
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.sources.objects import INDEX
from tokenmill.tasks.sources.partition import Cells

SOURCE = "_source"  # a column that every input has: each record's file and position
SPARSE_FLAGS = ("--keep", "--where")  # a JSON record may lack their columns

Clue: TypeAlias = pa.DataType | Cells | None  # what a source knows of a column beside its name


class SideColumnFilter(Protocol):
    """Chooses the columns to read beside those that the settings name."""

    @property
    def used(self) -> list[str]:
        """The names under which such a column becomes a part of the record."""

    def ignores(self, name: str) -> bool:
        """Whether a column is of no interest, whatever it holds."""

    def wants(self, name: str, clue: Clue = None) -> bool:
        """Whether to read a column."""


@dataclass(frozen=True)
class ReadRequest:
    """What the later stages ask of a source."""

    settings: ReadSettings
    text_columns: tuple[str, ...]  # those that the renderer reads
    flags: Mapping[str, str]  # for each column that a setting names, that setting's flag
    skip_empty: bool
    reads_all: bool = False  # a user's function may need any column, and may make those that the settings name
    side: SideColumnFilter | None = None  # for conversations, on which other columns may bear
    has_splits: bool = False  # `--splits` keeps the files of train, validation and test apart
    is_transformed: bool = False  # by `--where`, `--map` or cleaning, or into Python values by `read`
    extract_to: Folder | None = None  # lets `split` copy the pieces of a file that it could not split otherwise
    splits_roughly: bool = False  # lets `split` give uneven pieces, where that spares it a pass over the file

    @cached_property
    def columns(self) -> list[str]:
        """The columns that the settings name. A dotted name may stand for a nested field."""
        return list(self.flags)

    @property
    def bare_column(self) -> str:
        """The name of the one column of a series, or of an iterable of texts."""
        return "text" if self.reads_all else self.text_columns[0]

    @property
    def reads_objects(self) -> bool:
        """Whether objects are passed on whole, as they are to a chat template, so that a null field in one matters."""
        return self.side is not None

    @property
    def takes_arrow(self) -> bool:
        """Whether a text format may give Arrow arrays. A transform would cut those into other batches than lists."""
        return not (self.is_transformed or self.reads_all or self.side)

    def without(self, names: Collection[str]) -> "ReadRequest":
        """The same request, less these columns."""
        text_columns = tuple(name for name in self.text_columns if name not in names)
        flags = {name: flag for name, flag in self.flags.items() if name not in names}
        return replace(self, text_columns=text_columns, flags=flags)

    def wanted(self, present: Iterable[str] | Mapping[str, Clue]) -> list[str]:
        """The columns to read from an input that has the `present` ones."""
        if self.reads_all:
            return list(present)
        clues = present if isinstance(present, Mapping) else dict.fromkeys(present)
        side = (name for name, clue in clues.items() if self.side and self.side.wants(name, clue))
        return list(dict.fromkeys([*self.columns, *side]))

    def reads(self, column: str, clue: Clue = None) -> bool:
        """Whether a column, or a field nested in it, is wanted."""
        is_named = any(f"{name}.".startswith(f"{column}.") for name in self.columns)
        return self.reads_all or is_named or bool(self.side and self.side.wants(column, clue))

    def inspects(self, column: str) -> bool:
        """Whether a column is wanted, or its cells may show that it is. This is for sources that have them anyway."""
        return self.reads(column) or bool(self.side and not self.side.ignores(column))

    def require_columns(self, place: str, present: Collection[str], hint: str = "", *, is_sparse: bool = False) -> None:
        """Refuse an input that lacks a column which it has to provide.

        Columns that come with their types may be lists, whose items only the records can show.
        """
        if self.reads_all:
            return
        for name, flag in self.flags.items():
            is_there = name in present or (isinstance(present, Mapping) and INDEX.split(name)[0] in present)
            if not is_there and not (is_sparse and flag in SPARSE_FLAGS):
                raise missing_column_error(place, name, flag, present, hint)


def missing_column_error(place: str, name: str, flag: str, present: Collection[str], hint: str = "") -> InputError:
    """The error for a column that `flag` names and `place` lacks."""
    remedy = did_you_mean(name, present) or f" Name one of them with {flag}."
    if flag == "--keep" and "," in name:
        remedy = " Repeat --keep for each column."
    elif flag == "--keep" and name == "language":
        remedy += " To identify each record's language, pass --language any."
    elif flag == "--text" and "input_ids" in present:
        remedy += " To use the ids that it has, pass --ids input_ids."
    elif flag == "--text" and (chats := [column for column in ("messages", "conversations") if column in present]):
        remedy += f" For conversations, pass --chat {chats[0]}."
    return InputError(f"{place} has no column {name!r}. Its columns are: {quote_names(present)}.", f"{remedy}{hint}")
