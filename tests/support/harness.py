"""A real proxy on a real socket, in front of scripted workers."""

import asyncio
import json
import os
import ssl
from contextlib import asynccontextmanager
from unittest import mock

import httpx
import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.common.net.listener import listen
from disagg_server.proxy.app import ProxyApp
from tests.support.scripted import sglang, trtllm, vllm
from tests.support.scripted.kv import Kv
from tests.support.waiting import until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PROMPT = {"model": "m", "prompt": "Hi there", "max_tokens": 4}
MESSAGES = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
EVERY_FORM = {
    "completion": PROMPT,
    "chat": MESSAGES,
    "completion-stream": PROMPT | STREAM,
    "chat-stream": MESSAGES | STREAM,
}
ENGINES = ["trtllm", "generation_first", "vllm", "sglang"]


def path_of(body):
    return CHAT if "messages" in body else COMPLETIONS


class Result:
    """A response, whole or streamed, boiled down to what the two forms share."""

    def __init__(self, response):
        self.response = response
        self.status = response.status_code
        self.streamed = response.headers["content-type"].startswith("text/event-stream")
        if self.streamed:
            lines = response.text.split("\n")
            self.data = [line[5:].strip() for line in lines if line.startswith("data:")]
            self.parts = [json.loads(data) for data in self.data if data != "[DONE]"]
        else:
            self.parts = [response.json()]
        self.error = self.parts[-1].get("error")
        self.usage = self.parts[-1].get("usage")
        self.choices = [choice for part in self.parts for choice in part.get("choices", ())]
        self.texts, self.finishes = {}, {}
        for choice in self.choices:
            message = choice.get("message") or choice.get("delta") or {}
            piece = choice.get("text") or message.get("content") or ""
            self.texts[choice["index"]] = self.texts.get(choice["index"], "") + piece
            if choice.get("finish_reason"):
                assert choice["index"] not in self.finishes
                self.finishes[choice["index"]] = choice["finish_reason"]
        self.text, self.finish = self.texts.get(0), self.finishes.get(0)

    def ok(self):
        assert (self.status, self.error) == (200, None), self.response.text
        assert len({part["id"] for part in self.parts}) == 1
        if self.streamed:
            assert self.data.index("[DONE]") == len(self.data) - 1
        return self

    def refused(self, status):
        """The error's message."""
        assert self.status == status, self.response.text
        assert not self.streamed
        assert set(self.error) == {"message", "type", "param", "code"}
        return self.error["message"]

    def cut(self):
        assert (self.status, self.streamed) == (200, True)
        assert "[DONE]" not in self.data
        return self.error["message"]


class Proxy:
    def __init__(self, data, environ=None, direct=True):
        # Reading the system's certificates would take a third of a usual test's time.
        with mock.patch.dict(os.environ, SSL_CERT_FILE=os.devnull):
            self.app = ProxyApp(parse_config(data, environ or {}).config)
        self.server = self.app.make_server(direct=direct)
        sockets = listen("127.0.0.1", 0)
        self.port = sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.serving = asyncio.create_task(self.app.serve(self.server, sockets))
        self.http = httpx.AsyncClient(
            base_url=self.url,
            timeout=60,
            trust_env=False,
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        )

    async def ready(self):
        await until(lambda: self.serving.done() or self.is_ready())
        if self.serving.done():
            self.serving.result()
        return self

    def is_ready(self):
        return not self.app.readiness.problem

    def ejected(self):
        return self.app.view.ejected()

    async def post(self, body, **options):
        return Result(await self.http.post(path_of(body), json=body, **options))

    async def info(self):
        return (await self.http.get("/cluster_info")).json()

    async def send(self, body, version="1.1"):
        """Send a request on a bare connection, for tests that read slowly or leave."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        data = json.dumps(body).encode()
        head = (
            f"POST {path_of(body)} HTTP/{version}\r\nhost: x\r\ncontent-length: {len(data)}\r\n\r\n"
        )
        writer.write(head.encode() + data)
        return reader, writer

    @asynccontextmanager
    async def leaving(self, body):
        """The client leaves when the block ends."""
        reader, writer = await self.send(body)
        try:
            yield reader
        finally:
            writer.close()

    def workers(self):
        return list(self.app.models.workers())

    @property
    def pool(self):
        """The pool of a proxy that has one model and one revision."""
        [pool] = self.app.models.pools.values()
        return pool

    def in_flight(self):
        return sum(worker.in_flight for worker in self.workers())

    async def close(self):
        await self.http.aclose()
        self.server.stop()
        await asyncio.gather(self.serving, return_exceptions=True)


class Fleet:
    """`p` and `d` are the first prefill (context) and decode (generation) worker."""

    def __init__(self, engine, context, generation, worker_options):
        self.engine = engine
        self.kv = Kv()
        self.context = [self._worker("prefill", worker_options) for _ in range(context)]
        self.generation = [self._worker("decode", worker_options) for _ in range(generation)]
        self.workers = self.context + self.generation
        self.p, self.d = self.workers[0], self.generation[0]
        self.proxy = None
        self.may_strand = False  # set by a test whose worker takes a hand-off and drops it

    def _worker(self, mode, options):
        if self.engine == "vllm":
            return vllm.Worker(self.kv)
        if self.engine == "sglang":
            return sglang.Worker(self.kv, mode)
        return trtllm.Worker(self.kv, **options.get(mode, {}))

    def config(self, settings):
        style = {"schedule_style": self.engine} if self.engine == "generation_first" else {}
        return {
            "context_servers": {"urls": [worker.url for worker in self.context]},
            "generation_servers": {"urls": [worker.url for worker in self.generation]},
            **style,
            **settings,
        }

    async def post(self, body, **options):
        return await self.proxy.post(body, **options)

    async def settled(self):
        """Nothing is in flight, open or held, and no hand-off was misused."""
        await until(
            lambda: (
                self.proxy.in_flight() == 0
                and not any(worker.open for worker in self.workers)
                and (self.may_strand or not self.kv.held)
            )
        )
        assert self.kv.misuses == []
        assert [crash for worker in self.workers for crash in worker.crashes] == []
        assert [name for worker in self.workers for name in worker.unused_script()] == []


# Both transports, and the plain ASGI path that servers other than our own take.
every_stack = pytest.mark.parametrize("stack", ["fast", "httpx", "asgi"])
every_engine = pytest.mark.parametrize("engine", ENGINES)
