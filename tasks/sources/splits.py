"""Which of train, validation and test a file belongs to, by its name or its folder's."""

import re
from collections.abc import Mapping, Sequence

from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.io.files import File

SPLITS = TRAIN, VALIDATION, TEST = ("train", "validation", "test")
SPELLINGS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
SHARD_OF_A_SPLIT = re.compile(r"\w+-\d{5}-of-\d{5}\b.*")  # as `datasets` names them, whatever the split's name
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
                f"{file.path} {cause}.",
                "Put one of train, validation and test in its name or its folder's, or name a folder further down as "
                "the input.",
                place="--splits",
            )
        found[named.pop()].append(file)
    return {split: files for split, files in found.items() if files}


def check_one_split(files: Sequence[File], declared: Mapping[str, str | None]) -> list[str]:
    """Raise InputError if one input's files all belong to splits, and to several. If only some do, return a warning.

    `declared` has the split that the input's own description gives a file, by the file's name.
    """
    splits = {split for file in files if (split := declared.get(file.name) or _outermost_split(file.name))}
    if len(splits) < 2:
        return []
    found = f"{files[0].found_in} holds the splits {quote_names(sorted(splits))}"
    if all(_belongs_to_a_split(file.name) or declared.get(file.name) for file in files):
        raise InputError(
            f"{found}, and reading them as one would train on held-out data.",
            "To keep them apart, pass --splits to tokenize. To read some or all of them as one, name each as an input.",
        )
    return [f"{found}, {_MIXED}"] if TRAIN in splits else []


def _outermost_split(path: str) -> str | None:
    """The split of a file such as `train/test_x.txt` is its folder's."""
    named = next(filter(None, map(_splits_in, path.split("/"))), set())
    return named.pop() if len(named) == 1 else None


def _belongs_to_a_split(path: str) -> bool:
    return bool(_outermost_split(path) or SHARD_OF_A_SPLIT.fullmatch(path.rpartition("/")[2]))


def _splits_in(path: str) -> set[str]:
    return {SPELLINGS[word] for word in re.findall(r"[^\W\d_]+", path.lower()) if word in SPELLINGS}
