"""What the module of a renderer provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from tokenmill.tasks.settings import Settings
from tokenmill.tasks.sources.cells import Faults
from tokenmill.tasks.sources.partition import Cells

# From a column's name and raw cells to an Arrow array of strings or of lists, with no nulls. A cell that does not
# fit is entered in the faults, and makes its record a bad one. A record counts as empty if all of these are.
Converter = Callable[[str, Cells, Faults], pa.Array]


@dataclass(frozen=True)
class Renderer:
    """Which columns to read, and how to make sequences of them. It is sent to the workers with each task."""

    inputs: Mapping[str, Converter]
    render: Callable[[Mapping[str, pa.Array]], list[pa.Array]]  # from the converted inputs to one array a sequence
    names: tuple[str, ...] = ("",)  # one for each `input_ids` column
    is_pair: bool = False  # two sequences share the one column
    gives_ids: bool = False  # the sequences are lists of ids, and not texts

    @property
    def sequence_count(self) -> int:
        """How many arrays `render` returns."""
        return len(self.names) + self.is_pair


class RendererModule(Protocol):
    """A module in this folder that makes one kind of renderer."""

    def renderer(self, column: str, settings: Settings) -> Renderer:
        """Make the renderer. `column` is its flag's value. Raises InputError if the settings do not suit it."""
