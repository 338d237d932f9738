"""The files that describe a dataset. `settings.json` is written first, and `manifest.json` last."""

from typing import Any

from tokenmill.tasks.errors import InputError
from tokenmill.tasks.store.folder import HIDDEN, Folder

FORMAT_VERSION = 1

SETTINGS = f"{HIDDEN}/settings.json"
MANIFEST = f"{HIDDEN}/manifest.json"
RUN = f"{HIDDEN}/run.json"
SKIPPED = f"{HIDDEN}/skipped.jsonl"
TOKENIZER = f"{HIDDEN}/tokenizer"

NO_DATASET = {"train": "a trained tokenizer", "export": "an export"}


def read_versioned(folder: Folder, name: str) -> dict[str, Any] | None:
    document: dict[str, Any] | None = folder.read_json(name)
    if document is not None and (not isinstance(document, dict) or "format_version" not in document):
        raise InputError(f"{folder}/{name} is damaged. Rerun the command with --overwrite.")
    if document is not None and document["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{folder} is in format version {document['format_version']}, and this tokenmill reads version "
            f"{FORMAT_VERSION}. Upgrade tokenmill."
        )
    return document


def write_versioned(folder: Folder, name: str, document: dict[str, Any]) -> None:
    folder.write_json(name, {"format_version": FORMAT_VERSION, **document})


def read_settings(folder: Folder) -> dict[str, Any]:
    if document := read_versioned(folder, SETTINGS):
        return document
    raise InputError(f"{folder} is not a tokenmill dataset: it has no {SETTINGS}. Check the path.")


def read_manifest(folder: Folder, *, any_kind: bool = False) -> dict[str, Any]:
    if manifest := read_versioned(folder, MANIFEST):
        if not any_kind and manifest["kind"] in NO_DATASET:
            raise InputError(f"{folder} holds {NO_DATASET[manifest['kind']]}, and no dataset. Check the path.")
        return manifest
    read_settings(folder)
    raise InputError(f"{folder} is not complete. Rerun the command that started it, and it will resume.")
