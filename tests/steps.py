"""Run a loader on all its ranks, and collect the rows of each step."""

import json
from itertools import islice

from support import flat

import tokenmill


def rows_in(batch):
    names = batch["_dataset"].tolist() if "_dataset" in batch else [""] * len(batch["id"])
    return list(zip(names, batch["id"].tolist(), strict=True))


def global_steps(data, world_size=1, state=None, count=None, on="saved", **settings):
    """The rows of each step over all ranks, and the state after them, which is the same on each rank."""
    loaders = [tokenmill.load(data, rank=n, world_size=world_size, keep="id", **settings) for n in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(state), data=on)
    by_rank = [list(map(rows_in, islice(loader, count))) for loader in loaders]
    [saved] = {json.dumps(loader.state_dict()) for loader in loaders}
    return list(map(flat, zip(*by_rank, strict=True))), saved


def ids_of(steps, name):
    return [number for dataset, number in flat(steps) if dataset == name]
