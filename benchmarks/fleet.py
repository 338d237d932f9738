"""What a fleet meets: many workers, a distant store, and a corpus that grows every night.

    fleet.py [workers] [distant] [nightly]

`distant` needs `weed` on the PATH, as `make test-services` installs it.
"""

import hashlib
import os
import random
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy-secret")
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import dask
import orjson
import s3fs
import yaml
from crawls import write_crawl
from distributed import Client, LocalCluster, get_task_stream
from harness import ROOT, Run, Verdicts, command, corpus, documents, fresh, measure
from servers import faulty_proxy, seaweedfs
from support import OF_THE_RUN
from whole_job import RUN, STEPS

from tokenmill.flows.runtime.local import CONFIG

LATENCY_SECONDS, THROTTLED_SHARE = 0.05, 1 / 20
OLD_FILES = 200  # to which a night adds 1%


def run_job(job: Path, data: Path, out: Path, *flags: object) -> Run:
    return measure(["env", f"DATA={data}", f"OUT={out}", *command("run", job, *flags)], sample_seconds=1)


def checksums(folder: Path) -> dict[str, str]:
    """Of the shards and the parts. The other files name the folders."""
    paths = (
        path for pattern in ("part-*", "parts/*") for path in folder.rglob(pattern) if "versions" not in path.parts
    )
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def write_sources() -> Path:
    """What examples/pretraining.yaml reads: `prose` as a crawl, some of it as books, and a fifth of `code`."""
    folder, prose = fresh("fleet-sources"), list(documents(corpus("prose")))
    for name in ("crawl", "benchmarks", "books", "code"):
        (folder / name).mkdir(parents=True)
    code = [{"content": text, "license": "mit"} for text in islice(documents(corpus("code")), 0, None, 5)]
    for number in range(32):
        write_crawl(folder / f"crawl/{number:02}.warc.gz", prose[number::32])
        (folder / f"books/{number:02}.txt").write_text("\n\n".join(prose[number::64]))
        (folder / f"code/{number:02}.jsonl").write_bytes(b"\n".join(map(orjson.dumps, code[number::32])))
    (folder / "benchmarks/a.jsonl").write_bytes(orjson.dumps({"question": code[0]["content"][:500]}))
    return folder


@contextmanager
def cluster_of(workers: int) -> Iterator[Client]:
    stream = {"distributed.scheduler.dashboard.tasks.task-stream-length": 100_000}
    spawn = {"distributed.worker.multiprocessing-method": "spawn"}  # a fork would count the corpus that we hold
    places = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": None}
    with (
        dask.config.set(CONFIG | stream | spawn),
        LocalCluster(n_workers=workers, threads_per_worker=1, memory_limit="1GB", **places) as cluster,
        Client(cluster) as client,
    ):
        client.wait_for_workers(workers)
        yield client


def shared_seconds(tasks: list[dict[str, Any]], start: float, end: float) -> float:
    """The time in the tasks of this period, less that of each stage which is a single task."""
    by_stage = defaultdict(list)
    for task in tasks:
        for span in (
            span for span in task["startstops"] if span["action"] == "compute" and start < span["stop"] <= end
        ):
            by_stage[task["key"][0].rpartition("-")[0]].append(span["stop"] - span["start"])
    return sum(sum(seconds) for seconds in by_stage.values() if len(seconds) > 1)


def workers(verdict: Verdicts) -> None:
    """A step's serial part is the time for which one worker waits, or runs a task that no other could share."""
    data, job = write_sources(), yaml.safe_load((ROOT / "examples/pretraining.yaml").read_text())
    job["partition-size"] = "4MB"
    job["steps"] += [
        {"shuffle": {"input": "${OUT}/code/packed", "output": "${OUT}/shuffled"}},
        {"export": {"to": "datatrove", "output": "${OUT}/export"}},
        {"train": {"input": "${OUT}/code/unique", "vocab-size": 32_000, "output": "${OUT}/tokenizer"}},
    ]
    (path := data / "job.yaml").write_text(yaml.safe_dump(job))
    found = {}
    for count in (16, 1):  # the first fills the caches
        with cluster_of(count) as client, get_task_stream(client) as stream:
            run = run_job(path, data, out := fresh("fleet"), "--scheduler", client.scheduler.address)
        found[count] = checksums(out)
    print(f"       {'step':9}{'output':16}{'partitions':>10}{'seconds':>9}{'serial':>8}")
    for step in run.summary["steps"]:
        end = max(manifest.stat().st_mtime for manifest in Path(step["output"]).rglob("manifest.json"))
        serial = step["seconds"] - shared_seconds(stream.data, end - step["seconds"], end)
        name = os.path.relpath(step["output"], out)
        print(f"       {step['command']:9}{name:16}{step['partitions']:10}{step['seconds']:9.1f}{serial:8.1f}")
    verdict(f"{len(found[1]):,} files are the same on 16 workers as on one", found[1] == found[16] != {})


def distant(verdict: Verdicts) -> None:
    """The job of whole_job.py from S3 to S3, through a proxy that counts the requests, and delays or refuses them."""
    (server := fresh("fleet-s3")).mkdir()
    rng, requests, gigabytes = random.Random(0), Counter[str](), corpus("code").stat().st_size / 1e9
    steps = {**STEPS, "train": ["--vocab-size", 32_000], "clean": [], "mix": []}
    inputs = dict.fromkeys(("tokenize", "train", "clean"), "s3://private/code.jsonl")
    inputs["mix"] = "a=s3://private/job/pack b=s3://private/job/shuffle"

    # The server has 100 volumes, and does not reuse the space of deleted files in time.
    with seaweedfs(server, volume_megabytes=512) as endpoint, faulty_proxy(endpoint) as proxy:
        s3 = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
        s3.put_file(str(corpus("code")), "private/code.jsonl")
        os.environ["AWS_ENDPOINT_URL"] = proxy.url

        def run(names: list[str], latency: float = 0, throttled: float = 0) -> tuple[dict[str, float], dict[str, str]]:
            def fault(*_: str) -> int | None:
                requests[step] += 1
                time.sleep(latency)
                return 503 if rng.random() < throttled else None

            seconds, source, proxy.fault = {}, "", fault
            for step in names:
                requests[step], output = 0, f"s3://private/job/{step}"
                words = command(step, *inputs.get(step, source).split(), *steps[step], *RUN, "--output", output)
                seconds[step] = measure(words, sample_seconds=1).seconds
                source = output + "/train" * (step == "split")
            paths = [path for path in s3.find("private/job") if not path.endswith(OF_THE_RUN)]
            stored = (path for path in paths if path.split("/")[2] in STEPS)
            files = {path: hashlib.sha256(s3.cat_file(path)).hexdigest() for path in stored}
            s3.rm("private/job", recursive=True)
            return seconds, files

        near, clean = run(list(steps))
        counted, (far, delayed) = requests.copy(), run(list(STEPS), latency=LATENCY_SECONDS)
        for step in steps:
            times = f", {near[step]:5.1f} s, and {far[step]:5.1f} s from afar" if step in far else ""
            print(f"       {step:9}{counted[step] / gigabytes:7,.0f} requests for each GB of text{times}")
        ratio = sum(far.values()) / sum(near[step] for step in far)
        verdict(f"with 50 ms a request it takes {sum(far.values()):.0f} s: {ratio:.2f} times as long", ratio <= 1.5)
        _, throttled = run(list(STEPS), throttled=THROTTLED_SHARE)
    verdict(f"{len(clean)} files are the same, also with one request in 20 throttled", clean == delayed == throttled)


def nightly(verdict: Verdicts) -> None:
    """The cluster is there before the job, so the steps' times have no start-up."""
    (data := fresh("nightly-input")).mkdir()
    lines, job, count = corpus("code").read_bytes().splitlines(keepends=True), ROOT / "examples/nightly.yaml", OLD_FILES

    def add(name: str, number: int) -> None:
        (data / f"{name}.jsonl").write_bytes(b"".join(lines[number :: count + 3]))

    def run(out: Path) -> dict[str, float]:
        summary = run_job(job, data, out, "--scheduler", client.scheduler.address).summary
        return {step["command"]: step["seconds"] for step in summary["steps"]} | {"in all": summary["seconds"]}

    def equals_fresh_run(out: Path) -> bool:
        run(other := fresh("nightly-fresh"))
        return checksums(out) == checksums(other) != {}

    with cluster_of(2) as client:
        add("2027-000", 0)
        run(fresh("nightly"))  # fills the caches
        for number in range(count):
            add(f"2027-{number:03}", number)
        first = run(out := fresh("nightly"))
        for number in (count, count + 1):
            add(f"2027-{number:03}", number)
        for step, seconds in run(out).items():
            claim = f"{step:9}{first[step]:5.1f} s, and {seconds:4.1f} s with 1% more: {seconds / first[step]:.2f}"
            verdict(claim, seconds <= first[step] / 4) if step in ("dedup", "in all") else print(f"       {claim}")
        verdict("the result equals a fresh run's", equals_fresh_run(out))
        add("2026", count + 2)
        share = run(out)["in all"] / first["in all"]
        verdict(
            f"so it does when a new file sorts first, which takes {share:.2f} of the first run", equals_fresh_run(out)
        )


if __name__ == "__main__":
    with Verdicts() as verdicts:
        for part in (workers, distant, nightly):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(verdicts)
