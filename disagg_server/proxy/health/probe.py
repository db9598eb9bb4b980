"""Health probes and canary requests. Neither carries any input from a client."""

import asyncio
import errno
from enum import Enum, auto
from time import monotonic
from typing import NamedTuple

from disagg_server.common.core.address import Address
from disagg_server.common.core.reply import read_refusal
from disagg_server.common.net.upstream.exchange import Transport, TransportError, round_trip
from disagg_server.proxy.dialects.base import Dialect, Leg
from disagg_server.proxy.health.failure import LOCAL_ERRORS


class State(Enum):
    """What one probe or canary showed of a worker."""

    WELL = auto()
    UNKNOWN = auto()  # busy, or we could not ask
    REFUSING = auto()  # a 4xx to a canary, which may be the fault of the canary
    UNWELL = auto()  # by its own account
    SILENT = auto()  # frozen, or cut off
    GONE = auto()  # nothing listens


class ProbeResult(NamedTuple):
    """A worker's state, and the reason to log if it is ejected for that."""

    state: State
    why: str = ""


async def probe(
    transport: Transport, dialect: Dialect, address: Address, limit: float
) -> ProbeResult:
    """A long prefill can hold up /health. A route that needs no engine tells busy from dead."""
    least, asked_at = dialect.health_seconds, monotonic()
    limit = max(limit, 2 * least)
    front_path = dialect.ready_path or "/v1/models"
    health = asyncio.ensure_future(_get(transport, address, "/health", limit))
    try:
        done, _ = await asyncio.wait([health], timeout=limit / 2)
        front = None if done else await _get(transport, address, front_path, limit / 2)
        answer = await health
    finally:
        health.cancel()
    if answer == 200:
        return ProbeResult(State.WELL)
    # A hung engine is SILENT, not UNWELL: it has not crashed, and its requests will never end.
    if isinstance(answer, int):
        if answer == 503 and 0 < least <= monotonic() - asked_at:
            return ProbeResult(State.SILENT, "its engine has hung: /health waited for it in vain")
        return ProbeResult(State.UNWELL, f"/health answered {answer}")
    if front == 503 and dialect.ready_path and answer.state is State.SILENT:
        return ProbeResult(State.SILENT, f"its engine has hung: {front_path} answered 503")
    return ProbeResult(State.UNKNOWN) if isinstance(front, int) else answer


async def canary(
    transport: Transport, dialect: Dialect, address: Address, leg: Leg, limit: float
) -> ProbeResult:
    """A request of our own, for a worker whose /health says nothing of its engine."""
    answer = await _exchange(transport, address, leg.path, leg.body(), limit)
    if isinstance(answer, ProbeResult):
        return answer
    status, body = answer
    if status == 200:
        return ProbeResult(State.WELL)
    broken = status >= 500 or dialect.own_fault(read_refusal(status, body), body) is not None
    state = State.UNWELL if broken else State.REFUSING
    return ProbeResult(state, f"it answered {status} to a test request")


async def fetch(transport: Transport, address: Address, path: str, limit: float) -> bytes | None:
    """The body of a GET, or None unless it is a 200."""
    answer = await _exchange(transport, address, path, None, limit)
    return None if isinstance(answer, ProbeResult) or answer[0] != 200 else answer[1]


async def _get(
    transport: Transport, address: Address, path: str, limit: float
) -> int | ProbeResult:
    """The status, or why there is none."""
    answer = await _exchange(transport, address, path, None, limit)
    return answer if isinstance(answer, ProbeResult) else answer[0]


async def _exchange(
    transport: Transport, address: Address, path: str, body: bytes | None, limit: float
) -> tuple[int, bytes] | ProbeResult:
    try:
        async with asyncio.timeout(limit):
            return await round_trip(transport, address, path, body, connect_timeout=limit)
    except TimeoutError:
        return ProbeResult(State.SILENT, f"{path} did not answer in {limit:g} s")
    except TransportError as error:
        if error.errno in LOCAL_ERRORS:
            return ProbeResult(State.UNKNOWN)
        if error.errno == errno.ECONNREFUSED:
            return ProbeResult(State.GONE, "it refuses connections")
        return ProbeResult(State.UNWELL if error.sent else State.SILENT, str(error))
