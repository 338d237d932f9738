"""What a command declares. Its flags, its step in a job file and its run all follow from that."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from tokenmill.flows.context import FlowContext
from tokenmill.flows.transaction import Plan
from tokenmill.tasks.config.settings import CommandSchema, Settings
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.shape.columns import Objective


@dataclass(frozen=True)
class TextRequest:
    """The raw input of a command such as `tokenize`. Each such command adds its own arguments."""

    source: Any  # as the user gave it: paths, a query, or an object such as a DataFrame
    later_outputs: Sequence[str] = ()  # of a job. They may lie in the input, where a rerun would find them
    tokenizer_is_trained_by_job: bool = False

    @property
    def can_be_read_again(self) -> bool:
        """Whether the input can start over, as an iterator cannot."""
        inputs = self.source.values() if isinstance(self.source, Mapping) else [self.source]
        return not any(isinstance(one, Iterator) for one in inputs)


@dataclass(frozen=True)
class DatasetRequest:
    """The datasets that a command such as `pack` reads."""

    datasets: Mapping[str, Folder]  # by their names in a mixture
    against: Sequence[Folder] = ()

    @property
    def dataset(self) -> Folder:
        """The dataset of a command that reads just one."""
        [folder] = self.datasets.values()
        return folder


Request = TextRequest | DatasetRequest
R = TypeVar("R", bound=Request)


class DatasetTraits(NamedTuple):
    """What decides whether a dataset suits a command. A job foresees it for one that is yet to be made."""

    path: str
    is_packed: bool
    is_padded: bool
    objective: Objective | None
    is_text: bool


class StepForecast(NamedTuple):
    """What a job knows of a step before the step's datasets are all there."""

    settings: Settings
    names: Sequence[str]  # of the datasets of a mixture
    datasets: Sequence[DatasetTraits]  # those that are yet to be made

    @property
    def dataset(self) -> DatasetTraits:
        """The dataset of a command that reads just one."""
        [dataset] = self.datasets
        return dataset


@dataclass(frozen=True)
class Command(Generic[R]):
    """A command that writes an output.

    Attributes:
        schema: Its name and its settings.
        request: The type that holds its input, and its arguments that are no settings.
        plan: Makes every check, writes nothing, and returns what to run.
        arguments: The fields of a TextRequest that are keys of a job's step, beside `input` and `output`.
        takes_against: Whether it compares its dataset with others.
        reads_several: Whether it takes several datasets by their names.
        split_names: Names the datasets that it writes inside its output, if the output is not itself one.
        check_forecast: Refuses a job's step before the earlier steps run, if their datasets will not suit it.
        compared_late: The settings that only `plan` can compare with an earlier run's, so a job does not do it ahead.
        redone_in_full: Says what a rerun must do again for all of the input, however little of that is new.
    """

    schema: CommandSchema
    request: type[R]
    plan: Callable[[FlowContext, R], Plan]
    arguments: Collection[str] = ()
    takes_against: bool = False
    reads_several: bool = False
    split_names: Callable[[Settings], Collection[str]] = lambda settings: ()
    check_forecast: Callable[[StepForecast], object] = lambda forecast: None
    compared_late: Collection[str] = ()
    redone_in_full: str = ""

    @property
    def reads_text(self) -> bool:
        """Whether it reads raw input, and not datasets."""
        return issubclass(self.request, TextRequest)
