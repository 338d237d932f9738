"""The final swap, by which a finished replacement takes the output's place.

The manifest in the staging folder is the point of no return. From then on tokenmill reads the new version, and every
step here can be repeated, so the next run completes a swap that was cut short.
"""

from collections.abc import Iterable, Iterator

from tokenmill.flows.output.inventory import data_files, metadata_files
from tokenmill.tasks.dataset.history import GUARD, GUARDS, is_complete, read_history
from tokenmill.tasks.dataset.lineage import LINEAGE_SUFFIX
from tokenmill.tasks.dataset.locate import STAGING, VERSIONS, old_version_folder, old_version_numbers
from tokenmill.tasks.dataset.manifest import MANIFEST, SETTINGS, TOKENIZER
from tokenmill.tasks.dataset.parts import PARTS
from tokenmill.tasks.dataset.receipts import RECEIPTS
from tokenmill.tasks.dataset.shards import RECORDS_SUFFIX, SHARD_NAME
from tokenmill.tasks.io.folder import HIDDEN, Folder
from tokenmill.tasks.io.prefetch import map_concurrently

OBSOLETE = f"{HIDDEN}/obsolete.txt"  # in the staging folder: the output's files that the replacement does not have


def write_obsolete_list(output: Folder, names: Iterable[str]) -> None:
    """Record which of the output's files the swap is to take away."""
    (output / STAGING).write_lines(OBSOLETE, (name.encode() for name in names))


def write_incomplete_marker(output: Folder, name: str) -> None:
    """Write a file that is named like a shard and is no Parquet, so that other readers of the folder fail."""
    output.write(name, b"tokenmill has not finished this folder. If its run has stopped, rerun the command.\n")


def swap(output: Folder) -> None:
    """Put the finished replacement in the output's place, and keep as many earlier versions as its run asked for."""
    staging = output / STAGING
    new, old = read_history(staging), read_history(output)
    is_new_version = new.version != old.version
    keeps_old = is_new_version and new.keep_versions > 0
    if keeps_old and not is_complete(old_version_folder(output, old.version)):
        _copy_metadata(output, "", f"{VERSIONS}/{old.version}/")
    if is_new_version:
        write_incomplete_marker(output, GUARD)

    if keeps_old:
        obsolete, hidden = _read_obsolete_list(staging), (RECORDS_SUFFIX, LINEAGE_SUFFIX)
        shards = (name for name in obsolete if SHARD_NAME.fullmatch(name) or name.endswith(hidden))
        left = map_concurrently(lambda name: output.has(name) and name, shards, distant=output.is_distant)
        output.move_all((name, f"{VERSIONS}/{old.version}/{name}") for name in left if name)
    output.remove_all(_read_obsolete_list(staging))
    output.move_all((f"{STAGING}/{name}", name) for name in data_files(staging))
    # These are copied, so that the staging folder describes the new version until the output does.
    _copy_metadata(output, f"{STAGING}/", "")
    for guard in GUARDS:
        output.remove(guard)
    for place in (PARTS, RECEIPTS, TOKENIZER):
        output.remove_if_empty(place)
    remove_old_versions(output, new.keep_versions)
    remove_version_folder(staging)


def _copy_metadata(output: Folder, source: str, target: str) -> None:
    """Copy from one prefix in the output to another. The manifest goes once all that it vouches for is there."""
    pairs = [(source + name, target + name) for name in metadata_files(output / source)]
    output.copy_all(pairs[:-1])
    output.copy_all(pairs[-1:])


def remove_old_versions(output: Folder, keep: int) -> None:
    """Remove all but the last `keep` earlier versions. The oldest go first, since no later one reads their files."""
    numbers = old_version_numbers(output)
    for version in numbers[: max(len(numbers) - keep, 0)]:
        remove_version_folder(old_version_folder(output, version))
    output.remove_if_empty(VERSIONS)


def remove_version_folder(folder: Folder) -> None:
    """Remove a staging folder or a kept version. What a kill leaves of it does not pass for finished."""
    folder.remove(MANIFEST)
    folder.remove(SETTINGS)
    folder.remove_tree("")


def _read_obsolete_list(staging: Folder) -> Iterator[str]:
    return (line.decode() for line in staging.lines(OBSOLETE))
