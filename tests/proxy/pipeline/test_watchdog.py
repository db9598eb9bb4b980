"""Deadlines and heartbeats, on a simulated clock."""

import asyncio
from types import SimpleNamespace

import pytest

from disagg_server.common.core.errors import ApiError
from disagg_server.planner.simulator.clock import SimClock
from disagg_server.proxy.pipeline.watchdog import Watchdogs


async def watch(*, stream, outputs=(), paused=False):
    """Returns when the request timed out, its message, and the times of its heartbeats."""
    clock, beats = SimClock(), []
    client = SimpleNamespace(
        active=False, paused=paused, heartbeat=lambda: beats.append(clock.time())
    )
    for when in outputs:
        clock.call_at(when, lambda: setattr(client, "active", True))
    try:
        with Watchdogs(100, 40, clock).watch(client, stream) as watchdog:
            while not watchdog.expired and clock.time() < 1000:
                clock.run(clock.time() + 1)
            await asyncio.sleep(0)  # delivers the cancellation
    except ApiError as error:
        return clock.time(), error.message, beats
    return None, None, beats


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"stream": False}, (100, "No worker answered for 100 s.", [])),
        ({"stream": True}, (100, "No worker answered for 100 s.", [40, 80])),
        ({"stream": True, "outputs": [30]}, (130, "No worker answered for 100 s.", [70, 110])),
        ({"stream": True, "paused": True}, (100, "The client read nothing for 100 s.", [])),
        ({"stream": True, "outputs": range(1, 1000, 30)}, (None, None, [])),
    ],
)
async def test_a_silent_request_times_out_and_a_silent_stream_gets_heartbeats(case, expected):
    assert await watch(**case) == expected
