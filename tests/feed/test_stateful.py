"""Resuming under torchdata's StatefulDataLoader, and on real `torch.distributed` processes."""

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
    pytest.mark.filterwarnings(
        "ignore:This DataLoader will create", "ignore:This process .* is multi-threaded", "ignore:'set_vital'"
    ),
]

RANK = """
import json, sys
from itertools import islice
from pathlib import Path
import torch, torch.distributed as dist, tokenmill

def train(rank, size, data, folder, steps):
    dist.init_process_group("gloo", init_method=f"file://{folder}/group-{size}", rank=rank, world_size=size)
    loader = tokenmill.load(
        data, global_batch_size=8, shuffle=True, keep="id", rank=dist.get_rank(), world_size=dist.get_world_size()
    )
    if (checkpoint := Path(folder, "state.pt")).exists():
        loader.load_state_dict(torch.load(checkpoint))
    for batch in islice(loader.torch(), int(steps)):
        parts = [torch.empty_like(batch["id"]) for _ in range(size)]
        dist.all_gather(parts, batch["id"])
        if rank == 0:
            print(json.dumps(torch.cat(parts).tolist()), flush=True)
    if rank == 0:
        torch.save(loader.state_dict(), checkpoint)
    dist.destroy_process_group()

size = int(sys.argv[1])
torch.multiprocessing.start_processes(train, (size, *sys.argv[2:]), size, start_method="fork")
"""


def stateful(loader, workers, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(loader.torch(), batch_size=None, num_workers=workers, **options)


@pytest.fixture(params=["plain", "elastic", "mixture", "stream"])
def make(request, numbered, sources):
    settings = {"batch_size": 8, "keep": "id", "shuffle": True}
    if request.param == "stream":
        return lambda: tokenmill.stream(numbered.text, tokenizer=word_tokenizer(), **settings)
    more = {"plain": {}, "elastic": {"global_batch_size": 8}, "mixture": {"steps": 13}}[request.param]
    return lambda: tokenmill.load(sources if request.param == "mixture" else numbered.data, **settings, **more)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (3, True)])
def test_a_stateful_loader_resumes_within_an_epoch_and_between_two(make, workers, persistent):
    unbroken, given, states = stateful(make(), workers, persistent_workers=persistent), [], {}
    for epoch in range(3):
        for step, batch in enumerate(unbroken):
            given.append(batch["id"].tolist())
            if (epoch, step) in ((0, 0), (0, 11), (1, 4)):
                states[len(given)] = pickle.dumps(unbroken.state_dict())
        if epoch == 0:
            states[len(given)] = pickle.dumps(unbroken.state_dict())
    assert given[0] != given[len(given) // 3]
    for done, state in states.items():
        resumed = stateful(make(), workers, persistent_workers=persistent)
        resumed.load_state_dict(pickle.loads(state))
        assert (
            flat(ids_in(resumed) for _ in range(2))[: len(given) - done]
            == given[done:][: 2 * len(given) // 3 - done % (len(given) // 3)]
        )


def test_the_loaders_own_state_is_right_after_torchdata_has_resumed_it(numbered):
    def make():
        return tokenmill.load(numbered.data, batch_size=8, keep="id", shuffle=True)

    list(islice(saving := stateful(make(), 2), 3))
    (resumed := stateful(loader := make(), 2)).load_state_dict(saving.state_dict())
    list(islice(resumed, 4))
    (plain := make()).load_state_dict(loader.state_dict(taken=4))
    assert ids_in(plain) == ids_in(make())[7:]


def test_workers_keep_shares_that_were_changed_and_do_not_change_them_by_themselves(sources):
    def make(share, state=None):
        loader = tokenmill.load(sources, share={"long": share}, batch_size=8, steps=6, keep="id")
        if state:
            loader.load_state_dict(state)
        return loader

    list(islice(first := make(0.1), 2))
    plain, saving = make(0.99, first.state_dict()), stateful(make(0.99, first.state_dict()), 2)
    expected = [*ids_in(plain), *ids_in(plain)]
    assert ids_in(islice(saving, 1)) == expected[:1]
    (resumed := stateful(make(0.99), 2)).load_state_dict(saving.state_dict())
    assert [*ids_in(resumed), *ids_in(resumed)] == expected[1:]
    (changed := stateful(make(0.5), 2)).load_state_dict(saving.state_dict())
    with pytest.raises(InputError, match="a worker cannot change them"):
        list(changed)


def test_a_job_on_four_processes_resumes_on_one_two_and_eight(numbered, tmp_path):
    steps = []
    for size in (4, 1, 2, 8):
        command = [sys.executable, "-c", RANK, str(size), numbered.data, tmp_path, "3"]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
        assert done.returncode == 0, done.stderr
        steps += [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[") and "Gloo" not in line]
    assert steps == ids_in(tokenmill.load(numbered.data, global_batch_size=8, shuffle=True, keep="id"))


@pytest.mark.parametrize("taken", [1, 2, 5])
def test_the_workers_states_of_an_earlier_release_resume_with_no_row_repeated_or_skipped(numbered, taken):
    def make():
        return stateful(tokenmill.load(numbered.data, batch_size=8, keep="id", shuffle=True), 3)

    list(islice(saving := make(), taken))
    state, old = saving.state_dict(), {"version": 1, "batch_size": 8, "world_size": 1, "drop_last": False}
    for worker in state["_snapshot"]["_worker_snapshots"].values():
        saved = worker["dataset_state"]
        identity = saved["origin"]["datasets"][""]["identity"]
        worker["dataset_state"] = old | {name: saved[name] for name in ("epoch", "batches", "seed", "shuffle")}
        worker["dataset_state"]["dataset"] = identity
    (alone := tokenmill.load(numbered.data, batch_size=8, keep="id", shuffle=True)).load_state_dict(
        worker["dataset_state"] | {"batches": taken}
    )
    (resumed := make()).load_state_dict(state)
    first = ids_in(islice(resumed, 1))  # only one worker's state is today's by then
    (again := make()).load_state_dict(resumed.state_dict())
    assert first + ids_in(again) == ids_in(alone)


def test_workers_that_are_running_get_a_state_with_other_settings(sources):
    def make(size):
        return tokenmill.load(sources, batch_size=size, steps=6, keep="id")

    list(islice(other := make(5), 2))
    (plain := make(8)).load_state_dict(other.state_dict())
    from torch.utils.data import DataLoader

    batches = DataLoader((loader := make(8)).torch(), batch_size=None, num_workers=2, persistent_workers=True)
    list(batches)
    loader.load_state_dict(other.state_dict())
    assert ids_in(batches) == ids_in(plain)


@pytest.mark.parametrize("dispatch", [False, True])
@pytest.mark.parametrize("is_stateful", [False, True])
def test_under_accelerate_no_batch_is_skipped_and_a_loaded_epoch_stays(make, dispatch, is_stateful):
    from accelerate import Accelerator, DataLoaderConfiguration
    from torch.utils.data import DataLoader

    def prepared(loader):
        config = DataLoaderConfiguration(dispatch_batches=dispatch, use_stateful_dataloader=is_stateful)
        ids_alone = lambda batch: {"id": batch["id"]}  # noqa: E731
        batches = DataLoader(loader.torch(), batch_size=None, collate_fn=ids_alone)
        return Accelerator(cpu=True, dataloader_config=config).prepare(batches)

    plain, loader, states = make(), make(), []
    expected, batches = flat(ids_in(plain) for _ in range(4)), prepared(loader)
    for _ in range(2):
        states += [pickle.dumps((batches if is_stateful else loader).state_dict()) for _ in batches]
    for done in (1, len(states) // 2, len(states) - 1):
        batches = prepared(loader := make())
        (batches if is_stateful else loader).load_state_dict(pickle.loads(states[done - 1]))
        given = flat(ids_in(batches) for _ in range(2))
        assert given == expected[done : done + len(given)]
        assert len(given) > len(states) // 2
