"""Keep the number of workers at the scheduler's backlog. It rises at once, and falls once it has been lower a while."""

import argparse
import json
import re
import time
from collections import deque
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from tokenmill_kube import Api

POLL_SECONDS = 2
DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
TASKS = re.compile(r'^dask_scheduler_tasks\{state="(?:no-worker|queued|processing)"\} (\S+)', re.MULTILINE)
CLIENTS = re.compile(r"^dask_scheduler_clients (\S+)", re.MULTILINE)


def fetch(url: str) -> str:
    with build_opener(ProxyHandler({})).open(url, timeout=30) as answer:
        return str(answer.read().decode())


def backlog(scheduler: str) -> int:
    """The tasks that run or could. A driver counts as one, since it sends none until it has a worker."""
    metrics = fetch(f"{scheduler}/metrics")
    has_driver = any(map(float, CLIENTS.findall(metrics)))
    return max(int(sum(map(float, TASKS.findall(metrics)))), int(has_driver))


def protect_busy_workers(api: Api, scheduler: str, deployment: str) -> None:
    """Tell Kubernetes how many tasks and results each pod would lose. It would else remove the youngest."""
    for worker in json.loads(fetch(f"{scheduler}/json/identity.json"))["workers"].values():
        if re.fullmatch(rf"{re.escape(deployment)}-[a-z0-9-]+", pod := str(worker["name"])):
            cost = str(sum(worker["metrics"].get("task_counts", {}).values()))
            api.call("PATCH", "pods", f"{pod}/status", {"metadata": {"annotations": {DELETION_COST: cost}}})
    time.sleep(1)  # for the controller to see the pods change before it sees the Deployment


def scale(api: Api, scheduler: str, deployment: str, workers: int) -> None:
    found = api.call("GET", "deployments", f"{deployment}/scale")
    if found and (replicas := found["spec"].get("replicas", 0)) != workers:
        if 0 < workers < replicas:
            try:
                protect_busy_workers(api, scheduler, deployment)
            except OSError as error:  # a lost partition costs less than workers that stay for good
                print(f"Could not mark the busy workers: {error}", flush=True)
        api.call("PATCH", "deployments", f"{deployment}/scale", {"spec": {"replicas": workers}})
        print(f"Scaled {deployment} to {workers}.", flush=True)


def main(scheduler: str, deployment: str, account: str, least: int, most: int, idle_seconds: int) -> None:
    api = Api(Path(account))
    recent: deque[int] = deque(maxlen=idle_seconds // POLL_SECONDS + 1)
    while True:
        try:
            recent.append(backlog(scheduler))
            scale(api, scheduler, deployment, min(max(*recent, least), most))
        except OSError as error:
            print(f"Left the workers as they are: {error}", flush=True)
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("scheduler", "deployment", "account"):
        parser.add_argument(name)
    for name in ("--least", "--most", "--idle-seconds"):
        parser.add_argument(name, type=int, required=True)
    main(**vars(parser.parse_args()))
