"""Turns the ZMQ endpoints that a worker advertises into addresses that the proxy can use."""

import asyncio
import ipaddress
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

WILDCARDS = ("*", "0.0.0.0", "::")


class UnusableEndpoint(Exception):
    """A worker's events cannot be read from an endpoint. The message says why."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A ZMQ address whose host name, if any, has been resolved."""

    address: str
    may_bind: bool = False  # the address is local, and the publisher may expect us to bind it


async def locate(endpoint: str, worker_url: str) -> Endpoint:
    worker = urlsplit(worker_url).hostname or ""
    scheme, _, rest = endpoint.partition("://")
    if scheme == "ipc":
        await _require_local(worker, endpoint)
        return Endpoint(endpoint)
    host, _, port = rest.rpartition(":")
    host = host.strip("[]")
    if scheme != "tcp" or not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise UnusableEndpoint(f"{endpoint} is neither tcp://HOST:PORT nor ipc://PATH")
    if host in WILDCARDS:
        return Endpoint(_tcp(await _resolve(worker, ipv6=host == "::"), port))
    ip = await _resolve(host)
    if ipaddress.ip_address(ip).is_unspecified:
        raise UnusableEndpoint(f"{endpoint} names no host")
    if ipaddress.ip_address(ip).is_loopback:
        await _require_local(worker, endpoint)
    # vLLM itself binds any endpoint that contains "::".
    return Endpoint(_tcp(ip, port), may_bind="::" not in host and _is_ours(ip))


async def _require_local(worker: str, endpoint: str) -> None:
    # If the worker is remote, the same local address could belong to another worker.
    if not _is_ours(await _resolve(worker)):
        raise UnusableEndpoint(f"{endpoint} can be reached only from the worker's machine")


async def _resolve(host: str, *, ipv6: bool = False) -> str:
    # ZMQ would resolve a name in the one thread that carries every worker's events.
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        raise UnusableEndpoint(f"cannot resolve {host}") from error
    return min((str(entry[4][0]) for entry in found), key=lambda ip: (":" in ip) != ipv6)


def _is_ours(ip: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
            probe.bind((ip, 0))
    except OSError:
        return False
    return True


def _tcp(ip: str, port: str) -> str:
    return f"tcp://[{ip}]:{port}" if ":" in ip else f"tcp://{ip}:{port}"
