"""Warnings about the input, for every flow that reads text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tokenmill.flows.runtime.context import FlowContext
from tokenmill.tasks.dataset.manifest import SKIPPED
from tokenmill.tasks.dataset.receipts import Receipt
from tokenmill.tasks.dataset.summary import Totals
from tokenmill.tasks.io.folder import Folder
from tokenmill.tasks.pipeline.source import Source
from tokenmill.tasks.units import plural

UNSPLIT_RECORDS = 100  # a partition with fewer is large because its records are


def skipped_warnings(totals: Totals, folder: Folder) -> Iterator[str]:
    """Warn of any bad records that were skipped, and say where they are listed."""
    if count := totals["skipped"].get("bad_record"):
        yield f"Skipped {plural(count, 'bad record')}, listed in {folder}/{SKIPPED}."


def unsplit_files(context: FlowContext, source: Source, receipts: Sequence[Receipt]) -> Iterator[str]:
    """Warn of a file that one worker had to read while others had nothing to do."""
    partitions_of = Counter(path for receipt in receipts for path in receipt["inputs"])
    fair_share = sum(receipt["counts"].get("text_bytes", 0) for receipt in receipts) / max(context.pool.most_workers, 2)
    for receipt in receipts if source.files else ():
        counts, [path, *others] = receipt["counts"], receipt["inputs"]
        is_large = counts.get("text_bytes", 0) > max(2 * context.settings.run.partition_size, fair_share)
        if is_large and not others and partitions_of[path] == 1 and counts["records"] >= UNSPLIT_RECORDS:
            yield f"{path} could not be split, which limited the parallelism. Several smaller files would run faster."
