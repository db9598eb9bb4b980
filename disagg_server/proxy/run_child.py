"""One serving process of several: `python -m disagg_server.proxy.run_child LINK SOCKET...`

The arguments are file descriptors. The process stops when its supervisor says so, or has gone.
"""

import asyncio
import signal
import socket
import sys

import uvloop

from disagg_server.common.logs import configure_logging
from disagg_server.proxy.app import ProxyApp
from disagg_server.proxy.multiprocess.child import ChildProcess
from disagg_server.proxy.multiprocess.messages import Stop, Welcome
from disagg_server.proxy.tuning import tune_process


class _Child:
    def __init__(self) -> None:
        self._control_plane = ChildProcess(self._build, self._stop)

    async def serve(self, link: socket.socket, sockets: list[socket.socket]) -> None:
        if await self._control_plane.connect(link):
            # A service manager may signal every process, and then the supervisor tells us as well.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stop, Stop("drain"))
            await self._app.serve(self._server, sockets)

    def _build(self, welcome: Welcome) -> ProxyApp:
        configure_logging(welcome.log_level)
        self._app = ProxyApp(welcome.config, self._control_plane, welcome.salt)
        self._server = self._app.make_server()
        return self._app

    def _stop(self, stop: Stop) -> None:
        if not self._app.readiness.draining:
            self._server.drain() if stop.how == "drain" else self._server.stop()
        if stop.how == "now":
            self._server.stop()  # a second stop does not wait for requests


if __name__ == "__main__":
    link, *sockets = (socket.socket(fileno=int(number)) for number in sys.argv[1:])
    tune_process()
    uvloop.run(_Child().serve(link, sockets))
