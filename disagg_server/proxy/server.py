"""Runs the proxy under uvicorn."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Iterator
from pathlib import Path

import uvicorn
import uvloop

from disagg_server.config.models import Config
from disagg_server.listener import BACKLOG, host_port, listen, report_address
from disagg_server.proxy.app import create_app
from disagg_server.proxy.cluster import Cluster
from disagg_server.proxy.protocol import DirectProtocol
from disagg_server.proxy.tuning import tune_process

log = logging.getLogger(__name__)


class ProxyServer(uvicorn.Server):
    """Serves until `should_exit` is set. `direct=False` takes the plain ASGI path."""

    def __init__(self, config: Config, *, direct: bool = True) -> None:
        self.cluster = Cluster(config)
        super().__init__(
            uvicorn.Config(
                create_app(self.cluster),
                http=DirectProtocol if direct else "httptools",
                ws="none",
                lifespan="off",
                interface="asgi3",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=config.server_keep_alive_timeout,
            )
        )

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        """Raises `StartupError` if the cluster cannot become ready."""
        running = asyncio.create_task(self.cluster.run())
        running.add_done_callback(self._stop_on_failure)
        try:
            await super().serve(sockets)
        finally:
            running.cancel()
            await asyncio.wait([running])
            await self.cluster.close()
        if not running.cancelled():
            running.result()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are `run`'s business: uvicorn would raise them again, and skip our clean-up."""
        yield

    def stop(self) -> None:
        """Let requests in flight finish. Called again, do not wait for them."""
        self.force_exit = self.should_exit
        self.should_exit = True

    def _stop_on_failure(self, running: asyncio.Task[None]) -> None:
        if not running.cancelled() and running.exception():
            self.should_exit = True


def run(config: Config, report_addr: Path | None = None) -> None:
    server = ProxyServer(config)
    sockets = listen(config.hostname, config.port)

    async def main() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, server.stop)
        if report_addr is not None:
            report_address(report_addr, sockets[0])
        log.info("Listening on http://%s", host_port(sockets[0]))
        await server.serve(sockets)

    tune_process()
    uvloop.run(main())
