"""KV cache that a context worker holds until a generation worker claims it.

    reserve -> fill -> claim     the hand-off succeeded
                    -> expire    nobody came in time
            -> release           the context request was aborted, or needs no generation leg

A lease ends once, by whichever comes first. Room is reserved before the prompt is computed, so a
full table slows prefill down and never throws away KV cache that somebody is on the way to get.
"""

import asyncio
from dataclasses import dataclass
from typing import Protocol

from disagg_server.worker.engine import RequestError, Token


class HeldKv(Protocol):
    """A prompt's KV cache, in whatever form its engine keeps and sends it."""

    async def send(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None: ...

    def release(self) -> None:
        """Called once, when it has been sent or never will be."""


@dataclass(frozen=True, slots=True)
class Prefilled:
    """What a lease holds. Whoever claims it must release `kv`."""

    prompt_digest: str
    first_token: Token
    kv: HeldKv


@dataclass(slots=True)
class _Lease:
    num_tokens: int = 0  # of room that it takes
    filled: tuple[Prefilled, asyncio.TimerHandle] | None = None


class Leases:
    """A context worker's leases, by key. Together they hold at most `max_tokens`."""

    def __init__(self, max_tokens: int, lifetime: float) -> None:
        self._room = max_tokens
        self._lifetime = lifetime
        self._leases: dict[str, _Lease] = {}
        self._queue = asyncio.Lock()  # first come, first served: long prompts must not starve
        self._freed = asyncio.Event()
        self._early_claims: dict[str, asyncio.Future[Prefilled | None]] = {}
        self.held = self.claimed = self.expired = 0

    @property
    def num_tokens(self) -> int:
        """Of KV cache that waits to be claimed."""
        return sum(lease.num_tokens for lease in self._leases.values() if lease.filled)

    async def reserve(self, key: str, num_tokens: int) -> None:
        """Wait for room. Once this returns, the caller must `fill` or `release` the lease."""
        if key in self._leases:
            raise RequestError(
                "this disagg_request_id is already in use", param="disagg_request_id"
            )
        lease = self._leases[key] = _Lease()
        try:
            async with self._queue:
                while self._room < num_tokens:
                    self._freed.clear()
                    await self._freed.wait()
        except BaseException:
            self.release(key)
            raise
        self._room -= num_tokens
        lease.num_tokens = num_tokens

    def fill(self, key: str, prefilled: Prefilled) -> None:
        timer = asyncio.get_running_loop().call_later(self._lifetime, self._expire, key)
        self._leases[key].filled = prefilled, timer
        self.held += 1
        waiting = self._early_claims.get(key)
        if waiting and not waiting.done():
            waiting.set_result(self._take(key))

    async def claim(self, key: str, *, wait: bool) -> Prefilled | None:
        """End the lease and return what it held. `wait` allows for one that is yet to be filled."""
        prefilled = self._take(key)
        if prefilled or not wait or key in self._early_claims:
            return prefilled
        waiting = self._early_claims[key] = asyncio.Future[Prefilled | None]()
        try:
            return await waiting
        except asyncio.CancelledError:
            if not waiting.cancelled() and (prefilled := waiting.result()):
                prefilled.kv.release()  # it was filled just as the claim gave up
            raise
        finally:
            del self._early_claims[key]

    def release(self, key: str) -> None:
        self._discard(key)
        waiting = self._early_claims.get(key)
        if waiting and not waiting.done():
            waiting.set_result(None)

    def _take(self, key: str) -> Prefilled | None:
        lease = self._leases.get(key)
        if lease is None or lease.filled is None:
            return None
        self.claimed += 1
        return self._end(key)

    def _expire(self, key: str) -> None:
        self.expired += 1
        self._discard(key)

    def _discard(self, key: str) -> None:
        if prefilled := self._end(key):
            prefilled.kv.release()

    def _end(self, key: str) -> Prefilled | None:
        lease = self._leases.pop(key, None)
        if lease is None:
            return None
        self._room += lease.num_tokens
        self._freed.set()
        if lease.filled is None:
            return None
        prefilled, timer = lease.filled
        timer.cancel()
        self.held -= 1
        return prefilled
