"""A client that notes when each token of a stream arrives."""

import asyncio
import time
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from benchmarks.failures import Failed
from benchmarks.load import Connection


class Answer(NamedTuple):
    """When a request was sent, and when each of its tokens came."""

    sent: float
    times: list[float]

    @property
    def ttft(self) -> float:
        return self.times[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [b - a for a, b in pairwise(self.times)]


class _TimedConnection(Connection):
    def send(self, request: bytes) -> None:
        self.times: list[float] = []
        super().send(request)

    def on_body(self, body: bytes) -> None:
        self.times += [time.perf_counter()] * body.count(b'"text":" ')  # each token is a word
        super().on_body(body)


class Client:
    """For one of our own servers on the loopback interface. It reuses its connections."""

    def __init__(self, url: str, headers: bytes = b"") -> None:
        self._port = urlsplit(url).port
        self._idle: list[_TimedConnection] = []
        self.headers = headers

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def post(self, body: dict[str, Any]) -> tuple[Answer, bytes]:
        data = msgspec.json.encode({"model": "any", "temperature": 0, **body})
        head = b"POST /v1/completions HTTP/1.1\r\nhost: bench\r\ncontent-type: application/json\r\n"
        if self._idle:
            connection = self._idle.pop()
        else:
            connect = asyncio.get_running_loop().create_connection
            _, connection = await connect(_TimedConnection, "127.0.0.1", self._port)
        sent = time.perf_counter()
        connection.send(b"%b%bcontent-length: %d\r\n\r\n%b" % (head, self.headers, len(data), data))
        status, reply = await connection.reply()
        self._idle.append(connection)
        if status != 200:
            raise Failed(f"a request got {status}: {reply[:300]!r}")
        return Answer(sent, connection.times), reply

    async def stream(self, prompt: list[int], max_tokens: int, **more: Any) -> Answer:
        body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, **more}
        answer, reply = await self.post(body)
        if len(answer.times) != max_tokens:
            raise Failed(f"{len(answer.times)} of {max_tokens} tokens came: {reply[-300:]!r}")
        return answer
