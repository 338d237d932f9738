"""Connect to a scheduler. The certificates for TLS come from Dask's own configuration."""

import ssl

from distributed import Client, Security
from distributed.comm.core import FatalCommClosedError

from tokenmill.tasks.errors import InputError, TokenmillError
from tokenmill.tasks.io.files import redacted
from tokenmill.tasks.units import format_seconds

CERTIFICATES = "distributed.comm.tls.ca-file, and client.cert and client.key beside it, in Dask's configuration"


def connect(address: str, seconds: float) -> Client:
    """A client of the scheduler, which has this long to answer."""
    place, is_tls = redacted(address), address.startswith("tls://")
    security = _security_for(place, is_tls=is_tls)
    try:
        client: Client = Client(address, timeout=seconds, security=security, set_as_default=False)
    except FatalCommClosedError as error:
        cause = getattr(error.__cause__, "reason", None) or str(error).rstrip(". ")
        raise InputError(f"The TLS handshake with {place} failed: {cause}. Check {CERTIFICATES}.") from None
    except OSError:
        hint = "One that does not trust the client's certificate" if is_tls else "One that requires tls://"
        raise TokenmillError(
            f"No Dask scheduler has answered at {place} in {format_seconds(seconds)}. "
            f"Check --scheduler, or raise --cluster-timeout. {hint} does not answer either."
        ) from None
    return client


def _security_for(place: str, *, is_tls: bool) -> Security:
    security = Security()
    if security.require_encryption and not is_tls:
        raise InputError(f"Dask's configuration requires encryption, and {place} has none. Give a tls:// address.")
    try:
        context = security.get_connection_args("client")["ssl_context"]
    except (ssl.SSLError, OSError) as error:
        raise InputError(f"The certificates cannot be loaded: {error.strerror}. Check {CERTIFICATES}.") from None
    if is_tls and context is None:
        raise InputError(f"{place} needs a client certificate, and none is set. Set {CERTIFICATES}.")
    return security
