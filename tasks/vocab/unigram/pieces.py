"""The pieces that are still in the running, as they are stored between two steps. This does not load Numba."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.tasks.dataset.parts import Part, open_part, write_part
from tokenmill.tasks.io.folder import Folder

Floats = NDArray[np.float64]

LEAST_COUNT = 0.01  # so that a character which longer pieces always cover keeps a score


class Pieces(NamedTuple):
    """Each piece's bytes and expected count. The first `required` are the characters, which always stay."""

    spellings: list[bytes]
    counts: Floats
    required: int

    @classmethod
    def read(cls, folder: Folder, part: Part) -> Self:
        """The pieces that `write` has stored."""
        with open_part(folder, part) as handle:
            table = pa.ipc.open_stream(handle).read_all()
        return cls(table["piece"].to_pylist(), table["count"].to_numpy(), int(table.schema.metadata[b"required"]))

    def write(self, folder: Folder) -> Part:
        """Store the pieces as a part."""
        columns = {"piece": pa.array(self.spellings, pa.binary()), "count": self.counts}
        batch, sink = pa.record_batch(columns, metadata={"required": str(self.required)}), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return write_part(folder, sink.getvalue().to_pybytes(), ".pieces") | {"rows": len(batch)}

    def scores(self) -> Floats:
        """The logarithm of each piece's probability."""
        counts = np.maximum(self.counts, LEAST_COUNT)
        scores: Floats = np.log(counts / counts.sum())
        return scores
