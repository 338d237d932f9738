"""The files that describe a dataset. `settings.json` is written first, and `manifest.json` last."""

from contextlib import suppress
from typing import Any

import orjson

from tokenmill.tasks.errors import InputError
from tokenmill.tasks.store.folder import HIDDEN, Folder

FORMAT_VERSION = 1

SETTINGS = f"{HIDDEN}/settings.json"
MANIFEST = f"{HIDDEN}/manifest.json"
RUN = f"{HIDDEN}/run.json"
SKIPPED = f"{HIDDEN}/skipped.jsonl"
TOKENIZER = f"{HIDDEN}/tokenizer"

BLOCK_BYTES = 2**20
INPUTS = b',\n  "inputs": ['
NO_DATASET = {"train": "a trained tokenizer", "export": "an export"}


def read_versioned(folder: Folder, name: str) -> dict[str, Any] | None:
    document: dict[str, Any] | None = _without_inputs(folder) if name == MANIFEST else None
    document = document or folder.read_json(name)
    if document is not None and (not isinstance(document, dict) or "format_version" not in document):
        raise InputError(f"{folder}/{name} is damaged. Rerun the command with --overwrite.")
    if document is not None and document["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{folder} is in format version {document['format_version']}, and this tokenmill reads version "
            f"{FORMAT_VERSION}. Upgrade tokenmill."
        )
    return document


def _without_inputs(folder: Folder) -> dict[str, Any] | None:
    """The list of inputs comes last. It is there for people, and could take more memory than a loader has."""
    head = bytearray()
    with suppress(InputError, ValueError), folder.reading(MANIFEST, BLOCK_BYTES) as handle:
        while block := handle.read(BLOCK_BYTES):
            head += block
            if (end := head.find(INPUTS, max(len(head) - len(block) - len(INPUTS), 0))) >= 0:
                head[end:] = b"}"
                break
        document = orjson.loads(head)
        return document if isinstance(document, dict) and {"shards", "totals"} <= document.keys() else None
    return None


def write_versioned(folder: Folder, name: str, document: dict[str, Any]) -> None:
    ordered = sorted(document.items(), key=lambda item: item[0] == "inputs")
    folder.write_json(name, {"format_version": FORMAT_VERSION, **dict(ordered)})


def read_settings(folder: Folder) -> dict[str, Any]:
    if document := read_versioned(folder, SETTINGS):
        return document
    remedy = (
        f"Name one of its splits, such as {folder}/train" if (folder / "train").read(SETTINGS) else "Check the path"
    )
    raise InputError(f"{folder} is not a tokenmill dataset: it has no {SETTINGS}. {remedy}.")


def read_manifest(folder: Folder, *, any_kind: bool = False) -> dict[str, Any]:
    if manifest := read_versioned(folder, MANIFEST):
        if not any_kind and manifest["kind"] in NO_DATASET:
            raise InputError(f"{folder} holds {NO_DATASET[manifest['kind']]}, and no dataset. Check the path.")
        return manifest
    read_settings(folder)
    raise InputError(f"{folder} is not complete. Rerun the command that started it, and it will resume.")
