"""The keywords that `load` and `stream` share."""

from pydantic import NonNegativeInt, PositiveInt

from tokenmill.tasks.errors import InputError
from tokenmill.tasks.setting_types import Emitted, Group, Seed, Words


class FeedSettings(Group):
    batch_size: PositiveInt | None = None  # None for single rows
    shuffle: bool = False
    seed: Seed = 0
    rank: NonNegativeInt = 0
    world_size: PositiveInt = 1
    drop_last: bool = False
    steps: PositiveInt | None = None

    @property
    def rows_a_step(self) -> int:
        return self.batch_size or 1


class ColumnSettings(Group):
    emit: Emitted = ()
    keep: Words = ()


def feed_settings(**options: object) -> FeedSettings:
    settings = FeedSettings.pick(options, spell=str)
    if settings.rank >= settings.world_size:
        raise InputError(
            f"rank {settings.rank} is not among {settings.world_size} ranks, counted from 0. Pass world_size."
        )
    return settings
