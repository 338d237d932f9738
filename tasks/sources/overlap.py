"""Inputs that overlap the output or each other. Both go by where a path really leads."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache

from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.common.units import plural
from tokenmill.tasks.io.files import File, canonical_url, is_local, is_within, redact_credentials


class OutputGuard:
    """Keeps a run from reading its own outputs, and from replacing its input. `outputs` has their URLs by flag."""

    def __init__(self, outputs: Mapping[str, str], working_folders: Sequence[str] = ()) -> None:
        self._outputs = outputs
        self._entrance = cache(self._find_entrance)  # a folder is looked at once, however many files it has
        self._is_working = cache(lambda folder: any(is_within(folder, working) for working in working_folders))

    def check_input(self, url: str) -> None:
        """Refuse a file or a folder that the user named, if it is an output or lies in one."""
        for flag, output in self._outputs.items():
            if is_within(url, output) and is_within(output, url):
                raise InputError(
                    f"The input {redact_credentials(url)} and the output {redact_credentials(output)} are the same "
                    "folder.",
                    f"Choose another {flag}.",
                )
            if is_within(url, output):
                raise InputError(f"{redact_credentials(url)} is inside the output folder.", f"Choose another {flag}.")

    def is_output(self, url: str) -> bool:
        """Whether a file was found by going down into an output folder, which may lie within an input."""
        return any(
            not os.path.islink(entrance) or _canonical_entry_path(entrance) == _canonical_entry_path(output)
            for output in self._outputs.values()
            if (entrance := self._entrance(os.path.dirname(url), output))
        )

    def is_working_file(self, url: str) -> bool:
        """Whether a file lies in a folder that the run spills to, or in its cache."""
        return self._is_working(os.path.dirname(url))

    def check_found(self, url: str) -> None:
        """Refuse a file that a link brings in from an output. It was meant as input, and the run could remove it."""
        for flag, output in self._outputs.items():
            link = self._entrance(os.path.dirname(url), output)
            if link or (os.path.islink(url) and is_within(url, output)):
                raise InputError(
                    f"{link or url} is a link into the output folder.", f"Remove it, or choose another {flag}."
                )

    def _find_entrance(self, folder: str, output: str) -> str:
        """The first folder on this path that is in the output, or nothing if the path does not end there."""
        if not is_within(folder, output):
            return ""
        parent = os.path.dirname(folder)
        return (parent != folder and self._entrance(parent, output)) or folder


def drop_repeated_files(files: Sequence[File]) -> tuple[list[File], list[str]]:
    """Drop each file that is another of these under a second path. Returns the others, and warnings."""
    real_folder = cache(canonical_url)
    place_of = lru_cache(1)(
        lambda url: canonical_url(url) if os.path.islink(url) else _canonical_entry_path(url, real_folder)
    )
    by_place = defaultdict[tuple[str, int], list[File]](list)
    for file in files:
        place = place_of(file.url) + (file.path.removeprefix(file.member.archive.path) if file.member else "")
        # On S3, `a//b` and `a/b` can be two objects.
        by_place[place, 0 if is_local(file.url) else hash(file.stamp.strip('"'))].append(file)

    repeats: list[str] = []
    twins: list[str] = []
    for group in (group for group in by_place.values() if len(group) > 1):
        kept = _files_to_keep(group)
        repeats += [file.path for file in group if file not in kept]
        twins += [file.path for file in kept if len(kept) > 1]
    notes = []
    if repeats:
        notes.append(
            f"Left out {plural(len(repeats), 'path')} to files that are read already: {quote_names(repeats, 5)}."
        )
    if twins:
        notes.append(f"These are links to the same content, and each of them is read: {quote_names(twins, 6)}.")
    dropped = set(repeats)
    return [file for file in files if file.path not in dropped], notes


def _files_to_keep(group: list[File]) -> list[File]:
    """Of the paths that lead to one file, the first input's most direct one.

    Caches such as the Hub's store equal files once, and link each name to that copy. Those names are all kept.
    """
    first_input = group[0].found_in
    ranked = sorted(group, key=lambda file: (file.found_in != first_input, _links_on_the_way(file.url)))
    if not all(os.path.islink(file.url) for file in group):
        return ranked[:1]
    by_entry: dict[str, File] = {}
    for file in ranked:
        by_entry.setdefault(_canonical_entry_path(file.url), file)
    return list(by_entry.values())


def _links_on_the_way(url: str) -> int:
    parts = url.split("/")
    return sum(os.path.islink("/".join(parts[: count + 1])) for count in range(len(parts)))


def _canonical_entry_path(url: str, real_folder: Callable[[str], str] = canonical_url) -> str:
    """The real place of a name itself, even if it is a link to another."""
    folder, name = os.path.split(url)
    return os.path.join(real_folder(folder), name)
