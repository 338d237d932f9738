"""Which of train, validation and test a file belongs to, by its name or its folder's."""

import re
from collections.abc import Sequence

from tokenmill.tasks.errors import InputError, listing
from tokenmill.tasks.io.files import File

SPLITS = TRAIN, VALIDATION, TEST = ("train", "validation", "test")
SPELLINGS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
_MIXED = "which are read as one. To keep them apart, pass --splits to tokenize."


def files_by_split(files: Sequence[File]) -> dict[str, list[File]]:
    """The files of each split that has any. Raises InputError for a file whose split is not clear."""
    found: dict[str, list[File]] = {split: [] for split in SPLITS}
    for file in files:
        # The folder that holds an input counts too, but none above it: a project may well lie under `dev`.
        holder = file.path.removesuffix(file.name).rstrip("/").rpartition("/")[2]
        named = _splits_in(file.name) or _splits_in(holder)
        if len(named) != 1:
            cause = f"names both {' and '.join(sorted(named))}" if named else "does not name its split"
            raise InputError(
                f"--splits: {file.path} {cause}. Put one of train, validation and test in its name or its folder's, "
                "or name a folder further down as the input."
            )
        found[named.pop()].append(file)
    return {split: files for split, files in found.items() if files}


def notes_on_splits(files: Sequence[File]) -> list[str]:
    """A warning if one input's files are named as several splits, such as train and test."""
    splits = {split for file in files for split in _splits_in(file.name)}
    if TRAIN not in splits or len(splits) < 2:
        return []
    return [f"{files[0].found_in} holds the splits {listing(sorted(splits))}, {_MIXED}"]


def _splits_in(path: str) -> set[str]:
    return {SPELLINGS[word] for word in re.findall(r"[^\W\d_]+", path.lower()) if word in SPELLINGS}
