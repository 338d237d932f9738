"""Stage 2, the transforms: filter raw batches with `--where`, change them with `--map`, and clean their text."""

from collections import Counter
from typing import Protocol

from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.sources.partition import RawBatch


class Transform(Protocol):
    """One step from a raw batch to another. The reader counts the records that it drops or adds."""

    def apply(self, batch: RawBatch, memory: TaskMemory, counts: Counter[str]) -> RawBatch:
        """Transform one batch, and add to the `counts` of the summary.

        The batch is never empty and has no faults. A fault in the result drops that record or makes it a bad one.
        """
