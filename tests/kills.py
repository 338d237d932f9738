"""Kill the driver at a chosen write. Nothing that it writes afterwards lands, as after `kill -9`."""

import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

from processes import wait_for

from tokenmill.tasks.io.folder import Folder


class Killed(BaseException):
    pass


@contextmanager
def killed_at(client, is_fatal):
    """`is_fatal(method, url)` is asked before each rename and each removal of a file that is there."""
    is_dead = False

    def mortal(method):
        real = getattr(Folder, method)

        def call(folder, *names):
            nonlocal is_dead
            # The claim's thread lives on, since the claim of a process that is gone has no force either.
            if threading.current_thread() is threading.main_thread() and folder.has(names[0]):
                is_dead = is_dead or is_fatal(method, folder.url_of(names[-1]))
                if is_dead:
                    raise Killed
            return real(folder, *names)

        return mock.patch.object(Folder, method, call)

    try:
        with ExitStack() as stack:
            for method in ("move", "remove"):
                stack.enter_context(mortal(method))
            yield
    finally:
        wait_for(lambda: not any(client.run(_is_busy).values()))


def _is_busy(dask_worker):
    return bool(dask_worker.active_threads)
