"""The steps of a whole run: which sampler plans each, and how their numbers go on from one pass to the next."""

from collections.abc import Mapping
from functools import lru_cache

from tokenmill.feed.order import SampledDataset
from tokenmill.feed.sampler import RowSampler, Sampler
from tokenmill.feed.settings import LoadSettings
from tokenmill.feed.shares import ShareSchedule
from tokenmill.feed.state import DatasetProgress, Progress
from tokenmill.feed.token_batches import TokenSampler
from tokenmill.tasks.common.errors import InputError

TOO_FEW_ROWS = "The dataset has too few rows for one step.", "Lower the batch size, or exclude fewer records."


class Timeline:
    """The run from its origin on, which is the last change of its data or settings.

    One dataset has a sampler for each epoch. A mixture has one endless sampler, and only starts anew with each pass
    if it has no `steps`. A position is a pass and a count of batches in it.
    """

    def __init__(
        self,
        datasets: Mapping[str, SampledDataset],
        schedule: ShareSchedule,
        settings: LoadSettings,
        origin: Progress | None = None,
    ) -> None:
        self._datasets, self._schedule, self._settings = datasets, schedule, settings
        self.origin = origin or self._start_of(0)
        self._sampler = lru_cache(2)(lambda epoch: self._build(self._origin_in(epoch)))
        self._first_steps = {self.origin.epoch: self.origin.step - self.origin.batches}  # by epoch, as far as known
        self._whole_steps: dict[int, int] = {}

    def _start_of(self, epoch: int) -> Progress:
        fresh = {
            name: DatasetProgress(
                identity=one.table.identity,
                epoch=epoch,
                rows_given=0 if self._settings.is_mixture else epoch * one.rows,
            )
            for name, one in self._datasets.items()
        }
        return Progress(step=0, epoch=epoch, batches=0, datasets=fresh)

    def _origin_in(self, epoch: int) -> Progress:
        return self.origin if epoch == self.origin.epoch else self._start_of(epoch)

    def _build(self, origin: Progress) -> Sampler:
        kind = TokenSampler if self._settings.batch_tokens else RowSampler
        return kind(self._datasets, self._schedule, self._settings, origin)

    def sampler_at(self, epoch: int, batches: int) -> tuple[Sampler, int]:
        """The sampler of a position, and its number for the next step, which is negative before the origin."""
        if steps := self._settings.steps:
            epoch, batches = self.origin.epoch, epoch * steps + batches
        sampler = self._sampler(epoch)
        return sampler, batches - sampler.origin.batches

    def steps_in_whole_epoch(self, epoch: int) -> int:
        """The length of an epoch of one dataset, if nothing changes in it."""
        if not self._settings.batch_tokens:
            epoch = self.origin.epoch + 1  # all have the same
        if epoch not in self._whole_steps:
            is_whole = self._origin_in(epoch) == (start := self._start_of(epoch))
            self._whole_steps[epoch] = (self._sampler(epoch) if is_whole else self._build(start)).count_steps()
        return self._whole_steps[epoch]

    def step_at(self, epoch: int, batches: int) -> int:
        """The number of the step at a position."""
        if self._settings.is_mixture:
            return epoch * (self._settings.steps or 0) + batches
        known = max(one for one in list(self._first_steps) if one <= epoch)
        if known == self.origin.epoch < epoch:
            self._first_steps[known := known + 1] = self.origin.step + self._sampler(self.origin.epoch).count_steps()
        if not self._settings.batch_tokens:
            return self._first_steps[known] + (epoch - known) * self.steps_in_whole_epoch(known) + batches
        for earlier in range(known, epoch):
            self._first_steps[earlier + 1] = self._first_steps[earlier] + self.steps_in_whole_epoch(earlier)
        return self._first_steps[epoch] + batches

    def remember_step(self, epoch: int, batches: int, step: int) -> None:
        """Take note of the step at a position, so that the epochs before it need not be counted."""
        if self._settings.batch_tokens and not self._settings.is_mixture:
            self._first_steps[epoch] = step - batches

    def position_of(self, step: int, current_pass: int) -> tuple[int, int]:
        """The position of a step. The steps of an endless mixture are those of `current_pass`."""
        is_endless = self._settings.is_mixture and not self._settings.steps
        if step < (first := self._origin_in(current_pass).step if is_endless else self.origin.step):
            raise InputError(
                f"Step {step:,} lies before step {first:,}, at which the data or the settings changed.",
                "Make the loader as it was at that step, and load a state of that time if the run had changed before.",
            )
        if self._settings.is_mixture:
            return divmod(step, self._settings.steps) if self._settings.steps else (current_pass, step)
        epoch = max(one for one, first in list(self._first_steps.items()) if first <= step)
        while True:
            sampler, number = self.sampler_at(epoch, batches := step - self.step_at(epoch, 0))
            if sampler.has_step(number):
                return epoch, batches
            if not (length := self.steps_in_whole_epoch(epoch)):
                raise InputError(*TOO_FEW_ROWS)
            is_even = epoch > self.origin.epoch and not self._settings.batch_tokens
            epoch += batches // length if is_even else 1
