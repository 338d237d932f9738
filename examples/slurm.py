"""Run a job file on Slurm, with workers that dask-jobqueue submits as the backlog grows.

python slurm.py JOB.yaml MOST_WORKERS [INTERFACE]
"""

import sys

import dask
from dask_jobqueue import SLURMCluster
from distributed import Client

import tokenmill

# A worker runs one task, so pausing it at its memory limit would free nothing.
WORKER_SETTINGS = {"PAUSE": "False", "TARGET": "0.04"}


def main(job: str, most_workers: str, interface: str | None = None) -> None:
    # A long record can keep a worker from answering. tokenmill restarts one that is really stuck.
    dask.config.set({"distributed.scheduler.worker-ttl": None})
    exports = [f"export DASK_DISTRIBUTED__WORKER__MEMORY__{name}={value}" for name, value in WORKER_SETTINGS.items()]
    cluster = SLURMCluster(
        cores=1,  # a worker is one thread
        memory="2GB",
        walltime="02:00:00",
        interface=interface,  # the network that the nodes share, such as ib0
        security=True,  # certificates made for this run, without which any user of the cluster could run code as you
        shared_temp_directory=".",  # where the workers find them, in files that only you can read
        local_directory="${TMPDIR:-/tmp}",
        job_script_prologue=[*exports, "export TOKENIZERS_PARALLELISM=false ARROW_DEFAULT_MEMORY_POOL=system"],
        # Each worker retires before Slurm would kill it, and another takes its place.
        worker_extra_args=[
            "--lifetime=110m",
            "--lifetime-stagger=4m",
            "--no-dashboard",
            "--dashboard-address=127.0.0.1:0",
        ],
        scheduler_options={"dashboard_address": "127.0.0.1:8787"},
    )
    with cluster, Client(cluster) as client:
        cluster.adapt(minimum_jobs=1, maximum_jobs=int(most_workers), wait_count=60)
        tokenmill.run(job, client=client, cluster_timeout=24 * 3600)  # the queue may be long


if __name__ == "__main__":
    main(*sys.argv[1:])
