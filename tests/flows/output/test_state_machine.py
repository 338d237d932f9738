"""Random histories of an output folder and its inputs. After each step, the old dataset or the new one opens whole."""

import gzip
import itertools
import os
import random
import shutil
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from kills import Killed, killed_at
from support import WORDS, files_under, flat, word_tokenizer

import tokenmill
from tokenmill import InputError
from tokenmill.tasks.dataset.history import GUARDS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:A run that did not finish had read")]

SEEDS = int(os.environ.get("TOKENMILL_HISTORY_SEEDS", "3"))
STEPS = 60


class Input(NamedTuple):
    path: object  # None once it is only kept
    text: str


def text_in(path):
    return (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()


def without_successor(published, present, may_grow):
    """The published inputs for which no present file stands. Equal content goes first, and then the same path."""
    left, free = list(published), list(present)
    fits = [lambda old, new: old == new, lambda old, new: old.path and old.text == new.text]
    if may_grow:
        fits.append(lambda old, new: old.path == new.path and new.text.startswith(old.text))
    fits.append(lambda old, new: old.text == new.text)
    if may_grow:
        fits += [lambda old, new: old.path and new.text.startswith(old.text)]
        fits += [lambda old, new: new.text.startswith(old.text)]
    for fit in fits:
        for old in sorted(left, key=lambda old: -len(old.text)):
            if new := next((new for new in free if fit(old, new)), None):
                left.remove(old)
                free.remove(new)
    return left


class Machine:
    def __init__(self, seed, run, client, folder, keeps_missing):
        self.rng, self.run, self.client, self.keeps_missing = random.Random(seed), run, client, keeps_missing
        self.home = folder / "0"
        self.corpus.mkdir(parents=True)
        self.numbers = itertools.count(1)
        self.texts = []
        self.max_length = 3
        self.published = []  # the inputs of the finished dataset
        self.finished = None  # the rows of the last dataset that was seen whole
        self.seen_by_pyarrow = None
        self.add()

    corpus = property(lambda self: self.home / "corpus")
    out = property(lambda self: self.home / "out")

    def add(self):
        self._write(self._new_path(), self._new_text())

    def rewrite(self):
        self._write(self._any_file(), self._new_text())

    def rewrite_in_secret(self):
        """With the same size and mtime."""
        status = (path := self._any_file()).stat()
        self._write(path, "".join(self._new_line() for _ in text_in(path).splitlines()))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def append(self):
        self._write(path := self._any_file(), text_in(path) + self._new_line())

    def remove(self):
        if len(self._files()) > 1:
            self._any_file().unlink()

    def move(self):
        (path := self._any_file()).rename(self._new_path("".join(path.suffixes)))

    def copy(self):
        shutil.copy(path := self._any_file(), self._new_path("".join(path.suffixes)))

    def compress(self):
        """Or decompress."""
        path = self._any_file()
        self._write(path.with_suffix("" if path.suffix == ".gz" else ".txt.gz"), text_in(path))
        path.unlink()

    def rotate(self):
        if (log := self.corpus / "app.txt").exists():
            log.rename(self.corpus / "app.1.txt")
        self._write(log, self._new_text())

    def copy_everything(self):
        self.home = shutil.copytree(self.home, self.home.with_name(str(next(self.numbers))), copy_function=shutil.copy)

    def rerun(self):
        self._attempt(keep_missing=self.keeps_missing and self.rng.random() < 0.9)

    def correct(self):
        self._attempt(**{"keep_missing": True, "rewritten": self.corpus} if self.keeps_missing else {})

    def prune(self):
        self._attempt(prune=True)

    def overwrite(self):
        self.max_length = self.rng.randint(2, 3)
        self._attempt(overwrite=True)

    def _files(self):
        return sorted(self.corpus.iterdir())

    def _any_file(self):
        return self.rng.choice(self._files())

    def _new_path(self, suffix=".txt"):
        return self.corpus / f"{self.rng.choice('abz')}{next(self.numbers)}{suffix}"

    def _new_line(self):
        number = next(self.numbers)
        return f"{WORDS[10 + number // 90]} {WORDS[10 + number % 90]} w1\n"

    def _new_text(self):
        """Often one that another file has, or once had."""
        is_old = self.texts and self.rng.random() < 0.25
        self.texts.append(self.rng.choice(self.texts) if is_old else self._new_line() * self.rng.randint(1, 2))
        return self.texts[-1]

    def _write(self, path, text):
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())

    def _rows(self, inputs):
        lines = flat(one.text.splitlines() for one in inputs)
        return [encoding.ids[: self.max_length] for encoding in word_tokenizer().encode_batch(lines)]

    def _expect(self, present, flags):
        """The inputs whose rows are to be kept, and the stop that is due, if one is."""
        paths = {one.path: one.text for one in present}
        lost = without_successor(self.published, present, may_grow=flags.get("keep_missing"))
        if flags.get("prune") or flags.get("overwrite"):
            return [], None
        if not flags.get("keep_missing"):
            return [], "that this run does not have" if any(old.path not in paths for old in lost) else None
        if len(lost) < len(self.published):  # if the folder has been copied, the other files show that
            lost = [Input(old.path and self.corpus / old.path.name, old.text) for old in lost]
        if "rewritten" in flags:
            lost = [old for old in lost if old.path not in paths]
        changed = [text for text in paths.values() if text not in {old.text for old in self.published}]
        is_unclear = any(
            old.text not in paths.values()
            and not any(text.startswith(old.text) for text in changed)
            and not any(paths[old.path].startswith(known.text) for known in self.published)
            for old in lost
            if old.path in paths
        )
        return [Input(None, old.text) for old in lost], "cannot tell new records from a correction" * is_unclear

    def _attempt(self, **flags):
        files, present = files_under(self.corpus), [Input(path, text_in(path)) for path in self._files()]
        kept, stop = self._expect(present, flags)
        fatal_step, steps = self.rng.randrange(45) if self.rng.random() < 0.4 else -1, itertools.count()
        settings = {"max_length": self.max_length, "keep_versions": self.rng.choice([0, 2]), **flags}
        before, is_done = self._manifest(), False
        # An overwrite that has been begun is resumed, and has inputs of its own.
        is_overwriting = any(self.out.glob(".tokenmill/next/*/overwriting")) and not self._is_swapping()
        if flags.get("keep_missing"):
            is_overwriting &= self.max_length != len((self.finished or [[]])[0])
            kept = [] if is_overwriting else kept
        try:
            with suppress(Killed), killed_at(self.client, lambda *_: next(steps) == fatal_step):
                self.run(self.corpus, output=self.out, **settings)
                is_done = True
        except InputError as refusal:
            message = str(refusal)
            allowed = ["other settings", stop, *["that this run does not have"] * (not before or is_overwriting)]
            allowed += ["has the only rows"] * is_overwriting
            assert any(cause and cause in message for cause in allowed), (message, self.published, present)
            assert self._manifest() == before
            assert "overwrite" not in flags
            assert "prune" not in flags or "other settings" in message
        assert files_under(self.corpus) == files
        if not (is_done or self._manifest() != before):
            return self._check(self.finished)
        assert not stop or is_overwriting, (self.published, present)
        self.published = present + kept
        rows, fresh = tokenmill.open(self.out)["input_ids"], self._rows(present)
        assert Counter(map(tuple, rows)) == Counter(map(tuple, fresh + self._rows(kept)))
        in_order = iter(rows)
        assert all(row in in_order for row in fresh)
        return self._check(rows)

    def _is_swapping(self):
        return (self.out / ".tokenmill/next/.tokenmill/manifest.json").exists()

    def _manifest(self):
        paths = (self.out / place / "manifest.json" for place in (".tokenmill/next/.tokenmill", ".tokenmill"))
        return next((path.read_bytes() for path in paths if path.exists()), None)

    def _check(self, rows):
        if rows is not None:
            assert tokenmill.open(self.out)["input_ids"] == rows
        if any((self.out / guard).exists() for guard in GUARDS):
            with pytest.raises(pa.ArrowInvalid):
                pq.read_table(self.out)
        elif any(self.out.glob("*.parquet")):
            # pyarrow gets the new rows only once the swap has run.
            seen = pq.read_table(self.out)["input_ids"].to_pylist()
            assert seen == rows or (self._is_swapping() and seen in (self.finished, self.seen_by_pyarrow))
            self.seen_by_pyarrow = seen
        self.finished = rows


@pytest.mark.parametrize("keeps_missing", [False, True], ids=["plain", "keep-missing"])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_history_leaves_each_record_once_for_each_input(seed, keeps_missing, run, client, tmp_path):
    machine = Machine(seed, run, client, tmp_path, keeps_missing)
    changes = {"add": 2, "rewrite": 1, "rewrite_in_secret": 1, "append": 2, "remove": 2, "rotate": 3}
    moves = {"move": 2, "copy": 1, "compress": 2, "copy_everything": 1}
    runs = {"rerun": 9, "correct": 2, "prune": 1 if keeps_missing else 4, "overwrite": 1}
    weights = changes | moves | runs
    for name in machine.rng.choices(list(weights), list(weights.values()), k=STEPS):
        getattr(machine, name)()
    assert machine.finished is not None
