"""An HTTP server on loopback whose every byte a test can decide."""

import asyncio
import json
import socket
import struct
from collections import Counter, deque
from typing import ClassVar

import h11


class Call:
    """One request, and the means to answer it."""

    def __init__(self, head, raw, writer):
        self.method = head.method.decode()
        self.path = head.target.decode()
        self.headers = {name.decode(): value.decode() for name, value in head.headers}
        self.raw = raw
        self.body = self.malformed = None
        try:
            self.body = json.loads(raw or "null")
        except json.JSONDecodeError as error:
            self.malformed = {"error": f"JSON decode error: {error.msg}"}
        self.left = asyncio.Event()  # the proxy closed the connection before the reply's end
        self.ended = False
        self.transport = writer.transport
        self._writer = writer

    async def write(self, data):
        if self.transport.is_closing():
            raise ConnectionResetError
        self._writer.write(data)
        await self._writer.drain()

    async def reply(self, body, status=200, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        lines = {"Content-Type": "application/json", "Content-Length": len(data), **(headers or {})}
        head = "".join(f"{name}: {value}\r\n" for name, value in lines.items())
        self.ended = True
        await self.write(f"HTTP/1.1 {status} X\r\n{head}\r\n".encode() + data)

    async def start_stream(self):
        await self.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
            b"Transfer-Encoding: chunked\r\n\r\n"
        )

    async def send(self, data):
        await self.write(b"%x\r\n%b\r\n" % (len(data), data))

    async def event(self, data):
        await self.send(f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode())

    async def end_stream(self):
        self.ended = True
        await self.write(b"0\r\n\r\n")

    async def stream(self, chunks, gap=0):
        await self.start_stream()
        for chunk in [*chunks, "[DONE]"]:
            await self.event(chunk)
            await asyncio.sleep(gap)
        await self.end_stream()

    def close(self):
        self._writer.close()

    def reset(self):
        linger = struct.pack("ii", 1, 0)
        sock = self._writer.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.transport.abort()


class Server:
    """Answers a POST with the next handler in `script`, or else with `serve`.

    A handler that never runs fails its test, which would otherwise pass without meeting the
    failure that it describes. To answer any number of requests in one way, replace `serve`.
    """

    never_ran: ClassVar[list[str]] = []  # of closed servers; tests/conftest.py checks it

    def __init__(self):
        self.script = deque()
        self.pages = {"/health": (200, b"")}
        self.bearer = None  # a key that every request must carry
        self.refuses_malformed = False  # otherwise a body that is not JSON fails the test
        self.thawed = asyncio.Event()  # clear it, and the server reads but answers nothing
        self.thawed.set()
        self.events = None  # a list here is served at /kv_cache_events, and not as a call
        self.calls = []
        self.fetched = Counter()  # GET requests, by path
        self.open = 0
        self.connections = 0  # that have carried a POST
        self.crashes = []
        self._handlers = set()
        # Bound from the start, so that the port stays ours while connections to it are refused.
        self._socket = self._bind(0)
        self.port = self._socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._server = None

    async def serve(self, call):
        await call.reply({"echo": call.body})

    async def serve_events(self, call):
        events, self.events = self.events, []
        await call.reply(events)

    @property
    def bodies(self):
        return [call.body for call in self.calls]

    async def start(self, ssl=None):
        self._server = await asyncio.start_server(
            self._connection, sock=self._socket, ssl=ssl, backlog=1024
        )
        return self

    async def stop(self):
        """Drop every connection, and refuse new ones."""
        if self._server is not None:
            self._server.close()
            self._server = None
            for task in self._handlers:
                task.cancel()
            await asyncio.gather(*self._handlers, return_exceptions=True)
            self._socket = self._bind(self.port)

    async def close(self):
        await self.stop()
        self._socket.close()
        self.never_ran.extend(self.unused_script())

    def unused_script(self):
        return [f"{self.url} never ran {handler}" for handler in self.script]

    @staticmethod
    def _bind(port):
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", port))
        return sock

    async def _connection(self, reader, writer):
        self._handlers.add(asyncio.current_task())
        reading = asyncio.ensure_future(_read(reader))
        posted = False
        try:
            while request := await reading:
                call = Call(*request, writer)
                reading = asyncio.ensure_future(_read(reader))
                reading.add_done_callback(lambda _, call=call: call.ended or call.left.set())
                if not self.thawed.is_set() and not await either(self.thawed, call.left):
                    break
                if self.bearer and call.headers.get("authorization") != f"Bearer {self.bearer}":
                    await call.reply({"error": "Unauthorized"}, 401)
                    continue
                if call.malformed and self.refuses_malformed:
                    await call.reply(call.malformed, 400)
                    continue
                assert not call.malformed, call.raw[:1000]
                if call.path == "/kv_cache_events" and self.events is not None:
                    await self.serve_events(call)
                    continue
                if call.method == "GET":
                    self.fetched[call.path] += 1
                    page = self.pages.get(call.path, (404, {"detail": "Not Found"}))
                    await (page(call) if callable(page) else call.reply(page[1], page[0]))
                    continue
                self.connections += not posted
                posted = True
                await self._handle(call)
                if not call.ended:
                    break
        except (ConnectionError, asyncio.CancelledError):
            pass
        except Exception as error:
            self.crashes.append(error)
        finally:
            reading.cancel()
            writer.close()
            self._handlers.discard(asyncio.current_task())

    async def _handle(self, call):
        self.calls.append(call)
        self.open += 1
        try:
            await (self.script.popleft() if self.script else self.serve)(call)
        finally:
            self.open -= 1


async def _read(reader):
    """The next request's head and body, or None when the connection ends."""
    parser, head, body = h11.Connection(h11.SERVER), None, bytearray()
    while True:
        event = parser.next_event()
        if event is h11.NEED_DATA:
            try:
                data = await reader.read(1 << 20)
            except OSError:
                return None
            if not data:
                return None
            parser.receive_data(data)
        elif isinstance(event, h11.Request):
            head = event
        elif isinstance(event, h11.Data):
            body += event.data
        else:
            return head, bytes(body)


def replies(body, status=200, headers=None):
    async def handler(call):
        await call.reply(body, status, headers)

    return handler


def streams(*chunks, gap=0):
    async def handler(call):
        await call.stream(chunks, gap)

    return handler


async def hangs(call):
    await call.left.wait()


async def resets(call):
    call.reset()


async def closes(call):
    call.close()


async def either(wanted, other):
    """Wait for either event, and say whether `wanted` happened."""
    waits = [asyncio.ensure_future(event.wait()) for event in (wanted, other)]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
    return wanted.is_set()
