"""One run at a time in a folder."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import files_under

from tokenmill import InputError, TokenmillError
from tokenmill.flows.output import lease
from tokenmill.flows.output.lease import Lease
from tokenmill.tasks.io.folder import Folder

HOLD = """
import sys
from tokenmill.flows.output import lease
from tokenmill.tasks.io import folder
lease.BEAT_SECONDS = 0.1
if sys.argv[2] == "elsewhere":
    lease._machine_id = lambda: "other"
with lease.Lease(folder.Folder(sys.argv[1]), print):
    print("held", flush=True)
    sys.stdin.read()
"""


@contextmanager
def holder(out, where="here"):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, out, where], **pipes) as process:
        try:
            assert process.stdout.readline() == b"held\n"
            yield process
        finally:
            process.kill()


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 2)


def test_a_second_run_is_refused_while_the_first_lives_and_not_once_it_is_killed(run, lines_file, out):
    run(lines_file)
    before = files_under(out)
    with holder(out) as first:
        with pytest.raises(InputError, match=f"being written by another run: process {first.pid}"):
            run(lines_file, overwrite=True)
        first.kill()
        first.wait()
        assert run(lines_file).summary["partitions_reused"] == 1
    assert files_under(out) == before


def test_a_scheduled_run_waits_for_the_holder_to_end(run, lines_file, out, quick, monkeypatch):
    run(lines_file)
    with holder(out, "elsewhere") as first:
        monkeypatch.setenv("TOKENMILL_CLAIM_WAIT_SECONDS", "1")
        with pytest.raises(TokenmillError, match="has not ended in 1 s") as failure:
            run(lines_file)
        assert not isinstance(failure.value, InputError)  # exit code 1, which a schedule retries
        monkeypatch.setenv("TOKENMILL_CLAIM_WAIT_SECONDS", "60")
        threading.Timer(1.5, first.kill).start()
        assert run(lines_file).summary["partitions_reused"] == 1


def test_a_run_that_is_suspended_still_lives(out, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0)
    with holder(out) as first:
        os.kill(first.pid, signal.SIGSTOP)
        os.waitpid(first.pid, os.WUNTRACED)
        with pytest.raises(InputError, match="another run"), Lease(Folder(str(out)), print):
            pass


def test_a_claim_from_another_machine_lasts_while_it_is_renewed(out, quick):
    with holder(out, "elsewhere") as first:
        with pytest.raises(InputError, match="another run"), Lease(Folder(str(out)), print):
            pass
        first.kill()
        with Lease(Folder(str(out)), print) as second:
            assert os.listdir(out / ".tokenmill") == [os.path.basename(second.path)]


def test_an_old_claim_from_another_machine_costs_no_wait(out):
    (out / ".tokenmill").mkdir(parents=True)
    (old := out / ".tokenmill/claim-pod-other-1-1-ab").touch()
    os.utime(old, (time.time() - 3600,) * 2)
    with Lease(Folder(str(out)), pytest.fail):
        assert not old.exists()


def test_of_runs_that_start_together_no_two_hold_the_folder(out):
    start, end = threading.Barrier(6), threading.Barrier(6)

    def contend(_):
        start.wait()
        try:
            with Lease(Folder(str(out)), print):
                end.wait()
                return True
        except InputError:
            end.wait()
            return False

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(contend, range(6))) <= 1


def test_a_run_that_has_lost_its_claim_writes_no_manifest(run, out):
    def texts():
        yield from ["w1"] * 40_000
        next(out.glob(".tokenmill/claim-*")).unlink()

    with pytest.raises(TokenmillError, match="lost its claim|cannot reach the output"):
        run(texts(), partition_size=1)
    assert not (out / ".tokenmill/manifest.json").exists()


def test_a_disk_that_a_dead_run_has_filled_is_cleared(out):
    (out / ".tokenmill/tmp").mkdir(parents=True)
    (left := out / ".tokenmill/tmp/half").write_text("of a shard")
    code = """
import pathlib, sys, faults
from tokenmill.tasks.io import folder
from tokenmill.flows import transaction
from tokenmill.flows.output import ledger, resume
from tokenmill.tasks.io import disk_index
with disk_index.DiskIndex(pathlib.Path(sys.argv[1]).parent) as held:
    account = ledger.Ledger(resume.find_earlier_runs(folder.Folder(sys.argv[1]), held, overwrite=False))
    faults.limit_files(0)
    with transaction._holding_lease(account, print):
        pass
"""
    subprocess.run([sys.executable, "-c", code, out], cwd=Path(__file__).parents[2], capture_output=True, check=True)
    assert not left.exists()
