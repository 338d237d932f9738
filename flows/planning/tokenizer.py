"""Load the user's tokenizer, in a child process unless that would cost more than it saves."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tokenmill.flows.context import FlowContext
from tokenmill.flows.planning.source import estimate_cleaning_bytes, measure_if_small
from tokenmill.flows.runtime.budget import SMALL_BYTES, memory_needs, required_worker_limit
from tokenmill.flows.runtime.child import run_in_child, send_to_parent, without_torch
from tokenmill.tasks.common.errors import NeedsOwnProcess
from tokenmill.tasks.common.memory import WORKING_BYTES
from tokenmill.tasks.config.formats import FORMATS
from tokenmill.tasks.encode.encoder import ENGINE_MEMORY_FACTOR
from tokenmill.tasks.encode.load import get_tokenizer_name, save_tokenizer_object
from tokenmill.tasks.encode.tokenizer_info import TokenizerInfo
from tokenmill.tasks.io.files import File
from tokenmill.tasks.pipeline.source import Source
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.pipeline.tokenizer import prepare_tokenizer
from tokenmill.tasks.shape.columns import Objective

EXPANSION = 10  # that is allowed for, from a compressed file to its text


def find_room_for_reference(context: FlowContext, sources: Collection[Source]) -> int:
    """The bytes that a tokenizer may take on the reference engine, if the sources are done sooner than compiling.

    That engine needs more memory, so it is used only where the run would fit even if its input were one word.
    """
    pool, run = context.pool, context.settings.run
    if (
        run.engine != "auto"
        or pool.is_external
        or run.worker_memory
        or (size := measure_if_small(context, sources)) is None
    ):
        return 0
    size += sum(file.size * (EXPANSION - 1) for one in sources for file in one.files if _may_be_compressed(file))
    if size > 2 * SMALL_BYTES:
        return 0
    needs = memory_needs(reference_bytes=0, compiled=False, remote=True, files=sum(len(one.files) for one in sources))
    worker_bytes = required_worker_limit(needs, max(size * ENGINE_MEMORY_FACTOR["reference"], WORKING_BYTES))
    cleaning_bytes = estimate_cleaning_bytes(next(iter(sources)).spec)
    return (pool.ceiling - needs.driver_bytes) // (run.workers or 1) - worker_bytes - cleaning_bytes


def _may_be_compressed(file: File) -> bool:
    kind = FORMATS[file.format]
    return not ((kind.is_text or kind.is_database) and file.name.lower().endswith(kind.suffixes))


def load_tokenizer(
    tokenizer: Any,
    spec: RecordSpec,
    folder: Path,
    say: Callable[[str], None],
    *,
    encodes_here: bool,
    reference_room: int = 0,
) -> TokenizerInfo:
    """Leave the tokenizer's files in `folder`, compile for it if need be, and return what a run must know of it.

    Even parsing it leaves some memory behind, so only a process that is to use it does that itself. If the
    tokenizer fits in `reference_room` bytes, the reference engine is used in place of compiling.
    """
    if (name := get_tokenizer_name(tokenizer)) is None:
        save_tokenizer_object(tokenizer, folder, with_target=spec.renderer.objective is Objective.TARGET)
    prepare = partial(prepare_tokenizer, name, folder, spec.settings, spec.renderer, reference_room=reference_room)
    if encodes_here:
        with suppress(NeedsOwnProcess):
            return prepare(say, is_driver=True)
    return run_in_child("loads the tokenizer", folder, partial(without_torch, partial(prepare, send_to_parent)), say)
