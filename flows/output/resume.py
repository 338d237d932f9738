"""Choose which earlier run on an output folder a new run resumes. Nothing here changes the folder.

There can be two: the one that finished the output, and one that has begun to replace it.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import islice
from typing import Any, NamedTuple, Self

from tokenmill.flows.output.inventory import ReceiptIndex
from tokenmill.flows.output.migrations import fill_unrecorded_settings, read_key_salt
from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.config.settings import comparable_value
from tokenmill.tasks.config.values import format_setting, keyword_to_flag
from tokenmill.tasks.dataset.history import VersionHistory, is_swapping, read_history
from tokenmill.tasks.dataset.locate import STAGING
from tokenmill.tasks.dataset.manifest import MANIFEST, Manifest, SavedSettings, find_manifest, find_settings
from tokenmill.tasks.dataset.receipts import NEW_SALT, KeySalt, Receipt, is_prescan
from tokenmill.tasks.io.disk_index import DiskIndex
from tokenmill.tasks.io.folder import HIDDEN, Folder

OVERWRITING = f"{HIDDEN}/overwriting"  # in the staging folder: this replacement reuses nothing of the finished output

# Changes of a setting, from one value to another, that only let a run go on where it would have stopped.
REMEDIES = (("on_bad_record", "stop", "skip"), ("quote_escape", None, "double"))


class EarlierRun(NamedTuple):
    """A run's saved settings, and the folders whose receipts it may reuse."""

    saved: SavedSettings
    folders: tuple[Folder, ...]  # its own comes first
    is_binding: bool  # it has work to lose, so a run that does not fit it is refused


@dataclass(frozen=True)
class EarlierRuns:
    """An output folder as a new run has found it, and the earlier runs there that fit the new one.

    Each `matching_` method returns a copy without the runs that do not fit. It raises InputError if none is left, and
    one of those that were ruled out has work to lose.
    """

    output: Folder
    is_finished: bool
    history: VersionHistory
    disk_index: DiskIndex
    indexes: Mapping[Folder, ReceiptIndex]  # of the output and of its staging folder
    found: list[EarlierRun] | None  # None under --overwrite, which looks for none
    fitting: list[EarlierRun]  # the likeliest first
    refusal: InputError | None = None  # why the last binding run was ruled out

    @property
    def receipt_folders(self) -> tuple[Folder, ...]:
        """The folders whose receipts the new run may reuse. There are none if it starts from nothing."""
        return self.fitting[0].folders if self.fitting else ()

    @property
    def saved_settings(self) -> dict[str, Any]:
        """The settings of the run that is resumed, or an empty dict."""
        return dict(self.fitting[0].saved["settings"]) if self.fitting else {}

    @cached_property
    def key_salt(self) -> KeySalt:
        """The salt of the run that is resumed, or else that of a new output."""
        return read_key_salt(self.fitting[0].saved, self.finished_manifest) if self.fitting else NEW_SALT

    @property
    def is_overwriting(self) -> bool:
        """Whether the new run replaces a finished output, and reuses nothing of it."""
        return self.is_finished and self.output not in self.receipt_folders

    def finished_manifest(self) -> Manifest | None:
        """The manifest of the finished output that the new run builds on, if there is one."""
        return find_manifest(self.output) if self.output in self.receipt_folders else None

    def receipts(self) -> Iterator[Receipt]:
        """The receipts of all the runs that fit."""
        for folder in dict.fromkeys(folder for run in self.fitting for folder in run.folders):
            yield from self.indexes[folder]

    def have_changed(self) -> bool:
        """Read the folder and its receipts again, and say whether a run has begun or ended there since."""
        output = self.output
        if (output.has(MANIFEST), read_history(output)) != (self.is_finished, self.history) or is_swapping(output):
            return True
        return self.found is not None and _find_runs(output, self.indexes) != self.found

    def matching_command(self, command: str) -> Self:
        """Rule out the runs of another command."""
        return self._narrow(
            lambda run: run.saved["kind"] == command,
            lambda run: InputError(
                f"{self.output} holds the output of tokenmill {run.saved['kind']}.",
                "Choose another --output, or pass --overwrite to replace it.",
            ),
        )

    def matching_settings(self, settings: Mapping[str, Any], as_once_recorded: Mapping[str, Any] = {}) -> Self:
        """Rule out the runs with other settings.

        `as_once_recorded` has those for which an earlier release, given the same command, saved another value.
        """

        def changes(run: EarlierRun) -> str:
            return min(
                _describe_setting_changes(run, settings),
                _describe_setting_changes(run, {**settings, **as_once_recorded}),
                key=len,
            )

        return self._narrow(
            lambda run: not changes(run),
            lambda run: InputError(
                f"{self.output} was made with other settings:{changes(run)}\n",
                "Use those, choose another --output, or pass --overwrite to replace it.",
            ),
        )

    def matching_source(self, source: str, marks: Collection[str]) -> Self:
        """Rule out the runs on another dataset. A dataset that has only moved still has one of its `marks`."""
        return self._narrow(
            lambda run: (
                run.saved["settings"].get("source", source) == source
                or any(mark in marks for mark in run.saved.get("source_marks", ()))
            ),
            lambda run: InputError(
                f"{self.output} was made from {run.saved['settings']['source']}.",
                f"Pass --prune to make it from {source}, or choose another --output.",
            ),
        )

    def matching_inputs(self, find_vanished: Callable[[Folder], list[str]]) -> Self:
        """Rule out the runs that hold rows of an input which is gone. The function lists those of a folder."""
        vanished = cache(find_vanished)

        def refusal(run: EarlierRun) -> InputError:
            gone = vanished(run.folders[-1])
            keep = ", or --keep-missing to keep them" if self._builds_on_finished_output(run) else ""
            return InputError(
                f"{self.output} holds rows of {plural(len(gone), 'input')} that this run does not have: "
                f"{quote_names(gone, 5)}.",
                f"Bring them back, or pass --prune to drop their rows{keep}.",
            )

        return self._narrow(lambda run: not vanished(run.folders[-1]), refusal)

    def preferring_finished(self) -> Self:
        """Rule out an overwrite that has been begun, if the finished output fits too."""
        return replace(self, fitting=list(filter(self._builds_on_finished_output, self.fitting)) or self.fitting)

    def _builds_on_finished_output(self, run: EarlierRun) -> bool:
        return self.is_finished and self.output in run.folders

    def _narrow(self, fits: Callable[[EarlierRun], bool], refuse: Callable[[EarlierRun], InputError]) -> Self:
        fitting = list(filter(fits, self.fitting))
        binding = [run for run in self.fitting if run.is_binding and run not in fitting]
        refusal = refuse(binding[-1]) if binding else self.refusal
        if refusal and not fitting:
            raise refusal
        return replace(self, fitting=fitting, refusal=refusal)


def find_earlier_runs(output: Folder, disk_index: DiskIndex, *, overwrite: bool) -> EarlierRuns:
    """Read an output folder. Raises InputError if it holds files, and tokenmill has never run there."""
    theirs = (name for name, _ in output.scan() if not name.startswith(".") and name != "lost+found")
    if (some := sorted(islice(theirs, 1000))) and not output.list(HIDDEN):
        raise InputError(
            f"{output} holds files that are not tokenmill's: {quote_names(some, 5)}.",
            "Choose an empty or new folder for --output.",
        )
    is_finished = output.has(MANIFEST)
    indexes = {folder: ReceiptIndex(folder, disk_index) for folder in (output, output / STAGING)}
    found = None if overwrite else _find_runs(output, indexes)
    return EarlierRuns(output, is_finished, read_history(output), disk_index, indexes, found, found or [])


def _find_runs(output: Folder, indexes: Mapping[Folder, ReceiptIndex]) -> list[EarlierRun]:
    def run_in(folder: Folder) -> list[EarlierRun]:
        if not (saved := find_settings(folder)):
            return []
        indexes[folder].read_receipts()
        return [EarlierRun(saved, (folder,), is_binding=not all(map(is_prescan, indexes[folder])))]

    if not output.has(MANIFEST):
        return run_in(output)
    finished, staging = [run._replace(is_binding=True) for run in run_in(output)], output / STAGING
    if (begun := run_in(staging)) and not staging.has(OVERWRITING):
        return [EarlierRun(begun[0].saved, (staging, output), is_binding=False), *finished]
    return begun + finished if begun and begun[0].is_binding else finished + begun


def _describe_setting_changes(run: EarlierRun, settings: Mapping[str, Any]) -> str:
    """A line for each setting that differs. A run that has stopped may go on with the remedy that it named."""
    saved = fill_unrecorded_settings(run.saved["settings"], settings)
    return "".join(
        f"\n  {keyword_to_flag(name)}: was {format_setting(saved[name])}, now {format_setting(value)}"
        for name, value in settings.items()
        if comparable_value(saved[name]) != comparable_value(value) and (name, saved[name], value) not in REMEDIES
    )
