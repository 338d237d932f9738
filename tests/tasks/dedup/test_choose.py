import random

import pytest
from support import WORDS, files_under

import tokenmill
from tokenmill.flows.commands import dedup as flow
from tokenmill.tasks.common.memory import UNLIMITED
from tokenmill.tasks.dedup import choose


@pytest.mark.parametrize("near", [None, 0.7])
def test_the_choice_is_the_same_whatever_the_size_of_a_block(run, client, tmp_path, monkeypatch, near):
    rng = random.Random(0)
    running = rng.choices(WORDS, k=300)
    texts = [" ".join(running[start : start + 60]) for start in rng.choices(range(240), k=400)]
    data = run({"text": texts}, partition_size="20KB")
    settings = {"near": near, "client": client, "quiet": True}
    assert 10 < len(tokenmill.dedup(data, output=tmp_path / "usual", **settings)) < 240

    def in_this_process(context, ledger, name, task, key, partitions):
        if name != "choose":
            return run_missing(context, ledger, name, task, key, partitions)
        return flow.CompletedPass([task(partitions[0], UNLIMITED, lambda *_: None)], 0)

    run_missing = flow.run_missing_partitions
    monkeypatch.setattr(flow, "run_missing_partitions", in_this_process)
    monkeypatch.setattr(choose, "BLOCK_LINKS", 150)
    monkeypatch.setattr(choose, "OPEN_LINKS", 5)
    monkeypatch.setattr(choose, "CHUNK_PAIRS", 16)
    tokenmill.dedup(data, output=tmp_path / "small", **settings)
    assert files_under(tmp_path / "small") == files_under(tmp_path / "usual")
