"""Listening sockets, for the proxy and the worker alike."""

import errno
import os
import socket
import ssl
import sys
from pathlib import Path

from disagg_server.common.core.errors import StartupError

BACKLOG = 4096


def listen(host: str, port: int, *, reuse_port: bool = False) -> list[socket.socket]:
    """Listen on every address of `host`, all on one port. Port 0 picks a free one."""
    sockets: list[socket.socket] = []
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        # IPv4 first, so that it is the address we report.
        for family, *_, address in sorted(set(found)):
            try:
                bound = socket.create_server(
                    (address[0], port, *address[2:]),
                    family=family,
                    backlog=BACKLOG,
                    reuse_port=reuse_port,
                )
            except OSError as error:
                # `localhost` names ::1 even where IPv6 is switched off.
                if sockets and error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    continue
                raise
            sockets.append(bound)
            port = bound.getsockname()[1]
    except OSError as error:
        for bound in sockets:
            bound.close()
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise StartupError(
            f"cannot listen on {host}:{port}: {cause}. Choose another host or port."
        ) from error
    return sockets


def listen_shared(host: str, port: int, count: int) -> list[list[socket.socket]]:
    """Sockets for each of `count` processes, all on one port."""
    sockets = listen(host, port)  # without SO_REUSEPORT first, to fail if the port is in use
    if sys.platform != "linux":
        return [sockets] * count
    # With one shared socket, the process that wakes first takes most connections. With
    # SO_REUSEPORT, Linux spreads them evenly.
    port = sockets[0].getsockname()[1]
    for sock in sockets:
        sock.close()
    return [listen(host, port, reuse_port=True) for _ in range(count)]


def server_tls(cert_file: Path, key_file: Path | None) -> ssl.SSLContext:
    """Without `key_file`, the key is in `cert_file`."""

    def no_password() -> str:  # or OpenSSL would ask on the terminal
        raise StartupError(
            f"the TLS key in {key_file or cert_file} is encrypted. "
            "Decrypt it with `openssl pkey -in FILE`."
        )

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(cert_file, key_file, no_password)
    except OSError as error:
        if not isinstance(error, ssl.SSLError):
            cause = error.strerror
        elif error.reason == "KEY_VALUES_MISMATCH":
            cause = "the key is not that certificate's"
        elif error.reason in (None, "PEM_LIB"):
            cause = "it needs a certificate and its private key, both as PEM"
        else:
            cause = error.reason.lower().replace("_", " ")
        raise StartupError(
            f"cannot serve TLS with {cert_file} and {key_file or 'no key file'}: {cause}. "
            "Check proxy.tls_cert_file and proxy.tls_key_file."
        ) from error
    return context


def host_port(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def report_address(path: Path, address: str) -> None:
    """Write `host:port` to `path` in one step, so that a reader never sees half of it."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        partial.write_text(f"{address}\n")
        partial.replace(path)
    except OSError as error:
        raise StartupError(f"cannot write the address to {path}: {error.strerror}") from error
