"""The files that describe a dataset. `settings.json` is written first, and `manifest.json` last.

The manifest's long lists come at its end, an item to a line, so that neither writer nor reader has to hold them.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import orjson

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.dataset.shards import ShardEntry
from tokenmill.tasks.dataset.summary import Totals, TrainingResult
from tokenmill.tasks.encode.load import TOKENIZER_FILE
from tokenmill.tasks.io.files import FileVersion
from tokenmill.tasks.io.folder import HIDDEN, DraftFile, Folder

FORMAT_VERSION = 1

SETTINGS = f"{HIDDEN}/settings.json"
MANIFEST = f"{HIDDEN}/manifest.json"
RUN = f"{HIDDEN}/run.json"
MEMORY_USE = f"{HIDDEN}/memory.json"
SKIPPED = f"{HIDDEN}/skipped.jsonl"
DUPLICATES = f"{HIDDEN}/duplicates.jsonl"
TOKENIZER = f"{HIDDEN}/tokenizer"

LISTS = ("shards", "receipts", "inputs", "lineage_files")  # the fields of ManifestLists
NO_DATASET = {"train": "a trained tokenizer", "export": "an export"}


class FileEntry(TypedDict):
    """A file of the output that is no shard, such as `tokenizer.json`."""

    name: str
    bytes: int
    sha256: str


class InputEntry(TypedDict):
    """An input file, as it was when it was read."""

    path: str
    bytes: int
    stamp: str
    ctime: NotRequired[int]
    missing: NotRequired[bool]  # it is gone, and its rows are kept


class NumberedFiles(TypedDict):
    """Input files with consecutive numbers, by which the lineage of rows names them."""

    first_file: int
    files: list[str]  # each with the unit of its positions, as in "a.jsonl:byte"


class WindowInfo(TypedDict):
    """How the rows are windows of longer records."""

    stride: int
    are_in_order: bool  # a record's windows still follow each other


class DuplicateSample(TypedDict):
    """A record that `dedup` has removed and the one that it duplicates, each with the start of its ids."""

    row: int
    ids: list[int]
    duplicate_of: int
    duplicate_of_ids: list[int]
    against: str | None  # the dataset that `duplicate_of` counts in, if that is not the source


class Manifest(TypedDict, total=False):
    """The head of `manifest.json`. Which keys it has depends on its kind."""

    format_version: int
    kind: str  # the command that wrote it
    versions: dict[str, str]
    settings: dict[str, Any]
    totals: Totals
    # What the rows are. A dataset that is made from another inherits these.
    is_text: bool  # if it has text in place of ids. It then lacks the keys that describe a tokenizer.
    tokenizer: dict[str, str]  # its name and SHA-256
    pad_id: int | None
    eos_id: int | None
    vocab_size: int
    is_padded: bool
    has_separator: bool
    classes: list[str] | None
    kept: list[str]
    splits: int  # how many times these rows have been split
    objective: str  # of fine-tuning data: a value of `Objective`
    pad_side: str  # if it is "left"
    joins_columns: bool  # if its texts were joined from parts that records may share. `dedup` goes by it.
    windows: WindowInfo | None
    has_lineage: bool  # all of its rows
    columns: dict[str, str]
    input_columns: dict[str, str]  # of fine-tuning data: what became of each, in words
    source: str  # the dataset that it was made from
    key: str  # of a whole shuffle, dedup or training, by which a rerun knows that nothing is left to do
    eval_sets: str  # a hash of the test items of `--decontaminate`
    sample_pairs: list[DuplicateSample]
    trained: TrainingResult
    files: list[FileEntry]


class ManifestLists(NamedTuple):
    """The long lists at the end of `manifest.json`. Each item is written as it is iterated."""

    shards: Sequence[ShardEntry] = ()
    receipts: Iterable[str] = ()
    inputs: Iterable[InputEntry] = ()
    lineage_files: Iterable[NumberedFiles] = ()


class SavedSettings(TypedDict):
    """`settings.json`, less its format version."""

    kind: str
    settings: dict[str, Any]
    input_bytes: int | None
    files: list[str]  # those that will stand beside the shards
    revision: NotRequired[int]  # these two are the output's KeySalt
    key_salt: NotRequired[str | None]
    source_marks: NotRequired[list[str]]  # by which the dataset that it is made from is known under another path


def input_entry(version: FileVersion) -> InputEntry:
    """What the manifest lists of an input file."""
    entry = InputEntry(path=version.path, bytes=version.bytes, stamp=version.stamp)
    return entry | {"ctime": version.ctime} if version.ctime else entry


def entry_to_file_version(entry: InputEntry) -> FileVersion:
    """The version of a file that the manifest lists."""
    return FileVersion(entry["path"], entry["bytes"], entry["stamp"], entry.get("ctime", 0))


def find_manifest(folder: Folder) -> Manifest | None:
    """The manifest's head, or None if the output is not complete."""
    return cast("Manifest | None", _read_versioned(folder, MANIFEST))


def read_tokenizer_json(folder: Folder) -> bytes:
    """The `tokenizer.json` that a dataset was made with."""
    with folder.reading(f"{TOKENIZER}/{TOKENIZER_FILE}") as handle:
        return handle.read()


def is_text_dataset(manifest: Manifest) -> bool:
    """Whether a dataset has text in place of ids."""
    return manifest.get("is_text", False)


def window_info(manifest: Manifest) -> WindowInfo | None:
    """How a dataset's rows are windows of its records, or None if they are not."""
    settings = manifest["settings"]
    if settings.get("overflow") == "window":
        return WindowInfo(stride=settings["stride"], are_in_order=True)
    return manifest.get("windows")


def mark_windows_shuffled(windows: WindowInfo | None) -> WindowInfo | None:
    """The same windows, once the rows are in another order."""
    return windows and WindowInfo(stride=windows["stride"], are_in_order=False)


def find_settings(folder: Folder) -> SavedSettings | None:
    """The saved settings, or None if no run has begun there."""
    return cast("SavedSettings | None", _read_versioned(folder, SETTINGS))


def listed_shards(folder: Folder) -> Iterator[ShardEntry]:
    """The manifest's shards, in order."""
    return _read_manifest_list(folder, "shards")


def listed_receipts(folder: Folder) -> Iterator[str]:
    """The keys of the manifest's receipts, in order."""
    return _read_manifest_list(folder, "receipts")


def listed_inputs(folder: Folder) -> Iterator[InputEntry]:
    """The manifest's input files, in order."""
    return _read_manifest_list(folder, "inputs")


def listed_files(folder: Folder) -> Iterator[NumberedFiles]:
    """The files that the lineage of a dataset's rows names."""
    return _read_manifest_list(folder, "lineage_files")


def _read_versioned(folder: Folder, name: str) -> dict[str, Any] | None:
    """Read a JSON file, and check its format version. The manifest's LISTS are left out."""
    document = (name == MANIFEST and _read_manifest_head(folder)) or folder.read_json(name)
    if document is None:
        return None
    if not isinstance(document, dict) or "format_version" not in document:
        raise folder.damaged(name)
    if document["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{folder} is in format version {document['format_version']}, and this tokenmill reads version "
            f"{FORMAT_VERSION}.",
            "Upgrade tokenmill.",
        )
    return {key: value for key, value in document.items() if key not in LISTS}


def _read_manifest_list(folder: Folder, name: str) -> Iterator[Any]:
    """The items of one of the manifest's LISTS."""
    lines = folder.lines(MANIFEST)
    is_laid_out = _list_opening_line(name) in lines and (line := next(lines, b"")).rstrip(b",").endswith(
        (b"}", b'"', b"]")
    )
    if not is_laid_out:  # another program has saved it, and it is still JSON
        read_manifest(folder, any_kind=True)
        yield from folder.read_json(MANIFEST).get(name, ())
        return
    while not line.startswith(b"  ]"):
        try:
            item = orjson.loads(line.rstrip(b","))
        except ValueError:
            raise folder.damaged(MANIFEST) from None
        yield item
        line = next(lines, b"")


def _read_manifest_head(folder: Folder) -> dict[str, Any] | None:
    with suppress(InputError, ValueError):
        head = b"".join(takewhile(_list_opening_line(LISTS[0]).__ne__, folder.lines(MANIFEST)))
        document = orjson.loads(head.removesuffix(b",") + b"}")
        return document if "totals" in document else None
    return None


def _list_opening_line(name: str) -> bytes:
    return b'  "%s": [' % name.encode()


def write_settings(folder: Folder, document: SavedSettings) -> None:
    """Write `settings.json`, with the format version."""
    folder.write_json(SETTINGS, {"format_version": FORMAT_VERSION, **document})


def write_draft_manifest(folder: Folder, manifest: Manifest, lists: ManifestLists) -> DraftFile:
    """Write the manifest as a draft. Publishing that makes the folder complete."""
    head = {"format_version": FORMAT_VERSION, **manifest}
    with folder.drafting() as draft:
        draft.write(orjson.dumps(head, option=orjson.OPT_INDENT_2).removesuffix(b"\n}"))
        for name, items in zip(LISTS, lists, strict=True):
            for line in _encode_manifest_list(name, items):
                draft.write(line)
        draft.write(b"\n}\n")
    return draft


def _encode_manifest_list(name: str, items: Iterable[Any]) -> Iterator[bytes]:
    yield b",\n" + _list_opening_line(name)
    for number, item in enumerate(items):
        yield b"," * bool(number) + b"\n    " + orjson.dumps(item)
    yield b"\n  ]"


def read_settings(folder: Folder) -> SavedSettings:
    """The saved settings. Raises InputError if the folder is not an output of tokenmill."""
    if document := find_settings(folder):
        return document
    if not any(folder.scan()):
        raise InputError(f"{folder} is not a tokenmill dataset: there is nothing there.", "Check the path.")
    remedy = (
        f"Name one of its splits, such as {folder}/train" if (folder / "train").read(SETTINGS) else "Check the path"
    )
    raise InputError(f"{folder} is not a tokenmill dataset: it has no {SETTINGS}.", f"{remedy}.")


def read_manifest(folder: Folder, *, any_kind: bool = False) -> Manifest:
    """The manifest's head. Raises InputError if the output is not complete, or, without `any_kind`, not a dataset."""
    if manifest := find_manifest(folder):
        if not any_kind and manifest["kind"] in NO_DATASET:
            raise InputError(f"{folder} holds {NO_DATASET[manifest['kind']]}, and no dataset.", "Check the path.")
        return manifest
    read_settings(folder)
    raise InputError(f"{folder} is not complete.", "Rerun the command that started it, and it will resume.")
