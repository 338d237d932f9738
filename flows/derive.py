"""What the flows that read a dataset share: their checks, and how their output begins and ends."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tokenmill.flows.budget import needs_of
from tokenmill.flows.call import Call, Summary
from tokenmill.flows.resume import Done
from tokenmill.tasks.derive.job import DeriveJob, Stretch
from tokenmill.tasks.encode.load import CONFIG_FILE, TOKENIZER_FILE
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.files import is_within
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.ledger import Ledger
from tokenmill.tasks.store.manifest import TOKENIZER, listed, read_manifest
from tokenmill.tasks.store.receipts import totals_of
from tokenmill.tasks.store.shards import write_empty_shard
from tokenmill.tasks.store.shelves import DiskList
from tokenmill.tasks.store.stored import ShardEntry, Stored

# What a manifest says of its rows, and so of any made from them.
INHERITED = ("tokenizer", "pad_id", "eos_id", "vocab_size", "is_padded", "has_separator", "classes", "kept", "splits")
PADDED = "{} takes no padded data, as the padding would pass for text. Tokenize without --pad."


@dataclass(frozen=True)
class Derivation:
    """A call that has passed every check. Nothing has been written yet."""

    call: Call
    manifest: dict[str, Any]  # the source's
    source: Stored
    shards: Sequence[ShardEntry]  # those that have rows
    size: int
    ledger: Ledger

    def stretches(self) -> Iterator[Stretch]:
        return (Stretch(index, (shard,), shard["bytes"]) for index, shard in enumerate(self.shards))

    def job(self, *context: object) -> DeriveJob:
        return DeriveJob(self.source, self.ledger.folder, self.call.settings.run.partition_size, context)

    def dry_summary(self, warnings: Iterable[str] = ()) -> Summary:
        return self.call.dry_summary(len(self.shards), self.size, warnings=warnings)

    def begin(self, stage: str, files: Iterable[str] = ()) -> None:
        self.call.progress.begin(stage, self.size)
        self.ledger.begin({**self.call.settings.recorded(), "source": str(self.source.folder)}, self.size, list(files))
        for name in (f"{TOKENIZER}/{TOKENIZER_FILE}", f"{TOKENIZER}/{CONFIG_FILE}"):
            with self.source.folder.reading(name) as handle:
                self.ledger.put(name, handle.read())

    def finish_dataset(self, done: Done, schema: pa.Schema, warnings: Iterable[str] = (), **more: Any) -> Summary:
        shards = self.ledger.settle(done.receipts) or [write_empty_shard(self.ledger.folder, schema)]
        columns = {field.name: str(field.type).replace("<element:", "<item:") for field in schema}
        return self.finish(done, shards, warnings, columns=columns, **more)

    def finish(self, done: Done, shards: Sequence[ShardEntry], warnings: Iterable[str], **more: Any) -> Summary:
        totals = {"records": 0, "rows": 0, "tokens": 0} | totals_of(done.receipts, shards) | {"input_bytes": self.size}
        manifest = {name: self.manifest[name] for name in INHERITED} | {
            "settings": self.call.settings.recorded(),
            "source": str(self.source.folder),
            **more,
            "totals": totals | more.get("totals", {}),
            "receipts": (receipt["key"] for receipt in done.receipts),
            "shards": shards,
        }
        empty = [f"{self.ledger.folder} has no rows."] * (not totals["rows"])
        return self.call.complete(self.ledger, manifest, reused=done.reused, warnings=[*warnings, *empty])


def derivation_of(
    call: Call, output: Folder | None = None, held_bytes: Callable[[Sequence[ShardEntry]], int] = lambda _: 0
) -> Derivation:
    """`held_bytes` is what a task needs for these shards beyond its usual buffers."""
    source, output, run = call.source, output or call.output, call.settings.run
    manifest = read_manifest(source)
    check_apart(source, output)
    ledger = call.ledger(output)
    ledger.check_settings(call.settings.recorded())
    if not run.prune and (old := ledger.saved_settings.get("source", str(source))) != str(source):
        raise InputError(
            f"{output} was made from {old}. Pass --prune to make it from {source}, or choose another --output."
        )
    shards = DiskList[ShardEntry](call.shelves, (shard for shard in listed(source, "shards") if shard["rows"]))
    remote, held = source.is_remote or output.is_remote, held_bytes(shards)
    call.cluster.size_for(needs_of(reference_bytes=held, compiled=False, remote=remote, files=len(shards)))
    return Derivation(call, manifest, Stored.of(source, manifest), shards, sum(one["bytes"] for one in shards), ledger)


def check_apart(source: Folder, output: Folder) -> None:
    if is_within(output.url, source.url):
        raise InputError(f"{output} is, or is inside, the dataset that is being read. Choose another --output.")


def check_documents(plan: Derivation) -> list[str]:
    """For flows that put rows back to back. Returns warnings."""
    command, source = plan.call.settings.command, plan.source
    if source.is_padded:
        raise InputError(f"{source.folder}: {PADDED.format(command)}")
    if source.id_columns != ["input_ids"]:
        raise InputError(
            f"{source.folder} has several texts in a row, and {command} takes one. Join them with a template."
        )
    if plan.manifest["has_separator"]:
        return []
    return ["The documents have no separator, so a model cannot tell where one ends. Tokenize with --append-eos."]
