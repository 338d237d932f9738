"""A signal can land on any line. These put it on the worst ones."""

import subprocess
import sys
import textwrap

import pytest

IN_A_FINALIZER = """
class Dying:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)
Dying()
for _ in range(3000):
    time.sleep(0.01)
"""
BEFORE_DASK_HAS_BEGUN_A_CALL = """
from distributed.utils import LoopRunner, sync
runner, busy = LoopRunner(), threading.Event()
runner.start()
runner.loop.add_callback(busy.wait)
threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGTERM]).start()
try:
    sync(runner.loop, asyncio.sleep, 0)
finally:
    busy.set()
    sync(runner.loop, asyncio.sleep, 0.1)
"""


@pytest.mark.parametrize("body", [IN_A_FINALIZER, BEFORE_DASK_HAS_BEGUN_A_CALL], ids=["finalizer", "dask"])
def test_a_signal_stops_the_command_with_one_line(body):
    script = (
        "import asyncio, signal, threading, time\nfrom tokenmill import cli\n"
        f"def command(**_):{textwrap.indent(body, '    ')}\ncli.cli = command\ncli.main()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "Stopped. Rerun the command to resume.\n")
