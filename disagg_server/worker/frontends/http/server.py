"""Runs a worker's routes on uvicorn."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import uvicorn
from starlette.applications import Starlette

from disagg_server.common.net.listener import BACKLOG

_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 2
_START_POLL_SECONDS = 0.002


async def serve_http(
    app: Starlette,
    sockets: list[socket.socket],
    on_ready: Callable[[], None],
    registered: AbstractAsyncContextManager[None],
) -> None:
    """Serve until SIGINT or SIGTERM. `registered` is left while requests are still taken."""
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        backlog=BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    logging.getLogger("uvicorn.error").addFilter(_is_not_a_cancellation)
    server, stop = uvicorn.Server(config), asyncio.Event()
    _set_on_signals(stop)  # uvicorn restores these handlers when it has stopped
    serving = asyncio.create_task(server.serve(sockets))
    serving.add_done_callback(lambda _: stop.set())
    try:
        while not (server.started or serving.done()):  # noqa: ASYNC110 (uvicorn has no event)
            await asyncio.sleep(_START_POLL_SECONDS)
        if not serving.done():
            # Again, since uvicorn's handlers would close the port before we have deregistered.
            _set_on_signals(stop)
            on_ready()
            async with registered:
                await stop.wait()
    finally:
        server.should_exit = True
        await serving


def _set_on_signals(stop: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()

    def handle(*_: object) -> None:
        if not stop.is_set():  # the loop may be closed by now
            loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)


def _is_not_a_cancellation(record: logging.LogRecord) -> bool:
    """At shutdown uvicorn logs how many requests it cancels, and then a traceback for each."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
