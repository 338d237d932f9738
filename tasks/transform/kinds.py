"""What a transform provides, and which of them the settings ask for."""

from collections import Counter
from collections.abc import Collection
from typing import Protocol

from tokenmill.tasks.common.memory import TaskMemory
from tokenmill.tasks.config.groups import TransformSettings
from tokenmill.tasks.sources.partition import RawBatch
from tokenmill.tasks.sources.request import SOURCE, ReadRequest
from tokenmill.tasks.transform.map import DecodeText, MapTransform
from tokenmill.tasks.transform.where import WhereFilter


class Transform(Protocol):
    """One step from a raw batch to another. The reader counts the records that it drops or adds."""

    def apply(self, batch: RawBatch, memory: TaskMemory, counts: Counter[str]) -> RawBatch:
        """Transform one batch, and add to the `counts` of the summary.

        The batch is never empty and has no faults. A fault in the result drops that record or makes it a bad one.
        """


def build_transforms(
    settings: TransformSettings,
    input_columns: Collection[str],
    made_columns: Collection[str],
    request: ReadRequest,
    *,
    decode: bool,
) -> list[Transform]:
    """The transforms before cleaning, in the order in which they run.

    A condition runs before the functions, unless its column is among the `made_columns`, which the input lacks.

    `decode` asks for Python values in every column, which the functions need anyway.
    """
    early = [condition for condition in settings.conditions if not settings.map or condition.column not in made_columns]
    late = [condition for condition in settings.conditions if condition not in early]
    passed = tuple(map(WhereFilter, early))
    used = [name for name, flag in request.flags.items() if flag != "--where" or name in made_columns]
    used += [*(request.side.used if request.side else ()), *(name for name in request.settings.keep if name == SOURCE)]
    return [
        *passed,
        *([DecodeText(tuple(input_columns))] if decode else []),
        *(
            MapTransform(function, settings.batch_format, request.text_columns, tuple(used), passed)
            for function in settings.functions
        ),
        *map(WhereFilter, late),
    ]
