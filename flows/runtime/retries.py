"""What a partition's failure means: whether to try it again, when to stop trying, and what to tell the user."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from distributed import KilledWorker

from tokenmill.flows.runtime.pool import WorkerPool
from tokenmill.flows.runtime.worker import PartitionLike
from tokenmill.tasks.common.errors import RAISED, InputError, StorageError, TokenmillError
from tokenmill.tasks.common.memory import OutOfMemory
from tokenmill.tasks.io import s3
from tokenmill.tasks.io.files import redact_credentials
from tokenmill.tasks.user_code.tracebacks import UserCodeError, format_user_traceback, is_raised_by_tokenmill

TRIES = 3
MOST_STALLS = 2
HOPELESS_FAILURES = 10
LONGEST_BACKOFF_SECONDS = 15
NAMED = 5  # of the other partitions that failed


class TaskStalled(Exception):
    """A partition made no progress, and its worker was restarted for that on every try."""


@dataclass
class FailureStreak:
    """Failures with no success between them. Backing off after each keeps an outage from failing every partition."""

    count: int = 0
    started: float = 0
    seconds: float = 0
    backoff_until: float = 0
    follows_success: bool = False  # the last outcome was one

    def add_success(self) -> None:
        """End the streak."""
        self.count, self.seconds, self.backoff_until, self.follows_success = 0, 0, 0, True

    def add_failure(self, now: float) -> bool:
        """Count a failure. Returns whether it is the first since the last backoff, and so worth a line in the log."""
        if not self.count:
            self.started = now
        is_news = now >= self.backoff_until
        self.count += 1
        self.follows_success = False
        self.seconds = now - self.started
        self.backoff_until = now + min(1 + self.seconds, LONGEST_BACKOFF_SECONDS)
        return is_news

    @property
    def is_hopeless(self) -> bool:
        """Whether so much has failed for so long that the run should stop."""
        return self.count >= HOPELESS_FAILURES and self.seconds >= s3.retry_seconds()


def raise_if_fatal(partition: PartitionLike, failure: Exception, *, has_upstream: bool) -> None:
    """Stop the run for a failure that no second try could fix."""
    if isinstance(failure, TokenmillError):
        if not isinstance(failure, StorageError):
            raise failure
    elif has_upstream and failure.__traceback__ and is_retryable(failure) and not is_raised_by_tokenmill(failure):
        subject = f"Computing partition {partition.index} of the collection"
        raise UserCodeError(f"{subject} {RAISED}{format_user_traceback(failure)}")


def is_retryable(failure: Exception) -> bool:
    """Whether the failure may be transient, so that the same attempt could succeed next time."""
    return not isinstance(failure, OutOfMemory | KilledWorker | TaskStalled)


def describe_failure(failure: Exception) -> str:
    """The cause of a failure in words, to follow a colon in a message."""
    if isinstance(failure, KilledWorker):
        return "its worker died each time, most likely at its memory limit"
    if isinstance(failure, TaskStalled):
        return "it stopped making progress each time"
    if isinstance(failure, StorageError):
        return failure.with_flags(remedy=False).removesuffix(".")
    frames = traceback.extract_tb(failure.__traceback__)
    place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return redact_credentials(repr(failure)) + place


def give_up_error(
    pool: WorkerPool, failed: Sequence[tuple[PartitionLike, Exception]], kept: str = "The other partitions are kept."
) -> TokenmillError:
    """The error with which a run gives up on these partitions."""
    # Lack of memory comes last, and then the greatest, so that one rerun has enough for all.
    partition, failure = max(failed, key=lambda entry: getattr(entry[1], "needed_bytes", float("inf")))
    if isinstance(failure, OutOfMemory):
        remedy = pool.memory_remedy(failure.needed_bytes)
        return InputError(f"The memory is too small for {failure.what} in {partition}.", f"{remedy}. {kept}")
    cause = f"Gave up on {partition}: {describe_failure(failure)}."
    remedy = f"{_remedy_for(failure, pool.workload.user_code)}. {kept}"
    if others := [str(other) for other, _ in failed if other is not partition]:
        more = [f"and {len(others) - NAMED:,} more"] if len(others) > NAMED else []
        remedy += "\n  ".join([" These failed too:", *others[:NAMED], *more])
    is_users_fault = pool.workload.user_code and isinstance(failure, KilledWorker)
    error = (InputError if is_users_fault else TokenmillError)(cause, remedy)
    error.__cause__ = failure
    return error


def _remedy_for(failure: Exception, user_code: str) -> str:
    if isinstance(failure, KilledWorker) and user_code:
        return f"That limit holds for {user_code} and its subprocesses too. Make it use less memory, or rerun with more"
    if isinstance(failure, KilledWorker):
        return "Rerun with more memory"
    if isinstance(failure, TaskStalled):
        return f"If {user_code or 'it'} is only slow, raise --stall-timeout"
    return "Once that is fixed, rerun the command to resume"
