"""The local cluster. It runs in a child process, so Dask's settings, logs and signals stay out of the caller's."""

import errno
import multiprocessing
import os
import socket
import ssl
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import dask
from distributed import LocalCluster, Security

from tokenmill.flows.monitor.dashboard import close_private_pages, serve_dask_pages_on_demand
from tokenmill.flows.runtime import subprocesses
from tokenmill.flows.runtime.budget import KILL_SHARE
from tokenmill.flows.runtime.child import CHILD_ENVIRONMENT, exit_callbacks
from tokenmill.tasks.common.errors import InputError, TokenmillError
from tokenmill.tasks.common.system import can_fork

LOOPBACK = "127.0.0.1"
TRIES = 3  # a worker that is killed as it starts fails the whole cluster

CONFIG = {
    # Most of a worker's limit is spoken for by its task, so the results that it holds go to disk early.
    "distributed.worker.memory.target": 0.04,
    "distributed.worker.memory.spill": 0.7,
    "distributed.worker.memory.terminate": KILL_SHARE,
    # A worker runs one task, so pausing it would free nothing, and it would never wake.
    "distributed.worker.memory.pause": False,
    # A long record can hold the GIL for minutes. The driver restarts a worker after --stall-timeout.
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.allowed-failures": 1,
    # Dask would give a worker up for good if it is being restarted again 15 s after it died.
    "distributed.deploy.lost-worker-timeout": "365 days",
    "distributed.scheduler.worker-saturation": 1.0,
    # The dashboard would remember 100,000 tasks, at 1 KB each.
    "distributed.scheduler.dashboard.tasks.task-stream-length": 2000,
    # The profilers sample each process 50 to 100 times a second, and could show only which task is running.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "200ms",
    "distributed.worker.daemon": False,  # a daemon may not start a pool, as a collection's function might
    # The process's default method. Given "forkserver" by name, Dask would load pandas here, and its own preloads there.
    "distributed.worker.multiprocessing-method": None,
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": CHILD_ENVIRONMENT["MALLOC_TRIM_THRESHOLD_"],
}


class RunningCluster(NamedTuple):
    """How to reach a local cluster."""

    address: str
    security: Security
    dashboard: str | None


def start_local_cluster(
    workers: int, limit: int, dashboard: str, spill_dir: Path, *, shared_bytes: int, has_dask_pages: bool
) -> RunningCluster:
    """Start a local cluster, which lasts as long as this process.

    `shared_bytes` is the part of each worker's `limit` that it shares with other processes.
    """
    dask.config.set(CONFIG)
    multiprocessing.set_start_method("forkserver" if can_fork() else "spawn", force=True)
    _check_semaphores()
    security = make_security(spill_dir)
    shown = dashboard != "off"
    # Given no address, Dask would serve HTTP on every interface.
    address = dashboard if shown else f"{LOOPBACK}:0"
    for tries_left in reversed(range(TRIES)):
        try:
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                processes=True,
                host=LOOPBACK,
                security=security,
                scheduler_kwargs={"dashboard": False, "dashboard_address": address},
                worker_dashboard_address=None,
                memory_limit=limit,
                local_directory=str(spill_dir),
                preload=[*dask.config.get("distributed.worker.preload"), subprocesses.__name__],
            )
            break
        except (RuntimeError, OSError) as error:
            if not tries_left:
                raise _explain_failed_start(error, address) from None

    nannies = list(cluster.workers.values())
    for nanny in nannies:
        exit_callbacks.callback(nanny.close_gracefully)  # so that it does not restart its worker
    own_bytes = int(limit * KILL_SHARE) - shared_bytes
    threading.Thread(target=subprocesses.watch_subprocesses, args=(nannies, own_bytes), daemon=True).start()

    assert cluster.scheduler
    close_private_pages(cluster.scheduler)
    if shown and has_dask_pages:
        serve_dask_pages_on_demand(cluster.scheduler)
    link = f"http://{address.rpartition(':')[0]}:{cluster.scheduler.http_server.port}"
    return RunningCluster(cluster.scheduler_address, security, link if shown else None)


def _check_semaphores() -> None:
    """Dask needs them for each worker, and the system's error does not say where they are kept."""
    try:
        multiprocessing.Lock()
    except OSError as error:
        raise InputError(
            f"The local cluster cannot start, since it cannot make a semaphore in /dev/shm: {error.strerror}.",
            "Mount a writable /dev/shm with some room, or use a cluster elsewhere with --scheduler.",
        ) from None


def _can_listen_on(address: str) -> bool:
    """Whether this machine has the address. If only its port is taken, Dask chooses another."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_server((host, int(port))).close()
    except (OSError, ValueError, OverflowError) as error:
        return getattr(error, "errno", None) == errno.EADDRINUSE
    return True


def _explain_failed_start(error: BaseException, dashboard: str) -> TokenmillError:
    """Dask says only which part has failed. The reason is at the end of the chain of causes."""
    while error.__cause__:
        error = error.__cause__
    cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
    if not _can_listen_on(dashboard):
        return InputError(f"The dashboard cannot listen on {dashboard} ({cause}).", "Give --dashboard another address.")
    return TokenmillError(f"The local cluster did not start ({cause}).", "Once that is fixed, rerun the command.")


def make_security(folder: Path) -> Security:
    """Make a TLS certificate for the cluster, in a file that only this user can read.

    Without it, any user of the machine could run code on the workers.
    """
    made = Security.temporary()
    descriptor, path = tempfile.mkstemp(".pem", dir=folder)
    with os.fdopen(descriptor, "w") as file:
        file.write(made.tls_client_cert + made.tls_client_key)
    files = {f"tls_{role}_{part}": path for role in ("client", "scheduler", "worker") for part in ("cert", "key")}
    return _IsolatingSecurity(require_encryption=True, tls_ca_file=path, **files)  # type: ignore[no-untyped-call]


class _IsolatingSecurity(Security):
    def get_connection_args(self, role: str) -> dict[str, Any]:
        return _with_isolated_sockets(super().get_connection_args(role))  # type: ignore[no-untyped-call]

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return _with_isolated_sockets(super().get_listen_args(role))  # type: ignore[no-untyped-call]


def _with_isolated_sockets(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments["ssl_context"].sslsocket_class = _IsolatedSocket
    return arguments


def _clearing_ssl_errors(operation: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return operation(*arguments, **keywords)
        except ssl.SSLError:
            raise
        except OSError:
            with suppress(ssl.SSLError):  # Python has no call that only clears the queue, and this failure does
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none")
            raise

    return call


class _IsolatedSocket(ssl.SSLSocket):
    """A socket whose failure does not spread.

    With OpenSSL 3.4 or later, Python leaves a broken pipe in the thread's queue of errors, and raises it again on the
    next read of any other socket (CPython's issue 148594). One closed connection would cost the scheduler its workers.
    """

    do_handshake = _clearing_ssl_errors(ssl.SSLSocket.do_handshake)
    read = _clearing_ssl_errors(ssl.SSLSocket.read)
    send = _clearing_ssl_errors(ssl.SSLSocket.send)
