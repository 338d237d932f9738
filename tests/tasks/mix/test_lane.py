"""The order of a mixture, on made-up manifests. The oracle goes through it a row at a time."""

import heapq
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from support import flat

from tokenmill import InputError
from tokenmill.tasks.common.hashing import length_balanced_order
from tokenmill.tasks.dataset.row_groups import GROUP
from tokenmill.tasks.mix import lane as lane_module
from tokenmill.tasks.mix.lane import Lane, TokenClock, split_into_streams
from tokenmill.tasks.mix.mixture import token_shares


def made_up(rng):
    groups = np.zeros(rng.integers(1, 9), GROUP)
    groups["rows"] = rng.integers(1, rng.choice([3, 40]), len(groups))
    groups["tokens"] = groups["bytes"] = groups["rows"] * rng.choice([0, 1, 20, 300], len(groups)) + 1
    return SimpleNamespace(table=SimpleNamespace(groups=groups))


def rows_of(stream, cursor=0):
    return ((epoch, group, place) for epoch, group, places in stream.slices_from(cursor) for place in places)


@pytest.mark.parametrize("seed", range(12))
def test_the_lanes_together_give_each_row_once_a_lap_from_any_cursor(seed):
    rng = np.random.default_rng(seed)
    source, lanes = made_up(rng), int(rng.integers(1, 9))
    every_row = [(group, place) for group, rows in enumerate(source.table.groups["rows"]) for place in range(rows)]
    streams = split_into_streams(source, lanes, (seed,))
    given = [list(islice(rows_of(stream), 3 * len(every_row))) for stream in streams]
    for epoch in range(3):
        assert sorted(row[1:] for row in flat(given) if row[0] == epoch) == every_row
    for cursor in rng.integers(0, len(given[0]), 10).tolist():
        assert next(rows_of(streams[0], cursor)) == given[0][cursor]


@pytest.mark.parametrize("seed", range(12))
def test_a_lane_takes_from_the_stream_that_is_furthest_behind_and_finds_any_place(seed, monkeypatch):
    monkeypatch.setattr(lane_module, "WINDOW_TOKENS", 500)
    rng = np.random.default_rng(seed)
    streams = [split_into_streams(made_up(rng), 4, (seed, number))[1] for number in range(3)]
    shares, origin = [0.7, *rng.permutation([0.3, 0.0001 * (seed % 2)])], rng.integers(0, 50, 3).tolist()
    timed = []
    for number, (stream, share, start) in enumerate(zip(streams, shares, origin, strict=True)):
        tokens = TokenClock([stream]).tokens_before(start, start + 400, 0.25) - TokenClock([stream]).tokens_before(
            start, start + 1
        )
        timed.append([(amount / share, number) for amount in tokens if share])
    expected = [number for _, number in islice(heapq.merge(*timed), 400)]
    lane = Lane(streams, shares, origin, 0.25)
    for rows in (0, 1, *rng.integers(0, 300, 6).tolist()):
        cursors = lane.cursors_after(rows)
        assert cursors == (origin + np.bincount(np.array(expected[:rows], int), minlength=3)).tolist()
        picks = lane.plan_rows_between(cursors, lane.cursors_after(rows + 100))
        assert picks["stream"].tolist() == expected[rows : rows + 100]


def test_every_stretch_of_a_balanced_order_has_about_its_share_of_the_tokens():
    lengths = np.random.default_rng(0).lognormal(5, 1.2, 5000).astype(int)
    order = length_balanced_order(lengths, 1)
    assert sorted(order) == list(range(5000)) != length_balanced_order(lengths, 2).tolist() != order.tolist()
    assert np.abs(np.cumsum(lengths[order] - lengths.mean())).max() < 1.5 * lengths.max()


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({}, [0.1, 0.3, 0.6]),
        ({"a": 7, "b": 2, "c": 1}, [0.7, 0.2, 0.1]),
        ({"a": 0.4}, [0.4, 0.2, 0.4]),
        ({"c": 0}, [0.25, 0.75, 0]),
    ],
)
def test_shares_add_up_to_one_and_datasets_without_one_divide_the_rest_by_size(asked, expected):
    assert list(token_shares(asked, {"a": 10, "b": 30, "c": 60}).values()) == expected


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"Web": 1}, "no such dataset.*Did you mean 'web'"),
        ({"web": 70}, "nothing for 'code'"),
        ({"web": 0, "code": 0}, "every share is 0"),
    ],
)
def test_shares_that_make_no_mixture_are_refused(asked, message):
    with pytest.raises(InputError, match=message):
        token_shares(asked, {"web": 1, "code": 1})


@pytest.mark.parametrize("seed", range(5))
def test_lanes_that_share_their_clocks_stay_together_and_keep_the_shares(seed, monkeypatch):
    monkeypatch.setattr(lane_module, "FEW_TOKENS", 0)
    rng = np.random.default_rng(seed)
    streams = [split_into_streams(made_up(rng), 8, (seed, number)) for number in range(2)]
    clocks = list(map(TokenClock, streams))
    lanes = [Lane(own, [0.3, 0.7], (), n / 8, clocks) for n, own in enumerate(zip(*streams, strict=True))]
    for rows in (10, 300, 20_000):
        cursors = np.array([lane.cursors_after(rows) for lane in lanes])
        assert np.ptp(cursors, axis=0).max() <= 1
    tokens = [
        sum(
            np.interp(cursor, *stream.token_breakpoints(cursor, cursor + 1))
            for stream, cursor in zip(own, ends, strict=True)
        )
        for own, ends in zip(streams, cursors.T.tolist(), strict=True)
    ]
    assert tokens[0] / sum(tokens) == pytest.approx(0.3, abs=0.01)
