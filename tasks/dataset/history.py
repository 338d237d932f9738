"""An output's versions: their numbers, and the folder whose manifest describes each.

The first finished output is version 1, and each rerun that changes it adds one. The number is a fact of the run, and
not of the manifest, since a rerun must give the manifest of a fresh run.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tokenmill.tasks.common.errors import InputError
from tokenmill.tasks.dataset.locate import STAGING, old_version_folder, old_version_numbers
from tokenmill.tasks.dataset.manifest import MANIFEST, RUN, read_manifest
from tokenmill.tasks.io.folder import Folder

# Other readers of Parquet look at no manifest. A guard makes them fail, where they would read a part of the rows or mix
# two versions. One stands during a first run, and the other while a finished output is being replaced.
GUARDS = FIRST_RUN_GUARD, GUARD = (
    "incomplete-rerun-tokenmill-if-this-stays.parquet",
    "being-replaced-rerun-tokenmill-if-this-stays.parquet",
)


class VersionHistory(NamedTuple):
    """What `run.json` says of the versions."""

    version: int = 1
    keep_versions: int = 0


def read_history(folder: Folder) -> VersionHistory:
    """The number of the version in a folder, and how many earlier ones its run was told to keep."""
    with suppress(InputError):  # a rerun is the remedy for a damaged file, and must get past it
        if isinstance(facts := folder.read_json(RUN), dict):
            return VersionHistory(**{name: facts[name] for name in VersionHistory._fields if name in facts})
    kept = old_version_numbers(folder)
    return VersionHistory(max(kept, default=0) + 1, len(kept))


def is_complete(folder: Folder) -> bool:
    """Whether a folder has a manifest."""
    with suppress(InputError):  # S3 answers 403 for a missing file to a reader who may not list
        return folder.has(MANIFEST)
    return False


def is_swapping(output: Folder) -> bool:
    """Whether a replacement is finished, and has yet to take the output's place."""
    return is_complete(output / STAGING)


def current_folder(output: Folder) -> Folder:
    """The folder that describes the latest finished version."""
    return output / STAGING if is_swapping(output) else output


def is_outdated_split(output: Folder) -> bool:
    """Whether a run has begun to replace the splits beside this one, and has not come to it. They could overlap."""
    with suppress(InputError):
        # A swap has a guard too. It is looked for twice, since a swap may end between the looks.
        return output.has(GUARD) and not is_swapping(output) and output.has(GUARD)
    return False


def version_folders(output: Folder) -> Iterator[Folder]:
    """The folder of each version that can be opened, the latest first."""
    yield (current := current_folder(output))
    latest = read_history(current).version
    kept = (
        old_version_folder(output, version) for version in reversed(old_version_numbers(output)) if version < latest
    )
    yield from filter(is_complete, kept)


def version_numbers(output: Folder) -> list[int]:
    """The versions that can be opened, the oldest first."""
    return sorted(read_history(folder).version for folder in version_folders(output))


def find_version(output: Folder, version: int) -> Folder | None:
    """The folder that describes this version, or None if it is not kept."""
    folders = (output / STAGING, old_version_folder(output, version), output)
    return next((folder for folder in folders if is_complete(folder) and read_history(folder).version == version), None)


def version_folder(output: Folder, version: int | None) -> Folder:
    """The folder that describes this version, or the latest. Raises InputError if it is not kept."""
    if version is None:
        if is_outdated_split(output):
            raise InputError(
                f"{output} is not complete: it is being replaced, and could overlap the new splits beside it.",
                "If that run has stopped, rerun its command.",
            )
        return current_folder(output)
    if type(version) is int and (folder := find_version(output, version)):
        return folder
    read_manifest(current_folder(output))
    numbers = ", ".join(map(str, version_numbers(output)))
    raise InputError(
        f"{output} has no version {version!r:.40}. It has: {numbers}.",
        "Name one of those. To keep earlier versions, write the dataset with --keep-versions.",
    )
