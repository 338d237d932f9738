"""Certificates for a Dask cluster that requires TLS."""

from distributed import Security


def write_certificates(folder):
    """A new self-signed certificate, under the names that a Secret of cert-manager has."""
    made = Security.temporary()
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in (
        ("ca.crt", made.tls_ca_file),
        ("tls.crt", made.tls_client_cert),
        ("tls.key", made.tls_client_key),
    ):
        (folder / name).write_text(text)
    return folder


def tls_variables(folder):
    """Dask's configuration for all roles, as the environment gives it."""
    values = {"REQUIRE_ENCRYPTION": "True", "TLS__CA_FILE": folder / "ca.crt"}
    for role in ("CLIENT", "SCHEDULER", "WORKER"):
        values |= {f"TLS__{role}__CERT": folder / "tls.crt", f"TLS__{role}__KEY": folder / "tls.key"}
    return {f"DASK_DISTRIBUTED__COMM__{name}": str(value) for name, value in values.items()}
