"""What the module of a renderer provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Protocol, cast

import pyarrow as pa

from tokenmill.tasks.common.arrays import TokenValues
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.encode.batch import BatchEncoder
from tokenmill.tasks.render.side_columns import SideColumns
from tokenmill.tasks.shape.columns import Objective
from tokenmill.tasks.sources.cells import Faults
from tokenmill.tasks.sources.partition import Cells

# From a column's name and raw cells to an Arrow array of strings or of lists, with no nulls. A cell that does not
# fit is entered in the faults, and makes its record a bad one. A record counts as empty if all of these are.
Converter = Callable[[str, Cells, Faults], pa.Array]


def encode_each_array(arrays: Sequence[pa.Array], encoder: BatchEncoder) -> list[TokenValues]:
    """Encode each rendered array as one sequence, as most renderers do."""
    return [encoder.encode(array) for array in arrays]


def render_unchanged(columns: Mapping[str, pa.Array]) -> list[pa.Array]:
    """Return the input columns as the arrays to encode."""
    return list(columns.values())


@dataclass(frozen=True)
class Renderer:
    """Which columns to read, and how to make sequences of them. It is sent to the workers with each task."""

    inputs: Mapping[str, Converter]
    render: Callable[[Mapping[str, pa.Array]], list[pa.Array]]  # from the converted inputs to the arrays to encode
    names: tuple[str, ...] = ("",)  # one for each `input_ids` column
    is_pair: bool = False  # two sequences share the one column
    gives_ids: bool = False  # the sequences are lists of ids, and not texts
    # For fine-tuning, where sequences and their labels are made from several arrays, with the tokenizer at hand.
    encode: Callable[[Sequence[pa.Array], BatchEncoder], list[TokenValues]] = encode_each_array
    objective: Objective | None = None
    side: SideColumns | None = None  # for conversations. `render` also gets its two arrays.
    answer_inputs: tuple[str, ...] = ()  # a record also counts as empty if all of these are
    flags: Mapping[str, str] = field(default_factory=dict)  # for the inputs that another flag than its own names

    @property
    def sequence_count(self) -> int:
        """How many sequences `encode` returns."""
        return len(self.names) + self.is_pair


class RendererModule(Protocol):
    """A module in this folder that makes one kind of renderer."""

    def renderer(self, column: str, settings: Settings) -> Renderer:
        """Make the renderer. `column` is its flag's value. Raises InputError if the settings do not suit it."""


def load_renderer(name: str) -> RendererModule:
    """Import the module that `config.renderers.RENDERERS` has under this name."""
    return cast(RendererModule, import_module(f"{__package__}.{name}"))
