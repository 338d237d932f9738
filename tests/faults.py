"""Faults inside real workers. A plugin also reaches the workers that replace the dead ones."""

import errno
import os
import resource
import signal
import time
from contextlib import contextmanager
from importlib import import_module

import psutil
from distributed import WorkerPlugin
from processes import wait_for

PLACES = {
    "start": ("tokenmill.tasks.tokenize", "write_shards", False),
    "after a row group": ("tokenmill.tasks.dataset.shards:ShardWriter", "_write_group", True),
    "before the receipt": ("tokenmill.tasks.tokenize", "write_shards", True),
}


class _Fault(WorkerPlugin):
    name = "fault"

    def __init__(self, act, place, partition, log, times):
        self.act, self.place, self.partition, self.log, self.times = act, place, partition, log, times

    def setup(self, worker):
        where, self.attribute, is_after = PLACES[self.place]
        module, _, inner = where.partition(":")
        self.owner = getattr(import_module(module), inner) if inner else import_module(module)
        self.real = getattr(self.owner, self.attribute)

        def faulty(*arguments):
            result = self.real(*arguments) if is_after else None
            index = arguments[0]._partition if inner else arguments[1]
            if self.partition in (index, None) and len(self.log.read_text()) < self.times:
                with self.log.open("a") as log:
                    log.write("x")
                self.act()
            return result if is_after else self.real(*arguments)

        setattr(self.owner, self.attribute, faulty)

    def teardown(self, worker):
        setattr(self.owner, self.attribute, self.real)


@contextmanager
def injected(client, folder, act, place="start", partition=2, times=1000):
    """Yields a function that says how often the fault has struck."""
    (log := folder / "faults").write_text("")
    client.register_plugin(_Fault(act, place, partition, log, times))
    try:
        yield lambda: len(log.read_text())
    finally:
        wait_for(lambda: sum(type(pid) is int for pid in client.run(os.getpid, on_error="return").values()) == 2)
        client.unregister_worker_plugin("fault")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(3600)


def fail_to_write():
    raise OSError(errno.EIO, "Input/output error")


def have_a_bug():
    raise ZeroDivisionError


def append_to(path):
    with path.open("a") as file:
        file.write("w7\n")


def wait_while(path):
    while path.exists():
        time.sleep(0.02)


def hog(dask_worker):
    """Memory that Dask cannot spill, up to 85% of the limit."""
    dask_worker.hogged = b"x" * int(0.85 * dask_worker.memory_manager.memory_limit - psutil.Process().memory_info().rss)


def pause_at(share, dask_worker):
    dask_worker.memory_manager.memory_pause_fraction = share
    return share


def limit_files(size):
    """Writes past this size fail, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
