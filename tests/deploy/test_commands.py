"""What the chart and the DAG would run, as processes. `test_containers.py` runs the chart from the image."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import s3fs
from certificates import write_certificates
from containers import kill, started
from distributed import Client, Security
from kube import ROOT, TOOLS, container_of, of_kind, pods_in, render
from processes import wait_for
from support import PROSE, cli, shard_bytes

from tokenmill.flows.output.lease import Lease
from tokenmill.tasks.io.folder import Folder

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]

JOB = """
memory: 2GB
workers: 1
partition-size: 250KB
steps:
  - train: {input: "${DATA}/in", vocab-size: 2000, output: "${OUT}/tok"}
  - tokenize: {input: "${DATA}/in", map: "clean.py:lower", append-eos: true, output: "${OUT}/ids"}
  - shuffle: {partition-size: 1MB, output: "${OUT}/shuffled"}
"""
CODE = "def lower(batch):\n    return {'text': [text.lower() for text in batch['text']]}\n"
FOLDERS = ("tok", "ids", "shuffled")


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    """The job file, its input, and its output when it runs here."""
    folder = tmp_path_factory.mktemp("laptop")
    (folder / "in").mkdir()
    for number in range(12):
        (folder / f"in/{number}.txt").write_text("".join(f"{number} {text}" for text in PROSE))
    (folder / "job.yaml").write_text(JOB)
    (folder / "clean.py").write_text(CODE)
    cli("run", folder / "job.yaml", env=os.environ | {"DATA": str(folder), "OUT": str(folder)}, check=True)
    return folder


def passes_probes(spec, address):
    [container] = spec["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    with suppress(OSError):
        for probe in (container[name]["httpGet"] for name in ("readinessProbe", "livenessProbe")):
            urllib.request.urlopen(f"http://{address}:{ports[probe['port']]}{probe['path']}").close()
        return True
    return False


@pytest.mark.parametrize("mode", ["single", "cluster", "operator"])
def test_the_rendered_commands_give_the_laptops_bytes_from_s3_to_s3(endpoint, laptop, tmp_path, mode):
    s3 = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
    is_tls, certificates = mode == "cluster", write_certificates(tmp_path / "tls")
    s3.pipe({f"private/{mode}/in/{path.name}": path.read_bytes() for path in (laptop / "in").iterdir()})
    env = {"DATA": f"s3://private/{mode}", "OUT": f"s3://private/{mode}", "AWS_ENDPOINT_URL": endpoint}
    objects = render(
        tmp_path,
        job=JOB,
        code={"clean": CODE},
        mode=mode,
        env=env,
        credentials={"secret": "keys"},
        tls={"secret": "dask" * is_tls},
    )
    specs, files = pods_in(objects), of_kind(objects, "ConfigMap")[0]["data"]
    services = [item["metadata"]["name"] for item in of_kind(objects, "Service")]
    services += (f"{item['metadata']['name']}-scheduler" for item in of_kind(objects, "DaskJob"))  # the operator's
    hosts = dict.fromkeys(services, "127.0.0.3")
    secret = {key: os.environ[key] for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}

    def receipts(folder):
        return len(s3.find(f"private/{mode}/{folder}/.tokenmill/receipts"))

    with ExitStack() as pods:

        def start(role, number):
            given = secret if "envFrom" in specs[role]["containers"][0] else {}
            given = given | {"DASK_WORKER_NAME": f"w{number}"} if mode == "operator" else given
            folder, address = tmp_path / f"{role}-{number}", f"127.0.0.{number}"
            container = container_of(specs[role], folder, address, files, hosts=hosts, env=given)
            if is_tls:
                shutil.copytree(certificates, folder / "dask-tls", dirs_exist_ok=True)
            pod = pods.enter_context(started(*container, folder / "log"))
            if role != "driver":
                wait_for(lambda: passes_probes(specs[role], address))
            return pod

        driver = start("driver", 2)  # first, since pods start in any order
        if mode != "single":
            start("scheduler", 3)
            lost, _ = start("worker", 4), start("worker", 5)
            wait_for(lambda: receipts("tok") >= 4 or driver.poll() is not None, 300)
            kill(lost)
            start("worker", 6)
        code, log = driver.wait(), (tmp_path / "driver-2/log").read_text()
        assert code == 0, log
        if mode != "single":
            assert json.loads(log.splitlines()[-1])["workers_lost"] == 1
            files = {"tls_ca_file": "ca.crt", "tls_client_cert": "tls.crt", "tls_client_key": "tls.key"}
            security = Security(**{name: str(certificates / file) for name, file in files.items()}) if is_tls else None
            with Client(
                f"{'tls' if is_tls else 'tcp'}://127.0.0.3:8786", security=security, set_as_default=False
            ) as client:
                done = client.run(lambda dask_worker: dask_worker.state.executed_count)
            assert {address.split(":")[1] for address, tasks in done.items() if tasks} == {"//127.0.0.5", "//127.0.0.6"}
            with urllib.request.urlopen("http://127.0.0.3:8787/tokenmill") as page:
                assert page.read().count(b"Complete") == 3
    for folder in FOLDERS:
        stored = {Path(path).name: s3.cat_file(path) for path in s3.ls(f"private/{mode}/{folder}") if s3.isfile(path)}
        assert stored == shard_bytes(laptop / folder)


def test_the_dag_runs_in_airflow_and_does_not_retry_bad_input(laptop, tmp_path):
    env = os.environ | {
        "AIRFLOW_HOME": str(tmp_path),
        "AIRFLOW__CORE__DAGS_FOLDER": str(ROOT / "deploy/airflow"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TOKENMILL_JOB": str(laptop / "job.yaml"),
        "OUT": str(tmp_path),
    }

    def airflow(*words, **more):
        command = [TOOLS / "venv/bin/airflow", *words]
        return subprocess.run(command, env=env | more, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    assert (done := airflow("db", "migrate")).returncode == 0, done.stdout
    command = [TOOLS / "venv/bin/airflow", "dags", "test", "tokenmill"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # Another run holds the first output, until the DAG's run has said that it waits.
    with Lease(Folder(str(tmp_path / FOLDERS[0])), print):
        dag = subprocess.Popen(command, env=env | {"DATA": str(laptop)}, **pipes)
        has_waited = any("Waiting up to 10" in line for line in dag.stdout)
    with dag:
        log = dag.stdout.read()
    assert (has_waited, dag.returncode) == (True, 0), log
    assert all(shard_bytes(tmp_path / folder) == shard_bytes(laptop / folder) for folder in FOLDERS)
    done = airflow("dags", "test", "tokenmill", DATA=str(tmp_path / "missing"))
    assert (done.returncode, "Exit code 2" in done.stdout, "up_for_retry" in done.stdout) == (1, True, False)
