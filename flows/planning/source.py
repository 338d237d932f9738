"""Open a flow's input, fit it to what the output has already, and size the pool for it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import pairwise

from tokenmill.flows.command import TextRequest
from tokenmill.flows.context import FlowContext
from tokenmill.flows.output.resume import EarlierRuns
from tokenmill.flows.runtime.budget import SMALL_BYTES, memory_needs
from tokenmill.flows.runtime.collections import open_collection
from tokenmill.flows.runtime.pool import Workload
from tokenmill.tasks.cleaning.decontaminate import estimate_index_bytes
from tokenmill.tasks.cleaning.language import MODEL_BYTES
from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.config.settings import Settings
from tokenmill.tasks.encode.cache import cache_folder
from tokenmill.tasks.io.files import absolute_url, is_local
from tokenmill.tasks.pipeline.source import (
    DaskSource,
    FileSource,
    Source,
    TableSource,
    is_dask_collection,
    open_server_table,
    open_source,
)
from tokenmill.tasks.pipeline.spec import RecordSpec
from tokenmill.tasks.sources.layouts import files_by_split
from tokenmill.tasks.sources.overlap import OutputGuard
from tokenmill.tasks.sources.plan import (
    UNGROUPED_FILES,
    count_ungrouped_files,
    extraction_memory,
    file_to_extract,
    may_share_partition,
)
from tokenmill.tasks.sources.sql.query import find_server_url


def open_input(context: FlowContext, request: TextRequest, settings: Settings) -> Source:
    """The flow's input as a source, whichever kind it is."""
    outputs = {"--output": context.output, "--dropped": context.dropped}
    working_folders = [str(context.pool.scratch), str(cache_folder()), *request.later_outputs]
    guard = OutputGuard({flag: absolute_url(folder.url) for flag, folder in outputs.items() if folder}, working_folders)
    if is_dask_collection(request.source):
        source: Source = open_collection(request.source, settings)
    elif (url := find_server_url(request.source)) and not settings.read.query:
        source = open_server_table(url, settings, context.resources)
    else:
        source = open_source(request.source, settings, guard, context.progress.say_once)
    for file in source.spec.eval_sets.files if source.spec.eval_sets else ():
        guard.check_input(file.url)
    return source


def open_splits(context: FlowContext, request: TextRequest, settings: Settings) -> dict[str, Source]:
    """A source for each split: the values of a dict such as a `DatasetDict`, or else the input's files by name."""
    if isinstance(request.source, Mapping):
        if not request.source or not all(re.fullmatch(r"[^\W_][\w.-]*", str(name)) for name in request.source):
            raise InputError(
                f"splits: {quote_names(request.source)} cannot name folders.", "Use names such as 'train'."
            )
        return {
            str(name): open_input(context, replace(request, source=data), settings)
            for name, data in request.source.items()
        }
    source = open_input(context, request, settings)
    if not source.files:
        raise InputError(
            "splits goes by the names of files.", "Pass files, or a dict such as {'train': ..., 'test': ...}."
        )
    return {name: replace(source, files=files) for name, files in files_by_split(source.files).items()}


def choose_file_grouping(context: FlowContext, source: Source) -> Source:
    """Choose which of the source's files are grouped, and which one is split by extracting it."""
    if not isinstance(source, FileSource):
        return source
    run = context.settings.run
    ungrouped = count_ungrouped_files(len(source.files), keep_missing=run.keep_missing)
    # The other files decide which one is extracted. Under --keep-missing, a file's shards must not depend on them.
    may_extract = not (run.dry_run or run.keep_missing)
    request, size = source.spec.request, run.partition_size
    extracted = file_to_extract(source.files, request, size) if may_extract else None
    return replace(source, ungrouped=ungrouped, extracted=extracted)


def say_if_regrouped(context: FlowContext, source: FileSource, earlier: EarlierRuns) -> None:
    """Say so if the count of files has passed `UNGROUPED_FILES` since the last run, which makes this rerun slow."""
    run, now = context.settings.run, len(source.files)
    if run.keep_missing or context.settings.read.limit or not earlier.is_finished or earlier.is_overwriting:
        return
    receipts = earlier.indexes[earlier.output]
    if now <= UNGROUPED_FILES:
        is_regrouped = any(len(receipt["inputs"]) > 1 for receipt in receipts)
    else:
        is_small = (may_share_partition(file, run.partition_size) for file in source.files)
        before = len({path for receipt in receipts for path in receipt["inputs"]})
        is_regrouped = before <= UNGROUPED_FILES and any(map(all, pairwise(is_small)))
    if is_regrouped:
        context.progress.say_once(
            f"The input of {earlier.output} now has {plural(now, 'file')}. Small files share partitions only when "
            f"there are over {UNGROUPED_FILES}, so this run regroups them and reads them again."
        )


def size_pool_for(
    context: FlowContext, sources: Collection[Source], *, tokenizer_bytes: int, compiled: bool, loaded_bytes: int = 0
) -> None:
    """Tell the pool what its workers will hold and run. Raises InputError if the ceiling is too small for that."""
    spec, has_bag = next(iter(sources)).spec, any(isinstance(source, DaskSource) for source in sources)
    user_code = [f"the function {name}" for name in spec.function_names]
    if has_bag:
        user_code.append("each partition of the collection")
    files = [
        *(file for source in sources for file in source.files),
        *(spec.eval_sets.files if spec.eval_sets else ()),
    ]
    urls = [*(folder.url for folder in (context.output, context.dropped) if folder), *(file.url for file in files)]
    needs = memory_needs(
        reference_bytes=tokenizer_bytes,
        cleaning_bytes=estimate_cleaning_bytes(spec),
        compiled=compiled or bool(spec.settings.cleaning.filter),
        remote=not all(map(is_local, urls)),
        database=any(isinstance(source, TableSource) for source in sources),
        files=sum(len(source.files) for source in sources),
        members=sum(file.member is not None for source in sources for file in source.files),
        user_code=bool(user_code),
        collection=has_bag,
        loaded_bytes=loaded_bytes,
        extracting_bytes=max(extraction_memory(one.extracted) if isinstance(one, FileSource) else 0 for one in sources),
    )
    context.pool.set_budget(needs, Workload(" and ".join(user_code), reads_collection=has_bag))


def estimate_cleaning_bytes(spec: RecordSpec) -> int:
    """What a worker holds to identify languages and to find test items."""
    index_bytes = estimate_index_bytes(spec.eval_sets.counts["ngrams"]) if spec.eval_sets else 0
    return MODEL_BYTES * bool(spec.settings.cleaning.language) + index_bytes


def measure_if_small(context: FlowContext, sources: Collection[Source]) -> int | None:
    """The size of the sources together, or None unless it is small.

    A run with the user's code is never small: that may make much of little, and only a worker holds it to a limit.
    """
    most, total = min(SMALL_BYTES, context.settings.run.partition_size), 0
    for source in sources:
        if (
            source.spec.function_names
            or (size := source.size_up_to(most - total)) is None
            or (total := total + size) > most
        ):
            return None
    return total


def run_inline_if_small(context: FlowContext, sources: Collection[Source]) -> None:
    """Do without a cluster if the sources are small together."""
    if context.pool.may_run_inline and measure_if_small(context, sources) is not None:
        context.pool.run_inline()
