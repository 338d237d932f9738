"""Clusters that people have: one that requires TLS, and Slurm, whose job scripts run here as processes."""

import os
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
from certificates import tls_variables, write_certificates
from servers import free_ports, serving
from support import cli, shard_bytes

pytestmark = pytest.mark.services

DASK = [sys.executable, "-m", "dask"]
SBATCH = """#!/bin/sh
cp "$1" "$JOBS/$$.sh"
setsid bash "$JOBS/$$.sh" > "$JOBS/$$.log" 2>&1 &
echo "Submitted batch job $!"
"""
SCANCEL = '#!/bin/bash\nkill -KILL -- "-$1"\n'


@pytest.fixture
def job(tmp_path, lines_file, words_json):
    step = f"{{input: {lines_file}, tokenizer: {words_json}, output: '${{OUT}}'}}"
    (tmp_path / "job.yaml").write_text(f"partition-size: 1KB\nsteps:\n  - tokenize: {step}\n")
    return tmp_path / "job.yaml"


def test_a_job_runs_over_tls_and_a_client_without_the_certificate_is_refused(job, tmp_path):
    trusted = tls_variables(write_certificates(tmp_path / "trusted"))
    stranger = tls_variables(write_certificates(tmp_path / "stranger"))
    port, worker_port = free_ports(2)
    address, quiet = (
        f"tls://127.0.0.1:{port}",
        ["--protocol=tls", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"],
    )
    worker = [*DASK, "worker", address, *quiet, f"--worker-port={worker_port}", "--no-nanny", "--nthreads=1"]

    def run(output, variables, *flags):
        return cli("run", job, *flags, env=os.environ | variables | {"OUT": str(tmp_path / output)})

    with (
        serving([*DASK, "scheduler", *quiet, f"--port={port}"], port, tmp_path / "s.log", env=os.environ | trusted),
        serving(worker, worker_port, tmp_path / "w.log", env=os.environ | trusted),
    ):
        done = run("remote", trusted, "--scheduler", address)
        assert done.returncode == 0, done.stderr
        own_key = {name: value for name, value in stranger.items() if "CLIENT" in name}
        for variables, place, message in (
            ({}, address, "needs a client certificate"),
            (stranger, address, "handshake"),
            (trusted | own_key, address, "certificate"),
            ({}, address.replace("tls", "tcp"), "requires tls://"),
        ):
            done = run("refused", variables, "--scheduler", place, "--cluster-timeout", 2)
            assert (done.returncode > 0, message in done.stderr, "Traceback" in done.stderr) == (True, True, False), (
                done.stderr
            )
        # The scheduler itself refuses, and not only our check before it.
        context = ssl.create_default_context(cafile=tmp_path / "trusted/ca.crt")
        context.check_hostname = False
        with (
            socket.create_connection(("127.0.0.1", port)) as plain,
            context.wrap_socket(plain) as link,
            pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"),
        ):
            link.recv(1)
    assert run("local", trusted).returncode == 0  # a local cluster obeys the same configuration
    assert shard_bytes(tmp_path / "remote") == shard_bytes(tmp_path / "local") != {}


def test_the_slurm_recipe_runs_a_job_on_the_workers_of_its_job_script(job, tmp_path, lines_file, words_json, run):
    (programs := tmp_path / "slurm").mkdir()
    for name, text in (("sbatch", SBATCH), ("scancel", SCANCEL)):
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)
    env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "JOBS": str(programs), "OUT": str(tmp_path / "ids")}
    recipe = Path(__file__).parents[2] / "examples/slurm.py"
    done = subprocess.run(
        [sys.executable, recipe, job, "2", "lo"], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    script = next(programs.glob("*.sh")).read_text()
    assert ("#SBATCH --cpus-per-task=1" in script, " tls://" in script) == (True, True)
    run(lines_file, tokenizer=words_json, partition_size="1KB")
    assert shard_bytes(tmp_path / "ids") == shard_bytes(tmp_path / "out") != {}
