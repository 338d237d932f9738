"""Keep the number of workers at the scheduler's backlog. It rises at once, and falls once it has been lower a while."""

import argparse
import re
import time
from collections import deque
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from tokenmill_kube import Api

POLL_SECONDS = 2
TASKS = re.compile(r'^dask_scheduler_tasks\{state="(?:no-worker|queued|processing)"\} (\S+)', re.MULTILINE)
CLIENTS = re.compile(r"^dask_scheduler_clients (\S+)", re.MULTILINE)


def backlog(metrics_url: str) -> int:
    """The tasks that run or could. A driver counts as one, since it sends none until it has a worker."""
    with build_opener(ProxyHandler({})).open(metrics_url, timeout=30) as answer:
        metrics = answer.read().decode()
    has_driver = any(map(float, CLIENTS.findall(metrics)))
    return max(int(sum(map(float, TASKS.findall(metrics)))), int(has_driver))


def scale(api: Api, deployment: str, workers: int) -> None:
    found = api.call("GET", "deployments", f"{deployment}/scale")
    if found and found["spec"].get("replicas", 0) != workers:
        api.call("PUT", "deployments", f"{deployment}/scale", found | {"spec": {"replicas": workers}})
        print(f"Scaled {deployment} to {workers}.", flush=True)


def main(metrics_url: str, deployment: str, account: str, least: int, most: int, idle_seconds: int) -> None:
    api = Api(Path(account))
    recent: deque[int] = deque(maxlen=idle_seconds // POLL_SECONDS + 1)
    while True:
        try:
            recent.append(backlog(metrics_url))
            scale(api, deployment, min(max(*recent, least), most))
        except OSError as error:
            print(f"Left the workers as they are: {error}", flush=True)
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("metrics_url", "deployment", "account"):
        parser.add_argument(name)
    for name in ("--least", "--most", "--idle-seconds"):
        parser.add_argument(name, type=int, required=True)
    main(**vars(parser.parse_args()))
