"""List the files under a folder or a glob, on a disk or behind a URL."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.config.formats import format_by_name
from tokenmill.tasks.io.files import HUB, filesystem, storage_errors
from tokenmill.tasks.sources.fingerprints import Info, stat_file


@dataclass
class FileListing:
    """The files that were found, by their paths, and the folders that a glob was not allowed to look into."""

    files: dict[str, Info] = field(default_factory=dict)
    closed: list[str] = field(default_factory=list)


def split_glob(system: Any, path: str) -> tuple[str, str]:
    """The folder that a path starts with, and the pattern after it, if there is one.

    A folder that exists stands for itself, even if it has a name such as `[set A]`.
    """
    if system.isdir(path):
        return path, ""
    parts = path.split("/")
    for count, part in enumerate(parts):
        if "*" in part or (glob.has_magic(part) and not system.isdir("/".join(parts[: count + 1]))):
            if misplaced := [name for name in parts[count:] if "**" in name and name != "**"]:
                raise InputError(f"{misplaced[0]!r} is no valid glob.", "Put ** between slashes, as in **/*.txt.")
            return "/".join(parts[:count]).rstrip("/"), "/".join(parts[count:])
    return path, ""


def matches_parts(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a path matches a glob, when both are split at their slashes."""
    if not pattern or not path:
        return not pattern and not path
    if pattern[0] == "**":
        return len(pattern) == 1 or matches_parts(path, pattern[1:]) or matches_parts(path[1:], pattern)
    return (path[0] == pattern[0] or fnmatchcase(path[0], pattern[0])) and matches_parts(path[1:], pattern[1:])


def matches_glob(path: str, pattern: str) -> bool:
    """Whether a glob matches a relative path, or a folder above it."""
    parts, wanted = path.split("/"), pattern.split("/")
    return matches_parts(parts if "**" in wanted else parts[: len(wanted)], wanted)


def list_remote(system: Any, root: str, pattern: str) -> FileListing:
    """The files of an fsspec file system that lie under `root`, or match the pattern there."""
    listing = FileListing()
    matches = system.glob(f"{glob.escape(root)}/{pattern}", detail=True) if pattern else {root: {"type": "directory"}}
    for match, info in matches.items():
        if info["type"] != "directory":
            listing.files[match] = info
        elif "**" not in pattern:  # with it, a folder's files match by themselves if they are meant
            inside = system.find(match, detail=True)
            listing.files |= {name: info for name, info in inside.items() if not name.endswith("/")}
    return listing


def list_local(root: str, pattern: str) -> FileListing:
    """The files on a disk that lie under `root`, or match the pattern there. Unlike fsspec, this follows links."""
    listing = FileListing()
    matches = [root or "/"]
    for part in pattern.split("/") if pattern else ():
        folders = filter(os.path.isdir, matches)
        matches = list(dict.fromkeys(path for folder in folders for path in _match_glob_part(folder, part, listing)))
    if pattern.endswith("**"):
        matches = [path for folder in matches for path in _match_glob_part(folder, "*", listing)]
    for match in matches:
        if not os.path.isdir(match):
            if os.path.isfile(match) or (pattern and not os.path.exists(match)):  # a broken link is an error
                listing.files[match] = stat_file(match, {})
        elif "**" not in pattern:
            _add_folder(match, frozenset(), listing)
    return listing


def _match_glob_part(folder: str, part: str, listing: FileListing) -> list[str]:
    """What one part of a glob matches in a folder."""
    if part == "**":
        return _folders_under(folder, frozenset(), listing)
    literal = os.path.join(folder, part)
    if "*" not in part and os.path.lexists(literal):
        return [literal]
    if not glob.has_magic(part):
        return []
    try:
        names = os.listdir(folder)
    except PermissionError:
        listing.closed.append(folder)
        return []
    return [os.path.join(folder, name) for name in names if fnmatchcase(name, part)]


def _folders_under(folder: str, parents: frozenset[str], listing: FileListing) -> list[str]:
    real = os.path.realpath(folder)
    if real in parents:
        return []
    inner = filter(os.path.isdir, _match_glob_part(folder, "*", listing))
    return [folder, *(path for child in inner for path in _folders_under(child, parents | {real}, listing))]


def _add_folder(folder: str, parents: frozenset[str], listing: FileListing) -> None:
    real = os.path.realpath(folder)
    if real in parents:
        return
    with storage_errors(folder):
        names = os.listdir(folder)
    for path in (os.path.join(folder, name) for name in names):
        if os.path.isdir(path):
            _add_folder(path, parents | {real}, listing)
        elif os.path.isfile(path) or (format_by_name(path) and not os.path.exists(path)):
            listing.files[path] = stat_file(path, {})  # a broken link to data is an error


@dataclass
class HubCommitResolver:
    """Resolves each branch once, so that all the inputs of a run are of one commit, whatever is pushed meanwhile."""

    options: Mapping[str, Any]
    _roots: dict[str, str] = field(default_factory=dict)

    def pin(self, url: str) -> tuple[str, str]:
        """The start of a URL as it is given and with its commit. Both are empty unless it names a repository."""
        if not url.startswith(HUB):
            return "", ""
        from huggingface_hub import HfApi

        system, path = filesystem(url, self.options)
        if not hasattr(place := system.resolve_path(path), "revision"):  # a bucket has no commits
            return "", ""
        root = url.removesuffix(place.path_in_repo).rstrip("/")
        if root not in self._roots:
            api = HfApi(endpoint=system.endpoint, token=system.token)
            commit = api.repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
            self._roots[root] = f"{root.partition('@')[0]}@{commit}"
        return root, self._roots[root]
