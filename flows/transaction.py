"""Carry out a command's plan: lease its output folders, run it, and publish them together.

An output is one dataset, or a folder with a dataset for each split. A first run writes into the output folder. Once
that is finished, every later run writes into the staging folder inside it, and changes the output only by the final
swap. A run can be killed between any two steps here.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Final, NamedTuple, cast

from tokenmill.flows.context import FlowContext
from tokenmill.flows.output.carry_over import CarriedOverRows
from tokenmill.flows.output.inventory import data_files, list_shard_files, metadata_files
from tokenmill.flows.output.lease import Lease, is_leased
from tokenmill.flows.output.ledger import Ledger
from tokenmill.flows.output.resume import OVERWRITING
from tokenmill.flows.output.swap import (
    remove_old_versions,
    remove_version_folder,
    swap,
    write_incomplete_marker,
    write_obsolete_list,
)
from tokenmill.flows.runtime.bags import check_cluster
from tokenmill.tasks.common.digest import stable_hash
from tokenmill.tasks.common.errors import InputError, TokenmillError
from tokenmill.tasks.common.system import installed_versions
from tokenmill.tasks.dataset.check import read_summary
from tokenmill.tasks.dataset.history import FIRST_RUN_GUARD, GUARD, GUARDS, VersionHistory
from tokenmill.tasks.dataset.locate import STAGING
from tokenmill.tasks.dataset.manifest import (
    MANIFEST,
    MEMORY_USE,
    NO_DATASET,
    RUN,
    SETTINGS,
    TOKENIZER,
    Manifest,
    ManifestLists,
    SavedSettings,
    find_manifest,
    listed_shards,
    write_draft_manifest,
    write_settings,
)
from tokenmill.tasks.dataset.parts import PARTS
from tokenmill.tasks.dataset.receipts import RECEIPTS, Receipt, sum_counts
from tokenmill.tasks.dataset.shards import ShardEntry
from tokenmill.tasks.dataset.summary import DryRun, RunFacts, Summary, Totals
from tokenmill.tasks.encode.load import CONFIG_FILE, TOKENIZER_FILE
from tokenmill.tasks.io.folder import HIDDEN, TEMPORARY, DraftFile, Folder
from tokenmill.tasks.pipeline.spec import RecordSpec

WHOLE = ""  # in place of a split's name, for an output that has no splits
DROPPED = ".dropped"  # likewise, for the dataset of `--dropped`, which is published with the output
SUMMED: Final = (
    *("records", "rows", "tokens", "trained_tokens", "missing_inputs"),
    *("partitions", "shards", "input_bytes", "output_bytes"),
)


@dataclass(frozen=True)
class PlannedOutput:
    """A folder that a run is to write, with what it saves there at the start so that a rerun can resume."""

    ledger: Ledger
    settings: Mapping[str, Any]
    input_bytes: int | None
    files: Collection[str] = ()  # that will stand beside the shards
    source_marks: Sequence[str] = ()
    tokenizer_from: Folder | None = None  # the dataset whose tokenizer it gets
    carried: CarriedOverRows | None = None
    kind: str | None = None  # if that is not the command's name


class InputPass(NamedTuple):
    """How a command has read its input, and the receipts of that pass."""

    spec: RecordSpec
    receipts: Sequence[Receipt]


class ManifestDraft(NamedTuple):
    """What describes an output whose shards are written."""

    manifest: Manifest
    lists: ManifestLists
    facts: RunFacts
    input_pass: InputPass | None = None  # of a command that reads text


@dataclass(frozen=True)
class Plan:
    """What a command will do, once every check has passed. Nothing has been written yet."""

    outputs: Mapping[str, PlannedOutput]  # by split, or under WHOLE
    run: Callable[[], ManifestDraft | dict[str, ManifestDraft]]
    dry_run: Callable[[], DryRun]
    stale: Sequence[Folder] = ()  # the splits of an earlier run, which go once the new ones are ready
    totals: Totals = field(default_factory=Totals)  # those that are not the sum over the splits

    def draft_outputs(self) -> dict[str, ManifestDraft]:
        """Run the command, and return its drafts under the names of `outputs`."""
        result = self.run()
        return {WHOLE: result} if isinstance(result, ManifestDraft) else result


class _PreparedOutput(NamedTuple):
    """An output that lacks only the name of its manifest."""

    ledger: Ledger
    manifest: DraftFile
    is_new_version: bool


def transact(context: FlowContext, plan: Plan) -> Summary:
    """Run a plan. A reader sees the old output until the new one is whole, and a rerun resumes after any failure."""
    open_outputs(context, plan.outputs.values())
    drafts = plan.draft_outputs()
    ledgers = {name: output.ledger for name, output in plan.outputs.items()}
    prepared = [_prepare_output(context, ledgers[name], draft) for name, draft in drafts.items()]
    # Old and new splits could overlap, so none changes until all the new ones are ready.
    for folder in plan.stale:
        with _holding_lease(ledger := Ledger(context.find_earlier_runs(folder)), context.progress.say):
            _discard_output(ledger)
        folder.remove_tree(HIDDEN if folder.list().keys() - {HIDDEN} else "")
    _publish_outputs(prepared)
    summaries = {name: read_summary(ledgers[name].output, draft.manifest) for name, draft in drafts.items()}
    summaries.pop(DROPPED, None)
    return summaries.get(WHOLE) or cast(Summary, _sum_splits(context, summaries) | plan.totals)


def open_outputs(context: FlowContext, outputs: Collection[PlannedOutput]) -> None:
    """Keep other runs out of all the folders until the flow ends, and only then save the settings in each."""
    pool = context.pool
    for output in outputs:
        lease = context.resources.enter_context(_holding_lease(output.ledger, context.progress.say))
        pool.require_output(output.ledger.output, lease.path)
        if pool.is_external and context.settings.run.overwrite:
            check_cluster(pool)  # before an unfinished run is discarded
    for output in outputs:
        if output.carried:
            output.carried.check_undamaged(output.ledger)
        _begin_output(output.kind or context.settings.command, output)
        if output.tokenizer_from:
            for name in (f"{TOKENIZER}/{TOKENIZER_FILE}", f"{TOKENIZER}/{CONFIG_FILE}"):
                with output.tokenizer_from.reading(name) as handle:
                    output.ledger.put(name, handle.read())


@contextmanager
def _holding_lease(ledger: Ledger, say: Callable[[str], None]) -> Iterator[Lease]:
    output, earlier = ledger.output, ledger.earlier
    with Lease(output, say) as ledger.lease:
        if earlier.have_changed():
            raise TokenmillError(f"Another run wrote {output} while this one made its checks.", "Rerun this one.")
        for folder in (output, output / STAGING):
            folder.remove_tree(TEMPORARY)  # what a dead run left may be what fills the disk
        for folder in earlier.receipt_folders:
            earlier.indexes[folder].list_files()
        yield ledger.lease


def _begin_output(kind: str, planned: PlannedOutput) -> None:
    """Remove an unfinished run that is not being resumed, and save the settings."""
    ledger, earlier = planned.ledger, planned.ledger.earlier
    ledger.check_lease(look=True)
    if ledger.output / STAGING not in earlier.receipt_folders:
        remove_version_folder(ledger.output / STAGING)
    if earlier.is_finished:
        ledger.folder.remove_all(planned.files)  # the swap would bring in those of a killed run, if this one wrote none
    elif not earlier.receipt_folders:
        _discard_output(ledger)
    if earlier.is_overwriting:
        ledger.folder.write(OVERWRITING, b"This replacement reuses nothing of the finished output.\n")
    settings, files = dict(planned.settings), list(planned.files)
    document = SavedSettings(kind=kind, settings=settings, input_bytes=planned.input_bytes, files=files)
    document["revision"], document["key_salt"] = earlier.key_salt
    if planned.source_marks:
        document["source_marks"] = list(planned.source_marks)
    write_settings(ledger.folder, document)
    if not earlier.is_finished and kind not in NO_DATASET:
        write_incomplete_marker(ledger.output, FIRST_RUN_GUARD)


def _discard_output(ledger: Ledger) -> None:
    """Remove the output with all its versions, and nothing else."""
    output = ledger.output
    ledger.check_lease(look=True)
    remove_version_folder(output / STAGING)
    if any(list_shard_files(output)):
        write_incomplete_marker(output, FIRST_RUN_GUARD)
    output.remove(MANIFEST)
    remove_old_versions(output, 0)
    output.remove_all(data_files(output))
    for name in (*GUARDS, *metadata_files(output)):
        output.remove(name)
    for name in (RECEIPTS, PARTS, TOKENIZER):
        output.remove_tree(name)


def _prepare_output(context: FlowContext, ledger: Ledger, draft: ManifestDraft) -> _PreparedOutput:
    """Write the facts of the run, and the manifest as a draft. No reader sees them yet."""
    ledger.check_lease(look=True)
    is_replacing, (version, keep_versions) = ledger.earlier.is_finished, ledger.earlier.history
    manifest: Manifest = {"kind": context.settings.command, "versions": installed_versions(), **draft.manifest}
    is_new_version = is_replacing and not _is_unchanged(ledger.output, manifest, draft.lists.shards)
    asked = context.settings.run.keep_versions
    history = VersionHistory(version + is_new_version, keep_versions if asked is None else asked)
    ledger.folder.write_json(RUN, {**draft.facts, **history._asdict()})
    if ledger.has_new_work or not is_replacing:
        memory_use = {"ceiling": draft.facts["memory_bytes"], **context.progress.meter.history()}
        ledger.folder.write_json(MEMORY_USE, memory_use)
    if is_replacing:
        write_obsolete_list(ledger.output, _obsolete_files(ledger, draft))
    return _PreparedOutput(ledger, write_draft_manifest(ledger.folder, manifest, draft.lists), is_new_version)


def _is_unchanged(output: Folder, manifest: Manifest, shards: Iterable[ShardEntry]) -> bool:
    with suppress(InputError):  # the old manifest is damaged
        return _hash_content(find_manifest(output) or {}, listed_shards(output)) == _hash_content(manifest, shards)
    return False


def _hash_content(manifest: Manifest, shards: Iterable[ShardEntry]) -> str:
    """Hash all that a reader gets. An input that was only touched changes the manifest, but not this."""
    tokenizer = manifest.get("tokenizer", {}).get("sha256")
    facts = [manifest.get(name) for name in ("kind", "classes", "files", "pad_id", "eos_id")]
    return stable_hash(tokenizer, facts, iter(shards))


def _obsolete_files(ledger: Ledger, draft: ManifestDraft) -> Iterator[str]:
    """The files of the finished output that its replacement does not have."""
    wanted = ledger.kept_files
    assert wanted
    listed = (entry["name"] for entry in chain(draft.lists.shards, draft.manifest.get("files", ())))
    for name in chain(listed, metadata_files(ledger.folder), (MEMORY_USE, MANIFEST)):
        wanted[name] = True
    names = chain(data_files(ledger.output), metadata_files(ledger.output))
    return (name for name in names if not wanted.get(name))


def _publish_outputs(outputs: Sequence[_PreparedOutput]) -> None:
    """Complete some outputs that belong together, so that no reader gets an old one beside a new one."""
    for ledger, _, is_new_version in outputs:
        if is_new_version and len(outputs) > 1:
            write_incomplete_marker(ledger.output, GUARD)
    for _, manifest, _ in outputs:
        manifest.publish(MANIFEST)  # from here on, tokenmill opens the new version
    for ledger, _, _ in outputs:
        if ledger.earlier.is_finished:
            swap(ledger.output)
        else:
            ledger.output.remove(FIRST_RUN_GUARD)
        ledger.output.remove_tree(TEMPORARY)


def stale_splits(context: FlowContext, outputs: Mapping[str, PlannedOutput]) -> list[Folder]:
    """The folders of the splits that an earlier run made, and this one does not. They go only with `--overwrite`."""
    names = context.output.list()
    if HIDDEN in names and (context.output.has(SETTINGS) or is_leased(context.output)):  # an empty one is a leftover
        raise InputError(
            f"{context.output} is an output of its own, and the splits would lie inside it.", "Choose another."
        )
    folders = (context.output / name for name, entry in names.items() if entry.is_folder and name not in outputs)
    stale = list(filter(_is_split, folders))
    run = context.settings.run
    if stale and run.keep_missing:
        raise InputError(
            f"No input is left of the split {stale[0]}, and --keep-missing keeps rows only in a split that has some.",
            f"Bring an input back, or move that folder out of {context.output}, where it stays a dataset.",
        )
    if stale and not (run.overwrite or any(output.ledger.earlier.is_overwriting for output in outputs.values())):
        raise InputError(
            f"{stale[0]} is a split of another run.", "Choose another --output, or pass --overwrite to drop it."
        )
    return stale


def _is_split(folder: Folder) -> bool:
    saved = folder.read_json(SETTINGS) or {}
    return bool(saved.get("kind") == "split" or saved.get("settings", {}).get("splits"))


def _sum_splits(context: FlowContext, splits: Mapping[str, Summary]) -> dict[str, Any]:
    each, first = splits.values(), next(iter(splits.values()))
    warnings = dict.fromkeys(warning for split in each for warning in split["warnings"])
    totals = sum_counts({name: split[name] for name in SUMMED if name in split} for split in each)
    reused = sum(split["partitions_reused"] for split in each)
    facts = context.facts(warnings, reused, first["engine"], first["engine_reason"])
    shared = {"skipped": sum_counts(split["skipped"] for split in each), "classes": first["classes"]}
    if context.dropped:
        facts["dropped"] = str(context.dropped)
    return {"output": str(context.output), **totals, **shared, **facts, "splits": splits}
