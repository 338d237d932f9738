"""Random histories of an output folder. After each step, the old dataset or the new one opens whole."""

import itertools
import os
import random
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from kills import Killed, killed_at
from support import WORDS, files_under, word_tokenizer

import tokenmill
from tokenmill import InputError
from tokenmill.tasks.dataset.swap import GUARD

SEEDS = int(os.environ.get("TOKENMILL_HISTORY_SEEDS", "3"))
STEPS = 30


class Machine:
    def __init__(self, seed, run, client, folder):
        self.rng, self.run, self.client = random.Random(seed), run, client
        self.corpus, self.out = folder / "corpus", folder / "out"
        self.corpus.mkdir()
        self.clock = itertools.count(1)
        self.max_length = 3
        self.finished = None  # the rows of the last dataset that was seen whole
        self.seen_by_pyarrow = None
        self.add()

    def add(self):
        self._write(self.corpus / f"{self.rng.randrange(8)}.txt")

    def change(self):
        self._write(self.rng.choice(self._files()))

    def remove(self):
        if len(self._files()) > 1:
            self.rng.choice(self._files()).unlink()

    def rerun(self):
        self._attempt()

    def prune(self):
        self._attempt(prune=True)

    def overwrite(self):
        self.max_length = self.rng.randint(1, 3)
        self._attempt(overwrite=True)

    def _files(self):
        return sorted(self.corpus.iterdir())

    def _write(self, path):
        # Few words, so that files often have the same content as another, or as they once had.
        lines = (" ".join(self.rng.choices(WORDS[:2], k=self.rng.randint(2, 3))) for _ in range(self.rng.randint(1, 2)))
        path.write_text("\n".join(lines))
        os.utime(path, (now := next(self.clock), now))

    def _fresh_rows(self):
        lines = [line for path in self._files() for line in path.read_text().splitlines()]
        return [encoding.ids[: self.max_length] for encoding in word_tokenizer().encode_batch(lines)]

    def _attempt(self, **flags):
        inputs, fresh = files_under(self.corpus), self._fresh_rows()
        fatal_step, steps = self.rng.randrange(45) if self.rng.random() < 0.6 else -1, itertools.count()
        settings = {"max_length": self.max_length, "keep_versions": self.rng.choice([0, 2]), **flags}
        allowed = [self.finished, fresh]
        try:
            with suppress(Killed), killed_at(self.client, lambda *_: next(steps) == fatal_step):
                self.run(self.corpus, output=self.out, **settings)
                allowed = [fresh]
        except InputError as refusal:
            allowed = [self.finished]
            message = str(refusal)
            assert "overwrite" not in flags
            assert "other settings" in message or ("--prune" in message and "prune" not in flags)
        assert files_under(self.corpus) == inputs
        self._check(allowed)

    def _check(self, allowed):
        if not (self.out / ".tokenmill/manifest.json").exists():
            assert None in allowed
            return
        data = tokenmill.open(self.out)
        rows = data["input_ids"]
        assert rows in allowed
        if (self.out / GUARD).exists():
            with pytest.raises(pa.ArrowInvalid):
                pq.read_table(self.out)
        else:
            # pyarrow gets the new rows only once the swap has run.
            is_swapping = (self.out / ".tokenmill/next/.tokenmill/manifest.json").exists()
            seen = pq.read_table(self.out)["input_ids"].to_pylist()
            assert seen == rows or (is_swapping and seen in (self.finished, self.seen_by_pyarrow))
            self.seen_by_pyarrow = seen
        self.finished = rows


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_history_leaves_a_whole_dataset(seed, run, client, tmp_path):
    machine = Machine(seed, run, client, tmp_path)
    moves = [machine.add, machine.change, machine.remove, machine.rerun, machine.prune, machine.overwrite]
    for move in machine.rng.choices(moves, [2, 2, 1, 3, 2, 1], k=STEPS):
        move()
    assert machine.finished is not None
