"""The keywords that `load` and `stream` share."""

from pydantic import NonNegativeInt, PositiveInt

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.values import Emitted, Seed, SettingsGroup, Words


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


class ColumnSettings(SettingsGroup):
    """The columns that `load` is to make, the kept ones that it is to include, and whether it pads."""

    emit: Emitted = ()
    keep: Words = ()
    padding_free: bool = False


def feed_settings(**options: object) -> FeedSettings:
    """Check the keywords, and return them as settings. An invalid one raises InputError."""
    settings = FeedSettings.pick(options, spell=str)
    if settings.rank >= settings.world_size:
        raise InputError(
            f"rank {settings.rank} is not among {settings.world_size} ranks, counted from 0.", "Pass world_size."
        )
    return settings
