"""On a cluster that someone else has started."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client, LocalCluster
from processes import wait_for
from servers import free_ports, serving
from support import command, files_under

import tokenmill
from tokenmill import InputError, TokenmillError
from tokenmill.tasks.common.system import installed_versions

pytestmark = pytest.mark.slow


@pytest.fixture
def empty(tmp_path):
    """With no workers yet."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": None}
    with LocalCluster(n_workers=0, threads_per_worker=1, local_directory=str(tmp_path), **options) as cluster:
        yield cluster


def test_a_scheduler_address_and_the_users_client_are_left_running(run, client, lines_file):
    assert len(run(lines_file, client=None, scheduler=client.scheduler.address)) == 1000
    assert client.submit(abs, -1).result() == 1


def test_local_sizes_are_refused_as_flags_and_dropped_from_a_job_file(run, client, lines_file, words_json, out):
    with pytest.raises(InputError, match="`workers`"):
        run(lines_file, workers=2)
    (job := out.with_name("job.yaml")).write_text(
        f"workers: 9\nsteps: [tokenize: {{input: {lines_file}, tokenizer: {words_json}, output: {out}}}]"
    )
    assert tokenmill.run(job, scheduler=client.scheduler.address, quiet=True)["rows"] == 1000


@pytest.mark.parametrize("library", ["tokenmill", "pyarrow"])
def test_another_version_is_refused_before_any_task(run, lines_file, monkeypatch, library):
    monkeypatch.setitem(installed_versions(), library, "0.0.0")
    with pytest.raises(InputError, match=rf"The scheduler has {library} \d.* the driver has 0.0.0"):
        run(lines_file)


def test_a_worker_that_joins_with_another_version_writes_nothing(run, empty, lines_file, out, tmp_path):
    (other := tmp_path / "site/tokenmill-0.0.1.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: tokenmill\nVersion: 0.0.1\n")
    empty.new_spec["options"]["preload"] = [f"import sys; sys.path.insert(0, {str(other.parent)!r})"]
    with ThreadPoolExecutor() as pool, Client(empty, set_as_default=False) as client:
        running = pool.submit(run, lines_file, client=client)
        wait_for(lambda: "tokenmill" in empty.scheduler.plugins)
        empty.scale(1)
        with pytest.raises(InputError, match=r"The worker .* has tokenmill 0.0.1"):
            running.result()
    assert not list(out.glob("part-*"))


def test_an_output_that_workers_cannot_reach_is_refused(run, client, lines_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # so the path below leads elsewhere for the workers
    with pytest.raises(InputError, match="The worker .* cannot reach the output.*shared disk"):
        run(lines_file, output="/proc/self/cwd/out")


def test_workers_too_small_for_the_tokenizer_are_refused_with_a_limit(run, empty, lines_file):
    empty.new_spec["options"] |= {"memory_limit": "400MB", "nthreads": 8}
    empty.scale(1)
    with pytest.raises(InputError, match=r"limit of 400 MB for 8 threads.*Give each \d"):
        run(
            lines_file,
            client=None,
            scheduler=empty.scheduler_address,
            tokenizer="openai-community/gpt2",
        )


def test_the_waits_for_a_scheduler_and_for_workers_end(run, empty, lines_file):
    with pytest.raises(TokenmillError, match="has had no worker for 1 s"):
        run(lines_file, client=None, scheduler=empty.scheduler_address, cluster_timeout=1)
    with pytest.raises(TokenmillError, match="No Dask scheduler has answered.* in 1 s"):
        run(lines_file, client=None, scheduler=f"tcp://127.0.0.1:{free_ports(1)[0]}", cluster_timeout=1)


def test_a_run_waits_for_its_first_worker(run, empty, lines_file):
    with ThreadPoolExecutor() as pool, Client(empty, set_as_default=False) as client:
        running = pool.submit(run, lines_file, client=client)
        wait_for(lambda: "tokenmill" in empty.scheduler.plugins)
        empty.scale(1)
        assert len(running.result()) == 1000


@pytest.mark.parametrize("fault", ["no workers", "a wrong address", "an output out of reach"])
def test_an_overwrite_on_a_cluster_that_is_of_no_use_leaves_the_dataset(
    run, empty, lines_file, out, monkeypatch, fault
):
    run(lines_file)
    before = files_under(out)
    monkeypatch.chdir(out.parent)
    settings = {
        "no workers": {"client": None, "scheduler": empty.scheduler_address, "cluster_timeout": 1},
        "a wrong address": {"client": None, "scheduler": "bogus://x"},
        "an output out of reach": {"output": f"/proc/self/cwd/{out.name}"},
    }
    with pytest.raises(TokenmillError, match="no worker|Give tcp://|cannot reach"):
        run(lines_file, overwrite=True, max_length=1, **settings[fault])
    assert files_under(out) == before


def test_a_lost_scheduler_stops_the_run_with_no_traceback(lines_file, words_json, out, tmp_path):
    [port] = free_ports(1)
    start = [sys.executable, "-m", "dask", "scheduler", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
    words = ["tokenize", lines_file, "--tokenizer", words_json, "--output", out, "--scheduler", f"127.0.0.1:{port}"]
    with (
        serving([*start, f"--port={port}"], port, tmp_path / "log") as scheduler,
        subprocess.Popen(command(*words), stderr=subprocess.PIPE, text=True) as driver,
    ):
        next(line for line in driver.stderr if line.startswith("Waiting up to"))
        scheduler.kill()
        errors = driver.stderr.read()
    assert (driver.returncode, "was lost" in errors, "Traceback" in errors) == (1, True, False), errors
