"""What a transform provides."""

from typing import Protocol

from tokenmill.tasks.sources.partition import RawBatch


class Transform(Protocol):
    """One step from a raw batch to another. The reader counts the records that it drops or adds."""

    @property
    def reason(self) -> str:
        """Under which key of the summary's `skipped` the dropped records are counted."""

    def apply(self, batch: RawBatch) -> RawBatch:
        """Transform one batch.

        The batch is never empty and has no faults. A fault in the result makes that record a bad one.
        """
