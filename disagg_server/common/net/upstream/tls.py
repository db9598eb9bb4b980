"""How workers' certificates are checked."""

import ssl
from pathlib import Path

from disagg_server.common.core.errors import StartupError


def worker_tls(ca_file: Path | None) -> ssl.SSLContext:
    """Trusts `ca_file` if there is one, and otherwise what the system trusts."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_file is not None:
        try:
            context.load_verify_locations(ca_file)
        except OSError as error:
            raise StartupError(
                f"proxy.worker_ca_file: {ca_file} holds no certificate in PEM form ({error})"
            ) from error
    else:
        context.load_default_certs()
    return context
