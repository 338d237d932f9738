"""The shape of the rows, worked out and checked before anything is read."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from tokenmill.tasks.encode.facts import TokenizerFacts
from tokenmill.tasks.encode.template import Slot, Template
from tokenmill.tasks.errors import InputError, listing
from tokenmill.tasks.render.protocol import Renderer
from tokenmill.tasks.settings import ReadSettings, Settings, ShapeSettings
from tokenmill.tasks.shape.columns import ATTENTION_MASK, COLUMNS, INPUT_IDS, Column


@dataclass(frozen=True)
class Output:
    """One `input_ids` column, and those emitted with it."""

    prefix: str
    sequences: tuple[int, ...]  # which of the record's texts fill it: one, or a pair
    max_length: int | None
    min_length: int = 0


@dataclass(frozen=True)
class Layout:
    """How ids become rows: the columns, the special tokens, and the handling of overflow and padding."""

    outputs: tuple[Output, ...]
    template: Template
    overflow: str
    stride: int
    pad_id: int | None  # None for no padding
    columns: tuple[Column, ...]  # that each output has

    @property
    def special_count(self) -> int:
        """How many special tokens the template adds to a row."""
        return sum(slot.sequence is None for slot in self.template)

    def usable(self, output: Output) -> int:
        """How many tokens of text a row holds."""
        return 2**62 if output.max_length is None else output.max_length - self.special_count

    @property
    def fields(self) -> list[pa.Field]:
        """The Arrow fields of all the outputs' columns."""
        return [replace(column, prefix=output.prefix).field for output in self.outputs for column in self.columns]


def outputs_of(shape: ShapeSettings, renderer: Renderer) -> tuple[Output, ...]:
    """The rows' columns of ids. This makes the checks that need no tokenizer, so that they come at once."""
    names = renderer.names
    lengths = _length_of_each(names, shape.max_length, "--max-length")
    minimums = [least or 0 for least in _length_of_each(names, shape.min_length, "--min-length")]
    for least, most in zip(minimums, lengths, strict=True):
        if most and least > most:
            raise InputError(f"--min-length {least} is over --max-length {most}, so no row could have it. Lower it.")
    if shape.overflow == "window" and renderer.sequence_count > 1:
        raise InputError("--overflow window takes one text. Join the texts with a template, or truncate them.")
    if shape.stride and shape.overflow != "window":
        raise InputError("--stride is the overlap of windows. Add --overflow window, or drop it.")
    if shape.overflow != "truncate" and not any(lengths):
        raise InputError(f"--overflow {shape.overflow} needs a length. Add --max-length N.")
    if shape.pad and not all(lengths):
        raise InputError("--pad needs a length for every text. Add --max-length N.")
    if len(names) == 1:
        return (Output("", tuple(range(renderer.sequence_count)), lengths[0], minimums[0]),)
    return tuple(Output(f"{name}_", (index,), lengths[index], minimums[index]) for index, name in enumerate(names))


def _length_of_each(names: tuple[str, ...], given: Mapping[str, int], flag: str) -> list[int | None]:
    for name in given.keys() - {"", *names}:
        raise InputError(f"{flag} names {name!r}, but the texts are: {listing(names)}.")
    return [given.get(name, given.get("")) for name in names]


def layout_of(settings: Settings, renderer: Renderer, tokenizer: TokenizerFacts) -> Layout:
    """The layout that the settings ask for. Raises InputError if the tokenizer cannot give it."""
    shape = settings.shape
    if shape.pad and tokenizer.pad_id is None:
        raise InputError(
            "--pad needs a pad token, and this tokenizer has none. Name one with --pad-token, such as its EOS."
        )
    ids = replace(INPUT_IDS, type=pa.list_(pa.type_for_alias(tokenizer.dtype)))
    emitted = {*shape.emit, ATTENTION_MASK.kind} if shape.pad else set(shape.emit)
    layout = Layout(
        outputs=outputs_of(shape, renderer),
        template=_with_eos(tokenizer) if shape.append_eos else tokenizer.template,
        overflow=shape.overflow,
        stride=shape.stride,
        pad_id=tokenizer.pad_id if shape.pad else None,
        columns=(ids, *(column for column in COLUMNS if column.kind in emitted)),
    )
    _check_lengths(layout)
    _check_names(layout, settings.read)
    return layout


def _with_eos(tokenizer: TokenizerFacts) -> Template:
    if tokenizer.eos_id is None:
        raise InputError("--append-eos needs an EOS token, and this tokenizer has none. Name one with --eos-token.")
    last = tokenizer.template[-1]
    if last.sequence is None and last.token_id == tokenizer.eos_id:
        return tokenizer.template
    return (*tokenizer.template, Slot(None, tokenizer.eos_id, last.type_id))


def _check_lengths(layout: Layout) -> None:
    for output in layout.outputs:
        places = sorted(slot.sequence for slot in layout.template if slot.sequence is not None)
        if places != list(range(len(output.sequences))):
            raise InputError("The tokenizer's template does not hold each text once. Fix its post-processor.")
        usable = layout.usable(output)
        if usable < len(output.sequences):
            raise InputError(
                f"--max-length {output.max_length} leaves no room for text beside {layout.special_count} special "
                f"tokens. Give at least {layout.special_count + len(output.sequences)}."
            )
        if layout.stride >= usable:
            raise InputError(
                f"--stride {layout.stride} is too large: a window of {output.max_length} holds {usable} tokens of "
                f"text, and must move on by one. The most is {usable - 1}."
            )


def _check_names(layout: Layout, read: ReadSettings) -> None:
    label = ["labels"] if read.label else []
    names = Counter([*(field.name for field in layout.fields), *label, *dict.fromkeys(read.keep)])
    for name in (name for name, count in names.items() if count > 1):
        raise InputError(f"Two columns would be named {name!r}. Drop one from --keep, --emit or --label.")
