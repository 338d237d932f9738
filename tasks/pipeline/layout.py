"""Work out the shape of the rows from the settings, and check it before anything is read."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import pyarrow as pa

from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.config.groups import ReadSettings, ShapeSettings
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.encode.tokenizer_info import Template, TemplateSlot, TokenizerInfo
from tokenmill.tasks.render.protocol import Renderer
from tokenmill.tasks.shape.columns import (
    ATTENTION_MASK,
    COLUMNS,
    GIVEN_LABELS,
    INPUT_IDS,
    LABELS,
    TARGET_LABELS,
    Column,
    Objective,
    OutputColumns,
    RowLayout,
    add_column_prefix,
    emitted_column_kind,
)

BARE: Template = (TemplateSlot(0, 0, 0),)


def check_shape(settings: Settings, renderer: Renderer) -> None:
    """Make the checks that need no tokenizer, so that they come at once."""
    shape, objective = settings.shape, renderer.objective
    lengths, minimums = _length_limits(shape, renderer)
    for least, most in zip(minimums, lengths, strict=True):
        if most and least > most:
            raise InputError(f"--min-length {least} is over --max-length {most}, so no row could have it.", "Lower it.")
    if shape.overflow == "window" and objective in (Objective.MASKED, Objective.PREFERENCE, Objective.TARGET):
        raise InputError("A window would part an answer from its prompt.", "Use --overflow truncate or drop.")
    if shape.overflow == "window" and len(renderer.names) > 1:
        raise InputError(
            "--overflow window takes one text or a pair.", "Join the texts with a template, or truncate them."
        )
    if shape.stride and shape.overflow != "window":
        raise InputError("--stride is the overlap of windows.", "Add --overflow window, or drop it.")
    if shape.overflow != "truncate" and not any(lengths):
        raise InputError(f"--overflow {shape.overflow} needs a length.", "Add --max-length N.")
    if objective is Objective.PREFERENCE and (shape.pad or "labels" in shape.emit):
        raise InputError(
            "A trainer joins each answer to its prompt, and pads and labels that.", "Drop --pad and labels."
        )
    if shape.pad and not all(lengths):
        raise InputError("--pad needs a length for every text.", "Add --max-length N.")
    if renderer.gives_ids and not {"offsets", "word_ids"}.isdisjoint(shape.emit):
        raise InputError("--ids has no text for offsets or word ids to refer to.", "Drop them from --emit.")


def _output_names(renderer: Renderer) -> tuple[str, ...]:
    return (*renderer.names, LABELS.name) if renderer.objective is Objective.TARGET else renderer.names


def _length_limits(shape: ShapeSettings, renderer: Renderer) -> tuple[list[int | None], list[int]]:
    """The most and the fewest ids of each output."""
    names = _output_names(renderer)
    minimums = _length_of_each(names, shape.min_length, "--min-length")
    return _length_of_each(names, shape.max_length, "--max-length"), [least or 0 for least in minimums]


def _length_of_each(names: tuple[str, ...], given: Mapping[str, int], flag: str) -> list[int | None]:
    if INPUT_IDS.name in given and names[1:] in ((), (LABELS.name,)):  # a single text also goes by its column's name
        given = {names[0] if name == INPUT_IDS.name else name: length for name, length in given.items()}
    for name in given.keys() - {"", *names}:
        raise InputError(f"{flag} names {name!r}, but the texts are: {quote_names(names)}.")
    return [given.get(name, given.get("")) for name in names]


def plan_layout(settings: Settings, renderer: Renderer, tokenizer: TokenizerInfo) -> RowLayout:
    """The layout that the settings ask for. Raises InputError if the tokenizer cannot give it."""
    shape = settings.shape
    check_shape(settings, renderer)
    if shape.pad and tokenizer.pad_id is None:
        raise InputError(
            "--pad needs a pad token, and this tokenizer has none.", "Name one with --pad-token, such as its EOS."
        )
    if shape.append_eos and tokenizer.eos_id is None:
        raise InputError("--append-eos needs an EOS token, and this tokenizer has none.", "Name one with --eos-token.")
    layout = RowLayout(
        outputs=tuple(_plan_outputs(shape, renderer, tokenizer)),
        overflow=shape.overflow,
        stride=shape.stride,
        pad_id=tokenizer.pad_id if shape.pad else None,
        objective=renderer.objective,
        joint_length=shape.max_length.get("") if renderer.objective is Objective.PREFERENCE else None,
        truncates_prompt_first=shape.truncate_side == "left",
    )
    _check_lengths(layout)
    _check_names(layout, settings.read)
    return layout


def _plan_outputs(shape: ShapeSettings, renderer: Renderer, tokenizer: TokenizerInfo) -> Iterator[OutputColumns]:
    objective, names = renderer.objective, renderer.names
    lengths, minimums = _length_limits(shape, renderer)
    # Those renderers add the special tokens themselves, since a record that is a conversation gets none.
    template = (
        BARE if objective in (Objective.MASKED, Objective.PREFERENCE) else _with_eos(tokenizer.template, tokenizer)
    )
    columns = _plan_columns(shape, objective, tokenizer.dtype)
    cuts_left, pads_left = shape.truncate_side == "left", shape.pad_side == "left"
    for index, name in enumerate(names):
        sequences = (index,) if len(names) > 1 else tuple(range(renderer.sequence_count))
        own = tuple(add_column_prefix(column, f"{name}_" if len(names) > 1 else "", objective) for column in columns)
        # An answer must go on from where its prompt ends, so each keeps its end at that border.
        loses_start = index == 0 if objective is Objective.PREFERENCE else cuts_left
        yield OutputColumns(sequences, template, own, lengths[index], minimums[index], loses_start, pads_left)
    if tokenizer.target_template:
        template = _with_eos(tokenizer.target_template, tokenizer)
        yield OutputColumns(
            (renderer.sequence_count,), template, (TARGET_LABELS,), lengths[-1], minimums[-1], cuts_left
        )


def _plan_columns(shape: ShapeSettings, objective: Objective | None, dtype: str) -> list[Column]:
    emitted = {INPUT_IDS.kind, *map(emitted_column_kind, shape.emit)}
    if shape.pad:
        emitted.add(ATTENTION_MASK.kind)
    columns = {column.kind: column for column in COLUMNS}
    columns[INPUT_IDS.kind] = replace(INPUT_IDS, type=pa.list_(pa.type_for_alias(dtype)))
    if objective is Objective.TARGET:
        emitted.discard(LABELS.kind)
    elif objective in (Objective.MASKED, Objective.WORD_LABELS):
        emitted.add(LABELS.kind)
        columns[LABELS.kind] = GIVEN_LABELS
    return [column for kind, column in columns.items() if kind in emitted]


def _with_eos(template: Template, tokenizer: TokenizerInfo) -> Template:
    eos_id, last = tokenizer.appended_eos_id, template[-1]
    if eos_id is None or (last.sequence is None and last.token_id == eos_id):
        return template
    return (*template, TemplateSlot(None, eos_id, last.type_id))


def _check_lengths(layout: RowLayout) -> None:
    for output in layout.outputs:
        places = sorted(slot.sequence for slot in output.template if slot.sequence is not None)
        if places != list(range(len(output.sequences))):
            raise InputError("The tokenizer's template does not hold each text once.", "Fix its post-processor.")
        usable = output.most_text_tokens
        if usable < len(output.sequences):
            raise InputError(
                f"--max-length {output.max_length} leaves no room for text beside {output.special_token_count} special "
                "tokens.",
                f"Give at least {output.special_token_count + len(output.sequences)}.",
            )
        if layout.stride >= usable:
            raise InputError(
                f"--stride {layout.stride} is too large: a window of {output.max_length} holds {usable} tokens of "
                "text, and must move on by one.",
                f"The most is {usable - 1}.",
            )


def _check_names(layout: RowLayout, read: ReadSettings) -> None:
    label = ["labels"] if read.label else []
    names = Counter([*(field.name for field in layout.fields), *label, *dict.fromkeys(read.keep)])
    for name in (name for name, count in names.items() if count > 1):
        raise InputError(f"Two columns would be named {name!r}.", "Drop one from --keep, --emit or --label.")
