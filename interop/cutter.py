"""A TCP relay on loopback that makes a worker seem to die mid-stream, or to be misconfigured."""

import select
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Cutter(socketserver.ThreadingTCPServer):
    daemon_threads = True
    events_left: int | None = None  # set it, and the next stream breaks after about so many
    rewrite: tuple[bytes, bytes] | None = None  # a text in replies, and one as long to put there

    def __init__(self, target_port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self._target = ("127.0.0.1", target_port)

    @contextmanager
    def serving(self) -> Iterator["Cutter"]:
        threading.Thread(target=self.serve_forever, daemon=True).start()
        with self:
            try:
                yield self
            finally:
                self.shutdown()

    def finish_request(self, request: socket.socket, client_address: object) -> None:
        with suppress(OSError), socket.create_connection(self._target) as worker:
            while True:
                [source, *_], _, _ = select.select([request, worker], [], [])
                if not (data := source.recv(1 << 16)):
                    return
                if source is worker and self.rewrite is not None:
                    data = data.replace(*self.rewrite)
                (worker if source is request else request).sendall(data)
                if source is worker and self.events_left is not None:
                    self.events_left -= data.count(b"data: {")
                    if self.events_left <= 0:
                        self.events_left = None
                        return
