"""What the workers need to know to count a partition's words. This does not load Numba."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from tokenmill.tasks.encode.compiled.recipe import NotCovered, words_recipe_of
from tokenmill.tasks.encode.config import Config, ends_in_bytes
from tokenmill.tasks.errors import InputError, listing
from tokenmill.tasks.files import absolute
from tokenmill.tasks.read.partition import Partition
from tokenmill.tasks.read.request import Request
from tokenmill.tasks.settings import CountSettings, Settings, changed_settings
from tokenmill.tasks.store.folder import Folder
from tokenmill.tasks.store.receipts import digest_of, key_of
from tokenmill.tasks.vocab.blueprint import added_words, words_are_bytes

COUNTS_REVISION = 1  # raise it when a change alters the words or their keys, so that a rerun does not mix old and new
FRACTIONAL_UNIT = 1000


@dataclass(frozen=True)
class CountJob:
    request: Request
    splitting: Config
    engine: str
    folder: Folder
    settings: Settings
    globs: tuple[tuple[tuple[str, ...], float], ...]  # the spellings of each `--weight`, and its factor

    @property
    def unit(self) -> int:
        """What one occurrence counts. Counts stay integers, so that their sums do not depend on the order."""
        return 1 if all(factor == int(factor) for _, factor in self.globs) else FRACTIONAL_UNIT

    def weight_of(self, path: str) -> int:
        return round(next((factor for globs, factor in self.globs if _matches(path, globs)), 1) * self.unit)

    def key_of(self, partition: Partition) -> str:
        return key_of(partition, digest_of(self._context, list(map(self.weight_of, partition.paths))))

    @cached_property
    def _context(self) -> str:
        read = changed_settings(self.settings.read.model_dump(mode="json") | {"on_bad_record": "stop"})
        return digest_of(COUNTS_REVISION, self.splitting, read, self.settings[CountSettings].counts)


def globs_of(weights: Mapping[str, float], paths: Sequence[str]) -> tuple[tuple[tuple[str, ...], float], ...]:
    """A glob may name a file or a folder: by its whole path, from here, or by its last parts."""
    found = []
    for glob, factor in weights.items():
        places = (absolute(glob), f"*/{glob.rstrip('/')}")
        globs = (*places, *(f"{place}/*" for place in places))
        if not any(_matches(path, globs) for path in paths):
            names = listing(map(os.path.basename, paths), 5)
            raise InputError(f"--weight {glob!r} matches none of the input files, which are: {names}. Check the glob.")
        if not 1 / FRACTIONAL_UNIT <= factor <= 1e6:
            raise InputError(f"--weight {glob}={factor:g}: give a factor from 0.001 to 1000000.")
        found.append((globs, factor))
    return tuple(found)


def _matches(path: str, globs: Sequence[str]) -> bool:
    return any(path == glob or fnmatchcase(path, glob) for glob in globs)


def check_covered(splitting: Config) -> None:
    """Raises NotCovered if the compiled engine cannot count for this tokenizer."""
    words_recipe_of(splitting)
    if added_words(splitting) is None or ends_in_bytes(splitting) != words_are_bytes(splitting):
        raise NotCovered("counting these added tokens")
