"""Training keeps its place while the ranks, the batch size, the shares, the data and the exclusions change."""

import json
import random
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from steps import global_steps, ids_of, rows_in
from support import WORDS, flat, ids_in, word_tokenizer, write_jsonl

import tokenmill
from tokenmill import InputError

FILES, ROWS = 4, 40  # each stage of a dataset has one more file of so many rows


def text_of(number):
    return " ".join([WORDS[number % 100], WORDS[number // 100]] + ["w7"] * (number * 7 % 11))


def write_file(folder, file, first=0):
    numbers = range(first + file * ROWS, first + (file + 1) * ROWS)
    # New files sort both before and after the old ones.
    write_jsonl(folder / f"{file * 3 % FILES}.jsonl", [{"id": n, "text": text_of(n)} for n in numbers])


@pytest.fixture(scope="module")
def stages(client, tmp_path_factory):
    """For each of three datasets, the folders of its four stages. Their ids start at 0, 1,000 and 2,000."""
    folder, found = tmp_path_factory.mktemp("stages"), {}
    for first, name in zip((0, 1000, 2000), "abc", strict=True):
        (inputs := folder / f"{name}-in").mkdir()
        for file in range(FILES):
            write_file(inputs, file, first)
            settings = {"keep": "id", "tokenizer": word_tokenizer(), "client": client, "quiet": True}
            tokenmill.tokenize(inputs, output=folder / name, **settings)
            found.setdefault(name, []).append(shutil.copytree(folder / name, folder / f"{name}-{file}"))
    return found


@pytest.fixture(scope="module")
def record_ids(stages):
    datasets = [tokenmill.open(folders[-1]) for folders in stages.values()]
    loaders = [tokenmill.load(data, batch_size=len(data), keep="id") for data in datasets]
    pairs = (zip(ids_in(loader)[0], loader.trace(0), strict=True) for loader in loaders)
    return {number: record["id"] for number, record in flat(pairs)}


def draw_batching(rng):
    ranks = rng.choice([1, 2, 3])
    size = rng.choice([{"batch_size": 2}, {"global_batch_size": ranks * rng.randint(1, 5)}, {"batch_tokens": 40}])
    return {"world_size": ranks, **size}


@pytest.mark.parametrize("seed", range(12))
def test_one_dataset_gives_each_row_once_whatever_changes(stages, record_ids, seed):
    rng, state, given, stage = random.Random(seed), None, [], 0
    fixed = {"shuffle": seed % 3 > 0, "seed": seed, "on": "current"}
    while stage < FILES - 1 or rng.random() < 0.5:
        excluded = rng.sample(range((stage + 1) * ROWS), rng.choice([0, 3, 20]))
        settings = draw_batching(rng) | {"exclude": [record_ids[number] for number in excluded]}
        steps, later = global_steps(stages["a"][stage], state=state, count=rng.randint(0, 2), **settings, **fixed)
        if json.loads(later)["epoch"]:  # the rows ran out
            stage = min(stage + 1, FILES - 1)
            continue
        assert not {*excluded} & {*ids_of(steps, "")}
        given, state, stage = given + steps, later, min(stage + rng.choice([0, 1]), FILES - 1)
    last = draw_batching(rng) | {"drop_last": False}
    rest, state = global_steps(stages["a"][-1], state=state, **last, **fixed)
    assert sorted(ids_of(given + rest, "")) == list(range(FILES * ROWS))
    assert sorted(ids_of(global_steps(stages["a"][-1], state=state, **last, **fixed)[0], "")) == list(
        range(FILES * ROWS)
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_mixture_gives_each_row_once_an_epoch_whatever_changes(stages, record_ids, seed):
    rng, state, stage = random.Random(seed), None, dict.fromkeys("abc", 1)
    seen = {name: Counter() for name in "abc"}
    for _ in range(10):
        names = ["a", *rng.sample("bc", rng.randint(0, 2))]
        present = {
            name: range(first, first + (stage[name] + 1) * ROWS)
            for name, first in zip("abc", (0, 1000, 2000), strict=True)
        }
        # While a dataset is in its first epoch, it may grow and lose records. Later ones are then whole.
        is_young = {name: seen[name].total() < 30 for name in "abc"}
        excluded = flat(rng.sample(present[name], 3) for name in names if is_young[name])
        settings = draw_batching(rng) | {"share": {name: rng.choice([1, 2, 9]) for name in names}, "seed": seed}
        settings["exclude"] = [record_ids[number] for number in excluded]
        count = rng.randint(0, 1 if excluded else 12)
        data = {name: stages[name][stage[name]] for name in names}
        steps, state = global_steps(data, state=state, count=count, on="current", **settings)
        for name in names:
            assert not {*excluded} & {*ids_of(steps, name)}
            seen[name].update(ids_of(steps, name))
            if seen[name].total() < 30:
                stage[name] = min(stage[name] + rng.choice([0, 1]), FILES - 1)
    data = {name: stages[name][stage[name]] for name in "abc"}
    for name in "abc":
        progress = json.loads(state)["datasets"].get(name, {"epoch": 0, "given": []})
        rows, epochs = (stage[name] + 1) * ROWS, progress["epoch"] + len(progress["given"]) + 1
        alone = {"share": dict.fromkeys("abc", 0) | {name: 1}, "batch_size": epochs * rows - seen[name].total()}
        rest, _ = global_steps(data, state=state, count=1, on="current", seed=seed, **alone)
        assert Counter((seen[name] + Counter(ids_of(rest, name))).values()) == {epochs: rows}


@pytest.mark.parametrize("before", [{"batch_size": 3}, {"global_batch_size": 4, "world_size": 2}, {"batch_tokens": 50}])
def test_a_small_dataset_resumes_from_every_position_with_other_settings_and_a_new_shard(stages, before):
    whole, _ = global_steps(stages["a"][0], shuffle=True, **before)
    for count in range(len(whole) + 1):
        given, state = global_steps(stages["a"][0], count=count, shuffle=True, **before)
        assert global_steps(stages["a"][0], state=state, shuffle=True, **before)[0] == whole[count:]
        rest, _ = global_steps(stages["a"][1], 3, state, on="current", shuffle=True, batch_size=2, drop_last=False)
        assert sorted(ids_of(given + rest, "")) == list(range(2 * ROWS))


def test_a_changed_run_resumes_with_the_batches_that_it_would_have_given(stages):
    data, settings = {name: stages[name][-1] for name in "ab"}, {"global_batch_size": 6, "share": {"a": 0.3}}
    _, state = global_steps(data, count=7, batch_size=5)
    unbroken, _ = global_steps(data, 1, state, 80, **settings)
    given, state = global_steps(data, 2, state, 30, **settings)
    assert given + global_steps(data, 3, state, 50, **settings)[0] == unbroken
    (loader := tokenmill.load(data, keep="id", **settings)).load_state_dict(json.loads(state))
    assert [rows_in(loader.batch_at(step)) for step in (7, 36, 86)] == [unbroken[0], unbroken[29], unbroken[79]]
    with pytest.raises(InputError, match="Step 6 lies before step 7, at which the data or the settings changed"):
        loader.trace(6)


def test_one_dataset_keeps_its_place_in_a_mixture_and_under_another_name(stages):
    one, other = stages["a"][-1], stages["b"][-1]
    first, state = global_steps(one, count=5, batch_size=4, shuffle=True)
    second, state = global_steps({"x": one, "y": other}, 1, state, 5, batch_size=4)
    third, state = global_steps({"z": one, "y": other}, 1, state, 5, batch_size=4)
    swapped, state = global_steps({"y": one, "z": other}, 1, state, 5, batch_size=4)
    rest, _ = global_steps(one, 1, state, batch_size=4, shuffle=True)
    given = ids_of(first + rest, "") + ids_of(second, "x") + ids_of(third, "z") + ids_of(swapped, "y")
    assert sorted(given) == list(range(FILES * ROWS))


def test_a_running_loader_follows_its_dataset_and_says_how_many_rows_may_repeat(run, tmp_path, caplog):
    (inputs := tmp_path / "in").mkdir()
    write_file(inputs, 0), write_file(inputs, 1)
    loader = tokenmill.load(run(inputs, keep="id"), batch_size=10, keep="id", shuffle=True)
    batches = iter(loader)
    given = flat(ids_in(next(batches) for _ in range(4)))
    write_file(inputs, 2)
    with (inputs / "0.jsonl").open("a") as file:
        file.write(json.dumps({"id": 500, "text": "w1"}))
    run(inputs, keep="id")
    with pytest.raises(InputError, match='was 80 rows.*now 121 rows.*\n.*data="current"'):
        tokenmill.load(tmp_path / "out", shuffle=True).load_state_dict(loader.state_dict())
    caplog.clear()
    loader.load_state_dict(loader.state_dict(), data="current")
    assert list(batches) == []
    rewritten = [number for number in given if number < ROWS]
    assert f"Up to {len(rewritten)} rows of" in caplog.text
    assert sorted(given + flat(ids_in(loader))) == sorted([*range(3 * ROWS), 500, *rewritten])
    assert (loader.version, len(loader)) == (2, 13)


def test_a_rare_dataset_keeps_its_share_while_the_shares_change_at_every_step(sources):
    data, state, rare = {"usual": sources["short"], "rare": sources["short"]}, None, 0
    for step in range(50):
        share = 0.001 + step * 1e-7
        steps, state = global_steps(data, 1, state, 1, global_batch_size=16, share={"rare": share, "usual": 1 - share})
        rare += len(ids_of(steps, "rare"))
    assert rare == 1


@pytest.mark.parametrize("size", [64, 67, 5])
def test_sorted_data_is_mixed_as_well_for_any_batch_size(sources, size):
    steps, _ = global_steps(sources["short"], count=20, global_batch_size=size, shuffle=True)
    assert len({number * 20 // 6000 for number in ids_of(steps, "")}) >= 18


@pytest.mark.parametrize("batching", [{"global_batch_size": 50}, {"batch_tokens": 1000}])
def test_a_schedule_changes_the_shares_at_its_steps(sources, batching):
    data = dict.fromkeys("ab", sources["short"])
    steps, _ = global_steps(data, 2, count=70, share={0: {"a": 1}, "10": {"b": 1}, 30: {"a": 1, "b": 3}}, **batching)
    assert (ids_of(steps[:10], "b"), ids_of(steps[10:30], "a")) == ([], [])
    assert len(ids_of(steps[30:], "a")) / len(flat(steps[30:])) == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(("batching", "error"), [({"global_batch_size": 50}, 0.02), ({"batch_tokens": 1000}, 0.06)])
def test_a_ramp_moves_the_shares_in_a_line_and_resumes(sources, batching, error):
    data = dict.fromkeys("ab", sources["short"])
    settings = {"share": {0: {"a": 0.9}, 200: {"a": 0.1}}, "ramp": True, **batching}
    steps, _ = global_steps(data, count=240, **settings)
    found = [len(ids_of(steps[n : n + 40], "a")) / len(flat(steps[n : n + 40])) for n in range(0, 240, 40)]
    assert found == pytest.approx([0.82, 0.66, 0.5, 0.34, 0.18, 0.1], abs=error)
    assert global_steps(data, 1, global_steps(data, count=77, **settings)[1], 30, **settings)[0] == steps[77:107]
    assert rows_in(tokenmill.load(data, keep="id", **settings).batch_at(211)) == steps[211]


@pytest.mark.parametrize("batching", [{"batch_size": 9, "drop_last": False}, {"batch_tokens": 100}])
@pytest.mark.parametrize("mixing", [None, {}, {"steps": 7}])
def test_any_step_is_found_with_no_iterating(numbered, batching, mixing):
    data = numbered.data if mixing is None else {"a": numbered.data, "b": numbered.data}
    settings = {"keep": "id", "shuffle": True, "rank": 1, "world_size": 2, **batching, **(mixing or {})}
    loader, batches = tokenmill.load(data, **settings), []
    while len(batches) < 30:
        batches += [batch for _, batch in zip(range(30), loader, strict=False)]
    fresh = tokenmill.load(data, **settings)
    for step in (29, 0, *range(5, 20)):
        np.testing.assert_equal(fresh.batch_at(step), batches[step])
        traced = [record["row"] for record in fresh.trace(step)]
        assert traced[-len(batches[step]["id"]) :] == batches[step]["id"].tolist()
    assert fresh.state_dict()["step"] == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"share": {0: {"short": 0.5}, 9: {"lang": 0.5}}},
            "share at step 9 'lang': there is no such.*Did you mean 'long'",
        ),
        ({"share": {5: {"short": 0.5}}}, "starts at step 5"),
        ({"share": {0: {"short": 0.5}, -1: {"short": 0.1}}}, "share -1: a schedule has"),
        ({"share": {0: {"short": 0.5}, "long": 0.5}}, "share 'long': a schedule has"),
        ({"share": {0: {"short": -1}}}, "share at step 0 '-1'"),
        ({"share": {"short": 0.5}, "ramp": True}, "ramp=True moves between the steps of a schedule"),
    ],
)
def test_a_wrong_schedule_is_refused(sources, settings, message):
    with pytest.raises(InputError, match=message):
        tokenmill.load(sources, **settings)


def test_a_wrong_state_or_step_is_refused(numbered, run):
    loader = tokenmill.load(numbered.data, batch_size=4)
    next(iter(loader))
    state, other = loader.state_dict(), tokenmill.load(numbered.data, batch_size=5)
    [shard] = (progress := state["datasets"][""])["given"][0]
    for wrong, message in [
        ({**state, "version": 3}, "no state of a loader"),
        ({**state, "batches": -1}, "damaged at batches"),
        ({**state, "datasets": {"": progress | {"given": [{shard: [4, 0]}]}}}, "damaged at datasets"),
        ({**state, "datasets": {"": progress | {"given": [{shard: [0, 51]}]}}}, f"damaged at {shard}"),
        (tokenmill.stream(numbered.text, tokenizer=word_tokenizer()).state_dict(), "no state of load"),
    ]:
        with pytest.raises(InputError, match=message):
            other.load_state_dict(wrong)
    with pytest.raises(InputError, match="data='latest': give"):
        other.load_state_dict(state, data="latest")
    retokenized = run(numbered.text, tokenizer=word_tokenizer("<s> $A"))
    with pytest.raises(InputError, match="tokenizer: was"):
        tokenmill.load(retokenized).load_state_dict(state, data="current")
    for step in (-1, 1.5, "3", True):
        with pytest.raises(InputError, match="is no step"):
            loader.batch_at(step)
        with pytest.raises(InputError, match="is no epoch"):
            loader.set_epoch(step)


@pytest.mark.parametrize("size", [4, 5])
def test_a_state_from_the_last_batch_of_a_pass_is_still_in_that_pass(sources, size):
    _, state = global_steps(sources, count=6, batch_size=4, steps=6)
    (loader := tokenmill.load(sources, batch_size=size, steps=6)).load_state_dict(json.loads(state))
    loader.set_epoch(json.loads(state)["epoch"])
    assert [len(list(loader)), len(list(loader)), loader.state_dict()["step"]] == [0, 6, 12]


def test_an_exclusion_that_moves_to_another_dataset_is_a_change(stages):
    data = {name: tokenmill.open(stages[name][0]) for name in "ab"}
    given, state = global_steps(data, count=5, batch_size=8, exclude=data["a"].trace(3))
    rest, _ = global_steps(data, 1, state, 3, batch_size=8, exclude=data["b"].trace(3))
    assert len(set(flat(given + rest))) == 64


def test_a_dataset_keeps_its_epochs_and_its_place_while_another_is_loaded_by_itself(stages):
    data = {name: stages[name][0] for name in "ab"}
    given, state = global_steps(data, count=2, batch_size=8)
    for count in (None, None, 1):
        _, state = global_steps(data["a"], 1, state, count, batch_size=4, shuffle=True)
    (loader := tokenmill.load(data, batch_size=1, share={"a": 0, "b": 1}, keep="id")).load_state_dict(json.loads(state))
    assert loader.epochs()["a"] == 2.1
    rest = flat(ids_in(islice(loader, ROWS - len(ids_of(given, "b")))))
    assert sorted(ids_of(given, "b") + rest) == list(range(1000, 1000 + ROWS))
