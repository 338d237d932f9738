"""Ctrl-C and SIGTERM for the command: both stop it once, quietly, wherever they land."""

import _thread
import logging
import signal
import sys
import threading
import warnings
from typing import Any, NoReturn

RETRY_SECONDS = 0.05


def stop_quietly_on_signals() -> None:
    """Make SIGINT and SIGTERM silence the logs and raise KeyboardInterrupt. A signal that is ignored stays so."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    sys.unraisablehook = _retry_lost_interrupt


def _stop(*_: object) -> NoReturn:
    # Dask's calls are not safe to interrupt at every line, and its threads log a traceback for what is left half done.
    logging.disable()
    warnings.simplefilter("ignore")
    raise KeyboardInterrupt


def _retry_lost_interrupt(lost: Any) -> None:
    """Python prints and drops an exception that is raised inside a finalizer, such as that of a Dask future."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(RETRY_SECONDS, _thread.interrupt_main, [signal.SIGTERM]).start()
    else:
        sys.__unraisablehook__(lost)
