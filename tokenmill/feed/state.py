"""The saved state of a loader of `load`: for each dataset, the rows that have been given."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt, ValidationError

from tokenmill.tasks.common.errors import InputError

STATE_VERSION: Literal[2] = 2
UNNAMED = ""  # the name of a dataset that is loaded by itself

Data = Literal["saved", "current"]  # on which version of the data a state goes on
Count = Annotated[int, Field(ge=0, lt=2**62)]


def _check_borders(borders: list[int]) -> list[int]:
    if len(borders) % 2 or borders != sorted(borders):
        raise ValueError("these are no starts and ends of ranges")
    return borders


# By the start of a shard's SHA-256: the start and the end of each range of places that has been given. A row's place is
# its number in the shard, once the rows of each row group are in the epoch's order.
GivenPlaces = dict[str, Annotated[list[Count], AfterValidator(_check_borders)]]


class _Fields(BaseModel):
    model_config = ConfigDict(frozen=True)


class DatasetProgress(_Fields):
    """How far the run has come through one dataset."""

    identity: str  # of the dataset's content
    epoch: Count
    given: list[GivenPlaces] = []  # in that epoch, and in any later one that has begun too
    rows_given: Count = 0  # in all epochs
    debt: FiniteFloat = 0.0  # the tokens that it lacks of its share


class Progress(_Fields):
    """How far the run has come."""

    step: Count  # in all passes
    epoch: Count
    batches: Count  # in that pass
    datasets: dict[str, DatasetProgress]  # with those that have left a mixture, as they may come back


class PoolStart(_Fields):
    """For `batch_tokens`: where a pool of rows starts, counted from the sampler's origin."""

    step: Count
    cursors: list[Count]
    debts: list[FiniteFloat]


class LoaderState(Progress):
    """What `state_dict` returns.

    A loader with the same `plan` goes on with the very batches of an unbroken run, which follow from `origin`. Any
    other loader plans anew from `datasets`.
    """

    version: Literal[2] = STATE_VERSION
    seed: int
    shuffle: bool
    tokenizer: str  # the start of its SHA-256
    is_mixture: bool
    steps: Count | None  # in a pass over a mixture
    trainer: Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None = (
        None  # its ranks and micro-batches
    )
    plan: str  # a hash of the data and of all the settings that may change
    origin: Progress  # the progress at which those last changed
    pool: PoolStart | None = None

    @classmethod
    def parse(cls, state: Mapping[str, Any]) -> Self:
        """Check a saved state. Raises InputError if a field is missing or wrong."""
        try:
            return cls.model_validate(state)
        except ValidationError as error:
            [first, *_] = error.errors()
            cause = first["msg"].removeprefix("Value error, ").lower()
            raise InputError(
                f"The state is damaged at {'.'.join(map(str, first['loc']))}: {cause}.",
                "Pass what state_dict() returned.",
            ) from None
