"""Load the user's tokenizer, in a child process unless that would cost more than it saves."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tokenmill.flows.runtime.child import run_in_child, send_to_parent, without_torch
from tokenmill.tasks.common.errors import NeedsOwnProcess
from tokenmill.tasks.encode.load import get_tokenizer_name, save_tokenizer_object
from tokenmill.tasks.encode.tokenizer_info import TokenizerInfo
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.pipeline.tokenizer import prepare_tokenizer
from tokenmill.tasks.shape.columns import Objective


def load_tokenizer(
    tokenizer: Any, spec: RecordSpec, folder: Path, say: Callable[[str], None], *, encodes_here: bool
) -> TokenizerInfo:
    """Leave the tokenizer's files in `folder`, compile for it if need be, and return what a run must know of it.

    Even parsing it leaves some memory behind, so only a process that is to use it does that itself.
    """
    if (name := get_tokenizer_name(tokenizer)) is None:
        save_tokenizer_object(tokenizer, folder, with_target=spec.renderer.objective is Objective.TARGET)
    prepare = partial(prepare_tokenizer, name, folder, spec.settings, spec.renderer)
    if encodes_here:
        with suppress(NeedsOwnProcess):
            return prepare(say, is_driver=True)
    return run_in_child("loads the tokenizer", folder, partial(without_torch, partial(prepare, send_to_parent)), say)
