"""TLS for the local cluster. Without it, any user of the machine could run code there."""

import os
import ssl
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed.security import Security


def make_security(folder: Path) -> Security:
    """Make a certificate that all of the cluster shares, in a file that only this user can read."""
    made = Security.temporary()
    descriptor, path = tempfile.mkstemp(".pem", dir=folder)
    with os.fdopen(descriptor, "w") as file:
        file.write(made.tls_client_cert + made.tls_client_key)
    files = {f"tls_{role}_{part}": path for role in ("client", "scheduler", "worker") for part in ("cert", "key")}
    return _Security(require_encryption=True, tls_ca_file=path, **files)  # type: ignore[no-untyped-call]


class _Security(Security):
    def get_connection_args(self, role: str) -> dict[str, Any]:
        return _with_own_sockets(super().get_connection_args(role))  # type: ignore[no-untyped-call]

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return _with_own_sockets(super().get_listen_args(role))  # type: ignore[no-untyped-call]


def _with_own_sockets(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments["ssl_context"].sslsocket_class = _Socket
    return arguments


def _clearing_errors(operation: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return operation(*arguments, **keywords)
        except ssl.SSLError:
            raise
        except OSError:
            with suppress(ssl.SSLError):  # Python has no call that only clears the queue, and this failure does
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none")
            raise

    return call


class _Socket(ssl.SSLSocket):
    """A socket whose failure does not spread.

    With OpenSSL 3.4 or later, Python leaves a broken pipe in the thread's queue of errors, and raises it again on the
    next read of any other socket (CPython's issue 148594). One closed connection would cost the scheduler its workers.
    """

    do_handshake = _clearing_errors(ssl.SSLSocket.do_handshake)
    read = _clearing_errors(ssl.SSLSocket.read)
    send = _clearing_errors(ssl.SSLSocket.send)
