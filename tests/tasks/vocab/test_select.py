import random

import pyarrow as pa
import pytest

from tokenmill.tasks.vocab.select import THRESHOLDS, WordHistogram, count_histogram, select_words
from tokenmill.tasks.vocab.word_files import SCHEMA

RNG = random.Random(0)
COUNTS = {f"word{number}".encode(): int(RNG.paretovariate(1)) for number in range(60_000)}
TABLE = pa.table([list(COUNTS), list(COUNTS.values())], schema=SCHEMA)


def kept_at(threshold):
    return dict(zip(*select_words(threshold, TABLE).to_pydict().values(), strict=True))


@pytest.mark.parametrize("size", [1000, 50_000, 300_000, sum(map(len, COUNTS)) - 1])
def test_the_threshold_is_the_least_that_fits(size):
    selection = sum(
        (count_histogram(True, TABLE.slice(start, 20_000)) for start in (0, 20_000, 40_000)), WordHistogram()
    ).choose_threshold(size)
    kept = kept_at(selection.threshold)
    assert (len(kept), sum(map(len, kept))) == (selection.kept_words, selection.kept_bytes)
    assert selection.kept_bytes <= size < sum(map(len, kept_at(THRESHOLDS[selection.threshold > THRESHOLDS][-1])))


def test_all_words_are_kept_if_they_fit():
    assert count_histogram(True, TABLE).choose_threshold(sum(map(len, COUNTS))).threshold == 1
    assert kept_at(1) == COUNTS


def test_frequent_words_stay_as_they_are_and_rare_ones_keep_their_total():
    kept, frequent = kept_at(10), {word: count for word, count in COUNTS.items() if count >= 10}
    assert kept.items() >= frequent.items()
    assert {kept[word] for word in kept.keys() - frequent.keys()} == {10}
    rare = sum(COUNTS.values()) - sum(frequent.values())
    assert 10 * (len(kept) - len(frequent)) == pytest.approx(rare, rel=0.03)
