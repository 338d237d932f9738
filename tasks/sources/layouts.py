"""Which of a folder's files are data, and of which split, by the layouts that other tools write and by their cards."""

import os
import posixpath
import re
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import orjson
import yaml

from tokenmill.tasks.common.errors import InputError, quote_names
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.config.formats import COMPRESSED_SUFFIXES
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.walk import matches_glob

PAPERWORK = re.compile(r"(readme|licen[cs]e|notice|changelog|citation)\b.*", re.IGNORECASE)
DATASET_CARDS = ("dataset_infos.json", "dataset_info.json")
STATE, DATASET_DICT = "state.json", "dataset_dict.json"
SAVED_DATASET_FILES = ("dataset_info.json", STATE)
SAVED_SHARD = re.compile(r"data-\d+-of-\d+\.arrow")

CARD = "README.md"
CARD_BYTES = 4 * MiB  # that are read of it. The card of a dataset in 2,000 languages has 0.5.
FRONT_MATTER = re.compile(rb"\A(?:\xef\xbb\xbf)?\s*---\s*\n(.*?)\n---", re.DOTALL)
ORIGINALS = ("xlsx", "conll", "warc")  # formats that people convert to another

SPLITS = TRAIN, VALIDATION, TEST = ("train", "validation", "test")
SPELLINGS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
SHARD_OF_A_SPLIT = re.compile(r"\w+-\d{5}-of-\d{5}\b.*")  # as `datasets` names them, whatever the split's name
_MIXED = "which are read as one. To keep them apart, pass --splits to tokenize."


def is_hf_metadata_file(path: str, paths: Container[str]) -> bool:
    """Whether `datasets` keeps this file beside the rows that it saves. Its cache files would repeat them."""
    folder, _, name = path.rpartition("/")
    is_saved = all(f"{folder}/{mark}" in paths for mark in SAVED_DATASET_FILES)
    return name == DATASET_DICT or (is_saved and (name in SAVED_DATASET_FILES or name.startswith("cache-")))


def find_stale_arrow_files(read: Callable[[str], bytes], paths: Collection[str]) -> set[str]:
    """The Arrow files that an earlier `save_to_disk` left in a folder, and that the latest one does not list."""
    read_json = cache(lambda path: _json_at(read, path))
    arrows: dict[str, set[str]] = {}
    for folder, _, name in (path.rpartition("/") for path in paths if path.endswith(".arrow")):
        arrows.setdefault(folder, set()).add(name)
    stale = set()
    for folder, names in arrows.items():
        if any(map(SAVED_SHARD.fullmatch, names)):
            stale |= {f"{folder}/{name}" for name in _stale_names(folder, names, paths, read_json)}
    return stale


def _stale_names(folder: str, names: set[str], paths: Container[str], read_json: Callable[[str], Any]) -> set[str]:
    parent, _, split = folder.rpartition("/")
    try:
        if f"{parent}/{DATASET_DICT}" in paths and split not in read_json(f"{parent}/{DATASET_DICT}")["splits"]:
            return names
        listed = {entry["filename"] for entry in read_json(f"{folder}/{STATE}")["_data_files"]}
    except (LookupError, TypeError):  # these files are not those of `datasets`
        return set()
    if f"{folder}/{STATE}" in paths and (missing := sorted(listed - names)):
        raise InputError(
            f"{folder}/{STATE} lists {quote_names(missing, 3)}, which is not there.", "Copy the dataset again."
        )
    return names - listed if names & listed else set()  # a glob of stale files alone means them


def _json_at(read: Callable[[str], bytes], path: str) -> Any:
    with suppress(FileNotFoundError, ValueError):
        return orjson.loads(read(path))
    return None


def find_metadata_files(files: Sequence[File]) -> set[str]:
    """The names of the files that describe the data beside them, such as a README."""
    cards = {file.name for file in files if os.path.basename(file.name) in DATASET_CARDS}
    others = [file for file in files if file.name not in cards]
    if data := [file for file in others if file.format != "html"]:
        others = data if any(not PAPERWORK.fullmatch(os.path.basename(file.name)) for file in data) else others
    if all(file.format == "text" for file in others):
        return cards if others else set()  # among other text, a README may well be part of the corpus
    texts = (file.name for file in others if file.format == "text")
    return cards | {name for name in texts if PAPERWORK.fullmatch(os.path.basename(name))}


def find_compressed_twins(files: Sequence[File]) -> set[str]:
    """The names of the LZ4 files that lie beside their unpacked copies, as `lz4` leaves them."""
    names = {file.name for file in files}
    return {name for name in names if name.lower().endswith(".lz4") and name[: -len(".lz4")] in names}


def find_converted_originals(files: Sequence[File]) -> set[str]:
    """The names of the workbooks, CoNLL and WARC files that lie beside a file of their name in another format."""
    originals = [file for file in files if file.format in ORIGINALS]
    converted = {_stem(file.name) for file in files if originals and file.format not in (*ORIGINALS, "text", "html")}
    crawls = {f"{_stem(file.name)}.warc" for file in originals if file.format == "warc"}  # a WET file is X.warc.wet
    return {file.name for file in originals if _stem(file.name) in converted or _stem(file.name) in crawls}


def find_stray_pages(files: Sequence[File], place: str) -> set[str]:
    """The names of the HTML files that lie beside data of another format. They are its index or its report.

    Raises InputError if they are most of the files, since the others may then be a site's `robots.txt` and the like.
    """
    pages = {file.name for file in files if file.format == "html"}
    others = [file.name for file in files if file.name not in pages]
    if 0 < len(others) < len(pages):
        raise InputError(
            f"it has {len(pages):,} HTML files beside {quote_names(others, 3)}, and either could be the data.",
            "Name those that are with a glob, such as 'FOLDER/**/*.html'.",
            place=place,
        )
    return pages if others else set()


def _stem(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return os.path.splitext(stem)[0] if suffix.lower() in COMPRESSED_SUFFIXES else stem


class CardConfiguration(NamedTuple):
    """One of the ways in which a card lets its dataset be loaded: some globs, each with its split if it names one."""

    name: str
    globs: dict[str, str | None]

    def splits(self, files: Sequence[File]) -> dict[str, str | None]:
        """The split of each of these files that it takes, by the file's name."""
        return {
            file.name: split for glob, split in self.globs.items() for file in files if matches_glob(file.name, glob)
        }


def default_configuration(card: bytes, place: str) -> CardConfiguration | None:
    """The configuration that `datasets` loads if none is named. None if the card has none at all.

    Raises InputError if it has several and no default, since one is often a sample or a raw form of another.
    """
    declared = []
    with suppress(yaml.YAMLError, LookupError, TypeError, AttributeError):  # any README may lie in a folder
        front = FRONT_MATTER.match(card)
        entries = yaml.safe_load(front[1])["configs"] if front else []
        declared = [(_parse_configuration(entry), entry.get("default")) for entry in entries]
    defaults = [one for one, is_default in declared if is_default or len(declared) == 1]
    defaults += [one for one, _ in declared if one.name == "default"]
    if defaults or not declared:
        return next(iter(defaults), None)
    example = f"{place}/{next(iter(declared[0][0].globs), '')}"
    raise InputError(
        f"its card has the configurations {quote_names((one.name for one, _ in declared))}, which may overlap, and no "
        "default.",
        f"Name the files of those that you want, as in {example!r}.",
        place=place,
    )


def _parse_configuration(entry: Mapping[str, Any]) -> CardConfiguration:
    data_files = entry.get("data_files") or "**"
    if isinstance(data_files, Mapping):
        data_files = [{"split": split, "path": path} for split, path in data_files.items()]
    globs = {}
    for item in [data_files] if isinstance(data_files, str) else data_files:
        paths, split = (item, None) if isinstance(item, str) else (item["path"], item.get("split"))
        for path in [paths] if isinstance(paths, str) else paths:
            globs[posixpath.normpath(posixpath.join(entry.get("data_dir") or "", path))] = split
    return CardConfiguration(str(entry["config_name"]), globs)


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
