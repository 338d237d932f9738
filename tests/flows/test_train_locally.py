"""`train` on clusters of its own: spilling, kills, and any number of workers."""

import json
import os
import random
import signal

import dask
import pytest
from distributed import Client, LocalCluster
from processes import midway
from support import PROSE, cli, spilled_bytes, write_jsonl

import tokenmill
from tokenmill.flows.runtime.local import CONFIG

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("preset", ["gpt2", "bert"])
def test_the_same_tokenizer_for_any_workers_and_after_a_kill(tmp_path, out, preset):
    path = write_jsonl(tmp_path / "in.jsonl", [{"text": f"{n} {text}"} for n in range(5) for text in PROSE])
    words = [
        "train",
        path,
        "--preset",
        preset,
        "--vocab-size",
        2000,
        "--word-table",
        "20KB",
        "--partition-size",
        "100KB",
    ]
    cli(*words, "--output", tmp_path / "clean", "--workers", 1, check=True)
    with midway([*words, "--workers", 2, "--engine", "reference"], out) as (driver, _):
        os.killpg(driver.pid, signal.SIGKILL)
    summary = json.loads(cli(*words, "--output", out, "--workers", 2, "--json", check=True).stdout)
    assert 0 < summary["partitions_reused"] < summary["partitions"]
    for name in ("tokenizer.json", ".tokenmill/manifest.json"):
        assert (out / name).read_bytes() == (tmp_path / "clean" / name).read_bytes()


def test_dask_spills_the_summed_counts_and_the_result_is_the_same(client, tmp_path):
    rng = random.Random(0)
    (path := tmp_path / "in.txt").write_text("\n".join(str(rng.getrandbits(60)) for _ in range(1_200_000)))
    settings = {"vocab_size": 500, "word_table": "100KB", "quiet": True}
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path / "spill")}
    with (
        dask.config.set(CONFIG | {"distributed.worker.multiprocessing-method": "spawn"}),  # no fork of all the tests
        LocalCluster(n_workers=1, threads_per_worker=1, memory_limit="550MB", **options) as tight,
        Client(tight, set_as_default=False) as spilling,
    ):
        trained = tokenmill.train(path, output=tmp_path / "a", client=spilling, **settings)
        assert min(spilling.run(spilled_bytes).values()) > 1_000_000
    assert trained.to_str() == tokenmill.train(path, output=tmp_path / "b", client=client, **settings).to_str()
