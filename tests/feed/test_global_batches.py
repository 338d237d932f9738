"""`global_batch_size`, and mixtures: the same steps on any number of ranks."""

import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
from steps import global_steps, ids_of, rows_in
from support import flat, words

import tokenmill
from tokenmill import InputError
from tokenmill.feed import reader, sampler, shares
from tokenmill.tasks.dataset.row_groups import RowGroupTable

HALVES = {"short": 0.5, "long": 0.5}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("size", "drop_last"), [(24, True), (24, False), (11, False), (120, False)])
def test_a_step_holds_the_same_rows_on_any_number_of_ranks(numbered, shuffle, size, drop_last):
    settings = {"global_batch_size": size, "shuffle": shuffle, "drop_last": drop_last}
    steps, _ = global_steps(numbered.data, **settings)
    assert len(set(flat(steps))) == len(flat(steps)) == (103 // size * size if drop_last else 103)
    for world_size in (n for n in (2, 3, 8, 11, 12) if size % n == 0):
        assert global_steps(numbered.data, world_size, **settings)[0] == steps


def test_each_epoch_has_its_own_order_and_leaves_out_other_rows(numbered):
    loader = tokenmill.load(numbered.data, global_batch_size=8, shuffle=True, keep="id")
    first, second = (flat(map(rows_in, loader)) for _ in range(2))
    assert (len(loader), loader.rows_left_over, set(first) != set(second)) == (12, 7, True)
    assert list(tokenmill.load(numbered.data, global_batch_size=104)) == []


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_state_from_four_ranks_resumes_at_any_step_on_one_two_and_eight(numbered, sources, is_mixed):
    data = {"short": sources["short"], "numbered": numbered.data} if is_mixed else numbered.data
    settings = {"global_batch_size": 16, "shuffle": True} | ({"share": {"short": 0.6}, "steps": 6} if is_mixed else {})
    whole, end = global_steps(data, **settings)
    for step in range(7):
        _, state = global_steps(data, 4, count=step, **settings)
        for world_size in (1, 2, 8):
            assert global_steps(data, world_size, state, **settings) == (whole[step:], end)
    assert global_steps(data, 2, end, **settings)[0] != whole


def test_the_budgets_do_not_change_the_steps(sources, monkeypatch):
    settings = {"global_batch_size": 16, "share": HALVES, "steps": 40}
    expected = global_steps(sources, **settings)
    monkeypatch.setattr(reader, "HELD_BYTES", 100_000)
    monkeypatch.setattr(sampler, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(sampler, "PLANNED_ROWS", 50)
    monkeypatch.setattr(shares, "SLACK_ROWS", 4)
    assert global_steps(sources, 2, **settings) == expected


@pytest.mark.parametrize("world_size", [1, 4, 8])
def test_ranks_share_only_the_row_groups_at_their_borders(sources, monkeypatch, world_size):
    reads, read = Counter(), RowGroupTable.read

    def counted(table, group, columns):
        reads[group.tolist()] += 1
        return read(table, group, columns)

    monkeypatch.setattr(RowGroupTable, "read", counted)
    global_steps(sources["short"], world_size, global_batch_size=240, shuffle=True)
    assert len(reads) == len(sources["short"].files) > 10
    assert reads.total() < len(reads) + world_size


def test_a_mixture_keeps_its_shares_of_tokens_and_repeats_a_dataset_only_when_it_has_run_out(sources):
    loader = tokenmill.load(
        sources, share={"short": 3, "long": 1}, batch_size=256, steps=160, keep="id", padding_free=True
    )
    tokens, given = Counter(), []
    for batch in loader:
        given.append(rows_in(batch))
        lengths = np.diff(batch["cu_seq_lens_q"])
        tokens.update({name: lengths[batch["_dataset"] == name].sum() for name in sources})
    assert tokens["short"] / tokens.total() == pytest.approx(0.75, abs=0.01)
    assert loader.epochs() == {name: len(ids_of(given, name)) / len(data) for name, data in sources.items()}
    assert len(set(ids_of(given, "short")[:5500])) == 5500


def test_passes_over_a_mixture_go_on_from_each_other_and_steps_may_change(sources):
    endless, _ = global_steps(sources, count=12, batch_size=8)
    loader = pickle.loads(pickle.dumps(tokenmill.load(sources, batch_size=8, steps=4, keep="id")))
    assert flat(map(rows_in, loader) for _ in range(2)) == endless[:8]
    state = json.dumps(loader.state_dict())
    assert global_steps(sources, 2, state, batch_size=4, steps=12)[0] == endless[8:]
    assert global_steps(sources, 1, state, count=4, batch_size=8)[0] == endless[8:]
    with pytest.raises(TypeError, match="a length only with steps"):
        len(tokenmill.load(sources))


def test_with_changed_shares_no_dataset_skips_or_repeats_a_row(sources):
    datasets, settings = {"a": sources["short"], "b": sources["short"]}, {"global_batch_size": 8}
    given, state = [], None
    for share in (0.5, 0.9, 0.9, 0, 0.2):
        steps, state = global_steps(datasets, 4, state, 50, share={"a": share}, **settings)
        assert len(ids_of(steps, "a")) / 400 == pytest.approx(share, abs=0.03)
        given += steps
    for name in datasets:
        assert len(set(ids_of(given, name))) == len(ids_of(given, name))
        alone = {name: 1} | dict.fromkeys({*datasets} - {name}, 0)
        left = 6000 - len(ids_of(given, name))
        rest, _ = global_steps(datasets, 1, state, left, share=alone, global_batch_size=1)
        assert sorted(ids_of(given + rest, name)) == list(range(6000))


def test_a_far_step_is_found_without_reading_the_rows_before_it(sources):
    settings = {"global_batch_size": 8, "share": HALVES, "count": 3}
    state = json.loads(global_steps(sources, **settings)[1])
    earlier, later = (json.dumps(state | {"batches": 10**9 + more}) for more in (0, 2))
    assert global_steps(sources, 1, earlier, **settings)[0][2] == global_steps(sources, 2, later, **settings)[0][0]


def test_a_mixture_resumes_on_the_versions_that_its_state_was_saved_on(run, sources, tmp_path):
    def tokenized(texts):
        return run({"text": texts, "id": range(len(texts))}, keep="id", overwrite=True, keep_versions=1)

    tokenized([words(9)] * 50)
    datasets, settings = {"short": sources["short"], "own": tmp_path / "out"}, {"share": {"own": 0.5}, "steps": 4}
    whole, (_, state) = global_steps(datasets, **settings)[0], global_steps(datasets, count=2, **settings)
    tokenized([words(5)] * 9)
    assert global_steps(datasets, 1, state, **settings)[0] == whole[2:]
    shutil.rmtree(tmp_path / "out")
    tokenized([words(5)] * 9)
    with pytest.raises(InputError, match="dataset 'own': was .*50 rows.*now .*9 rows"):
        global_steps(datasets, 1, state, **settings)


def test_wrong_calls_and_states_are_refused(sources):
    short = sources["short"]
    for data, settings, message in [
        (short, {"global_batch_size": 10, "world_size": 4}, "cannot be divided among 4 ranks"),
        (short, {"global_batch_size": 8, "batch_size": 32}, "Drop batch_size"),
        (short, {"global_batch_size": 0}, "global_batch_size 0: input should be greater than 0"),
        (short, {"steps": 5}, "A mixture.*is a dict"),
        ([short, short], {}, "A mixture.*is a dict"),
        (sources, {"share": {"short": -1}}, "share '-1': input should be greater than or equal to 0"),
        (sources, {"version": 1}, "version= is for one dataset"),
        (sources, {"keep": "name"}, "The mixture has no kept column 'name'"),
    ]:
        with pytest.raises(InputError, match=message):
            tokenmill.load(data, **settings)
    for saved, data in (
        (short, sources["long"]),
        ({"a": short}, {"b": sources["long"]}),
        (short, {"b": sources["long"]}),
    ):
        state = tokenmill.load(saved, shuffle=True).state_dict()
        with pytest.raises(InputError, match="saved with other settings or data"):
            tokenmill.load(data, shuffle=True).load_state_dict(state)
