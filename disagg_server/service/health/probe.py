"""Asking a worker how it is. No client has a say in what is asked."""

import asyncio
import errno
from enum import Enum, auto
from typing import NamedTuple

from disagg_server.core.address import Address
from disagg_server.dialects.base import Leg
from disagg_server.service.failure import LOCAL_ERRORS
from disagg_server.upstream.exchange import Transport, TransportError


class State(Enum):
    WELL = auto()
    UNKNOWN = auto()  # busy, or we could not ask
    REFUSING = auto()  # a 4xx to a canary, which may be the fault of the canary
    UNWELL = auto()  # by its own account
    SILENT = auto()  # frozen, or cut off
    GONE = auto()  # nothing listens


class Finding(NamedTuple):
    state: State
    why: str = ""


async def probe(transport: Transport, address: Address, limit: float) -> Finding:
    """A long prefill can hold up /health. A route that needs no engine tells busy from dead."""
    health = asyncio.ensure_future(_ask(transport, address, "/health", None, limit))
    try:
        done, _ = await asyncio.wait([health], timeout=limit / 2)
        front = None if done else await _ask(transport, address, "/v1/models", None, limit / 2)
        answer = await health
    finally:
        health.cancel()
    if isinstance(answer, Finding):
        return Finding(State.UNKNOWN) if isinstance(front, int) else answer
    if answer == 200:
        return Finding(State.WELL)
    return Finding(State.UNWELL, f"/health answered {answer}")


async def canary(transport: Transport, address: Address, leg: Leg, limit: float) -> Finding:
    """A request of our own, for a worker whose /health says nothing of its engine."""
    answer = await _ask(transport, address, leg.path, leg.body(), limit)
    if isinstance(answer, Finding):
        return answer
    if answer == 200:
        return Finding(State.WELL)
    state = State.REFUSING if answer < 500 else State.UNWELL
    return Finding(state, f"it answered {answer} to a test request")


async def _ask(
    transport: Transport, address: Address, path: str, body: bytes | None, limit: float
) -> int | Finding:
    """The status, or why there is none."""
    try:
        async with asyncio.timeout(limit):
            while True:
                exchange = transport.send(address, path, (), body, connect_timeout=limit)
                try:
                    await exchange.result()
                    return exchange.status
                except TransportError:
                    if not exchange.stale:
                        raise
                finally:
                    exchange.close()
    except TimeoutError:
        return Finding(State.SILENT, f"{path} did not answer in {limit:g} s")
    except TransportError as error:
        if error.errno in LOCAL_ERRORS:
            return Finding(State.UNKNOWN)
        if error.errno == errno.ECONNREFUSED:
            return Finding(State.GONE, "it refuses connections")
        return Finding(State.UNWELL if exchange.sent else State.SILENT, str(error))
