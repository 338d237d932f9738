"""What to do with each record, worked out from the settings and from the columns of the input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import pyarrow as pa

from tokenmill.tasks.cleaning.eval_sets import EvalSets, open_eval_sets
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.renderers import DEFAULT, OBEYED_BY
from tokenmill.tasks.config.settings import Settings, comparable_settings
from tokenmill.tasks.config.values import keyword_to_flag
from tokenmill.tasks.dataset.text import REASON
from tokenmill.tasks.render.protocol import Renderer, load_renderer, render_unchanged
from tokenmill.tasks.render.text_template import parse_text_template
from tokenmill.tasks.shape.columns import Objective
from tokenmill.tasks.sources.cells import as_text
from tokenmill.tasks.sources.request import SOURCE, ReadRequest
from tokenmill.tasks.transform import Transform
from tokenmill.tasks.transform.clean import LANGUAGE, CleanText, RecordText
from tokenmill.tasks.transform.map import DecodeText, MapTransform
from tokenmill.tasks.transform.where import WhereFilter

ColumnTypes = Mapping[str, pa.DataType]
TEMPLATE_TEXT = ".text"  # the column in which cleaning leaves the text of a template
MOST_DESCRIBED = 100  # columns
MAP_REVISION = 2  # rows of the first may come from other versions of the user's modules, or from unchecked results


@dataclass(frozen=True)
class RecordSpec:
    """The first three stages of a run. It is small, and is sent with each task."""

    settings: Settings
    request: ReadRequest
    renderer: Renderer
    text: RecordText
    eval_sets: EvalSets | None = None
    kept: tuple[tuple[str, pa.DataType], ...] = ()  # typed once the input has been looked at
    input_columns: tuple[str, ...] = ()  # as far as they are known, if all are read
    missing_columns: tuple[str, ...] = ()  # those that `--where` tests, and that the input lacks
    seen_columns: tuple[str, ...] = ()  # of the input's first records, to tell the user what became of each

    @cached_property
    def transforms(self) -> list[Transform]:
        """The transforms, in the order in which they run.

        A condition runs before the user's functions, unless it tests a column that only they can have made.
        """
        settings, request, cleaning = self.settings.transform, self.request, self.settings.cleaning
        late = [one for one in settings.conditions if settings.map and one.column in self.missing_columns]
        early = tuple(WhereFilter(one) for one in settings.conditions if one not in late)
        transforms: list[Transform] = [*early]
        if request.reads_all or self.settings.command == "read":  # both need Python's values in every column
            transforms.append(DecodeText(self.input_columns))
        for function in settings.functions:
            transforms.append(
                MapTransform(function, settings.batch_format, request.text_columns, self._used_columns, early)
            )
        transforms += map(WhereFilter, late)
        if cleaning.is_used:
            others = tuple(name for name in self.redacted_columns if name != self.text.target)
            transforms.append(CleanText(cleaning, self.text, self.eval_sets, others, request.skip_empty))
        return transforms

    @property
    def _used_columns(self) -> tuple[str, ...]:
        """The columns that are still read after the user's functions."""
        request = self.request
        flagged = (name for name, flag in request.flags.items() if flag != "--where" or name in self.missing_columns)
        side = request.side.used if request.side else ()
        return *flagged, *side, *(name for name in request.settings.keep if name == SOURCE)

    @property
    def redacted_columns(self) -> list[str]:
        """The columns to redact beside the text. That covers those which it is made of, unless they are kept too."""
        own = [name for name in self.text.columns if not self.text.target or name in self.settings.read.keep]
        side = self.renderer.side.used if self.renderer.side else ()
        return list(dict.fromkeys([*own, *side])) if self.settings.cleaning.redact else []

    @property
    def function_names(self) -> list[str]:
        """The names of the user's functions, for messages."""
        return [function.name for function in self.settings.transform.map]

    @property
    def identity(self) -> list[Any]:
        """What the transforms add to the key of a receipt. It is empty without them."""
        changed = comparable_settings(self.settings.transform.model_dump(mode="json"))
        revision = [MAP_REVISION] if self.function_names else []
        facts: list[Any] = [changed, self.input_columns, self.missing_columns, *revision] if changed else []
        if self.settings.has_funnel:
            cleaning = comparable_settings(self.settings.cleaning.model_dump(mode="json"))
            facts += [cleaning, self.eval_sets and self.eval_sets.digest, self.settings.dropped is not None]
        return facts

    def for_input(self, heads: Sequence[ColumnTypes]) -> "RecordSpec":
        """The spec for an input whose files, or first records, have these columns."""
        parents = {name[:at] for name in self.request.text_columns for at, char in enumerate(name) if char == "."}
        seen = (
            name for head in heads for name in head if not _is_nested(name, head) or _parent_column(name) in parents
        )
        spec = replace(self, seen_columns=tuple(islice(dict.fromkeys(seen), MOST_DESCRIBED)))
        if not self.request.reads_all:
            return spec.with_kept_types(heads)
        names = dict.fromkeys(name for head in heads for name in head if not _is_nested(name, head))
        known = {name.casefold() for head in heads for name in head}
        tested = (condition.column for condition in self.settings.transform.conditions)
        missing = tuple(name for name in tested if name.casefold() not in known)
        return replace(spec, input_columns=tuple(names), missing_columns=missing).with_kept_types(heads)

    def describe_columns(self) -> dict[str, str]:
        """What becomes of each column of fine-tuning data, in words. It is empty for other data."""
        flags, side = self.request.flags, self.renderer.side
        unused = "given to --map" if self.function_names else "metadata, not used" if side else "not read"
        fates = {}
        for name in dict.fromkeys([*self.seen_columns, *flags]) if self.renderer.objective else ():
            own = f"read by {flags[name]}" if name in flags else None
            if not any(column.startswith(f"{name}.") for column in flags):
                fates[name] = (side and name not in self.renderer.inputs and side.describe(name)) or own or unused
        return fates

    def with_kept_types(self, heads: Sequence[ColumnTypes]) -> "RecordSpec":
        """The spec whose kept columns have types that suit all these heads."""
        made = {LANGUAGE: pa.string()} if self.settings.cleaning.language else {}
        return replace(self, kept=tuple((name, made.get(name) or _common_type(name, heads)) for name, _ in self.kept))


def build_record_spec(settings: Settings, *, keeps_empty: bool) -> RecordSpec:
    """Check the settings that need no look at the input. `keeps_empty` is the source's default for `--on-empty`."""
    read = settings.read
    if read.table and read.query:
        raise InputError("--table and --query both say what to read.", "Give one of them.")
    if read.no_quotes and read.quote_escape:
        raise InputError(
            "--no-quotes says that no cell is quoted, and --quote-escape that some are.", "Give one of them."
        )
    flag, renderer = _choose_renderer(settings)
    tested = [condition.column for condition in settings.transform.conditions]
    if SOURCE in (*renderer.inputs, settings.label_column, *tested):
        raise InputError(f"{SOURCE} stands for each record's file and position, and goes only with --keep.")

    if read.classes and not settings.label_column:
        raise InputError("--classes numbers the values of --label or --word-labels.", "Add one of them, or drop it.")

    flags = dict.fromkeys(renderer.inputs, flag) | dict(renderer.flags)
    for name in read.keep:
        if not (name == LANGUAGE and settings.cleaning.language):
            flags.setdefault(name, "--keep")
    if (label := settings.label_column) and label not in renderer.inputs:
        flags[label] = "--label" if read.label else "--word-labels"
    for name in tested:
        flags.setdefault(name, "--where")
    flags.pop(SOURCE, None)

    # Rows of several texts usually have to stay in line with labels that are kept elsewhere.
    has_several = len(renderer.names) > 1 and renderer.objective is not Objective.PREFERENCE
    on_empty = read.on_empty or ("keep" if keeps_empty or has_several else "skip")
    reads_all = bool(settings.transform.map) or (settings.command == "read" and not read.names_columns)
    request = ReadRequest(
        read,
        tuple(renderer.inputs),
        flags,
        on_empty == "skip",
        reads_all,
        renderer.side,
        settings.tuning.splits,
        is_transformed=bool(settings.transform.map or tested or settings.has_funnel) or settings.command == "read",
    )
    text = _find_record_text(settings, renderer)
    _check_cleaning(settings, renderer, text)
    if text.target == TEMPLATE_TEXT:
        renderer = replace(renderer, inputs={TEMPLATE_TEXT: as_text}, render=render_unchanged)
    test_sets = settings.cleaning.decontaminate
    eval_sets = open_eval_sets(test_sets, settings.run.storage_option) if test_sets else None
    kept = tuple((name, pa.string()) for name in dict.fromkeys(read.keep))
    return RecordSpec(settings, request, renderer, text, eval_sets, kept)


def _find_record_text(settings: Settings, renderer: Renderer) -> RecordText:
    columns = tuple(renderer.inputs)
    if settings.renderers or renderer.sequence_count > 1:
        return RecordText(columns, may_be_serialized=renderer.side is not None)
    template = parse_text_template("--text", settings.read.text[0] if settings.read.text else DEFAULT)
    if template.parts == (("", columns[0]),):
        return RecordText(columns, template.fill_or_empty, columns[0])
    is_filled = settings.cleaning.is_used and settings.command != "read"  # which returns the template's columns
    return RecordText(columns, template.fill_or_empty, TEMPLATE_TEXT if is_filled else None)


def _check_cleaning(settings: Settings, renderer: Renderer, text: RecordText) -> None:
    if settings.cleaning.is_used and renderer.gives_ids:
        raise InputError("--ids has no text to clean.", "Clean the text before it is tokenized.")
    if "c4" in settings.cleaning.filter and not text.target:
        raise InputError(
            "The filter c4 removes lines, so it needs records that are one plain text.", "Leave it out of --filter."
        )
    read_later = (settings.label_column or "", *(() if text.target else text.columns))
    if settings.cleaning.language and LANGUAGE in map(str.casefold, read_later):
        raise InputError(
            f"The column {LANGUAGE!r} could be the input's own, or the one that --language makes in its place.",
            "Drop --language, or give the input's column another name with --map.",
        )
    if settings.dropped and REASON in settings.read.keep:
        raise InputError(f"--dropped has a column {REASON!r} of its own.", "Drop that one from --keep.")


def _choose_renderer(settings: Settings) -> tuple[str, Renderer]:
    """The flag that chose the renderer, and the renderer."""
    chosen = settings.renderers or {DEFAULT: DEFAULT}
    if len(chosen) > 1:
        raise InputError(
            f"{' and '.join(map(keyword_to_flag, chosen))} both say what to tokenize.", "Give one of them."
        )
    [(name, column)] = chosen.items()
    for group in (settings.read, settings.tuning):
        for setting, value in group:
            is_given = value != type(group).model_fields[setting].default
            if is_given and name not in (obeying := OBEYED_BY.get(setting, (name,))):
                if DEFAULT in obeying:
                    raise InputError(
                        f"{keyword_to_flag(name)} and --text both say what to tokenize.", "Give one of them."
                    )
                raise InputError(
                    f"{keyword_to_flag(setting)} goes with {' or '.join(map(keyword_to_flag, obeying))}.",
                    "Add that, or drop it.",
                )
    return keyword_to_flag(name), load_renderer(name).renderer(column, settings)


def _is_nested(name: str, head: ColumnTypes) -> bool:
    return "." in name and _parent_column(name) in head


def _parent_column(name: str) -> str:
    return name.rpartition(".")[0]


def _common_type(name: str, heads: Sequence[ColumnTypes]) -> pa.DataType:
    schemas = [pa.schema([(name, head[name])]) for head in heads if name != SOURCE and name in head]
    if not schemas:
        return pa.string()
    try:
        kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return pa.string()
    return pa.string() if kind == pa.null() else kind
