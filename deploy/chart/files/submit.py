"""Start a DaskJob and end as it does, since a schedule can start only pods. It needs only the standard library."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from tokenmill_kube import Api

ENDS = ("Successful", "Failed")
POLL_SECONDS = 2
MOST_FAILED_POLLS = 150
STARTING_SECONDS = 3600  # a run that never ended would keep every later one from starting


def end_of(api: Api, name: str) -> str:
    started, failures = time.monotonic(), 0
    while True:
        time.sleep(POLL_SECONDS)
        try:
            job, failures = api.call("GET", "daskjobs", name), 0
            status: str = job.get("status", {}).get("jobStatus", "") if job else "Deleted"
            # The operator does not notice a pod that has gone with its node.
            if status == "Running" and not api.call("GET", "pods", f"{name}-runner"):
                return "Its pod is gone"
        except OSError:
            if (failures := failures + 1) > MOST_FAILED_POLLS:
                raise
            continue
        if status in (*ENDS, "Deleted"):
            return status
        if status != "Running" and time.monotonic() - started > STARTING_SECONDS:
            return "It did not start"


def main(manifest: Path, account: Path) -> int:
    api, job = Api(account), json.loads(manifest.read_text())
    name = job["metadata"]["name"]
    # It goes when this pod does, so removing the release leaves nothing.
    owner = {"apiVersion": "v1", "kind": "Pod", "name": os.environ["POD_NAME"], "uid": os.environ["POD_UID"]}
    job["metadata"]["ownerReferences"] = [owner]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # The last run's stays until now, for its log.
        while api.call("GET", "daskjobs", name):
            api.call("DELETE", "daskjobs", name, {"propagationPolicy": "Foreground"})
            time.sleep(POLL_SECONDS)
        api.call("POST", "daskjobs", body=job)
        print(f"Started the DaskJob {name}. Its log: kubectl logs {name}-runner", flush=True)
        status = end_of(api, name)
    except KeyboardInterrupt:
        status = "Stopped"
    if status not in ENDS:
        api.call("DELETE", "daskjobs", name)
    print(f"The DaskJob {name} has ended: {status}.")
    return int(status != "Successful")


if __name__ == "__main__":
    try:
        sys.exit(main(*map(Path, sys.argv[1:])))
    except OSError as error:
        sys.exit(f"Error: {error}. Check that the Dask operator is installed.")
