"""The local cluster. It runs in a child process, so Dask's settings, logs and signals stay out of the caller's."""

from pathlib import Path

from tokenmill.flows.runtime.budget import KILL_SHARE
from tokenmill.flows.runtime.child import CHILD_ENVIRONMENT, on_leaving
from tokenmill.flows.runtime.forking import start_fork_server
from tokenmill.tasks.errors import TokenmillError
from tokenmill.tasks.lazy_pandas import defer_pandas, hiding_pandas
from tokenmill.tasks.system import ARROW_CLOUD, can_fork, unmap_code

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
    "distributed.worker.multiprocessing-method": "forkserver" if can_fork() else "spawn",
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": CHILD_ENVIRONMENT["MALLOC_TRIM_THRESHOLD_"],
}
# What the scheduler and the workers both import, and so share.
SHARED_IMPORTS = ("distributed", "tokenmill.flows.runtime.waves", "tokenmill.tasks.tokenize")
KERNEL_IMPORTS = ("tokenmill.tasks.encode.compiled.llvm",)


def start_local_cluster(
    workers: int, limit: int, dashboard: str, spill_dir: Path, *, has_kernels: bool, has_dask_pages: bool
) -> tuple[str, str | None]:
    """Start a local cluster, and return the scheduler's address and the dashboard's.

    The cluster lasts as long as this process. `has_kernels` says that the workers will need Numba.
    """
    import dask
    from distributed import LocalCluster
    from distributed.core import Status
    from distributed.utils import get_mp_context

    dask.config.set(CONFIG)
    defer_pandas()
    with hiding_pandas():
        get_mp_context()  # Dask imports all its optional packages in the first call
    if can_fork():
        if has_kernels:
            from tokenmill.tasks.encode.compiled.llvm import load_llvm

            load_llvm()
        start_fork_server(spill_dir)
    unmap_code(ARROW_CLOUD)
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
                scheduler_kwargs={"dashboard": shown and has_dask_pages, "dashboard_address": address},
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
