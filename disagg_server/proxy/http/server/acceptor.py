"""Accepts clients' connections, and leaves them in the listen backlog while files are short.

The event loop's own server cannot pause. When uvloop's runs out of files, it resets every client
that is waiting.
"""

import asyncio
import logging
import socket
import sys
from collections.abc import Awaitable, Callable, Sized
from contextlib import suppress

from disagg_server.common.core.open_files import OUT_OF_FILES, ShortageLog

log = logging.getLogger(__name__)

_BATCH = 32  # connections in one turn of the event loop
_RETRY_SECONDS = 0.01


class Acceptor:
    """Gives each new socket to `connect`, while `connections` has fewer than `max_connections`."""

    def __init__(self, connections: Sized) -> None:
        self.max_connections = sys.maxsize
        # The listening sockets that have to wait for a file, and when each will try again.
        self.paused: dict[socket.socket, asyncio.TimerHandle] = {}
        self.listeners: list[socket.socket] = []
        self._connections = connections
        self._opening: set[asyncio.Task[None]] = set()  # such as in a TLS handshake
        self._shortage = ShortageLog()

    def start(
        self, listeners: list[socket.socket], connect: Callable[[socket.socket], Awaitable[object]]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._connect = connect
        self.listeners = list(listeners)
        for listener in listeners:
            listener.setblocking(False)
            self._loop.add_reader(listener, self._accept, listener)

    async def close(self) -> None:
        for timer in self.paused.values():
            timer.cancel()
        while self.listeners:
            listener = self.listeners.pop()
            self._loop.remove_reader(listener)
            listener.close()
        await asyncio.sleep(0)  # a task that never started would not close its socket
        for task in self._opening:
            task.cancel()
        await asyncio.gather(*self._opening, return_exceptions=True)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_BATCH):
            if len(self._connections) + len(self._opening) >= self.max_connections:
                return self._pause(listener)
            try:
                client, _ = listener.accept()
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno in OUT_OF_FILES:
                    return self._pause(listener)
                log.debug("A connection could not be accepted: %s", error)
            else:
                task = self._loop.create_task(self._open(client))
                self._opening.add(task)
                task.add_done_callback(self._opening.discard)
        if self.paused.pop(listener, None):
            self._loop.add_reader(listener, self._accept, listener)
        return None

    def _pause(self, listener: socket.socket) -> None:
        self._shortage.warn("new clients wait to be accepted, and idle ones are disconnected")
        self._loop.remove_reader(listener)
        self.paused[listener] = self._loop.call_later(_RETRY_SECONDS, self._accept, listener)

    async def _open(self, client: socket.socket) -> None:
        with suppress(OSError):  # a failed TLS handshake, after which the socket is closed
            await self._connect(client)
