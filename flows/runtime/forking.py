"""Fork the local workers from multiprocessing's fork server, so that they share its imports and restart at once.

This module imports nothing heavy: the server starts first, and loads its modules while the scheduler loads its own.
"""

import multiprocessing
import tempfile
from multiprocessing import forkserver
from pathlib import Path

from tokenmill.tasks.common.system import can_fork, short_socket_folder

WORKER_NAME = "dask-worker"  # since its command line is that of the fork server


def start_fork_server(private_folder: Path, *, has_kernels: bool) -> None:
    """Start the process that forks the workers. `has_kernels` says that they will need Numba."""
    if not can_fork():
        return
    kernels = ["tokenmill.flows.runtime.preload_kernels"] if has_kernels else []
    multiprocessing.set_forkserver_preload([*kernels, "tokenmill.flows.runtime.preload"])
    tempfile.tempdir = short_socket_folder(private_folder)  # for the server's socket
    forkserver.ensure_running()
