"""The files that describe a dataset. `settings.json` is written first, and `manifest.json` last.

The manifest's long lists come at its end, an item to a line, so that neither writer nor reader has to hold them.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

import orjson

from tokenmill.tasks.errors import InputError
from tokenmill.tasks.store.folder import HIDDEN, Folder
from tokenmill.tasks.units import KiB

FORMAT_VERSION = 1

SETTINGS = f"{HIDDEN}/settings.json"
MANIFEST = f"{HIDDEN}/manifest.json"
RUN = f"{HIDDEN}/run.json"
MEMORY_USE = f"{HIDDEN}/memory.json"
SKIPPED = f"{HIDDEN}/skipped.jsonl"
TOKENIZER = f"{HIDDEN}/tokenizer"

BLOCK_BYTES = 256 * KiB
LISTS = ("shards", "receipts", "inputs")
NO_DATASET = {"train": "a trained tokenizer", "export": "an export"}


def read_versioned(folder: Folder, name: str) -> dict[str, Any] | None:
    """Of the manifest, all but its LISTS."""
    document = (name == MANIFEST and _head(folder)) or folder.read_json(name)
    if document is None:
        return None
    if not isinstance(document, dict) or "format_version" not in document:
        raise _damaged(folder, name)
    if document["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{folder} is in format version {document['format_version']}, and this tokenmill reads version "
            f"{FORMAT_VERSION}. Upgrade tokenmill."
        )
    return {key: value for key, value in document.items() if key not in LISTS}


def listed(folder: Folder, name: str) -> Iterator[Any]:
    """The items of one of the manifest's LISTS."""
    lines = _lines(folder)
    is_laid_out = _opening(name) in lines and (line := next(lines, b"")).rstrip(b",").endswith((b"}", b'"', b"]"))
    if not is_laid_out:  # another program has saved it, and it is still JSON
        read_manifest(folder, any_kind=True)
        yield from folder.read_json(MANIFEST).get(name, ())
        return
    while not line.startswith(b"  ]"):
        try:
            item = orjson.loads(line.rstrip(b","))
        except ValueError:
            raise _damaged(folder, MANIFEST) from None
        yield item
        line = next(lines, b"")


def _head(folder: Folder) -> dict[str, Any] | None:
    with suppress(InputError, ValueError):
        head = b"".join(takewhile(_opening(LISTS[0]).__ne__, _lines(folder)))
        document = orjson.loads(head.removesuffix(b",") + b"}")
        return document if "totals" in document else None
    return None


def _opening(name: str) -> bytes:
    return b'  "%s": [' % name.encode()


def _lines(folder: Folder) -> Iterator[bytes]:
    """fsspec's own `readline` copies a block for each line."""
    with folder.reading(MANIFEST, BLOCK_BYTES) as handle:
        rest = b""
        while block := handle.read(BLOCK_BYTES):
            *lines, rest = (rest + block).split(b"\n")
            yield from lines
        yield rest


def _damaged(folder: Folder, name: str) -> InputError:
    return InputError(f"{folder}/{name} is damaged. Rerun the command with --overwrite.")


def write_settings(folder: Folder, document: Mapping[str, Any]) -> None:
    folder.write_json(SETTINGS, {"format_version": FORMAT_VERSION, **document})


def write_manifest(folder: Folder, document: Mapping[str, Any]) -> None:
    """Its LISTS may be any iterables."""
    head = {"format_version": FORMAT_VERSION} | {key: value for key, value in document.items() if key not in LISTS}
    with folder.writing(temporary := folder.temporary_name()) as handle:
        handle.write(orjson.dumps(head, option=orjson.OPT_INDENT_2).removesuffix(b"\n}"))
        for name in LISTS:
            handle.writelines(_list_of(name, document.get(name, ())))
        handle.write(b"\n}\n")
    folder.move(temporary, MANIFEST)


def _list_of(name: str, items: Iterable[Any]) -> Iterator[bytes]:
    yield b",\n" + _opening(name)
    for number, item in enumerate(items):
        yield b"," * bool(number) + b"\n    " + orjson.dumps(item)
    yield b"\n  ]"


def read_settings(folder: Folder) -> dict[str, Any]:
    if document := read_versioned(folder, SETTINGS):
        return document
    if not any(folder.scan()):
        raise InputError(f"{folder} is not a tokenmill dataset: there is nothing there. Check the path.")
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
