"""The columns beside a conversation. Each is used, is plain metadata, is named by `--ignore`, or stops the run.

Those that are used go on to the encode stage as two arrays, which `read_chat_context` reads.
"""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from shlex import quote
from typing import Any, ClassVar, Self

import orjson
import pyarrow as pa

from tokenmill.tasks.chat.conversation import SYSTEM, USER, BadChat, Json
from tokenmill.tasks.chat.messages import (
    CALL_PARTS,
    EARLIER_MESSAGES_KEY,
    HISTORY,
    INLINE_REASONING,
    KNOWN_FIELDS,
    OPTIONS,
    RESULT_PARTS,
    ROLES,
    TOOLS,
    read_template_variables,
)
from tokenmill.tasks.chat.unknown_fields import (
    EMPTY,
    FieldKind,
    classify_column,
    classify_field_name,
    extract_texts,
    is_default_loss_flag,
    parse_if_nested,
    read_flag_as_number,
)
from tokenmill.tasks.common.errors import RecordFault
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.render.nested import as_json
from tokenmill.tasks.render.text_template import TextTemplate, parse_text_template
from tokenmill.tasks.sources.cells import Faults, as_text, canonical_arrow_type, numpy_to_python, python_cells
from tokenmill.tasks.sources.in_memory import records_to_columns
from tokenmill.tasks.sources.objects import find_column
from tokenmill.tasks.sources.partition import Cells, Columns

THINKING_OPTION, EFFORT_OPTION = "enable_thinking", "reasoning_effort"
OTHER_TOOLS = ("functions", "available_tools")  # these may also be metadata, such as a list of names
COLUMN_USES = {
    SYSTEM: "the system prompt",
    HISTORY: "the earlier turns",
    **dict.fromkeys((TOOLS, *OTHER_TOOLS), "the tools"),
    **dict.fromkeys((OPTIONS, THINKING_OPTION, EFFORT_OPTION), "passed on to the chat template"),
}
TURN_FIELDS = frozenset(("role", "from", "human", "user", "function", "parameters", "input_schema"))
QUOTED_CHARS = 20  # a shorter text may occur within another by chance


@dataclass(frozen=True)
class SideColumns:
    """Chooses and converts the columns that no flag names."""

    ARRAYS: ClassVar = ("side:tools", "side:variables")

    prompt_columns: tuple[str, ...]  # under `--chat`, its column
    answer_columns: tuple[str, ...]
    system: TextTemplate | None
    ignored: frozenset[str]
    kept: frozenset[str]

    @classmethod
    def parse(cls, settings: Settings, prompt_columns: Sequence[str], answer_columns: Sequence[str]) -> Self:
        """Read the settings for a renderer that takes its prompt and its answers from these columns."""
        tuning = settings.tuning
        system = None if tuning.system is None else parse_text_template("--system", tuning.system)
        ignored, kept = frozenset(map(_normalize_name, tuning.ignore)), frozenset(settings.read.keep)
        return cls(tuple(prompt_columns), tuple(answer_columns), system, ignored, kept)

    @cached_property
    def flag_columns(self) -> tuple[str, ...]:
        """The columns that the renderer's flags name."""
        return tuple(dict.fromkeys([*self.prompt_columns, *self.answer_columns, *self.inputs]))

    @property
    def inputs(self) -> dict[str, Any]:
        """The columns of `--system`, with their converter."""
        return dict.fromkeys(self.system.columns if self.system else (), as_text)

    @property
    def used(self) -> list[str]:
        """The names under which a column is used."""
        return [name for name in COLUMN_USES if name not in self.ignored and not (name == SYSTEM and self.system)]

    def describe(self, name: str) -> str | None:
        """What becomes of a column, unless it is metadata."""
        if self.ignores(name):
            return "left out by --ignore"
        return COLUMN_USES[use] if (use := _normalize_name(name.rpartition(".")[2])) in self.used else None

    def ignores(self, name: str) -> bool:
        """Whether `--ignore` names a column, or the field that it is."""
        return not self.ignored.isdisjoint((_normalize_name(name), _normalize_name(name.rpartition(".")[2])))

    def wants(self, name: str, clue: pa.DataType | Cells | None = None) -> bool:
        """Whether a column may bear on training, by its name and by its type or its cells."""
        if any(column.startswith(f"{name}.") for column in self.flag_columns):  # the other fields in it may
            return True
        if name in self.flag_columns or self.ignores(name):
            return False
        own = name.rpartition(".")[2]
        if _normalize_name(own) in COLUMN_USES or classify_field_name(own) or self._find_misspelt(name):
            return True
        if isinstance(clue, pa.Array | pa.ChunkedArray) and canonical_arrow_type(clue.type) != pa.string():
            clue = clue.type
        if isinstance(clue, pa.DataType | None):
            return clue is not None and _may_hold_turns(clue)
        return any(
            classify_column(own, _read_cell_value(cell))
            for cell in python_cells(clue)
            if not isinstance(cell, int | float)
        )

    def select(self, columns: Columns) -> dict[str, Cells]:
        """The wanted ones of a batch's columns, and of the fields beside a nested one that a flag names."""
        found = dict(columns)
        for parent in sorted({column[:at] for column in self.flag_columns for at, c in enumerate(column) if c == "."}):
            if (cells := find_column(columns, parent)) is not None:
                objects = [cell if isinstance(cell, dict) else {} for cell in python_cells(cells)]
                found |= {f"{parent}.{name}": own for name, own in records_to_columns(objects).items()}
                found.pop(parent, None)
        return {name: cells for name, cells in found.items() if self.wants(name, cells)}

    def convert(
        self, side: Columns, inputs: Mapping[str, pa.StringArray], faults: Faults, *, is_mapped: bool
    ) -> list[pa.StringArray]:
        """Convert the side columns to the two ARRAYS. One that would be lost makes its record a bad one.

        After a user's function, a column whose text the conversation has already is taken to have been used.
        """
        size = len(inputs[self.flag_columns[0]])
        uses = {
            _normalize_name(name.rpartition(".")[2]): name
            for name in sorted(side, key=lambda name: name in COLUMN_USES)
        }
        uses = {use: name for use, name in uses.items() if use in self.used}
        tools, options = (
            as_json(uses[use], side[uses[use]], faults) if use in uses else pa.repeat("", size)
            for use in (TOOLS, OPTIONS)
        )
        others = {name: python_cells(side[name]) for name in side if name not in (uses.get(TOOLS), uses.get(OPTIONS))}
        if not others and not self.system:
            return [tools, options]
        if SYSTEM in uses:
            texts = list(map(_join_text_parts, others.pop(uses[SYSTEM])))
            systems = as_text(uses[SYSTEM], texts, faults).to_pylist()
        else:
            systems = self.system.fill_or_empty(inputs).to_pylist() if self.system else [""] * size

        arrays: tuple[list[str], list[str]] = tools.to_pylist(), options.to_pylist()
        named = {name: array.to_pylist() for name, array in inputs.items()}
        for row in range(size):
            values = {name: value for name in others if (value := _read_cell_value(others[name][row])) not in EMPTY}
            if not values and not systems[row]:
                continue
            prompt, answers = ([named[name][row] for name in own] for own in (self.prompt_columns, self.answer_columns))
            used = _RecordContent(prompt, answers, systems[row], arrays[0][row], is_mapped)
            try:
                arrays[0][row], arrays[1][row] = _extract_context(used, values, uses, arrays[1][row])
                for name, value in values.items():
                    if (meant := self._find_misspelt(name)) and not named[meant][row]:
                        raise BadChat(f"the record has no {meant!r}, but has {name!r}", "Rename the field")
                    self._check_is_metadata(used, name, value)
            except BadChat as error:
                faults.setdefault(row, error.fault)
        return [pa.array(cells, pa.string()) for cells in arrays]

    def _check_is_metadata(self, used: "_RecordContent", name: str, value: Any) -> None:
        """Raise BadChat if a cell that is not used looks as if it should be."""
        kind = None if name in self.kept else classify_column(own := name.rpartition(".")[2], value)
        if not kind or (kind is FieldKind.QUESTION and not self.answer_columns):  # a whole conversation has its own
            return
        if kind is FieldKind.ANSWER and (self.answer_columns or not used.ends_with_question):
            return
        if is_default_loss_flag(own, value) if kind is FieldKind.LOSS_FLAG else used.already_contains(value, kind):
            return
        advice = self._suggest_remedy(used, kind, name, value)
        raise BadChat(
            f"the column {name!r:.60} holds {value!r:.60}, which looks like {kind.value} and would be dropped",
            f"{f'{advice}, or to' if advice else 'To'} train without it pass --ignore {quote(name[:60])}",
        )

    def _suggest_remedy(self, used: "_RecordContent", kind: FieldKind, name: str, value: Any) -> str:
        """How to have a column used, if there is a way."""
        is_scalar = isinstance(value, str | int | float)
        if kind is FieldKind.LOSS_FLAG and is_scalar and (number := read_flag_as_number(value)) in (None, -1, 0, 1):
            is_boolean = str(value).casefold() in ("true", "false")
            condition = f"{name} == {'false' if number else 'true'}" if is_boolean else f"{name} != {value}"
            return f"Leave such records out with --where {quote(condition)}"
        if kind is FieldKind.SYSTEM and is_scalar:
            return f"Pass --system {quote(name)}"
        if kind is FieldKind.ANSWER:
            return f"Pass --prompt {self.prompt_columns[0]!r} --completion {name!r} in place of --chat"
        if kind in (FieldKind.CONTEXT, FieldKind.QUESTION, FieldKind.HISTORY) and not self.prompt_columns:
            return f"Pass --prompt {quote(name)}"
        if kind in (FieldKind.CONTEXT, FieldKind.QUESTION):
            if is_scalar and self.answer_columns and isinstance(parse_if_nested(used.prompt[0]), str):
                return f"Add it to --prompt, as in '{{{self.prompt_columns[0]}}} {{{name}}}'"
            return "Add it to the prompt with --map"
        renamed = {FieldKind.HISTORY: HISTORY, FieldKind.TOOLS: TOOLS}.get(kind)
        return f"Rename it to {renamed!r} with --map" if renamed else ""

    def check_prompts(self, prompts: Sequence[Cells], inputs: Mapping[str, pa.StringArray], faults: Faults) -> None:
        """Add a fault for each record that has an answer and no prompt. `prompts` are the columns of `--prompt`."""
        for row, cells in enumerate(zip(*map(python_cells, prompts), strict=True) if self.answer_columns else ()):
            is_lacking = all(cell is None for cell in cells)
            answer = is_lacking and parse_if_nested(inputs[self.answer_columns[0]][row].as_py())
            if answer and not (isinstance(answer, list) and len(answer) > 1):  # a conversation has its own prompt
                faults.setdefault(
                    row, RecordFault(f"the record has no {self.prompt_columns[0]!r}", "Give it one, or an empty text")
                )

    def _find_misspelt(self, name: str) -> str | None:
        """The named column of which this name is another spelling."""
        return _find_similar_name(_normalize_name(name), self.flag_columns)


def ignoring_changes_rows(ignored: str) -> bool:
    """Whether passing this name to `--ignore` can change a row, and not only let a refused record through."""
    name = _normalize_name(ignored.rpartition(".")[2])
    return name in (*COLUMN_USES, *KNOWN_FIELDS, *CALL_PARTS, *RESULT_PARTS, INLINE_REASONING)


@dataclass
class _RecordContent:
    """What one record's row is made from."""

    prompt: Sequence[str]
    answers: Sequence[str]
    system: str
    tools: str
    is_mapped: bool

    @property
    def ends_with_question(self) -> bool:
        """Whether the prompt is a list of messages whose last is the user's."""
        last = messages[-1] if isinstance(messages := parse_if_nested(self.prompt[0]), list) and messages else None
        return isinstance(last, dict) and ROLES.get(str(last.get("role") or last.get("from")).casefold()) == USER

    def already_contains(self, value: Any, kind: FieldKind) -> bool:
        """Whether a cell adds nothing to the record, as `prompt` does beside the messages that start with it."""
        prompt, answers = list(map(parse_if_nested, self.prompt)), list(map(parse_if_nested, self.answers))
        # An answer often quotes its input, which is no reason to do without that. But it may be a whole conversation.
        is_asked = kind in (FieldKind.CONTEXT, FieldKind.QUESTION, FieldKind.SYSTEM) and bool(prompt)
        holding = [one for one in answers if not is_asked or (isinstance(one, list) and len(one) > 1)]
        own = dict.fromkeys(extract_texts([prompt, holding, self.system, parse_if_nested(self.tools)]))
        joined, least = "\n".join(own), 0 if self.is_mapped else QUOTED_CHARS
        texts = list(extract_texts(value)) or [str(value)]
        if all(text in own or (len(text) >= least and text in joined) for text in texts):
            return kind is not FieldKind.MEDIA
        # It may be the same conversation with another answer, or in a prompt's wrapping.
        question = next(extract_texts(list(map(_drop_system_messages, [*prompt, *answers]))), "")
        if isinstance(value, str):
            return kind in (FieldKind.HISTORY, FieldKind.SYSTEM) and len(question) >= QUOTED_CHARS and question in value
        return kind is FieldKind.HISTORY and next(extract_texts(_drop_system_messages(value)), None) == question


def _extract_context(used: _RecordContent, values: Json, uses: Mapping[str, str], options: str) -> tuple[str, str]:
    """Take the cells that are used out of `values`, and return the record's tools and variables."""
    for name in (uses[use] for use in OTHER_TOOLS if uses.get(use) in values):
        if (
            not parse_if_nested(used.tools)
            and not isinstance(values[name], str)
            and classify_column(TOOLS, values[name])
        ):
            used.tools = _dump_json(values.pop(name), name)
    earlier = {SYSTEM: used.system, HISTORY: values.pop(uses.get(HISTORY, ""), None)}
    if used.is_mapped:
        made = replace(used, system="", tools="")
        earlier = {
            use: value
            for use, value in earlier.items()
            if value and not made.already_contains(value, FieldKind.CONTEXT)
        }
    variables: Json = {EARLIER_MESSAGES_KEY: earlier} if any(earlier.values()) else {}
    if (thinks := values.pop(uses.get(THINKING_OPTION, ""), None)) is not None:
        if (number := read_flag_as_number(thinks)) not in (0, 1):
            raise BadChat(
                f"{THINKING_OPTION!r} is {thinks!r:.40}", f"Make it true or false, or pass --ignore {THINKING_OPTION}"
            )
        variables[THINKING_OPTION] = bool(number)
    if effort := values.pop(uses.get(EFFORT_OPTION, ""), None):
        variables[EFFORT_OPTION] = effort
    return used.tools, _dump_json(read_template_variables(options) | variables, HISTORY) if variables else options


def _join_text_parts(cell: Any) -> Any:
    """A system prompt's cell, with a list of text parts as one text. A boolean only says that there is one."""
    if isinstance(cell, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in cell):
        return "".join(part["text"] for part in cell)
    return None if isinstance(cell, bool) else cell


def _drop_system_messages(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return [one for one in value if not (isinstance(one, dict) and SYSTEM in (one.get("role"), one.get("from")))]


def _dump_json(value: Any, name: str) -> str:
    try:
        return orjson.dumps(value).decode()
    except TypeError as error:
        raise BadChat(f"{name!r} cannot be written as JSON ({error})", "Fix the record") from None


def _read_cell_value(cell: Any) -> Any:
    value = parse_if_nested(
        list(cell) if isinstance(cell, tuple) else numpy_to_python(cell) if hasattr(cell, "dtype") else cell
    )
    return None if isinstance(value, float) and value != value else value  # NaN is how pandas spells null


def _may_hold_turns(kind: pa.DataType) -> bool:
    """Whether a type is that of a list of messages, of tools or of pairs of texts."""
    if not (item := getattr(kind, "value_type", None)) or pa.types.is_dictionary(kind):
        return False
    if pa.types.is_struct(item):
        return not TURN_FIELDS.isdisjoint(item.names)
    return hasattr(item, "value_type") and canonical_arrow_type(item.value_type) == pa.string()


def _normalize_name(name: str) -> str:
    return name.strip().casefold()


@lru_cache(1024)
def _find_similar_name(name: str, named: tuple[str, ...]) -> str | None:
    spellings = {_normalize_name(column): column for column in named if abs(len(column) - len(name)) <= 1}
    return next((spellings[close] for close in difflib.get_close_matches(name, spellings, 1, 0.85)), None)
