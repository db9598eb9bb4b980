"""Timed completions from a worker with the OpenAI API."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError, StartupError
from disagg_server.common.core.sse import DONE_DATA, Framer, event_data
from disagg_server.common.net.upstream.clients import WorkerClients
from disagg_server.common.net.upstream.exchange import Exchange, TransportError

# Past the special tokens that most vocabularies start with, and within the smallest of them.
_TOKEN_IDS = range(1000, 8000)
_WORDS = (" time", " year", " way", " day", " man", " world", " life", " hand", " part", " place")
_PROBE_TOKENS = 32
_EXCERPT = 300


class Refused(StartupError):
    """The worker rejected the request as invalid."""


class Tick(NamedTuple):
    """The arrival of one piece of a streamed answer."""

    at: float
    tokens: int  # of the answer so far


@dataclass(frozen=True)
class Answer:
    """The timing of one streamed completion."""

    sent_at: float
    prompt_tokens: int
    ticks: list[Tick]  # at least one


class WorkerClient:
    """Sends timed requests to one worker.

    It uses the proxy's transport, since httpx would be slower than the worker that it times.
    """

    def __init__(self, url: str, settings: ProxySettings) -> None:
        self.url = url
        self._address = Address.parse(url)
        self._settings = settings
        self._clients = WorkerClients(settings)
        self._fields: dict[str, Any] = {}
        self._tokens_per_word: float | None = None  # None: it takes token ids

    async def close(self) -> None:
        await self._clients.close()

    async def get(self, path: str) -> bytes | None:
        """None if the worker has no such route."""
        exchange, body = await self._send(path, None)
        return body if exchange.status == 200 else None

    async def negotiate(self, model: str) -> None:
        """Find the most exact form of request that the worker takes."""
        plain = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        counted = {"include_usage": True, "continuous_usage_stats": True}
        endless = plain | {"ignore_eos": True}
        forms = (endless | {"stream_options": counted}, endless, plain)
        for self._tokens_per_word in (None, 1.0):
            for self._fields in forms:
                try:
                    answer = await self.complete(random.getrandbits(64), _PROBE_TOKENS, 2)
                except Refused as error:
                    refusal = error
                    continue
                if self._tokens_per_word:
                    self._tokens_per_word = answer.prompt_tokens / _PROBE_TOKENS
                return
        raise refusal

    async def complete(self, seed: int, prompt_tokens: int, max_tokens: int) -> Answer:
        """Prompts with different seeds share no prefix."""
        draw = random.Random(seed).choices
        prompt: str | list[int]
        if self._tokens_per_word is None:
            prompt = draw(_TOKEN_IDS, k=prompt_tokens)
        else:
            prompt = "".join(draw(_WORDS, k=max(int(prompt_tokens / self._tokens_per_word), 1)))
        body = json.dumps(self._fields | {"prompt": prompt, "max_tokens": max_tokens}).encode()
        chunks: list[tuple[float, bytes]] = []
        sent_at = time.monotonic()
        exchange, rest = await self._send("/v1/completions", body, chunks)
        if exchange.status != 200:
            kind = Refused if exchange.status in (400, 413, 422) else StartupError
            raise kind(f"{self.url} answered {exchange.status}: {self._excerpt(rest)}")
        ticks, counted = self._read(chunks)
        return Answer(sent_at, counted or prompt_tokens, ticks)

    async def _send(
        self, path: str, body: bytes | None, chunks: list[tuple[float, bytes]] | None = None
    ) -> tuple[Exchange, bytes]:
        def keep(data: bytes) -> bool:
            assert chunks is not None
            chunks.append((time.monotonic(), data))
            return False

        settings = self._settings
        exchange = self._clients.transport.send(
            self._address,
            path,
            (),
            body,
            connect_timeout=settings.connect_timeout,
            receiver=None if chunks is None else keep,
        )
        try:
            async with asyncio.timeout(settings.request_timeout):
                reply = await exchange.result()
        except TimeoutError:
            raise StartupError(
                f"{self.url} did not answer in {settings.request_timeout:g} s. "
                "Raise --timeout if it only needs longer."
            ) from None
        except TransportError as error:
            raise StartupError(f"{self.url}: {error}") from None
        finally:
            exchange.close()
        if exchange.status in (401, 403) and path.startswith("/v1/"):
            raise StartupError(f"{self.url} answered {exchange.status}. Check --api_key.")
        return exchange, reply

    def _read(self, chunks: list[tuple[float, bytes]]) -> tuple[list[Tick], int | None]:
        """Only after the answer's end, so that parsing delays no other stream's chunks."""
        framer = Framer(self._settings.max_event_bytes)
        times: list[float] = []
        counts: list[int] = []
        usage: dict[str, Any] = {}
        try:
            for at, chunk in chunks:
                for _, data in event_data(framer.feed(chunk)):
                    if data is None or data == DONE_DATA:
                        continue
                    event = json.loads(data)
                    if event.get("error") or event.get("object") == "error":
                        raise StartupError(f"{self.url} failed: {self._excerpt(data)}")
                    usage = event.get("usage") or usage
                    # An event that only ends the answer brings no token.
                    if any(each.get("text") or not times for each in event.get("choices") or ()):
                        times.append(at)
                        counts.append(int((event.get("usage") or {}).get("completion_tokens") or 0))
            total = int(usage.get("completion_tokens") or len(times))
            prompt_tokens = int(usage.get("prompt_tokens") or 0)
        except (ValueError, TypeError, AttributeError, ApiError):
            times = []
        if not times:
            raise StartupError(f"{self.url} did not answer with a stream of completions.")
        if not all(counts):
            counts = [round(total * (index + 1) / len(times)) for index in range(len(times))]
        # Events that were read together count as one.
        ticks = dict(zip(times, counts, strict=True))
        return [Tick(*each) for each in ticks.items()], prompt_tokens or None

    def _excerpt(self, body: bytes) -> str:
        text = body.decode(errors="replace")
        if key := self._clients.key:
            text = text.replace(key, "***")
        return " ".join("".join(c if c.isprintable() else " " for c in text[:_EXCERPT]).split())
