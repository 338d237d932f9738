"""The routine that runs a bag, on a real cluster."""

import time

import pytest
from processes import wait_for

from tokenmill.flows.cluster import Cluster
from tokenmill.flows.machine import Meter
from tokenmill.flows.progress import Progress
from tokenmill.flows.runner import run_bag
from tokenmill.tasks.files import File
from tokenmill.tasks.read.partition import Partition, Piece
from tokenmill.tasks.settings import RunSettings


def partitions(count):
    return (Partition(n, (Piece(File(f"{n}.txt", "", 1, "", "text", ""), 1),)) for n in range(count))


@pytest.fixture
def bag(client, tmp_path):
    with Cluster(RunSettings(), client, tmp_path, Progress(Meter(count_caller=False), print)) as cluster:
        yield lambda task, source: run_bag(cluster, "test", task, source)


def test_partitions_are_drawn_only_as_workers_are_ready(bag):
    source = partitions(1000)
    results = bag(lambda partition, room, report: partition.index, source)
    next(results)
    results.close()
    assert next(source).index < 10


def test_a_task_ends_when_the_driver_gives_it_up(bag, tmp_path):
    def task(partition, room, report):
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
