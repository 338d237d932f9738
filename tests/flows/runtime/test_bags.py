"""The routine that runs a bag, on a real cluster."""

import time
import urllib.request

import dask.bag
import pytest
from processes import wait_for

from tokenmill.flows.monitor.progress import MemoryMeter, Progress
from tokenmill.flows.runtime.bags import run_bag
from tokenmill.flows.runtime.pool import WorkerPool
from tokenmill.tasks.config.groups import RunSettings
from tokenmill.tasks.io.files import File
from tokenmill.tasks.sources.partition import Partition, Piece


def partitions(count):
    return (Partition(n, (Piece(File(f"{n}.txt", "", 1, "", "text", ""), 1),)) for n in range(count))


@pytest.fixture
def bag(client, tmp_path):
    with WorkerPool(RunSettings(), client, tmp_path, Progress(MemoryMeter(count_caller=False), print)) as cluster:
        yield lambda task, source: run_bag(cluster, "test", task, source)


def test_partitions_are_drawn_only_as_workers_are_ready(bag):
    source = partitions(1000)
    results = bag(lambda partition, memory, report: partition.index, source)
    next(results)
    results.close()
    assert next(source).index < 10


def test_a_task_ends_when_the_driver_gives_it_up(bag, tmp_path):
    def task(partition, memory, report):
        if not partition.index:
            while not (tmp_path / "started").exists():
                time.sleep(0.01)
            return
        try:
            (tmp_path / "started").touch()
            for _ in range(20_000):
                report(0, 0)
                time.sleep(0.01)
        finally:
            (tmp_path / "ended").touch()

    results = bag(task, partitions(2))
    next(results)
    results.close()
    wait_for((tmp_path / "ended").exists)


def test_the_graphs_are_a_few_large_bags_with_one_task_for_each_partition(bag, client, monkeypatch):
    sent, persist = [], client.persist
    monkeypatch.setattr(client, "persist", lambda graph, **options: sent.append(graph) or persist(graph, **options))
    results = dict(bag(lambda partition, memory, report: -partition.index, partitions(400)))
    assert all(result == -partition.index for partition, result in results.items())
    assert {type(graph) for graph in sent} == {dask.bag.Bag}
    assert sum(len(graph.dask) for graph in sent) == len(results) == 400
    assert len(sent) < 6


def test_an_adaptive_cluster_sees_the_backlog(bag, client):
    def task(partition, memory, report):
        time.sleep(0.5)

    results = bag(task, partitions(400))
    for _ in range(6):
        next(results)
    target = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.adaptive_target())
    results.close()
    assert target >= 8


def test_the_scheduler_serves_the_runs_page_and_metrics(run, client, lines_file, out):
    run(lines_file)
    home = client.dashboard_link.removesuffix("/status")
    with urllib.request.urlopen(f"{home}/tokenmill") as page, urllib.request.urlopen(f"{home}/metrics") as metrics:
        assert str(out) in page.read().decode()
        assert f'tokenmill_stage{{command="tokenize",output="{out}",stage="complete"}} 1.0' in metrics.read().decode()
