"""Every check that can be made before work starts: the input, the tokenizer, the output and the memory."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokenmill.flows.budget import needs_of
from tokenmill.flows.child import Child
from tokenmill.flows.cluster import Cluster, check_choice_of_cluster
from tokenmill.flows.progress import Progress
from tokenmill.flows.source import Source, open_source
from tokenmill.tasks.encode.facts import TokenizerFacts, prepare_tokenizer
from tokenmill.tasks.encode.load import save_object
from tokenmill.tasks.files import is_local, naming
from tokenmill.tasks.settings import Settings
from tokenmill.tasks.shape.layout import Layout, layout_of, outputs_of
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.ledger import Ledger


@dataclass(frozen=True)
class Plan:
    """A call that has passed every check. Nothing has been written yet."""

    settings: Settings
    recorded: dict[str, Any]
    source: Source
    tokenizer: TokenizerFacts
    layout: Layout
    ledger: Ledger
    cluster: Cluster
    scratch: Path  # holds the tokenizer's files
    started: float


@contextmanager
def planned(
    source: Any, tokenizer: Any, folder: Folder, client: Any, settings: Settings, progress: Progress
) -> Iterator[Plan]:
    started, run = time.monotonic(), settings.run
    check_choice_of_cluster(run, client)
    opened, ledger = open_source(source, settings, folder), Ledger(folder, overwrite=run.overwrite)
    outputs_of(settings.shape, opened.request)
    with _scratch_in(run.spill_dir) as scratch:
        progress.begin("Loading the tokenizer", None)
        name = os.fspath(tokenizer) if isinstance(tokenizer, str | os.PathLike) else None
        if name is None:
            save_object(tokenizer, scratch)
        with Child("loads the tokenizer", scratch, partial(prepare_tokenizer, name, scratch, settings)) as child:
            facts = child.result()
        layout = layout_of(settings.shape, opened.request, facts)
        identity = {"name": name or getattr(tokenizer, "name_or_path", "") or "an object", "sha256": facts.digest}
        recorded = {"tokenizer": identity, **settings.recorded()}
        ledger.check_settings(recorded)
        if not run.prune:
            ledger.check_inputs(opened.paths)
        remote = opened.is_remote or not is_local(folder.url)
        needs = needs_of(
            reference_bytes=facts.reference_bytes,
            compiled=facts.engine == "compiled",
            remote=remote,
            files=len(opened.files),
        )
        with Cluster(run, client, needs, scratch, progress.say) as cluster:
            yield Plan(settings, recorded, opened, facts, layout, ledger, cluster, scratch, started)


@contextmanager
def _scratch_in(parent: str | None) -> Iterator[Path]:
    with naming(parent := os.path.abspath(parent or tempfile.gettempdir())):
        os.makedirs(parent, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="tokenmill-", dir=parent, ignore_cleanup_errors=True)
    with scratch as path:
        yield Path(path)
