"""Start the process that hosts a local cluster, and the fork server from which its workers come.

Forked workers share the server's imports, and restart at once. This module imports nothing heavy, so that the driver,
the host and the server can all load their modules at the same time.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, islice, takewhile
from multiprocessing import forkserver
from pathlib import Path

from tokenmill.flows.runtime.budget import SMALL_BYTES
from tokenmill.flows.runtime.child import ChildProcess
from tokenmill.tasks.common.system import can_fork, short_socket_folder

WORKER_NAME = "dask-worker"  # since its command line is that of the fork server
HOST_IMPORTS = ("tokenmill.flows.runtime.local", "tokenmill.flows.runtime.worker")  # the latter unpickles the graphs

# For a guess from the words of a command line, which costs only time if it is wrong.
NO_EARLY_HOST = {"-h", "--help", "--dry-run", "--scheduler", "--spill-dir"}
NEEDS_KERNELS = {"tokenize", "train", "--near", "--filter"}
MEASURED_PATHS = 200


class ClusterHost(ChildProcess):
    """The process that is to host a local cluster. `has_kernels` says that the workers will need Numba."""

    def __init__(self, scratch: Path, *, has_kernels: bool) -> None:
        setup = partial(start_fork_server, scratch, has_kernels=has_kernels)
        super().__init__("hosts the cluster", scratch, setup, HOST_IMPORTS)
        self.scratch, self.has_kernels = scratch, has_kernels


@contextmanager
def start_host_early(words: Sequence[str]) -> Iterator[ClusterHost | None]:
    """Start a host in a new scratch folder if a command, with its inputs and flags, looks as if it will need one.

    Parsing those words takes the imports that this is to overlap.
    """
    with ExitStack() as stack:
        host = None
        with suppress(OSError, ValueError):  # the run meets the same fault, and explains it
            names = {word.partition("=")[0] for word in words}
            inputs = (word.rpartition("=")[2] for word in takewhile(lambda word: word[:1] != "-", words[1:]))
            sizes = islice(chain.from_iterable(map(_list_sizes, inputs)), MEASURED_PATHS)
            if NO_EARLY_HOST.isdisjoint(names) and sum(sizes) > SMALL_BYTES:
                scratch = Path(stack.enter_context(make_scratch_folder()))
                host = stack.enter_context(ClusterHost(scratch, has_kernels=not NEEDS_KERNELS.isdisjoint(names)))
        yield host


def _list_sizes(path: str) -> Iterator[int]:
    """The size of a path and of all that lies in it. pathlib would list a folder of any size before it gave one."""
    yield os.path.getsize(path)
    with suppress(NotADirectoryError), os.scandir(path) as entries:
        for entry in entries:
            yield from _list_sizes(entry.path)


def make_scratch_folder(parent: str | None = None) -> tempfile.TemporaryDirectory[str]:
    """Make the local folder that a run keeps its temporary files in."""
    return tempfile.TemporaryDirectory(prefix="tokenmill-", dir=parent, ignore_cleanup_errors=True)


def start_fork_server(private_folder: Path, *, has_kernels: bool) -> None:
    """Start the process that forks the workers. `has_kernels` says that they will need Numba."""
    if not can_fork():
        return
    kernels = ["tokenmill.flows.runtime.preload_kernels"] if has_kernels else []
    multiprocessing.set_forkserver_preload([*kernels, "tokenmill.flows.runtime.preload"])
    tempfile.tempdir = short_socket_folder(private_folder)  # for the server's socket
    forkserver.ensure_running()
