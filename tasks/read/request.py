"""What to take from each record: the texts, the kept columns and the label."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from string import Formatter

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.errors import InputError, did_you_mean, listing
from tokenmill.tasks.settings import ReadSettings

SOURCE = "_source"  # a column that every input has: each record's file and position


@dataclass(frozen=True)
class Text:
    """A column, or a template of columns."""

    name: str
    parts: tuple[tuple[str, str | None], ...]  # a literal, then the column that follows it

    @property
    def columns(self) -> list[str]:
        return [column for _, column in self.parts if column is not None]

    def render(self, columns: dict[str, pa.StringArray]) -> pa.StringArray:
        parts = [part for literal, column in self.parts for part in (literal or None, columns.get(column or ""))]
        parts = [part for part in parts if part is not None]
        return parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, "")


def parse_text(flag: str, word: str) -> Text:
    named = re.fullmatch(r"(\w+)=(.+)", word, re.DOTALL)
    name, spec = named.groups() if named else ("", word)
    if not spec:
        raise InputError(f"{flag} is empty. Name a column, or give a template such as '{{title}} {{text}}'.")
    if "{" not in spec:
        return Text(name or spec, (("", spec),))
    try:
        fields = list(Formatter().parse(spec))
    except ValueError as error:
        raise InputError(f"{flag} {word!r}: {error}. Write a literal brace as {{{{ or }}}}.") from None
    if any(column == "" or style or conversion for _, column, style, conversion in fields):
        raise InputError(f"{flag} {word!r}: each pair of braces must hold a column's name and nothing else.")
    text = Text(name, tuple((literal, column) for literal, column, _, _ in fields))
    if not text.columns:
        raise InputError(f"{flag} {word!r} names no column. Put one in braces, as in '{{title}} {{text}}'.")
    return text


@dataclass(frozen=True)
class Request:
    settings: ReadSettings
    texts: tuple[Text, ...]
    pair: Text | None
    skip_empty: bool
    kept: tuple[tuple[str, pa.DataType], ...] = ()  # typed once the input has been surveyed

    @cached_property
    def sequences(self) -> tuple[Text, ...]:
        return (*self.texts, self.pair) if self.pair else self.texts

    @cached_property
    def text_columns(self) -> list[str]:
        return list(dict.fromkeys(column for text in self.sequences for column in text.columns))

    @cached_property
    def columns(self) -> list[str]:
        """Every column to read."""
        names = [*self.text_columns, *self.settings.keep, self.settings.label]
        return [name for name in dict.fromkeys(names) if name is not None and name != SOURCE]

    @cached_property
    def only_kept(self) -> list[str]:
        return [name for name in self.columns if name not in (*self.text_columns, self.settings.label)]

    def reads(self, column: str) -> bool:
        """Whether a column, or a field nested in it, is wanted."""
        return any(f"{name}.".startswith(f"{column}.") for name in self.columns)

    def require_columns(self, place: str, there: Collection[str], hint: str = "", *, is_sparse: bool = False) -> None:
        """Sparse records may lack a column that is only kept."""
        for name in self.columns:
            if name not in there and not (is_sparse and name in self.only_kept):
                flag = "--text" if name in self.text_columns else "--label" if name == self.settings.label else "--keep"
                remedy = did_you_mean(name, there) or f" Name one of them with {flag}."
                raise InputError(f"{place} has no column {name!r}. Its columns are: {listing(there)}.{remedy}{hint}")


def request_of(settings: ReadSettings, *, in_memory: bool) -> Request:
    texts = tuple(parse_text("--text", word) for word in settings.text or ("text",))
    names = [text.name for text in texts]
    if len(texts) > 1:
        if not all(names) or len(set(names)) < len(names):
            raise InputError("Several texts need a name each, for their columns. Write --text NAME=COLUMN_OR_TEMPLATE.")
        if settings.text_pair is not None:
            raise InputError("--text-pair goes with one --text. Drop it, or drop the other texts.")
    if settings.table and settings.query:
        raise InputError("--table and --query both say what to read. Give one of them.")
    pair = None if settings.text_pair is None else parse_text("--text-pair", settings.text_pair)
    # Rows of data in memory, or of several texts, usually have to stay in line with labels kept elsewhere.
    on_empty = settings.on_empty or ("keep" if in_memory or len(texts) > 1 else "skip")
    request = Request(settings, texts, pair, skip_empty=on_empty == "skip")
    if SOURCE in (*request.text_columns, settings.label):
        raise InputError(f"{SOURCE} stands for each record's file and position, and goes only with --keep.")
    return request
