"""Watch a running command from outside."""

import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from support import command


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def held_by(processes):
    """The memory that the ceiling counts."""
    total = 0
    for process in processes:
        with suppress(OSError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            total += sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total


@contextmanager
def midway(words, out):
    """The running command, once it has finished a partition, and the processes that it has started."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(*words, "--output", out), start_new_session=True, **pipes) as driver:
        try:
            wait_for(lambda: any(out.glob(".tokenmill/receipts/*")))
            yield driver, psutil.Process(driver.pid).children(recursive=True)
        finally:
            driver.kill()
