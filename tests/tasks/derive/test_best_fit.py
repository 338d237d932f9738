"""Which row each document goes to."""

import random
import tracemalloc

import numpy as np
import pytest

from tokenmill.tasks.derive.pack import assign_best_fit_rows, pack_best_fit


def test_best_fit_fills_rows_as_the_plain_method_does():
    rng = random.Random(0)
    for _ in range(200):
        lengths, filled = rng.choices(range(1, 21), k=rng.randint(1, 60)), []
        for length in sorted(lengths, reverse=True):
            best = max((size for size in filled if size + length <= 20), default=0)
            filled.remove(best) if best else None
            filled.append(best + length)
        assert sorted(np.bincount(assign_best_fit_rows(np.array(lengths), 20), lengths)) == sorted(filled)


@pytest.mark.parametrize("rows_at_once", [7, 10**6])
def test_only_documents_that_are_too_long_are_cut_to_fill_gaps(rows_at_once):
    rng = random.Random(0)
    lengths = [
        rng.choice([0, 100, rng.randint(101, 900), 1000, *rng.choices(range(35, 46), k=12)]) for _ in range(5000)
    ]
    offsets = np.cumsum([0, *lengths])
    parts = enumerate(pack_best_fit(offsets, 100, rows_at_once))
    starts, sizes, rows = np.hstack([(*part[:2], part.rows + n * rows_at_once) for n, part in parts])
    order, filled = np.argsort(starts), np.bincount(rows, sizes)
    assert np.cumsum(sizes[order]).tolist() == [*starts[order][1:], offsets[-1]]
    assert set(zip(starts, sizes, strict=True)) >= {
        (at, n) for at, n in zip(offsets, lengths, strict=False) if 0 < n <= 100
    }
    assert set(starts) >= set(offsets) - {offsets[-1]}
    assert (filled.min() > 0, filled.max(), filled.mean() > 99) == (True, 100, True)
    assert np.all(np.diff(starts[np.unique(rows, return_index=True)[1]]) > 0)


@pytest.mark.parametrize("length", [1, 4])
def test_memory_does_not_grow_with_the_rows_of_a_long_document(length):
    offsets = np.arange(5) * 2_000_001
    tracemalloc.start()
    try:
        tokens = sum(int(pieces.lengths.sum()) for pieces in pack_best_fit(offsets, length, 2**15))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert tokens == offsets[-1]
    assert peak < 5e6  # one integer for each row would take 16 MB or more
