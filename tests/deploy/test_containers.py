"""examples/pretraining.yaml as the chart runs it: from the real image, from S3 to S3, with no disk in common."""

import json
import os
from pathlib import Path

import pytest
import s3fs
from containers import IMAGE, SCHEDULER, STORE_URL, fleet_of, kill
from kube import ROOT, render
from processes import wait_for
from support import GPT2, backend, cli, shard_bytes, write_pretraining_sources

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]

EXAMPLE = ROOT / "examples/pretraining.yaml"
CONFINED = """
import os, socket
assert (os.getuid(), os.getgid()) == (10001, 10001)
assert os.statvfs("/").f_flag & os.ST_RDONLY and not os.listdir("/spill")
assert [name for _, name in socket.if_nameindex()] == ["lo", "eth0"]
"""
WITH_NO_CERTIFICATE = f"""
import socket, ssl
context = ssl.create_default_context(cafile="/etc/dask-tls/ca.crt")
context.check_hostname = False
link = context.wrap_socket(socket.create_connection(("{SCHEDULER}", 8786)))
try:
    greeting = link.recv(1)
except (ssl.SSLError, ConnectionError):
    greeting = b""
assert not greeting
"""


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    """The example's input and its tokenizer, and its output when it runs here."""
    write_pretraining_sources(raw := tmp_path_factory.mktemp("raw"))
    (raw / "tokenizer").mkdir()
    backend(GPT2).save(str(raw / "tokenizer/tokenizer.json"))
    out = tmp_path_factory.mktemp("laptop")
    places = {"DATA": str(raw), "OUT": str(out), "TOKENIZER": str(raw / "tokenizer/tokenizer.json")}
    cli("run", EXAMPLE, env=os.environ | places, check=True)
    return raw, out


@pytest.mark.parametrize("fault", [None, "worker", "driver"])
def test_the_example_gives_the_laptops_bytes_and_no_container_compiles(endpoint, laptop, tmp_path, fault):
    (raw, expected), root = laptop, f"private/{tmp_path.name}"
    s3 = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
    s3.pipe({f"{root}/raw/{path.relative_to(raw)}": path.read_bytes() for path in raw.glob("*/*")})
    env = {"DATA": f"s3://{root}/raw", "OUT": f"s3://{root}/out", "AWS_ENDPOINT_URL": STORE_URL}
    env["TOKENIZER"] = f"s3://{root}/raw/tokenizer/tokenizer.json"
    objects = render(tmp_path, job=EXAMPLE.read_text(), mode="cluster", env=env, credentials={"secret": "keys"})
    secret = {key: os.environ[key] for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}

    def log(name):
        return (tmp_path / name / "log").read_text()

    with fleet_of(tmp_path, objects, secret, endpoint) as fleet:

        def workers():
            page = fleet.fetch(f"http://{SCHEDULER}:8787/json/identity.json")
            return {worker["name"] for worker in json.loads(page)["workers"].values()} if page else set()

        fleet.start("scheduler", "scheduler")
        pods = {name: fleet.start("worker", name) for name in (f"worker-{number}" for number in range(4))}
        wait_for(lambda: workers() == pods.keys(), 120)
        for name, script in {} if fault else {"confined": CONFINED, "stranger": WITH_NO_CERTIFICATE}.items():
            assert fleet.start("driver", name, ["python", "-c", script]).wait() == 0, log(name)
        driver = fleet.start("driver", name := "driver")
        if fault:
            # In the middle of a step, with some of its partitions done.
            wait_for(lambda: s3.find(f"{root}/out/books/unique/.tokenmill/receipts") or driver.poll() is not None, 300)
            assert driver.poll() is None, log(name)
        if fault == "worker":
            kill(pods["worker-0"])
            fleet.start("worker", "worker-4")
        elif fault == "driver":
            kill(driver)
            driver = fleet.start("driver", name := "next-driver")
        assert driver.wait() == 0, log(name)
        summary = json.loads(log(name).splitlines()[-1])
        assert (summary["workers_lost"], summary["partitions_reused"] > 0) == (fault == "worker", fault == "driver")
        wait_for(lambda: len(workers()) == 4, 120)

    folders = [path.parent.relative_to(expected) for path in expected.rglob(".tokenmill") if shard_bytes(path.parent)]
    assert len(folders) == 19
    for folder in folders:
        stored = {Path(path).name: s3.cat_file(path) for path in s3.ls(f"{root}/out/{folder}") if s3.isfile(path)}
        assert stored == shard_bytes(expected / folder), folder

    # Numba reads only a cache that it can write to, so a container has a copy of the image's.
    shipped = {path.name for path in (IMAGE / "root/opt/tokenmill/kernels").rglob("*.nbc")}
    assert {path.name for path in tmp_path.glob("*/spill/**/*.nbc")} == shipped != set()
