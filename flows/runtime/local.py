"""The local cluster. It runs in a child process, so Dask's settings, logs and signals stay out of the caller's."""

from pathlib import Path

from tokenmill.flows.runtime.budget import KILL_SHARE
from tokenmill.flows.runtime.child import on_leaving
from tokenmill.tasks.errors import TokenmillError
from tokenmill.tasks.units import MiB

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
    # The buffers of an ordinary batch are reused. Those of a long record go straight back to the system.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 16 * MiB,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 8 * MiB,
}


def start_local_cluster(workers: int, limit: int, dashboard: str, spill_dir: Path) -> tuple[str, str | None]:
    """Start a local cluster, and return the scheduler's address and the dashboard's.

    The cluster lasts as long as this process.
    """
    import dask
    from distributed import LocalCluster
    from distributed.core import Status

    dask.config.set(CONFIG)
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
                scheduler_kwargs={"dashboard": shown, "dashboard_address": address},
                worker_dashboard_address=None,
                memory_limit=limit,
                local_directory=str(spill_dir),
            )
            break
        except RuntimeError as error:
            if not tries_left:
                cause = str(error).rstrip(".")
                raise TokenmillError(
                    f"The local cluster did not start: {cause}. Check --dashboard and --spill-dir."
                ) from None

    @on_leaving.callback
    def keep_nannies_from_restarting_workers() -> None:
        for nanny in cluster.workers.values():
            nanny.status = Status.closed

    assert cluster.scheduler
    link = f"http://{address.rpartition(':')[0]}:{cluster.scheduler.http_server.port}"
    return cluster.scheduler_address, link if shown else None
