"""Requests that overlap give what one after the other would, within their budget."""

import io
import random
import threading

import pytest

from tokenmill.tasks.io import prefetch
from tokenmill.tasks.io.prefetch import IN_FLIGHT_BYTES, REQUESTS_AT_ONCE, ReadAheadFile, map_concurrently

DATA = random.Random(0).randbytes(1000)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(prefetch, "BLOCK_BYTES", 64)


def test_many_requests_wait_together_and_their_results_keep_their_order():
    together = threading.Barrier(REQUESTS_AT_ONCE, timeout=60)
    items = range(4 * REQUESTS_AT_ONCE)
    assert list(map_concurrently(lambda item: (together.wait(), item)[1], items, distant=True)) == list(items)


@pytest.mark.parametrize(("size", "ahead"), [(0, 2 * REQUESTS_AT_ONCE + 1), (IN_FLIGHT_BYTES // 4, 5), (2**40, 1)])
def test_items_are_drawn_only_as_far_as_their_bytes_allow(size, ahead):
    items = iter(range(1000))
    results = map_concurrently(str, items, distant=True, weigh=lambda _: size)
    assert (next(results), next(items)) == ("0", ahead)


@pytest.mark.parametrize("extent", [range(0), range(1), range(64), range(100), range(1000), range(130, 777)])
def test_any_seeks_and_reads_give_the_files_bytes(extent):
    rng, plain = random.Random(1), io.BytesIO(DATA[: extent.stop])
    with ReadAheadFile(lambda start, end: DATA[start:end], extent, threads=2) as file:
        assert file.read() == DATA[extent.start : extent.stop]
        for _ in range(200):
            at, size = rng.randint(extent.start, extent.stop + 5), rng.choice([-1, 0, 1, 10, 64, 200])
            assert (file.seek(at), file.read(size), file.tell()) == (plain.seek(at), plain.read(size), plain.tell())


def test_a_scan_fetches_each_byte_once_and_the_next_block_before_it_is_wanted():
    asked, has_second = [], threading.Event()

    def fetch(start, end):
        asked.append((start, end))
        if start == 164:
            has_second.set()
        return DATA[start:end]

    with ReadAheadFile(fetch, range(100, 300), threads=1) as file:
        assert file.read(1)
        assert has_second.wait(60)
        while file.read(7):
            pass
    assert asked == [(100, 164), (164, 228), (228, 292), (292, 300)]


def test_a_file_that_is_shorter_than_it_was_said_to_be_ends_early():
    with ReadAheadFile(lambda start, end: DATA[:70][start:end], range(1000), threads=1) as file:
        assert (file.read(), file.read()) == (DATA[:70], b"")
