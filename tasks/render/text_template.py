"""A column, or a template of columns such as `{title} {text}`, as `--text`, `--prompt` and their kin take it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from string import Formatter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.tasks.common.errors import InputError


@dataclass(frozen=True)
class TextTemplate:
    """A column, or a template of columns."""

    name: str
    parts: tuple[tuple[str, str | None], ...]  # a literal, then the column that follows it

    @property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return [column for _, column in self.parts if column is not None]

    def fill(self, columns: Mapping[str, pa.StringArray]) -> pa.StringArray:
        """The text of each record."""
        parts: list[str | pa.StringArray] = []
        for literal, column in self.parts:
            if literal:
                parts.append(literal)
            if column is not None:
                parts.append(columns[column])
        return parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, "")

    def fill_or_empty(self, columns: Mapping[str, pa.StringArray]) -> pa.StringArray:
        """Fill in the template, but give no text for a record whose columns are all empty."""
        texts = self.fill(columns)
        sizes = np.sum([pc.binary_length(columns[name]) for name in self.columns], axis=0)
        return texts if sizes.all() else pc.if_else(sizes > 0, texts, "")


def parse_text_template(flag: str, word: str) -> TextTemplate:
    """Parse `[NAME=]COLUMN_OR_TEMPLATE`. `flag` is named in errors."""
    named = re.fullmatch(r"(\w+)=(.+)", word, re.DOTALL)
    name, body = named.groups() if named else ("", word)
    if not body:
        raise InputError(f"{flag} is empty.", "Name a column, or give a template such as '{title} {text}'.")
    if "{" not in body:
        return TextTemplate(name or body, (("", body),))
    try:
        fields = list(Formatter().parse(body))
    except ValueError as error:
        raise InputError(f"{error}.", "Write a literal brace as {{ or }}.", place=f"{flag} {word!r}") from None
    if any(column == "" or style or conversion for _, column, style, conversion in fields):
        raise InputError("each pair of braces must hold a column's name and nothing else.", place=f"{flag} {word!r}")
    template = TextTemplate(name, tuple((literal, column) for literal, column, _, _ in fields))
    if not template.columns:
        raise InputError(f"{flag} {word!r} names no column.", "Put one in braces, as in '{title} {text}'.")
    return template
