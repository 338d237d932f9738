"""transformers' `Trainer`, fed by a loader of `tokenmill.load`, whose state goes into each checkpoint."""

import copy
import inspect
import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, count, islice, repeat
from pathlib import Path
from typing import Any

import pyarrow as pa
import transformers
from transformers.trainer_utils import get_last_checkpoint

from tokenmill.dataset import Dataset
from tokenmill.feed.blocks import Batch
from tokenmill.feed.collate import NO_BORDERS, POSITION_IDS
from tokenmill.feed.epoch_state import LoaderPosition, LoaderWorker
from tokenmill.feed.from_dataset import DatasetLoader
from tokenmill.feed.loader import Loader, log
from tokenmill.feed.settings import ColumnSettings
from tokenmill.feed.state import UNNAMED, Data
from tokenmill.feed.timeline import TOO_FEW_ROWS
from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.dataset.locate import output_root
from tokenmill.tasks.mix.mixture import DATASET
from tokenmill.tasks.shape.columns import INPUT_IDS, LABELS, ColumnRole, Objective

STATE_FILE = "tokenmill_loader.json"  # in a checkpoint

# Columns that go to a model only if it has an argument of their name.
OPTIONAL_ROLES = (ColumnRole.MASK, ColumnRole.SEGMENTS, ColumnRole.ALIGNMENT, ColumnRole.LENGTH, ColumnRole.RECORD)


class TrainerMixin:
    """Lets a subclass of transformers' `Trainer` take a loader as its `train_dataset`. Name it first among the bases.

    One step of the loader is one step of the optimizer. Processes and gradient accumulation divide its rows.

    Example:
        >>> class Tuner(tokenmill.TrainerMixin, trl.SFTTrainer): ...  # doctest: +SKIP
    """

    args: Any
    model: Any
    state: Any
    loader: DatasetLoader | None = None  #: the `train_dataset`, as it is divided among this run's processes

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Callable[[list[dict[str, Any]]], Batch] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *more: Any,
        **keywords: Any,
    ) -> None:
        self._given_loader = given = _as_loader(train_dataset)
        self._given_collator = data_collator
        if isinstance(eval_dataset, Loader | Dataset):
            eval_dataset = _as_dataset(eval_dataset)
            data_collator, eval_dataset = data_collator or eval_dataset.collator(), eval_dataset.to_hf()
        rows = train_dataset if given is None else _stand_in_rows()
        self._trainer.__init__(model, args, data_collator, rows, eval_dataset, *more, **keywords)
        if given is not None:
            self.train_dataset = given
            self.args.ignore_data_skip = True  # the loader finds its own place
            self._trainer.add_callback(_PlaceKeeper(self))
            self._start_loader()

    @property
    def _trainer(self) -> Any:
        """The methods of the trainer that this is mixed into."""
        return super()

    def train(self, resume_from_checkpoint: Any = None, *more: Any, data: Data = "saved", **keywords: Any) -> Any:
        """Train as the trainer does. `data` is passed to `load_state_dict` with the state of a checkpoint."""
        if self._given_loader is not None:
            loader = self._start_loader()
            is_latest = resume_from_checkpoint is True and Path(self.args.output_dir).is_dir()
            checkpoint = get_last_checkpoint(self.args.output_dir) if is_latest else resume_from_checkpoint
            if checkpoint and checkpoint is not True:
                saved = _read_checkpoint(Path(checkpoint))
                loader.load_state_dict(saved["loader"], data=data)
                self._first_step = saved["first_step"]
        return self._trainer.train(resume_from_checkpoint, *more, **keywords)

    def save_model(self, output_dir: str | None = None, *more: Any, **keywords: Any) -> None:
        """Save the model. A checkpoint gets the loader's state too, before the files that make it complete."""
        self._trainer.save_model(output_dir, *more, **keywords)
        if self.loader is not None and output_dir and getattr(self, "is_in_train", False) and self.args.should_save:
            state = self.loader._state_at(self._position_of(self.state.global_step), LoaderWorker())
            Path(output_dir, STATE_FILE).write_text(json.dumps({"first_step": self._first_step, "loader": state}))

    def get_train_dataloader(self) -> Any:
        """The batches for one of the trainer's epochs."""
        return self._trainer.get_train_dataloader() if self.loader is None else _EpochBatches(self)

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any) -> Any:
        """Count `num_train_epochs` by the loader's own epochs, whose lengths can differ."""
        if self.loader is not None and args.max_steps < 0:
            if not self._steps_per_epoch:
                raise InputError("A mixture with no steps= never ends.", "Pass steps=, or max_steps to the trainer.")
            timeline, (part, whole) = self.loader._timeline(), math.modf(args.num_train_epochs)
            whole = max(int(whole), 0 if self.loader._settings.steps else timeline.origin.epoch)
            end = timeline.step_at(whole, math.ceil(part * self._steps_per_epoch))
            args = copy.copy(args)
            args.max_steps = max(end - self._first_step, 1)
        return self._trainer.set_initial_training_values(args, dataloader, *more)

    def get_total_train_batch_size(self, args: Any) -> int:
        """The rows in a step, for the trainer's logs."""
        if self.loader is None or self.loader._settings.batch_tokens:
            return int(self._trainer.get_total_train_batch_size(args))
        return self.loader._settings.global_batch_size

    def _start_loader(self) -> DatasetLoader:
        """Copy the user's loader for this run's processes and this model, with any state that it has loaded."""
        given, trainer, is_first = self._given_loader, self._trainer, self.loader is None
        assert given is not None
        sharing = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size()  # these get the same batches
        rank, world_size = self.args.process_index // sharing, self.args.world_size // sharing
        settings = given._settings.for_trainer(rank, world_size, self.args.gradient_accumulation_steps)
        columns = given._columns if self._given_collator else _choose_columns(given, self.model)
        self.loader = loader = given._copy_with(settings, columns)
        if given._states_loaded:
            loader.load_state_dict(given.state_dict())
        given._trainers_copy = loader
        self._first_step = loader.state_dict()["step"]  # the loader's step at the trainer's step 0
        if not loader:
            raise InputError(*TOO_FEW_ROWS)
        if loader.rows_left_over != given.rows_left_over and rank == 0 and is_first:
            log.warning(f"Each epoch leaves out {plural(loader.rows_left_over, 'row')}, which do not fill a step.")
        return loader

    @property
    def _steps_per_epoch(self) -> int | None:
        assert self.loader is not None
        settings = self.loader._settings
        return settings.steps if settings.is_mixture else self.loader._timeline().steps_in_whole_epoch(0)

    def _position_of(self, global_step: int) -> LoaderPosition:
        assert self.loader is not None
        current_pass = self.loader._epoch_state.reached().epoch
        return LoaderPosition(*self.loader._timeline().position_of(self._first_step + global_step, current_pass))

    def _batches_from(self, global_step: int) -> Iterator[Batch]:
        """This process's batches from a step on, through all later epochs."""
        from tokenmill.feed.tensors import to_tensors

        loader, collator = self.loader, self._given_collator
        assert loader is not None
        unwanted = _unwanted_columns(loader, self.model, removes_unused=self.args.remove_unused_columns)

        def collate(rows: pa.RecordBatch | None) -> Batch:
            if collator:
                return collator(rows.drop_columns([*unwanted & {*rows.schema.names}]).to_pylist() if rows else [])
            return to_tensors({name: value for name, value in loader._collate(rows).items() if name not in unwanted})

        start = self._position_of(global_step)
        starts = chain([start], map(LoaderPosition, count(start.epoch + 1)))
        return map(collate, chain.from_iterable(map(loader._rows_for, starts, repeat(LoaderWorker()))))


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """transformers' `Trainer` for a loader of `tokenmill.load`. It needs no collator, columns or batch size.

    Example:
        >>> loader = tokenmill.load("out", global_batch_size=64, shuffle=True)  # doctest: +SKIP
        >>> tokenmill.Trainer(model, arguments, train_dataset=loader).train()  # doctest: +SKIP
    """


class _EpochBatches:
    """Stands in for a DataLoader. Each pass goes from the trainer's step to the end of the epoch that it counts."""

    def __init__(self, trainer: TrainerMixin) -> None:
        self._trainer, self._steps = trainer, trainer._steps_per_epoch
        self._accumulated = int(trainer.args.gradient_accumulation_steps)

    def __len__(self) -> int:
        if self._steps is None:
            raise TypeError("A mixture has a length only with steps=N.")
        return self._steps * self._accumulated

    def __iter__(self) -> Iterator[Batch]:
        step = self._trainer.state.global_step
        batches = self._steps and (self._steps - step % self._steps) * self._accumulated
        return islice(self._trainer._batches_from(step), batches)


class _PlaceKeeper(transformers.TrainerCallback):
    """Keeps the loader's place and the trainer's epoch in line with the steps that have been trained."""

    def __init__(self, trainer: TrainerMixin) -> None:
        self._trainer = trainer

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        loader, position = self._trainer.loader, self._trainer._position_of(state.global_step)
        assert loader is not None
        loader._epoch_state.set_next_pass_start(position)
        # A trainer that skips no batches on resuming would count from the resumed step.
        if not (steps := self._trainer._steps_per_epoch):
            state.epoch = state.global_step / state.max_steps
        elif position.batches:
            timeline = loader._timeline()
            left = timeline.step_at(position.epoch + 1, 0) - timeline.step_at(position.epoch, position.batches)
            state.epoch = position.epoch + max(1 - left / steps, 0)
        else:
            state.epoch = float(position.epoch)


def _as_loader(train_dataset: Any) -> DatasetLoader | None:
    """The loader behind a `train_dataset`, or None if that is none of ours."""
    loader = getattr(train_dataset, "_loader", train_dataset)  # that of `torch()`
    if isinstance(loader, Dataset | Loader) and not isinstance(loader, DatasetLoader):
        raise InputError("train_dataset must be a loader of tokenmill.load.", "Pass tokenmill.load(DIR, ...).")
    if not isinstance(loader, DatasetLoader):
        return None
    if loader._settings.batch_size is None:
        raise InputError("The loader gives single rows.", "Give it a global_batch_size, a batch_size or batch_tokens.")
    if loader._stored.objective is Objective.PREFERENCE:
        raise InputError("The trainers of preferences read their data themselves.", "Pass the dataset's to_hf().")
    return loader


def _as_dataset(eval_dataset: Loader | Dataset) -> Dataset:
    """The trainer divides rows for evaluation itself, so that each counts once."""
    if isinstance(eval_dataset, Dataset):
        return eval_dataset
    if not isinstance(eval_dataset, DatasetLoader) or eval_dataset._settings.is_mixture or len(eval_dataset._excluded):
        raise InputError("eval_dataset must be one whole dataset.", "Pass tokenmill.open(DIR).")
    return Dataset(output_root(eval_dataset._datasets[UNNAMED].table.folder), eval_dataset.version)


def _stand_in_rows() -> Any:
    """Rows for the trainer to prepare in place of the loader. TRL takes only those of `datasets`, and imports it."""
    rows = [{INPUT_IDS.name: [0, 0], LABELS.name: [0, 0]}]
    return sys.modules["datasets"].Dataset.from_list(rows) if "datasets" in sys.modules else rows


def _read_checkpoint(checkpoint: Path) -> Mapping[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        saved: Mapping[str, Any] = json.loads((checkpoint / STATE_FILE).read_text())
        return saved
    raise InputError(
        f"{checkpoint} has no sound {STATE_FILE}, so the rows that the model has seen are not known.",
        "Resume from a checkpoint of tokenmill.Trainer, or load the model from this one and start a new run.",
    )


def _choose_columns(loader: DatasetLoader, model: Any) -> ColumnSettings:
    """Give a language model its labels, and keep packed documents apart."""
    stored, columns = loader._stored, loader._columns
    if stored.is_packed and POSITION_IDS not in _argument_names(model):
        raise InputError("The model takes no `position_ids`, so packed documents cannot be kept apart.", NO_BORDERS[1])
    if LABELS.name not in (*stored.schema.names, *columns.emit):
        is_seq2seq = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        if is_seq2seq or not getattr(model, "can_generate", lambda: True)():
            raise InputError(
                f"The dataset has no labels, and {type(model).__name__} is no causal language model.",
                "Tokenize with --label or --target, or pass a data_collator that makes them.",
            )
        columns = columns.model_copy(update={"emit": (*columns.emit, LABELS.name)})
    return columns.model_copy(update={"padding_free": columns.padding_free or stored.is_packed})


def _unwanted_columns(loader: DatasetLoader, model: Any, *, removes_unused: bool) -> set[str]:
    optional = {column.name for column in loader._stored.columns if column.role in OPTIONAL_ROLES} | {"length"}
    return (optional - {LABELS.name} - _argument_names(model) if removes_unused else set()) | {DATASET.name}


def _argument_names(model: Any) -> set[str]:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
    return set(inspect.signature(inner.forward).parameters)
