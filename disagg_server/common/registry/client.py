"""What the clients of etcd and of the built-in store share: TLS, errors, and their logging."""

import logging
import ssl

import httpx

from disagg_server.common.config.registries import EtcdAccess
from disagg_server.common.core.errors import StartupError

log = logging.getLogger(__name__)

# A key expires 5 s after a missed heartbeat by default, so a call must fail soon enough to try
# another etcd member.
TIMEOUT_SECONDS = 3.0


class RegistryError(Exception):
    """A call failed. The message says where and why."""


class Outage:
    """The log of a registry outage: each distinct cause once, and then the recovery."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._causes: set[str] = set()

    def note(self, error: Exception) -> None:
        if str(error) not in self._causes:
            self._causes.add(str(error))
            log.warning("%s: %s", self._consequence, error)

    def end(self) -> bool:
        """Note that the registry answers, and return whether that ends an outage."""
        if not self._causes:
            return False
        self._causes.clear()
        log.info("The registry answers again")
        return True


def cause_of(error: Exception) -> str:
    return str(error) or type(error).__name__


def registry_client(tls: ssl.SSLContext) -> httpx.AsyncClient:
    """A client separate from the workers' one, so that a registry never sees their API key."""
    # No keep-alive: an idle connection can die unnoticed, and calls are seconds apart anyway.
    limits = httpx.Limits(max_keepalive_connections=0)
    return httpx.AsyncClient(verify=tls, trust_env=False, timeout=TIMEOUT_SECONDS, limits=limits)


def registry_tls(access: EtcdAccess) -> ssl.SSLContext:
    def no_password() -> str:  # or OpenSSL would ask on the terminal
        raise StartupError(
            f"cert_key: {access.cert_key} is encrypted. Decrypt it with `openssl pkey -in FILE`."
        )

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if access.ca_cert:
            context.load_verify_locations(access.ca_cert)
        else:
            context.load_default_certs()
    except OSError as error:
        raise StartupError(
            f"ca_cert: {access.ca_cert} holds no certificate in PEM form ({error})"
        ) from error
    try:
        if access.cert_cert:
            context.load_cert_chain(access.cert_cert, access.cert_key, no_password)
    except OSError as error:
        raise StartupError(
            f"cert_cert and cert_key: {access.cert_cert} and {access.cert_key} are not a "
            f"certificate and its key in PEM form ({error})"
        ) from error
    return context
