"""The keywords that `load` and `stream` share."""

from typing import Self, TypeVar

from pydantic import NonNegativeInt, PositiveInt

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.config.values import Emitted, Seed, SettingsGroup, Words

Group = TypeVar("Group", bound="FeedSettings")


class FeedSettings(SettingsGroup):
    """The settings that decide the size and the order of batches, and this rank's share of them."""

    batch_size: PositiveInt | None = None  # None for single rows
    shuffle: bool = False
    seed: Seed = 0
    rank: NonNegativeInt = 0
    world_size: PositiveInt = 1
    drop_last: bool = False
    steps: PositiveInt | None = None

    @property
    def rows_per_step(self) -> int:
        """The number of rows in a full batch, which is 1 for single rows."""
        return self.batch_size or 1

    @property
    def global_batch_size(self) -> int:
        """The number of rows in a full step, over all ranks."""
        return self.rows_per_step * self.world_size


class LoadSettings(FeedSettings):
    """What else decides the batches of `load`."""

    batch_tokens: PositiveInt | None = None
    ramp: bool = False
    is_global: bool = False  # the user gave `global_batch_size`
    is_mixture: bool = False
    is_for_trainer: bool = False
    micro_batches: PositiveInt = 1  # into which a Trainer's gradient accumulation divides a rank's rows of a step

    @property
    def parts(self) -> int:
        """The number of batches in a step, over all ranks."""
        return self.world_size * self.micro_batches

    @property
    def own_parts(self) -> range:
        """The numbers of this rank's batches in a step."""
        return range(self.rank * self.micro_batches, (self.rank + 1) * self.micro_batches)

    @property
    def global_batch_size(self) -> int:
        """The number of rows in a full step, over all ranks."""
        return self.rows_per_step * self.parts

    @property
    def token_budget(self) -> int:
        """`batch_tokens`, or 0."""
        return self.batch_tokens or 0

    @property
    def has_lanes_by_rank(self) -> bool:
        """Whether each rank has lanes of its own, which shuffles widely but ties the order to the ranks."""
        return not (self.is_global or self.is_mixture or self.batch_tokens)

    @property
    def least_step_rows(self) -> int:
        """The last step gets a row for each batch, unless steps are to be the same for any number of ranks."""
        return 1 if self.is_global and not self.is_for_trainer else self.parts

    def for_trainer(self, rank: int, world_size: int, micro_batches: int) -> Self:
        """The settings of one of a Trainer's processes. `batch_size` and `batch_tokens` are for one forward pass."""
        update = {"rank": rank, "world_size": world_size, "micro_batches": micro_batches, "is_for_trainer": True}
        if self.is_global:
            update["batch_size"], rest = divmod(self.global_batch_size, world_size * micro_batches)
            if rest:
                raise InputError(
                    f"global_batch_size {self.global_batch_size:,} cannot be divided among "
                    f"{plural(world_size, 'rank')} with {plural(micro_batches, 'step')} of gradient accumulation.",
                    f"Choose a multiple of {world_size * micro_batches:,}.",
                )
        return self.model_copy(update=update)

    def count_left_over(self, rows: int) -> int:
        """The rows that an epoch of this many leaves out. A Trainer cannot take an empty batch, so it may drop some."""
        lacks_rows = self.is_for_trainer and rows < -(-rows // self.global_batch_size) * self.parts
        return rows % self.global_batch_size if self.drop_last or lacks_rows else 0

    @property
    def plan_key(self) -> list[object]:
        """The settings that decide each step's rows. If one differs, a resumed loader plans anew."""
        is_even = self.is_mixture or self.drop_last or self.parts == 1
        if self.batch_tokens:
            return [self.batch_tokens, self.world_size, self.parts, is_even or self.is_for_trainer]
        ending = [self.least_step_rows, self.is_for_trainer and self.parts > 1]
        ending = [] if self.is_mixture or self.drop_last else ending
        return [self.global_batch_size, self.has_lanes_by_rank and self.parts, ending]


class ColumnSettings(SettingsGroup):
    """The columns that `load` is to make, the kept ones that it is to include, and whether it pads."""

    emit: Emitted = ()
    keep: Words = ()
    padding_free: bool = False


def check_settings(kind: type[Group], **options: object) -> Group:
    """Check the keywords, and return them as settings. An invalid one raises InputError."""
    settings = kind.pick(options, spell=str)
    if settings.rank >= settings.world_size:
        raise InputError(
            f"rank {settings.rank} is not among {settings.world_size} ranks, counted from 0.", "Pass world_size."
        )
    return settings
