"""Fork the local workers from a copy of the scheduler's process, so that they share its imports and start at once.

Forking the scheduler itself would copy its threads' locks and its sockets. So it is forked once before it has any, and
that copy becomes multiprocessing's fork server. The standard way to start that server would import everything again.
"""

import gc
import os
import socket
from multiprocessing import forkserver
from pathlib import Path

import numpy as np

from tokenmill.tasks.memory import release_free_memory
from tokenmill.tasks.system import name_this_process, short_path_to

WORKER_NAME = "dask-worker"  # since its command line is that of its parents


def start_fork_server(private_folder: Path) -> None:
    """Make a copy of this process the parent of all that multiprocessing starts by its method "forkserver".

    It ends once this process and all the workers have ended.
    """
    release_free_memory()
    gc.freeze()  # the collector would write to each object, and so give each process its own copy of every page
    address = f"{short_path_to(private_folder)}/fork-server-{os.getpid()}"
    alive_read, alive_write = os.pipe()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        if not (pid := os.fork()):
            try:
                os.close(alive_write)
                os.register_at_fork(after_in_child=_become_worker)
                forkserver.main(listener.detach(), alive_read, [])
            finally:
                os._exit(0)
    os.close(alive_read)
    server = forkserver._forkserver
    server._forkserver_address = address  # type: ignore[attr-defined]
    server._forkserver_alive_fd = alive_write  # type: ignore[attr-defined]
    server._forkserver_pid = pid  # type: ignore[attr-defined]


def _become_worker() -> None:
    name_this_process(WORKER_NAME)
    np.random.seed()  # or else a user's function would draw the same numbers in every worker
