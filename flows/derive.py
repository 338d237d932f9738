"""What the flows that read a dataset share: their checks, and how their output begins and ends."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from tokenmill.flows.budget import needs_of
from tokenmill.flows.call import Call, Summary
from tokenmill.flows.resume import Done
from tokenmill.tasks.derive.job import DeriveJob, Stretch
from tokenmill.tasks.encode.load import CONFIG_FILE, TOKENIZER_FILE
from tokenmill.tasks.errors import InputError
from tokenmill.tasks.files import is_local, is_within
from tokenmill.tasks.store.check import summary_of
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.ledger import Ledger
from tokenmill.tasks.store.manifest import TOKENIZER, read_manifest
from tokenmill.tasks.store.receipts import totals_of
from tokenmill.tasks.store.shards import write_empty_shard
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
    ledger: Ledger

    @cached_property
    def shards(self) -> list[ShardEntry]:
        return [shard for shard in self.manifest["shards"] if shard["rows"]]

    @property
    def size(self) -> int:
        return sum(shard["bytes"] for shard in self.shards)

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

    def finish(self, done: Done, shards: list[ShardEntry], warnings: Iterable[str], **more: Any) -> Summary:
        totals = {"records": 0, "rows": 0, "tokens": 0} | totals_of(done.receipts, shards) | {"input_bytes": self.size}
        manifest = {name: self.manifest[name] for name in INHERITED} | {
            "settings": self.call.settings.recorded(),
            "source": str(self.source.folder),
            **more,
            "totals": totals | more.get("totals", {}),
            "receipts": [receipt["key"] for receipt in done.receipts],
            "shards": shards,
        }
        empty = [f"{self.ledger.folder} has no rows."] * (not totals["rows"])
        self.ledger.complete(manifest, self.call.facts(reused=done.reused, warnings=[*warnings, *empty]))
        return summary_of(self.ledger.folder, manifest)


def derivation_of(call: Call, output: Folder | None = None, *, held_bytes: int = 0) -> Derivation:
    source, output, run = call.source, output or call.output, call.settings.run
    manifest = read_manifest(source)
    check_apart(source, output)
    ledger = Ledger(output, call.settings.command, overwrite=run.overwrite)
    ledger.check_settings(call.settings.recorded())
    if not run.prune and (old := ledger.saved_settings.get("source", str(source))) != str(source):
        raise InputError(
            f"{output} was made from {old}. Pass --prune to make it from {source}, or choose another --output."
        )
    remote = not (is_local(source.url) and is_local(output.url))
    call.cluster.size_for(
        needs_of(reference_bytes=held_bytes, compiled=False, remote=remote, files=len(manifest["shards"]))
    )
    return Derivation(call, manifest, Stored.of(source, manifest), ledger)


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
