"""Run a function in a process of its own, which never outlives this one.

It is a plain subprocess, where multiprocessing would run the caller's unguarded script again. It has its own
session, so Ctrl-C reaches the driver alone. It ends, with all that it started, when its standard input
closes, and the system closes that even after `kill -9`.
"""

import gc
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import IO, Any, Self, TypeVar, cast

import cloudpickle
import psutil

from tokenmill.tasks.common.errors import TokenmillError
from tokenmill.tasks.common.memory import COLLECTION_THRESHOLD
from tokenmill.tasks.common.system import group_processes, kill_all
from tokenmill.tasks.common.units import MiB
from tokenmill.tasks.io.files import full_disk_errors

T = TypeVar("T")

LOG_TAIL_BYTES = 1500
EXIT_SECONDS = 5
REAPER = "import contextlib, os\nwith contextlib.suppress(ChildProcessError):\n    while True: os.wait()"
CHILD_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONHASHSEED": "6640",  # as Dask sets for a worker that it spawns, so that a user's sets keep their order
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # Arrow's own allocator keeps what it has freed
    # The buffers of an ordinary batch are reused. Those of a long record go straight back to the system.
    "MALLOC_TRIM_THRESHOLD_": str(16 * MiB),
    "MALLOC_MMAP_THRESHOLD_": str(8 * MiB),
}

# In the child: what to do before its own children are killed.
exit_callbacks = ExitStack()


class ChildProcess:
    """A subprocess that runs one function. `purpose` completes "The process that ..." in error messages."""

    def __init__(
        self, purpose: str, scratch: Path, setup: Callable[[], None] | None = None, imports: Sequence[str] = ()
    ) -> None:
        """Start the child, which calls `setup` and loads `imports` while it waits for its function.

        If the driver dies, the child also removes `scratch`.
        """
        self._purpose, self._log = purpose, scratch / f"{os.urandom(4).hex()}.log"
        self._is_called = False
        arguments = [str(scratch), os.path.abspath(sys.path[0]), *imports]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import run_child; run_child()", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **CHILD_ENVIRONMENT, "PYTHONPATH": _import_path()},
                start_new_session=True,
            )
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._send(setup)

    @property
    def pid(self) -> int:
        """The id of the process, which is also that of its session."""
        return self._process.pid

    def _send(self, function: Callable[[], Any] | None) -> None:
        with suppress(BrokenPipeError):  # the missing reply will say why
            cloudpickle.dump(function, self._requests)
            self._requests.flush()

    def call(self, function: Callable[[], T], on_message: Callable[[Any], None] | None = None) -> T:
        """Run a function in the child, and return its result.

        Call it only once. Whatever the function has started keeps running until `close`.
        """
        self._send(function)
        self._is_called = True
        while True:
            try:
                kind, value = pickle.load(self._replies)
            except (EOFError, pickle.UnpicklingError):
                raise self._failure() from None
            if kind == "error":
                raise value
            if kind == "result":
                return cast(T, value)
            if on_message:
                on_message(value)

    def check(self) -> None:
        """Raise TokenmillError if the child has ended."""
        if self._process.poll() is not None:
            raise self._failure()

    def _failure(self) -> TokenmillError:
        code, tail = self._process.wait(), self._log.read_bytes()[-LOG_TAIL_BYTES:].decode(errors="replace").strip()
        cause = "was killed, perhaps for lack of memory" if code == -signal.SIGKILL else f"ended with code {code}"
        last_words = f"\nIts log ends:\n{tail}" if tail and code > 0 else ""
        return TokenmillError(f"The process that {self._purpose} {cause}.", f"Rerun the command to resume.{last_words}")

    def close(self) -> None:
        """Ask the child to exit, and then kill whatever is left of its session. A second call does nothing."""
        if self._requests.closed:
            return
        try:
            with suppress(BrokenPipeError), self._requests:
                if not self._is_called:
                    self._process.terminate()  # it may be in the midst of its imports
                self._requests.write(b"bye")
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS)
        finally:
            for pid in group_processes(os.getsid).get(self._process.pid, ()):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            self._process.wait()
            self._replies.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _import_path() -> str:
    """The caller's import path, less its script's folder, where a tokenize.py would hide the standard module."""
    here = os.path.dirname(sys.modules["tokenmill"].__path__[0])
    return os.pathsep.join(path for number, path in enumerate(sys.path) if number or os.path.abspath(path) == here)


def run_in_child(
    purpose: str, scratch: Path, function: Callable[[], T], on_message: Callable[[Any], None] | None = None
) -> T:
    """Run a function in a new child process, and return its result.

    Use it for work that would never give its memory back to this process.
    """
    with ChildProcess(purpose, scratch) as child:
        return child.call(function, on_message)


def without_torch(function: Callable[[], T]) -> T:
    """In the child: call a function with the import of PyTorch blocked.

    Otherwise transformers loads PyTorch wherever it finds it, which takes 1.5 s and 200 MB for nothing.
    """
    sys.modules["torch"] = None  # type: ignore[assignment]
    return function()


def send_to_parent(message: object, kind: str = "message") -> None:
    """In the child: send a message, such as its progress, to the parent's `on_message`."""
    _to_parent().write(pickle.dumps((kind, message)))
    _to_parent().flush()


@cache
def _to_parent() -> IO[bytes]:
    return os.fdopen(os.dup(1), "wb")


def run_child() -> None:
    """The child's entry point: read a function from standard input, run it, and send back the result."""
    gc.set_threshold(COLLECTION_THRESHOLD)
    _to_parent()
    os.dup2(2, 1)  # whatever a library prints goes to the log
    scratch = Path(sys.argv[1])
    # The user's functions may need the modules beside their script. Coming last, those can hide no other.
    sys.path.append(sys.argv[2])
    requests = os.fdopen(os.dup(0), "rb")
    signal.signal(signal.SIGTERM, lambda *_: _exit_with_children())
    if requests.peek(1) and (setup := pickle.load(requests)):
        setup()
    for module in sys.argv[3:]:
        import_module(module)
    if not requests.peek(1):
        _exit_when_input_closes(requests, scratch)
    function = pickle.load(requests)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_when_input_closes, args=(requests, scratch)).start()
    try:
        try:
            with full_disk_errors(scratch):
                result = function()
            send_to_parent(result, "result")
        except TokenmillError as error:
            send_to_parent(error, "error")
    except BaseException:  # a panic in Rust is no Exception
        traceback.print_exc()
        os._exit(1)
    threading.Event().wait()


def _exit_when_input_closes(requests: IO[bytes], scratch: Path) -> None:
    """In the child: wait for the parent to close the pipe or to die, and then end with all that was started."""
    _exit_with_children(None if requests.read(1) else scratch)


def _exit_with_children(orphaned_scratch: Path | None = None) -> None:
    signal.alarm(EXIT_SECONDS)
    exit_callbacks.close()
    children = psutil.Process().children()
    for child in children:
        with suppress(psutil.Error):
            workers = child.children()
            kill_all(child.children(recursive=True))
            for worker in workers:
                with suppress(OSError):  # its group also has the subprocesses that have lost their parent
                    os.killpg(worker.pid, signal.SIGKILL)
            psutil.wait_procs(workers)  # while their parent is there to reap them
            child.terminate()  # which multiprocessing's tracker ignores
    if orphaned_scratch:
        shutil.rmtree(orphaned_scratch, ignore_errors=True)
    if children:
        # The tracker frees the semaphores of the others, and ends, once our pipe to it is closed. `exec` closes that,
        # and leaves a parent to reap it: a container may have no init that would.
        os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", REAPER])
    os._exit(0)
