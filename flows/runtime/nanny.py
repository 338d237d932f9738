"""What the driver runs on a nanny. This imports nothing heavy, since a nanny keeps whatever it loads."""

import os
import signal
from typing import Any


def kill_worker(dask_worker: Any) -> None:
    """The nanny then starts another. After Dask's own, gentle restart of a busy worker, it often closes instead."""
    os.kill(dask_worker.pid, signal.SIGKILL)
