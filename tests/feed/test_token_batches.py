"""`batch_tokens`: rows of like length, up to a budget of padded tokens."""

import random
from collections import Counter

import pytest
from steps import global_steps, ids_of
from support import WORDS, flat, ids_in, words

import tokenmill
from tokenmill import InputError
from tokenmill.feed import token_batches


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize(("name", "budget"), [("short", 300), ("long", 9000)])
def test_batches_fill_the_budget_with_little_padding_and_ranks_take_equal_steps(
    sources, name, budget, world_size, shuffle
):
    settings = {"batch_tokens": budget, "world_size": world_size, "shuffle": shuffle, "keep": "id"}
    loaders = [tokenmill.load(sources[name], rank=rank, **settings) for rank in range(world_size)]
    lengths, ranks = set(map(len, loaders)), list(map(list, loaders))
    assert len(lengths) == 1
    assert set(map(len, ranks)) == lengths
    assert sorted(flat(ids_in(flat(ranks)))) == list(range(len(sources[name])))
    masks = [batch["attention_mask"] for batch in flat(ranks)]
    assert 0 < min(mask.size for mask in masks) <= max(mask.size for mask in masks) <= budget
    assert sum(mask.sum() for mask in masks) > 0.9 * sum(mask.size for mask in masks) > 0.6 * budget * len(masks)


def test_it_resumes_within_and_between_pools_and_epochs_without_planning_earlier_pools(sources, monkeypatch):
    monkeypatch.setattr(token_batches, "POOL_STEPS", 8)
    settings = {"batch_tokens": 3000, "shuffle": True}
    _, second_epoch = global_steps(sources["short"], 2, **settings)
    whole, end = global_steps(sources["short"], 2, second_epoch, **settings)
    planned, plan = [], token_batches.TokenSampler._plan_pool
    monkeypatch.setattr(
        token_batches.TokenSampler, "_plan_pool", lambda *given: planned.append(given[1]) or plan(*given)
    )
    for count in (1, 8, 9, 10, 20, len(whole)):
        _, state = global_steps(sources["short"], 2, second_epoch, count, **settings)
        assert global_steps(sources["short"], 2, state, **settings) == (whole[count:], end)
    _, state = global_steps(sources["short"], 2, second_epoch, 20, **settings)
    planned.clear()
    assert global_steps(sources["short"], 2, state, 1, **settings)[0] == whole[20:21]
    assert min(planned) > 8
    assert sorted(ids_of(whole, "")) == list(range(6000))


def test_each_text_of_a_row_is_padded_by_itself_and_all_count(run):
    rng = random.Random(0)
    texts = {name: [" ".join(rng.choices(WORDS, k=rng.randint(1, 30))) for _ in range(500)] for name in "qa"}
    batches = list(tokenmill.load(run(texts, text="q", target="a"), batch_tokens=400, shuffle=True))
    assert max(batch["input_ids"].size + batch["labels"].size for batch in batches) <= 400
    assert sum(len(batch["labels"]) for batch in batches) == 500


def test_rows_that_cannot_fill_the_last_step_are_left_out_or_leave_a_batch_empty(run):
    data = run({"text": [words(9)] * 5, "id": range(5)}, keep="id")
    assert list(map(len, global_steps(data, 2, batch_tokens=10)[0])) == [2, 2]
    assert list(map(len, global_steps(data, 2, batch_tokens=10, drop_last=False)[0])) == [2, 2, 1]


def test_what_cannot_fit_is_refused_before_the_first_batch(run):
    data = run({"text": ["w1", words(30), "w2"]})
    with pytest.raises(
        InputError, match="out, row 1: it has 30 tokens, and batch_tokens is 29. Raise batch_tokens to 30"
    ):
        tokenmill.load(data, batch_tokens=29)
    assert len(list(tokenmill.load(data, batch_tokens=29, exclude=data.trace(1)))) == 1
    with pytest.raises(InputError, match="Drop batch_size"):
        tokenmill.load(data, batch_tokens=99, batch_size=4)
    with pytest.raises(InputError, match="is padded"):
        tokenmill.load(run({"text": ["w1"]}, max_length=4, pad=True, overwrite=True), batch_tokens=99)


@pytest.mark.parametrize("world_size", [1, 3])
def test_a_mixture_repeats_no_row_before_a_step_has_given_the_last_of_its_epoch(numbered, sources, world_size):
    data = {"small": numbered.data, "large": sources["short"]}
    steps, _ = global_steps(data, world_size, count=100, batch_tokens=64, share={"small": 0.3})
    seen = Counter(dict.fromkeys(range(103), 0))
    for step in steps:
        seen.update(ids_of([step], "small"))
        assert max(seen.values()) - min(seen.values()) <= 1
    assert min(seen.values()) >= 2
