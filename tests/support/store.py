"""A real redis-server of the test's own, which it can kill, freeze and restart.

DISAGG_STORE_SERVER names another program to run, such as valkey-server.
"""

import os
import signal
import socket
import subprocess
from contextlib import suppress

import redis

from tests.support.programs import program
from tests.support.waiting import until


class Store:
    def __init__(self, folder):
        self._program = program(os.environ.get("DISAGG_STORE_SERVER", "redis-server"))
        self._folder = folder
        self._process = None
        # Bound but not listening, so that the port stays ours while the server is down.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, protocol=2)

    async def start(self, *options):
        """It is always empty."""
        log = self._folder / "store.log"
        command = [self._program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        with log.open("wb") as output:
            self._process = subprocess.Popen([*command, *options], cwd=self._folder, stdout=output)  # noqa: ASYNC220
        await until(lambda: "Ready to accept" in log.read_text(), log.read_text)

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.kill()
            self._process.wait()
        self.client.connection_pool.disconnect()

    def close(self):
        self.kill()
        self._reserved.close()

    def contents(self):
        """Every key, with its value if that is a string."""
        keys = self.client.keys()
        return dict(zip(keys, self.client.mget(keys), strict=True))
