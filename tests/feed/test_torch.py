"""The loaders under real PyTorch."""

import json
import os
import pickle
import subprocess
import sys
from itertools import islice

import pytest
from support import flat, ids_in, word_tokenizer

import tokenmill
from tokenmill import InputError

pytestmark = [
    pytest.mark.services,
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process .* is multi-threaded"),
]


def data_loader(loader, workers, **options):
    from torch.utils.data import DataLoader

    return DataLoader(loader.torch(), batch_size=None, num_workers=workers, **options)


@pytest.fixture
def load(numbered):
    return lambda: tokenmill.load(numbered.data, batch_size=4, keep=["id", "name"], shuffle=True)


@pytest.fixture
def stream(numbered):
    settings = {"tokenizer": word_tokenizer(), "batch_size": 4, "keep": "id", "shuffle": True}
    return lambda **more: tokenmill.stream(numbered.text, **settings | more)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(("workers", "start"), [(0, None), (1, "fork"), (4, "fork"), (1, "spawn"), (4, "spawn")])
def test_the_order_changes_by_epoch_and_not_by_workers(load, workers, start, persistent):
    import torch

    plain = load()
    batches = data_loader(load(), workers, multiprocessing_context=start, persistent_workers=persistent and workers > 0)
    for _ in range(2):
        torch.manual_seed(0)  # so that both epochs give their workers the same seeds
        epoch = list(batches)
        assert ids_in(epoch) == ids_in(plain)
        assert (len(batches), epoch[0]["input_ids"].dtype, type(epoch[0]["name"][0])) == (26, torch.int64, str)


def test_epochs_go_on_when_the_workers_change_or_a_pass_is_cut_short(load):
    plain, loader = load(), pickle.loads(pickle.dumps(load().torch()))._loader
    for workers in (2, 0, 3, 1, 3):
        assert ids_in(islice(data_loader(loader, workers), 5)) == ids_in(islice(plain, 5))


@pytest.mark.parametrize("taken", [0, 1, 5, 26])
def test_load_resumes_in_a_new_process_with_other_workers(load, numbered, taken):
    plain, loader = load(), load()
    before = ids_in(islice(data_loader(loader, 4), taken))
    if taken:
        with pytest.raises(InputError, match="taken=N"):
            loader.state_dict()
    code = f"""
import tokenmill, torch
dataset = tokenmill.load({str(numbered.data)!r}, batch_size=4, keep="id", shuffle=True).torch()
dataset.load_state_dict({loader.state_dict(taken)})
batches = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
print([[batch["id"].tolist() for batch in batches] for _ in range(2)])
"""
    after, following = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert [before + after, following] == [ids_in(plain), ids_in(plain)]


@pytest.mark.parametrize(("workers", "start"), [(0, None), (4, "fork"), (2, "spawn")])
def test_a_stream_gives_each_row_once_an_epoch(stream, workers, start):
    batches = data_loader(stream(), workers, multiprocessing_context=start, persistent_workers=workers > 0)
    first, second = flat(ids_in(batches)), flat(ids_in(batches))
    assert sorted(first) == sorted(second) == list(range(103))
    assert first != second


@pytest.mark.parametrize("settings", [{}, {"steps": 40}, {"max_length": 2, "overflow": "window", "batch_size": 9}])
def test_a_stream_resumes_under_workers_again_and_again(stream, settings):
    loader = stream(**settings)
    start, unbroken, seen = loader.state_dict(), ids_in(data_loader(loader, 3)), []
    loader.load_state_dict(start)
    for taken in (1, 4, 0, len(unbroken) - 6, 1):
        seen += ids_in(islice(data_loader(loader, 3), taken))
        loader.load_state_dict(loader.state_dict(taken))
    assert seen == unbroken
    with pytest.raises(InputError, match="with 3 workers, not 1"):
        list(loader)


RANK = """
import json, sys, tokenmill, torch, torch.distributed as dist
data, text, words, store, rank = *sys.argv[1:5], int(sys.argv[5])
dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
shared, found = {"batch_size": 4, "keep": "id", "shuffle": True, "rank": rank, "world_size": 2}, []
for loader in (tokenmill.load(data, **shared), tokenmill.stream(text, tokenizer=words, steps=20, **shared)):
    ids, total = [], 0
    for batch in torch.utils.data.DataLoader(loader.torch(), batch_size=None):
        dist.all_reduce(rows := torch.tensor(len(batch["id"])))
        ids, total = ids + batch["id"].tolist(), total + int(rows)
    found.append({"steps": len(loader), "total": total, "ids": ids})
print(json.dumps(found))
dist.destroy_process_group()
"""


def test_two_ranks_all_reduce_at_every_step(numbered, words_json, tmp_path):
    words = [sys.executable, "-c", RANK, numbered.data, numbered.text, words_json, tmp_path / "store"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    with subprocess.Popen([*words, "0"], **options) as first, subprocess.Popen([*words, "1"], **options) as second:
        try:
            outputs = [rank.communicate(timeout=120) for rank in (first, second)]
        finally:
            first.kill()
            second.kill()
    loads, streams = zip(*(json.loads(output) for output, _ in outputs), strict=True)
    assert [(rank["steps"], rank["total"]) for rank in (*loads, *streams)] == [(12, 96)] * 2 + [(20, 160)] * 2
    assert len({*loads[0]["ids"], *loads[1]["ids"]}) == 96
    assert b"leaves out 7 of 103 rows" in outputs[0][1]
