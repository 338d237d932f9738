"""`--language`, `--filter`, `--decontaminate` and `--redact`: judge each record's text, and rewrite what stays."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import orjson
import pyarrow as pa

from tokenmill.tasks.chat.conversation import BadChat
from tokenmill.tasks.chat.serialized import parse_serialized
from tokenmill.tasks.cleaning.eval_sets import EvalSets, load_index
from tokenmill.tasks.cleaning.language import identify_language, is_latin_script
from tokenmill.tasks.cleaning.redact import redact
from tokenmill.tasks.common.errors import drop_as
from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.common.units import format_bytes
from tokenmill.tasks.config.cleaning import ANY_LANGUAGE
from tokenmill.tasks.config.groups import CleanSettings
from tokenmill.tasks.sources.cells import Faults, as_text, join_strings, numpy_to_python, python_cells
from tokenmill.tasks.sources.objects import find_column_ignoring_case
from tokenmill.tasks.sources.partition import BLANK, Cells, RawBatch
from tokenmill.tasks.sources.request import missing_column_error

LANGUAGE = "language"  # the column that `--language` makes, and the reason for what it drops
CONTAMINATED = "contaminated"
TEXT_COST = 16  # a text as it was read, as a string of up to 4 bytes a character, and the same once it is rewritten


@dataclass(frozen=True)
class RecordText:
    """Where a record's text lies: in one column, in a template of columns, or spread over the messages of a chat."""

    columns: tuple[str, ...]
    fill: Callable[[Mapping[str, pa.StringArray]], pa.StringArray] | None = None  # if the record is one plain text
    target: str | None = None  # the column from which later stages take that text, if it can be replaced
    may_be_serialized: bool = False  # a cell may be messages as JSON, or as Python's `repr`

    def read(self, batch: RawBatch, faults: Faults) -> list[str]:
        """Each record's text. One that cannot be read is entered in `faults`, and gives as much as there is."""
        found = {name: find_column_ignoring_case(batch.columns, name) for name in self.columns}
        columns = {name: [None] * batch.size if cells is None else cells for name, cells in found.items()}
        texts = [""] * batch.size
        if self.fill:
            texts = self.fill({name: as_text(name, cells, faults) for name, cells in columns.items()}).to_pylist()
        values = [python_cells(cells) for cells in columns.values()] if faults or not self.fill else []
        for row in faults if self.fill else range(batch.size):
            texts[row] = "\n".join(filter(None, (join_strings(self.parse(cells[row])) for cells in values)))
        return texts

    def parse(self, cell: Any) -> Any:
        """Parse a cell that holds messages as JSON or as a `repr`. Any other is returned as a Python value."""
        if self.may_be_serialized and isinstance(cell, str | bytes):
            with suppress(BadChat, UnicodeError):
                text = cell if isinstance(cell, str) else cell.decode()
                if text.lstrip().startswith("[") and "{" in text:
                    return parse_serialized(text, "")
        return numpy_to_python(cell)

    def redact_cells(
        self, kinds: Sequence[str], counts: Counter[str], passed_over: Container[int], cells: Cells
    ) -> Cells:
        """Redact every text in a column, at any depth, but in the rows that are `passed_over`."""

        def redact_value(value: Any) -> Any:
            if isinstance(value, bytes):
                return redact_value(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            if isinstance(value, dict):
                return {name: redact_value(item) for name, item in value.items()}
            if isinstance(value, list | tuple):
                return list(map(redact_value, value))
            return redact(value, kinds, counts) if isinstance(value, str) else value

        def redact_cell(cell: Any) -> Any:
            if (redacted := redact_value(value := self.parse(cell))) == value:
                return cell
            was_serialized = isinstance(cell, str | bytes) and not isinstance(value, str | bytes)
            return orjson.dumps(redacted).decode() if was_serialized else redacted

        redacted = [cell if row in passed_over else redact_cell(cell) for row, cell in enumerate(python_cells(cells))]
        return redacted if isinstance(cells, list) else pa.array(redacted, cells.type)


@dataclass(frozen=True)
class CleanText:
    """The transform that cleans. A record that it drops keeps its text as it was."""

    settings: CleanSettings
    text: RecordText
    eval_sets: EvalSets | None
    redacted_columns: tuple[str, ...]  # beside the text's own
    skips_empty: bool

    def apply(self, batch: RawBatch, memory: TaskMemory, counts: Counter[str]) -> RawBatch:
        """Take a batch through the steps, in their order."""
        for name in (name for name in self.text.columns if find_column_ignoring_case(batch.columns, name) is None):
            place = f"The result of {batch.made_by}" if batch.made_by else "The input"
            raise missing_column_error(place, name, "--text", batch.columns)
        faults: Faults = {}
        texts = self.text.read(batch, faults)
        longest = max(map(len, texts))
        memory.require(longest * TEXT_COST, f"cleaning a record of {format_bytes(longest)}", longest)
        faults = {row: BLANK for row, text in enumerate(texts) if self.skips_empty and not text} | faults
        survivors = {row: text for row, text in enumerate(texts) if row not in faults}

        def drop(reasons: Mapping[int, str]) -> None:
            for row, reason in reasons.items():
                faults[row] = drop_as(reason)
                del survivors[row]

        languages = {row: identify_language(text) for row, text in survivors.items() if self.settings.language}
        if ANY_LANGUAGE not in self.settings.language:
            drop({row: LANGUAGE for row, found in languages.items() if found not in self.settings.language})
        if self.settings.filter:
            drop(self._filter(survivors, languages, memory, counts))
        if self.eval_sets:
            rows, index = list(survivors), load_index(self.eval_sets)
            whole = [texts[row] for row in rows]  # C4 may have removed a question's choices, and left the question
            drop({rows[number]: CONTAMINATED for number in index.find_contaminated(whole, memory)})

        columns = dict(batch.columns)
        if self.settings.language:
            columns[LANGUAGE] = [languages.get(row) for row in range(batch.size)]
        for name in self.redacted_columns:
            _replace_column(columns, name, partial(self.text.redact_cells, self.settings.redact, counts, faults))
        if self.text.target:
            cleaned = [
                redact(survivors[row], self.settings.redact, counts) if row in survivors else text
                for row, text in enumerate(texts)
            ]
            columns.setdefault(_find_key(columns, self.text.target), cleaned)
            _replace_column(columns, self.text.target, lambda cells: cells if cleaned == texts else cleaned)
        return replace(batch, columns=columns, faults=faults)

    def _filter(
        self, texts: dict[int, str], languages: Mapping[int, str], memory: TaskMemory, counts: Counter[str]
    ) -> dict[int, str]:
        """The broken rule of each text that breaks one. The others lose the lines that C4 removes."""
        from tokenmill.tasks.cleaning.filters import Document, compile_kernels, find_broken_rule  # it loads Numba

        compile_kernels()  # on a machine other than the driver's
        reasons, thresholds = {}, self.settings.thresholds
        for row, text in texts.items():
            is_english = languages.get(row, "en") == "en" and is_latin_script(text)
            counts["not_english"] += not is_english
            counts["taken_as_english"] += is_english and row not in languages
            document = Document(text, is_english, thresholds, memory)
            if reason := find_broken_rule(document, self.settings.filter):
                reasons[row] = reason
            elif text and not document.text:  # C4 has removed every line
                reasons[row] = "c4.too_few_sentences"
            texts[row] = document.text
        return reasons


def _find_key(columns: Mapping[str, Cells], name: str) -> str:
    """The key under which a column lies, which may be in another case. A nested field gets a key of its own."""
    cells = find_column_ignoring_case(columns, name)
    return name if name in columns else next((key for key in columns if columns[key] is cells), name)


def _replace_column(columns: dict[str, Cells], name: str, change: Callable[[Cells], Cells]) -> None:
    if (cells := find_column_ignoring_case(columns, name)) is not None:
        columns[_find_key(columns, name)] = change(cells)
