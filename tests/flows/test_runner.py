"""The routine that runs a bag, on a real cluster."""

from functools import partial

import pytest
from distributed import LocalCluster
from support import die_on_two

from tokenmill import InputError, TokenmillError
from tokenmill.flows.cluster import Cluster
from tokenmill.flows.progress import Progress
from tokenmill.flows.runner import run_bag
from tokenmill.tasks.files import File
from tokenmill.tasks.read.partition import Partition, Piece
from tokenmill.tasks.settings import RunSettings


def partitions(count):
    return (Partition(n, (Piece(File(f"{n}.txt", "", 1, "", "text", ""), 1),)) for n in range(count))


@pytest.fixture
def bag(client, tmp_path):
    with Cluster(RunSettings(), client, tmp_path, print) as cluster:
        yield lambda task, source: run_bag(cluster, "test", task, source, Progress(None, print))
    client.wait_for_workers(2)


def test_partitions_are_drawn_only_as_workers_are_ready(bag):
    source = partitions(1000)
    results = bag(lambda partition, room, report: partition.index, source)
    next(results)
    results.close()
    assert next(source).index < 10


def test_a_worker_that_dies_once_costs_nothing(bag, tmp_path):
    results = bag(partial(die_on_two, tmp_path / "died"), partitions(8))
    assert sorted(result for _, result in results) == list(range(8))
    assert (tmp_path / "died").exists()


def test_a_partition_that_always_kills_its_worker_is_named_and_the_others_are_done(bag):
    done = []
    with pytest.raises(TokenmillError, match=r"partition 2 \(2.txt\)"):
        done.extend(result for _, result in bag(partial(die_on_two, None), partitions(6)))
    assert sorted(done) == [0, 1, 3, 4, 5]


def test_a_scheduler_address_and_the_users_client_are_left_running(run, client, lines_file):
    assert len(run(lines_file, client=None, scheduler=client.scheduler.address)) == 1000
    assert client.submit(abs, -1).result() == 1


def test_local_sizes_are_refused_for_the_users_cluster(run, lines_file):
    with pytest.raises(InputError, match="--workers"):
        run(lines_file, workers=2)


def test_workers_with_another_version_are_refused_before_any_task(run, lines_file, monkeypatch):
    monkeypatch.setattr("tokenmill.flows.cluster.VERSION", "0.0.0")
    with pytest.raises(InputError, match=r"The scheduler has tokenmill \d.* this process has 0.0.0"):
        run(lines_file)


def test_a_cluster_with_no_workers_does_not_hang(run, lines_file, monkeypatch):
    monkeypatch.setattr("tokenmill.flows.cluster.WORKERLESS_SECONDS", 1)
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as empty,
        pytest.raises(TokenmillError, match="has had no worker"),
    ):
        run(lines_file, client=None, scheduler=empty.scheduler_address)
