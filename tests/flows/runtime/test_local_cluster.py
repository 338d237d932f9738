"""Runs that start their own cluster, watched from outside."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pytest
from distributed import Client, Security
from distributed.comm.core import CommClosedError
from distributed.core import rpc
from processes import is_gone, midway, wait_for
from support import GPT2, PROSE, backend, cli, command, read_rows, shard_bytes, word_tokenizer, write_jsonl

import tokenmill
from tokenmill import InputError
from tokenmill.flows.runtime.child import ChildProcess
from tokenmill.flows.runtime.forking import WORKER_NAME, start_fork_server
from tokenmill.flows.runtime.local import make_security, start_local_cluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A command that takes the reference engine several seconds, and the bytes that it should give."""
    folder = tmp_path_factory.mktemp("job")
    backend(GPT2).save(str(folder / "gpt2.json"))
    write_jsonl(folder / "in.jsonl", [{"text": f"{n} {text}"} for n in range(16) for text in PROSE])
    words = [
        "tokenize",
        folder / "in.jsonl",
        "--tokenizer",
        folder / "gpt2.json",
        "--partition-size",
        "400KB",
        "--json",
    ]
    summary = json.loads(
        cli(*words, "--output", folder / "clean", "--workers", 1, "--engine", "compiled", check=True).stdout
    )
    assert (summary["engine"], summary["workers"]) == ("compiled", 1)
    return [*words, "--engine", "reference", "--workers", 2], shard_bytes(folder / "clean")


def test_a_run_listens_on_loopback_serves_its_dashboard_and_leaves_nothing_behind(job, out, tmp_path):
    words, clean = job
    with midway([*words, "--memory", "1.5GB", "--spill-dir", tmp_path / "spill"], out) as (driver, family):
        sockets = [one for process in family for one in process.net_connections() if one.status == "LISTEN"]
        assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
        link = next(match[0] for line in driver.stderr if (match := re.search(r"http://127.0.0.1:\d+/tokenmill", line)))
        with urllib.request.urlopen(link) as page:
            assert b"2 workers" in page.read()
        assert driver.wait() == 0
    assert not any(process.is_running() for process in family)
    assert not os.listdir(tmp_path / "spill")
    assert shard_bytes(out) == clean


def test_a_broken_connection_does_not_break_the_others(tmp_path):
    security = make_security(tmp_path)
    server = security.get_listen_args("scheduler")["ssl_context"]
    client = security.get_connection_args("worker")["ssl_context"]

    def connect():
        near, far = socket.socketpair()
        with ThreadPoolExecutor() as threads:
            accepted = threads.submit(server.wrap_socket, near, server_side=True)
            connected = client.wrap_socket(far)
        return accepted.result(), connected

    (broken, gone), (healthy, peer) = connect(), connect()
    with broken, gone, healthy, peer:
        gone.close()
        with pytest.raises((BrokenPipeError, ssl.SSLEOFError)):
            broken.send(b"task")
        healthy.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)


async def identity_at(address, **connection_args):
    """The kind of Dask server that answers there, or None if the caller is refused."""
    with suppress(OSError, CommClosedError):
        async with rpc(address, connection_args=connection_args, timeout=0.5) as server:
            return (await asyncio.wait_for(server.identity(), 5))["type"]
    return None


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_only_the_holder_of_the_runs_certificate_reaches_the_cluster(lines_file, words_json, tmp_path):
    (tmp_path / "wait.py").write_text("import time\n\ndef wait(batch):\n    time.sleep(600)\n")
    words = ["tokenize", lines_file, "--tokenizer", words_json, "--map", tmp_path / "wait.py:wait"]
    words += ["--output", tmp_path / "out", "--spill-dir", tmp_path / "spill", "--dashboard", "off"]
    with psutil.Popen(command(*words), stderr=subprocess.PIPE, text=True) as driver:
        try:
            next(line for line in driver.stderr if "1 worker of" in line)
            [certificate] = (tmp_path / "spill").glob("*/*.pem")
            assert (certificate.stat().st_mode & 0o777, certificate.parent.stat().st_mode & 0o777) == (0o600, 0o700)
            sockets = [one for process in driver.children(recursive=True) for one in process.net_connections()]
            ports = [one.laddr.port for one in sockets if one.status == "LISTEN"]

            def answers(scheme, context):
                found = (
                    asyncio.run(identity_at(f"{scheme}://127.0.0.1:{port}", ssl_context=context)) for port in ports
                )
                return sorted(filter(None, found))

            anonymous = ssl.create_default_context(cafile=certificate)
            owner = ssl.create_default_context(cafile=certificate)
            owner.load_cert_chain(certificate)
            stranger = Security.temporary().get_connection_args("client")["ssl_context"]
            for context in (anonymous, owner, stranger):
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            wait_for(lambda: answers("tls", owner) == ["Nanny", "Scheduler", "Worker"])  # a busy one answers late
            assert answers("tcp", None) == answers("tls", anonymous) == answers("tls", stranger) == []
        finally:
            driver.terminate()
            driver.communicate()
    assert not certificate.exists()


def test_the_dashboard_quotes_no_record_that_a_task_has_failed_on(tmp_path):
    def fetch(page):
        try:
            with urllib.request.urlopen(f"{cluster.dashboard}/{page}") as reply:
                return reply.status, b"a private record" in reply.read()
        except urllib.error.HTTPError as refusal:
            with refusal:
                return refusal.code, False

    start = partial(start_local_cluster, 1, 10**9, "127.0.0.1:0", tmp_path, shared_bytes=0, has_dask_pages=True)
    with ChildProcess("hosts the cluster", tmp_path, partial(start_fork_server, tmp_path, has_kernels=False)) as host:
        cluster = host.call(start)
        with Client(cluster.address, security=cluster.security, set_as_default=False) as client:
            failed = client.submit(int, "a private record", key="failed")
            assert "a private record" in str(failed.exception())
            worker = urllib.parse.quote(*client.nthreads(), safe="")
            closed = ["info/main/exceptions.html", "info/main/logs.html", "info/task/failed.html", "exceptions"]
            closed += [f"info/logs/{worker}.html", "individual-exceptions", "individual-exceptions/ws", "eventstream"]
            assert set(map(fetch, closed)) == {(403, False)}
            shown = ["status", "metrics", "info/main/workers.html", f"info/worker/{worker}.html"]
            assert set(map(fetch, shown)) == {(200, False)}


@pytest.mark.parametrize(
    ("mount", "cause"),
    [
        ("mount -t tmpfs -o ro none /dev/shm", "Read-only file system"),
        ("mount -t tmpfs -o nr_inodes=1 none /dev/shm", "No space left on device"),
    ],
)
def test_a_start_without_shared_memory_names_the_cause(lines_file, words_json, out, mount, cause):
    private = ["unshare", "--map-root-user", "--mount", "--propagation", "private", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    words = command("tokenize", lines_file, "--tokenizer", words_json, "--output", out, "--workers", 1)
    done = subprocess.run([*private, f'{mount} && exec "$@"', "sh", *words], capture_output=True, text=True)
    assert done.returncode == 2
    assert f"/dev/shm: {cause}" in done.stderr
    assert "--dashboard" not in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("DASK_DISTRIBUTED__WORKER__PRELOAD", "['no_such_module']", "No module named 'no_such_module'"),
        ("DASK_DISTRIBUTED__COMM__TLS__CIPHERS", "NO-SUCH-CIPHER", "No cipher can be selected"),
    ],
)
def test_a_start_that_dasks_configuration_breaks_names_the_cause(lines_file, words_json, out, variable, value, cause):
    flags = ["--tokenizer", words_json, "--output", out, "--workers", 1]
    done = cli("tokenize", lines_file, *flags, env=os.environ | {variable: value})
    assert done.returncode == 1
    assert re.search(f"The local cluster did not start .*{cause}", done.stderr)
    assert "--dashboard" not in done.stderr


def test_a_spill_folder_may_have_a_path_too_long_for_a_socket(lines_file, words_json, out, tmp_path):
    settings = {"tokenizer": words_json, "output": out, "workers": 1, "dashboard": "off"}
    assert len(tokenmill.tokenize(lines_file, spill_dir=tmp_path / ("long" * 40), **settings)) == 1000


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_resumes_to_the_same_bytes(job, out, tmp_path, how):
    words, clean = job
    with midway([*words, "--spill-dir", tmp_path / "spill"], out) as (driver, family):
        os.killpg(driver.pid, how)
        _, errors = driver.communicate()
    wait_for(lambda: all(map(is_gone, family)), seconds=10)
    assert not os.listdir(tmp_path / "spill")
    if how != signal.SIGKILL:
        assert (driver.returncode, errors.splitlines()[-1]) == (1, "Stopped. Rerun the command to resume.")
        assert "Traceback" not in errors
    status = cli("status", out, "--json")
    assert (status.returncode, json.loads(status.stdout)["complete"]) == (1, False)

    summary = json.loads(cli(*words, "--output", out, check=True).stdout)
    assert 0 < summary["partitions_reused"] < summary["partitions"]
    assert shard_bytes(out) == clean
    assert not (out / ".tokenmill/tmp").exists()


MEETING = """
import os, pathlib, time

def wait_for_another_worker(batch):
    (folder := pathlib.Path(__file__).parent).joinpath(f"{os.getpid()}.pid").touch()
    while len(list(folder.glob("*.pid"))) < 2:
        time.sleep(0.1)
    return batch
"""


def test_a_job_runs_on_two_workers(job, tmp_path):
    words, clean = job
    (tmp_path / "meeting.py").write_text(MEETING)
    tokenize = {"input": words[1], "tokenizer": words[3], "partition_size": "400KB", "output": tmp_path / "ids"}
    tokenize["map"] = f"{tmp_path}/meeting.py:wait_for_another_worker"
    steps = [{"tokenize": tokenize}, {"shuffle": {"output": tmp_path / "shuffled"}}]
    (tmp_path / "job.yaml").write_text(json.dumps({"steps": steps}, default=str))
    ids, shuffled = json.loads(cli("run", tmp_path / "job.yaml", "--workers", 2, "--json", check=True).stdout)["steps"]
    assert (ids["workers"], ids["engine"], shuffled["tokens"]) == (2, "compiled", ids["tokens"])
    assert shard_bytes(tmp_path / "ids") == clean


def test_a_killed_worker_is_replaced(job, out):
    words, clean = job
    with midway(words, out) as (driver, family):
        next(process for process in family if process.name() == WORKER_NAME).kill()
        assert driver.wait() == 0
    assert shard_bytes(out) == clean


def test_a_worker_that_is_killed_as_it_starts_is_replaced(lines_file, words_json, out):
    def workers():
        with suppress(psutil.Error):
            return [child for child in driver.children(recursive=True) if child.name() == WORKER_NAME]

    words = command("tokenize", lines_file, "--tokenizer", words_json, "--output", out, "--workers", 1, "--quiet")
    with psutil.Popen(words) as driver:
        wait_for(workers)
        workers()[0].kill()
        assert driver.wait() == 0


def test_a_script_needs_no_main_guard_and_may_have_any_neighbours(tmp_path, words_json, lines_file):
    (tmp_path / "tasks.py").write_text("raise SystemExit('the tasks.py of the user')")
    (tmp_path / "script.py").write_text(
        "import tokenmill\n"
        "print('once')\n"
        f"print(len(tokenmill.tokenize('lines.txt', tokenizer='{words_json.name}', output='out', workers=1)))\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "once\n1000\n"


@pytest.mark.parametrize("workers", [None, 1])
def test_it_works_inside_a_running_event_loop_and_leaves_the_process_as_it_was(out, workers):
    async def cell():
        return tokenmill.tokenize(
            {"text": ["w0 w1"]}, tokenizer=word_tokenizer(), output=out, dashboard="off", workers=workers
        )

    before = set(psutil.Process().children(recursive=True)), dict(os.environ)
    assert read_rows(asyncio.run(cell())) == [{"input_ids": [4, 5]}]
    assert (set(psutil.Process().children(recursive=True)), dict(os.environ)) == before


def test_a_long_record_gets_all_the_memory_or_a_ceiling_that_works(tmp_path, out, capsys):
    path = tmp_path / "in.txt"
    path.write_text("w0\n" * 10 + ("w1" + " " * 998) * 40_000 + "\n" + "w2\n" * 10)
    settings = {"tokenizer": word_tokenizer(), "output": out, "partition_size": 20, "dashboard": "off"}
    with pytest.raises(InputError, match="too small for a record of 40 MB.*Rerun with memory=") as refusal:
        tokenmill.tokenize(path, memory="420MB", **settings)
    figure = re.search(r'memory="(\S+)"', str(refusal.value))[1]
    assert tokenmill.tokenize(path, memory=figure, **settings).summary["partitions_reused"] == 3

    capsys.readouterr()
    data = tokenmill.tokenize(path, memory="650MB", workers=2, overwrite=True, **settings)
    assert re.findall(r"\d workers? of", capsys.readouterr().err) == ["2 workers of", "1 worker of"]
    assert [row["input_ids"] for row in read_rows(data)] == [[4]] * 10 + [[5] * 40_000] + [[6]] * 10


def test_the_ceiling_that_a_refusal_names_also_holds_the_rows_offsets(tmp_path, out):
    (path := tmp_path / "in.txt").write_text("! " * 2_000_000 + "\n")
    settings = {
        "tokenizer": word_tokenizer(),
        "output": out,
        "emit": ["offsets", "word_ids"],
        "workers": 1,
        "quiet": True,
    }
    with pytest.raises(InputError, match="too small for the offsets.*Rerun with memory=") as refusal:
        tokenmill.tokenize(path, memory="460MB", **settings)
    figure = re.search(r'memory="(\S+)"', str(refusal.value))[1]
    assert tokenmill.tokenize(path, memory=figure, **settings).summary["tokens"] == 2_000_000
