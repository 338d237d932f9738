"""The shape of the rows, worked out and checked before anything is read."""

from collections import Counter
from dataclasses import dataclass

import pyarrow as pa

from tokenmill.tasks.encode.facts import TokenizerFacts
from tokenmill.tasks.encode.template import Slot, Template
from tokenmill.tasks.errors import InputError, listing
from tokenmill.tasks.read.request import Request
from tokenmill.tasks.settings import ShapeSettings


@dataclass(frozen=True)
class Output:
    """One `input_ids` column, and those emitted with it."""

    prefix: str
    sequences: tuple[int, ...]  # which of the record's texts fill it: one, or a pair
    max_length: int | None


@dataclass(frozen=True)
class Layout:
    outputs: tuple[Output, ...]
    template: Template
    overflow: str
    stride: int
    pad_id: int | None  # None for no padding
    types: tuple[tuple[str, pa.DataType], ...]  # of each output's columns

    @property
    def special_count(self) -> int:
        return sum(slot.sequence is None for slot in self.template)

    def usable(self, output: Output) -> int:
        """How many tokens of text a row holds."""
        return 2**62 if output.max_length is None else output.max_length - self.special_count

    @property
    def fields(self) -> list[pa.Field]:
        return [pa.field(output.prefix + name, kind) for output in self.outputs for name, kind in self.types]


def outputs_of(shape: ShapeSettings, request: Request) -> tuple[Output, ...]:
    """The checks that need no tokenizer, so that they come at once."""
    names = [text.name for text in request.texts]
    for name in shape.max_length.keys() - {"", *names}:
        raise InputError(f"--max-length names {name!r}, but the texts are: {listing(names)}.")
    lengths = [shape.max_length.get(name, shape.max_length.get("")) for name in names]
    if shape.overflow == "window" and len(request.sequences) > 1:
        raise InputError("--overflow window takes one text. Join the texts with a template, or truncate them.")
    if shape.stride and shape.overflow != "window":
        raise InputError("--stride is the overlap of windows. Add --overflow window, or drop it.")
    if shape.overflow != "truncate" and not any(lengths):
        raise InputError(f"--overflow {shape.overflow} needs a length. Add --max-length N.")
    if shape.pad and not all(lengths):
        raise InputError("--pad needs a length for every text. Add --max-length N.")
    if len(names) == 1:
        return (Output("", tuple(range(len(request.sequences))), lengths[0]),)
    return tuple(Output(f"{name}_", (index,), lengths[index]) for index, name in enumerate(names))


def layout_of(shape: ShapeSettings, request: Request, tokenizer: TokenizerFacts) -> Layout:
    if shape.pad and tokenizer.pad_id is None:
        raise InputError(
            "--pad needs a pad token, and this tokenizer has none. Name one with --pad-token, such as its EOS."
        )
    types = {
        "input_ids": pa.list_(pa.type_for_alias(tokenizer.dtype)),
        "attention_mask": pa.list_(pa.int8()),
        "token_type_ids": pa.list_(pa.int8()),
        "length": pa.int32(),
        "labels": pa.list_(pa.int32()),
    }
    emitted = {"input_ids", *shape.emit, *(["attention_mask"] if shape.pad else [])}
    layout = Layout(
        outputs=outputs_of(shape, request),
        template=_with_eos(tokenizer) if shape.append_eos else tokenizer.template,
        overflow=shape.overflow,
        stride=shape.stride,
        pad_id=tokenizer.pad_id if shape.pad else None,
        types=tuple((name, kind) for name, kind in types.items() if name in emitted),
    )
    _check_lengths(layout)
    _check_names(layout, request)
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
            raise InputError("The tokenizer's template does not hold each text once. Mend its post-processor.")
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


def _check_names(layout: Layout, request: Request) -> None:
    label = ["labels"] if request.settings.label else []
    names = Counter([*(field.name for field in layout.fields), *label, *dict.fromkeys(request.settings.keep)])
    for name in (name for name, count in names.items() if count > 1):
        raise InputError(f"Two columns would be named {name!r}. Drop one from --keep, --emit or --label.")
