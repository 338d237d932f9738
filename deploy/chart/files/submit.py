"""Start a DaskJob and end as it does, since a schedule can start only pods. It needs only the standard library."""

import json
import os
import signal
import ssl
import sys
import time
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

ENDS = ("Successful", "Failed")
POLL_SECONDS = 2
MOST_FAILED_POLLS = 150
STARTING_SECONDS = 3600  # a run that never ended would keep every later one from starting


class DaskJobs:
    def __init__(self, account: Path) -> None:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        server, namespace = f"[{host}]" if ":" in host else host, (account / "namespace").read_text()
        self._urls = {
            "daskjob": f"https://{server}:{port}/apis/kubernetes.dask.org/v1/namespaces/{namespace}/daskjobs",
            "pod": f"https://{server}:{port}/api/v1/namespaces/{namespace}/pods",
        }
        trust = ssl.create_default_context(cafile=account / "ca.crt")
        self._account, self._opener = account, build_opener(ProxyHandler({}), HTTPSHandler(context=trust))

    def call(self, method: str, name: str = "", body: object = None, kind: str = "daskjob") -> Any:
        """None if there is no such object."""
        token = (self._account / "token").read_text()  # anew each time, as it expires
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        request = Request(
            f"{self._urls[kind]}/{name}", json.dumps(body).encode() if body else None, headers, method=method
        )
        try:
            with self._opener.open(request, timeout=30) as answer:
                return json.load(answer)
        except HTTPError as error:
            if error.code == 404 and name:
                return None
            raise OSError(f"Kubernetes answers {error.code}: {error.read().decode()}") from None

    def end_of(self, name: str) -> str:
        started, failures = time.monotonic(), 0
        while True:
            time.sleep(POLL_SECONDS)
            try:
                job, failures = self.call("GET", name), 0
                status: str = job.get("status", {}).get("jobStatus", "") if job else "Deleted"
                # The operator does not notice a pod that has gone with its node.
                if status == "Running" and not self.call("GET", f"{name}-runner", kind="pod"):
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
    jobs, job = DaskJobs(account), json.loads(manifest.read_text())
    name = job["metadata"]["name"]
    # It goes when this pod does, so removing the release leaves nothing.
    owner = {"apiVersion": "v1", "kind": "Pod", "name": os.environ["POD_NAME"], "uid": os.environ["POD_UID"]}
    job["metadata"]["ownerReferences"] = [owner]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # The last run's stays until now, for its log.
        while jobs.call("GET", name):
            jobs.call("DELETE", name, {"propagationPolicy": "Foreground"})
            time.sleep(POLL_SECONDS)
        jobs.call("POST", body=job)
        print(f"Started the DaskJob {name}. Its log: kubectl logs {name}-runner", flush=True)
        status = jobs.end_of(name)
    except KeyboardInterrupt:
        status = "Stopped"
    if status not in ENDS:
        jobs.call("DELETE", name)
    print(f"The DaskJob {name} has ended: {status}.")
    return int(status != "Successful")


if __name__ == "__main__":
    try:
        sys.exit(main(*map(Path, sys.argv[1:])))
    except OSError as error:
        sys.exit(f"Error: {error}. Check that the Dask operator is installed.")
