"""Listening sockets, for the proxy and the worker alike."""

import errno
import os
import socket
from pathlib import Path

from disagg_server.core.errors import StartupError

BACKLOG = 4096


def listen(host: str, port: int) -> list[socket.socket]:
    """Listen on every address of `host`, all on one port. Port 0 picks a free one."""
    sockets: list[socket.socket] = []
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        # IPv4 first, so that it is the address we report.
        for family, *_, address in sorted(set(found)):
            try:
                bound = socket.create_server(
                    (address[0], port, *address[2:]), family=family, backlog=BACKLOG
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


def host_port(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def report_address(path: Path, sock: socket.socket) -> None:
    """Write `host:port` to `path` in one step, so that a reader never sees half of it."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        partial.write_text(host_port(sock) + "\n")
        partial.replace(path)
    except OSError as error:
        raise StartupError(f"cannot write the address to {path}: {error.strerror}") from error
