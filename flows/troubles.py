"""What a partition's failure means: whether to try it again, when to stop trying, and what to tell the user."""

from collections.abc import Sequence
from dataclasses import dataclass

from distributed import KilledWorker

from tokenmill.flows.cluster import Cluster
from tokenmill.flows.on_worker import Work
from tokenmill.tasks import s3
from tokenmill.tasks.errors import InputError, StorageError, TokenmillError
from tokenmill.tasks.files import redacted
from tokenmill.tasks.room import OutOfRoom

TRIES = 3
MOST_STALLS = 2
HOPELESS_FAILURES = 10
LONGEST_REST_SECONDS = 15
NAMED = 5


class Stalled(Exception):
    """Its worker was restarted for lack of progress, each time."""


@dataclass
class Streak:
    """Failures with no success between them. Resting after each keeps an outage from failing every partition."""

    count: int = 0
    started: float = 0
    seconds: float = 0
    rest_until: float = 0

    def add(self, now: float) -> bool:
        """Whether it is the first since the last rest, and so worth a line in the log."""
        self.count, self.started = self.count + 1, self.started if self.count else now
        self.seconds, is_news = now - self.started, now >= self.rest_until
        self.rest_until = now + min(1 + self.seconds, LONGEST_REST_SECONDS)
        return is_news

    @property
    def is_hopeless(self) -> bool:
        return self.count >= HOPELESS_FAILURES and self.seconds >= s3.retry_seconds()


def is_passing(trouble: Exception) -> bool:
    """Whether the same try could end otherwise."""
    return not isinstance(trouble, OutOfRoom | KilledWorker | Stalled)


def summary_of(trouble: Exception) -> str:
    if isinstance(trouble, KilledWorker):
        return "its worker died each time, most likely at its memory limit"
    if isinstance(trouble, Stalled):
        return "it stopped making progress each time"
    return str(trouble).rpartition(". ")[0] if isinstance(trouble, StorageError) else redacted(repr(trouble))


def failure_of(
    cluster: Cluster, failed: Sequence[tuple[Work, Exception]], kept: str = "The other partitions are kept."
) -> TokenmillError:
    # Lack of room comes last, and then the greatest, so that one rerun has enough for all.
    partition, trouble = max(failed, key=lambda entry: getattr(entry[1], "needed_bytes", float("inf")))
    if isinstance(trouble, OutOfRoom):
        remedy = cluster.remedy(trouble.needed_bytes)
        return InputError(f"The memory is too small for {trouble.what} in {partition}. {remedy}. {kept}")
    remedies = {KilledWorker: "Rerun with more memory", Stalled: "If it is only slow, raise --stall-timeout"}
    remedy = remedies.get(type(trouble), "Once that is mended, rerun the command to resume")
    others = [f"\n  {other}" for other, _ in failed if other is not partition]
    more = f"\n  and {len(others) - NAMED:,} more" * (len(others) > NAMED)
    also = f" These failed too:{''.join(others[:NAMED])}{more}" * bool(others)
    error = TokenmillError(f"Gave up on {partition}: {summary_of(trouble)}. {remedy}. {kept}{also}")
    error.__cause__ = trouble
    return error
