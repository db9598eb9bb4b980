"""Passes on the event stream with which a worker answers a relayed route."""

import asyncio
from contextlib import suppress

import httpx

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core import sse
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import BAD_JSON, is_set, split_object
from disagg_server.proxy.http.client import Client
from disagg_server.proxy.telemetry.record import RequestRecord


class _Valve(asyncio.Event):
    """Set while the client keeps up."""

    def pause(self) -> None:
        self.clear()

    def resume(self) -> None:
        self.set()


def note_usage(record: RequestRecord, reply: bytes) -> None:
    """A tenant's relayed request counts for the tokens in its reply's `usage`, if it has one."""
    if record.answers is not None and b'"usage"' in reply:
        with suppress(*BAD_JSON):
            if is_set(fields := split_object(reply), "usage"):
                record.usage = fields["usage"]


async def relay_stream(
    reply: httpx.Response, client: Client, settings: ProxySettings, deadline: asyncio.Timeout
) -> None:
    """Send each event as it completes. Only a whole event moves the `deadline` on."""
    loop, framer, valve = asyncio.get_running_loop(), sse.Framer(settings.max_event_bytes), _Valve()
    valve.set()
    client.follow(valve)
    try:
        async for piece in reply.aiter_raw():
            if events := framer.feed(piece):
                deadline.reschedule(loop.time() + settings.request_timeout)
                client.write(events)
                if b'"usage"' in events:
                    for _, data in sse.event_data(events):
                        note_usage(client.record, data or b"")
            await valve.wait()
    except httpx.HTTPError:
        if not client.streaming:
            raise  # another worker can still answer
        raise ApiError(502, "The connection to the worker broke.", code="worker_lost") from None
    finally:
        client.unfollow(valve)
    client.finish(framer.rest())
