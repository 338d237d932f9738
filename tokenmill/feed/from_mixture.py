"""The loader of `tokenmill.load` for several datasets, which it mixes by shares of their tokens."""

from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from tokenmill.feed.exclude import RecordIds
from tokenmill.feed.from_dataset import DatasetLoader
from tokenmill.feed.order import SampledDataset
from tokenmill.feed.settings import ColumnSettings, LoadSettings
from tokenmill.feed.shares import ShareSchedule
from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.dataset.stored import StoredDataset
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.mix.mixture import DATASET, Mixture, SourceDataset, repeat_warnings
from tokenmill.tasks.shape.columns import ColumnRole


class MixtureLoader(DatasetLoader):
    """The loader of a mixture. Its batches are one endless sequence, and each pass takes the next `steps` of them."""

    def __init__(
        self,
        folders: Mapping[str, Folder],
        settings: LoadSettings,
        columns: ColumnSettings,
        excluded: RecordIds,
        pinned: Collection[str],
        share: Any,
    ) -> None:
        self._asked_shares = share
        columns = columns.model_copy(update={"keep": (*columns.keep, DATASET.name)})
        super().__init__(folders, settings, columns, excluded, pinned)

    def __len__(self) -> int:
        if self._settings.steps is None:
            raise TypeError("A mixture has a length only with steps=N.")
        return self._settings.steps

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        length = plural(self._settings.steps, "step") + " a pass" if self._settings.steps else "endless"
        return f"<tokenmill loader of {quote_names(self._datasets)}: {length}>"

    @property
    def shares(self) -> dict[str, float]:
        """Each dataset's share of the tokens at the next step."""
        position = self._epoch_state.reached()
        step = self._timeline().step_at(position.epoch, position.batches)
        return dict(zip(self._datasets, self._schedule.at(step), strict=True))

    def epochs(self, taken: int | None = None) -> dict[str, float]:
        """How many times all the ranks together have gone through each dataset. `taken` is as for `state_dict`.

        Example:
            >>> loader = tokenmill.load({"web": "out", "code": "out"}, batch_size=8, steps=10)
            >>> loader.epochs()
            {'code': 0.0, 'web': 0.0}
        """
        position = self._position(taken)
        sampler, number = self._timeline().sampler_at(position.epoch, position.batches)
        progress = sampler.progress_after(number)
        return {name: progress[name].rows_given / max(dataset.rows, 1) for name, dataset in self._datasets.items()}

    def _open_sources(self, folders: Mapping[str, Folder]) -> Mapping[str, SourceDataset]:
        return Mixture.open(folders).sources

    def _describe_rows(self, datasets: Mapping[str, SampledDataset]) -> tuple[StoredDataset, str]:
        return Mixture(datasets).stored, "The mixture"

    def _parse_schedule(self, datasets: Mapping[str, SampledDataset]) -> ShareSchedule:
        schedule = ShareSchedule.parse(self._asked_shares, Mixture(datasets).tokens, ramp=self._settings.ramp)
        for (name, dataset), has_share in zip(datasets.items(), np.any(schedule.shares, axis=0), strict=True):
            if has_share and not dataset.rows:
                raise InputError(f"Every record of {name!r} is excluded.", "Leave it out of the mixture.")
        return schedule

    def _warnings(self) -> Iterator[str]:
        mixture, settings, steps = Mixture(self._datasets), self._settings, self._settings.steps or 0
        yield from mixture.dropped_column_warnings(
            [role for role in ColumnRole if role not in (ColumnRole.RECORD, ColumnRole.MASK)]
        )
        rows_per_token = np.array([dataset.rows / max(dataset.tokens, 1) for dataset in self._datasets.values()])
        taken = np.zeros(len(rows_per_token))
        for (start, end), shares in zip(pairwise([*self._schedule.starts, steps]), self._schedule.shares, strict=True):
            step_tokens = settings.token_budget * settings.parts or settings.global_batch_size / (
                rows_per_token @ shares
            )
            taken += max(min(end, steps) - start, 0) * step_tokens * np.array(shares)
        yield from repeat_warnings(dict(zip(self._datasets, taken.tolist(), strict=True)), mixture.tokens)
