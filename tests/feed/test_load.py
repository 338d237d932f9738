import json
import pickle
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from support import EOS, GPT2, PAD, flat, hub, ids_in, read_rows, words
from tokenizers import Tokenizer, models, pre_tokenizers

import tokenmill
from tokenmill import InputError
from tokenmill.feed import reader
from tokenmill.tasks.dataset.row_groups import RowGroupTable


@pytest.fixture
def load(numbered):
    return lambda **settings: tokenmill.load(numbered.data, **{"batch_size": 4, "keep": "id"} | settings)


def test_batches_are_the_rows_in_order_padded_and_masked(load, numbered):
    loader, rows = load(emit=["labels", "length"], keep=["id", "name"]), read_rows(tokenmill.open(numbered.data))
    batches = list(loader)
    assert len(batches) == len(loader) == 26
    assert flat(ids_in(batches)) == list(range(103))
    for batch in batches:
        assert {str(array.dtype) for name, array in batch.items() if name != "name"} == {"int64"}
        for number, row in enumerate(rows[n] for n in batch["id"]):
            ids, padding = row["input_ids"], batch["length"].max() - len(row["input_ids"])
            assert {name: np.asarray(array[number]).tolist() for name, array in batch.items()} == {
                **row,
                "input_ids": ids + [PAD] * padding,
                "attention_mask": [1] * len(ids) + [0] * padding,
                "labels": ids + [-100] * padding,
                "length": len(ids),
            }
    assert list(next(iter(load(keep=())))) == ["input_ids", "attention_mask"]


def test_single_rows_have_no_padding(load):
    assert next(iter(load(batch_size=None)))["input_ids"].tolist() == [4, EOS]


def test_a_tokenizer_with_no_pad_token_pads_with_eos_and_masks_by_position(run):
    data = run({"text": ["a", "a b c"]}, tokenizer=hub(GPT2), append_eos=True)
    [batch] = tokenmill.load(data, emit="labels")
    assert batch["input_ids"][0].tolist() == [64, 50256, 50256, 50256]
    assert (batch["attention_mask"][0].tolist(), batch["labels"][0].tolist()) == ([1, 1, 0, 0], [64, 50256, -100, -100])


def test_an_id_over_16_bits_survives(run):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2, "d": 65_536}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert next(iter(tokenmill.load(run({"text": ["d b"]}, tokenizer=tokenizer))))["input_ids"].tolist() == [
        [65_536, 1]
    ]


def test_stored_padding_several_texts_and_scores(run):
    source = {"q": ["w0", "w1 w2"], "a": ["w3", ""], "score": [0.5, 2.0]}
    [batch] = tokenmill.load(run(source, text=["q", "a"], max_length=3, pad=True, label="score"))
    assert {name: array.tolist() for name, array in batch.items()} == {
        "q_input_ids": [[4, 0, 0], [5, 6, 0]],
        "q_attention_mask": [[1, 0, 0], [1, 1, 0]],
        "a_input_ids": [[7, 0, 0], [0, 0, 0]],
        "a_attention_mask": [[1, 0, 0], [0, 0, 0]],
        "labels": [0.5, 2.0],
    }


def test_each_pass_is_an_epoch_with_its_own_repeatable_order(load):
    loader = load(shuffle=True, seed=1)
    epochs = [flat(ids_in(loader)) for _ in range(3)]
    assert all(sorted(epoch) == list(range(103)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert abs(np.corrcoef(epochs[0], range(103))[0, 1]) < 0.3
    assert (
        flat(ids_in(pickle.loads(pickle.dumps(load(shuffle=True, seed=1)))))
        == epochs[0]
        != flat(ids_in(load(shuffle=True)))
    )
    loader.set_epoch(1)
    assert flat(ids_in(loader)) == epochs[1]


@pytest.mark.parametrize("held_bytes", [4000, 10**6])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 4), (3, 17), (2, 51), (7, 1), (5, 100), (110, 2)])
def test_ranks_take_equal_steps_and_share_no_row(load, world_size, batch_size, shuffle, held_bytes, monkeypatch):
    monkeypatch.setattr(reader, "HELD_BYTES", held_bytes)
    for drop_last in (None, False):
        settings = {"world_size": world_size, "batch_size": batch_size, "shuffle": shuffle, "drop_last": drop_last}
        loaders = [load(rank=rank, **settings) for rank in range(world_size)]
        ranks = list(map(ids_in, loaders))
        rows, sizes = flat(flat(ranks)), set(map(len, flat(ranks)))
        assert set(map(len, ranks)) == set(map(len, loaders)) == {len(loaders[0])}
        assert len(set(rows)) == len(rows) == 103 - loaders[0].rows_left_over
        if drop_last is None:
            assert (loaders[0].rows_left_over, sizes - {batch_size}) == (103 % (world_size * batch_size), set())
        else:
            assert (len(rows), max(sizes) <= batch_size) == (103, True)
            assert 0 not in sizes or len(loaders[0]) * world_size > 103


def test_rows_left_over_are_reported_and_differ_by_epoch(load, caplog):
    loaders = [load(shuffle=True, world_size=2, rank=rank) for rank in range(2)]
    assert ["leaves out 7 of 103 rows" in message for message in caplog.messages] == [True]
    assert len({row for _ in range(4) for loader in loaders for row in flat(ids_in(loader))}) == 103


@pytest.mark.parametrize(
    "settings", [{}, {"shuffle": True}, {"shuffle": True, "world_size": 2, "rank": 1, "drop_last": False}]
)
def test_it_resumes_from_every_position(load, settings, monkeypatch):
    monkeypatch.setattr(reader, "HELD_BYTES", 30_000)
    unbroken = load(**settings)
    epochs = [ids_in(unbroken) for _ in range(3)]
    for taken in range(len(unbroken) + 1):
        first, second = load(**settings), load(**settings)
        list(first)
        before = ids_in(islice(first, taken))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        second.set_epoch(1)
        assert [before + ids_in(second), ids_in(second)] == epochs[1:]


def test_a_state_saved_after_the_loop_starts_the_next_epoch_in_a_new_process(load, numbered):
    loader = load(shuffle=True)
    list(loader)
    code = (
        f"import tokenmill; loader = tokenmill.load({str(numbered.data)!r}, batch_size=4, keep='id', shuffle=True);"
        f"loader.load_state_dict({loader.state_dict()}); print([batch['id'].tolist() for batch in loader]);"
        "import sys; assert not {'torch', 'dask', 'numba', 'transformers'} & set(sys.modules)"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", code])) == ids_in(loader)


def test_resuming_reads_nothing_that_is_done(load, monkeypatch):
    first, second, reads = load(), load(), []
    list(islice(first, 25))
    second.load_state_dict(first.state_dict())
    read = RowGroupTable.read
    monkeypatch.setattr(RowGroupTable, "read", lambda *given: reads.append(given[1]["shard"]) or read(*given))
    assert (ids_in(second), reads) == ([[100, 101, 102]], [2])


def test_a_state_of_other_batches_is_refused(load, run):
    state = load().state_dict()
    with pytest.raises(InputError, match="seed: was 0, now 2\n  shuffle: was False, now True"):
        load(seed=2, shuffle=True).load_state_dict(state)
    with pytest.raises(InputError, match=r"dataset: was 103 rows \(\w+\), now 1 row"):
        tokenmill.load(run({"text": [words(3)]}), batch_size=4).load_state_dict(state)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep": "ids"}, "Did you mean 'id'"),
        ({"rank": 1}, "rank 1 is not among 1"),
        ({"batch_size": 0}, "batch_size 0"),
    ],
)
def test_wrong_calls(load, settings, message):
    with pytest.raises(InputError, match=message):
        load(**settings)


@pytest.mark.filterwarnings("ignore:The dataset has no rows")
def test_no_rows_give_no_batches_and_a_damaged_shard_is_named(run, out):
    assert list(tokenmill.load(run({"text": [""]}, on_empty="skip"), shuffle=True)) == []
    loader = tokenmill.load(run({"text": ["w1"]}, overwrite=True))
    next(out.glob("*.parquet")).write_bytes(b"damaged")
    with pytest.raises(InputError, match="part-.* cannot be read.*tokenmill verify"):
        list(loader)
