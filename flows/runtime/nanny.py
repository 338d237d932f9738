"""What the driver runs on a nanny. This imports nothing heavy, since a nanny keeps whatever it loads."""

import os
import signal
from typing import Any


def kill_worker(dask_worker: Any) -> None:
    """Kill a nanny's worker, so that the nanny starts another.

    After Dask's own, gentle restart of a busy worker, the nanny often closes instead.
    """
    os.kill(dask_worker.pid, signal.SIGKILL)
