"""From paths, folders, globs and URLs to a list of files in a stable order."""

import os
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.tasks.errors import InputError, listing
from tokenmill.tasks.io.files import File, absolute, filesystem, is_local, naming, redacted
from tokenmill.tasks.sources.formats.chunks import peek
from tokenmill.tasks.sources.kinds import FORMATS, format_by_content, format_by_name
from tokenmill.tasks.sources.request import ReadRequest
from tokenmill.tasks.sources.stamps import Info, info_of, stamp_of
from tokenmill.tasks.units import plural

PAPERWORK = re.compile(r"(readme|licen[cs]e|notice|changelog|citation)\b.*", re.IGNORECASE)
SAVED_DATASET_FILES = ("dataset_info.json", "state.json")


@dataclass(frozen=True)
class Found:
    """The files to read, and the names of those that were left out."""

    files: list[File]
    left_out: list[str]

    @property
    def notes(self) -> list[str]:
        """A warning about the files that were left out, if any were."""
        if not self.left_out:
            return []
        kinds = "hidden, starting with _, of no known format, or a README or the like"
        archives = [name for name in self.left_out if re.search(r"\.(zip|7z|rar|tgz|tar(\.\w+)?)$", name)]
        unpack = f" To read an archive such as {archives[0]!r}, unpack it." if archives else ""
        return [f"Left out {plural(len(self.left_out), 'file')} ({kinds}): {listing(self.left_out, 5)}.{unpack}"]


def find_files(inputs: Sequence[str], request: ReadRequest, options: Mapping[str, Any], output: str | None) -> Found:
    """Find the files of these paths, folders, globs and URLs.

    Inputs keep the order given. Within a folder or a glob, files are sorted by path.
    """
    files: dict[str, File] = {}
    left_out: list[str] = []
    for url in map(absolute, inputs):
        with naming(url):
            found = _find(url, request, options, output and absolute(output))
        if not found.files:
            cause = f"{found.notes[0]} Name the --format." if found.notes else "No file is there. Check the path."
            raise InputError(f"{redacted(url)}: nothing to read. {cause}")
        for file in found.files:
            if files.setdefault(file.path, file).url != file.url:
                raise InputError(
                    f"Several inputs are {file.path} but for their credentials or query. Download them first."
                )
        left_out += found.left_out
    return Found(list(files.values()), left_out)


def _find(url: str, request: ReadRequest, options: Mapping[str, Any], output: str | None) -> Found:
    system, path = filesystem(url, options)
    chosen = None if request.settings.format == "auto" else request.settings.format

    shown_input = redacted(url).encode(errors="backslashreplace").decode()

    def file_at(name: str, file_url: str, info: Info, format: str) -> File:
        shown = redacted(file_url).encode(errors="backslashreplace").decode()  # a name need not be UTF-8
        if info["size"] is None:
            raise InputError(f"{shown}: the server does not tell its size. Download it first.")
        return File(shown, name, info["size"], stamp_of(file_url, info), format, file_url, options, shown_input)

    if is_local(url) and os.path.exists(url) and not (os.path.isfile(url) or os.path.isdir(url)):
        raise InputError(f"{url} is a pipe or a device, which workers cannot share. Write it to a file first.")
    if system.isfile(path):
        if output and url.startswith(f"{output}/"):
            raise InputError(f"{redacted(url)} is inside the output folder. Choose another --output.")
        name = redacted(url).rpartition("/")[2]
        file = file_at(name, url, info_of(url, options), "")
        return Found([replace(file, format=chosen or format_by_name(name) or _sniff(file, request))], [])

    # A folder is a glob of everything in it.
    pattern = None if system.isdir(path) else re.search(r"[^/]*[*?\[].*", path)
    root = path[: pattern.start()].rstrip("/") if pattern else path
    root_url = url[: len(url) - len(path) + len(root)]
    files, left_out = [], []
    walked = dict(_walk(system, path, is_local(url), bool(pattern)))
    for found, info in sorted(walked.items()):
        name = found[len(root) :].lstrip("/")
        file_url = f"{root_url}/{name}"
        if (output and file_url.startswith(f"{output}/")) or _is_bookkeeping(found, walked):
            continue
        # Whoever spells a hidden name in a glob means it.
        hidden = any(
            part.startswith((".", "_")) and f"/{part[0]}" not in f"/{path[len(root) :]}" for part in name.split("/")
        )
        format = chosen or format_by_name(name)
        if format and not hidden:
            files.append(file_at(name, file_url, info, format))
        else:
            left_out.append(name)
    papers = {file.name for file in files if file.format == "text" and PAPERWORK.fullmatch(os.path.basename(file.name))}
    if all(file.format == "text" for file in files):
        papers = set()  # among other text, a README may well be part of the corpus
    return Found([file for file in files if file.name not in papers], left_out + sorted(papers))


def _is_bookkeeping(path: str, paths: Container[str]) -> bool:
    """What `datasets` keeps beside the rows that it saves. Its cache files would repeat them."""
    folder, _, name = path.rpartition("/")
    is_saved = all(f"{folder}/{mark}" in paths for mark in SAVED_DATASET_FILES)
    return name == "dataset_dict.json" or (is_saved and (name in SAVED_DATASET_FILES or name.startswith("cache-")))


def _walk(system: Any, path: str, local: bool, is_glob: bool) -> Iterator[tuple[str, Info]]:
    """The files at or under a path or a glob, each once."""
    matches = system.glob(path, detail=True) if is_glob else {path: {"type": "directory"}}
    for match, info in matches.items():
        is_folder = os.path.isdir(match) if local else info["type"] == "directory"
        if local and not os.path.lexists(match):
            continue
        if not is_folder:
            yield match, info_of(match, {}) if local else info
        elif "**" in path and is_glob:
            continue  # its files match by themselves, if they are meant
        elif local:
            yield from _walk_local(match, frozenset())
        else:
            yield from ((name, info) for name, info in system.find(match, detail=True).items() if name[-1] != "/")


def _walk_local(folder: str, parents: frozenset[str]) -> Iterator[tuple[str, Info]]:
    """Unlike fsspec, this follows links to folders, and fails on a folder that it may not read."""
    real = os.path.realpath(folder)
    if real in parents or not os.path.isdir(folder):
        return
    with naming(folder):
        names = os.listdir(folder)
    for path in (os.path.join(folder, name) for name in names):
        if os.path.isdir(path):
            yield from _walk_local(path, parents | {real})
        elif os.path.isfile(path) or (format_by_name(path) and not os.path.exists(path)):
            yield path, info_of(path, {})  # a broken link to data is an error


def _sniff(file: File, request: ReadRequest) -> str:
    if format := format_by_content(peek(file, request)):
        return format
    raise InputError(
        f"{file.path}: its name does not tell its format. Pass --format with one of: {', '.join(FORMATS)}."
    )
