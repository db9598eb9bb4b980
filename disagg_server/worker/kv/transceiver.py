"""Both ends of a hand-off, for an engine that runs in this process."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from disagg_server.worker.engine import Delta, Handoff, Request, RequestError, Token
from disagg_server.worker.kv.handoff import ranked_logprobs
from disagg_server.worker.kv.leases import HeldKv, Leases, Prefilled
from disagg_server.worker.kv.signer import HandoffSigner
from disagg_server.worker.kv.transfer import (
    DENIALS,
    Claim,
    Denial,
    Grant,
    Ticket,
    frame,
    prompt_digest,
    read_frame,
    transfer_failed,
)

log = logging.getLogger(__name__)

T = TypeVar("T")
# Reads what `HeldKv.send` wrote. Raises OSError, EOFError or ValueError.
Receiver = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[T]]


class Transceiver:
    """Offers this worker's KV cache and pulls other workers': any worker may play either role."""

    def __init__(
        self,
        fingerprint: str,
        endpoint: str,
        signer: HandoffSigner | None,  # None where the frontend has checked the proxy's signature
        *,
        max_tokens: int,
        timeout: float,
    ) -> None:
        self.endpoint = endpoint if signer is None else signer.put_on(endpoint)
        self._signer = signer
        self._fingerprint = fingerprint
        self._leases = Leases(max_tokens, timeout)
        self._timeout = timeout
        self._servers: list[asyncio.Server] = []
        self._tasks: set[asyncio.Task[object]] = set()
        self._claims = msgspec.json.Decoder(Claim)
        self._replies = msgspec.json.Decoder(Grant | Denial)

    @property
    def num_tokens(self) -> int:
        """How much KV cache waits to be claimed."""
        return self._leases.num_tokens

    def stats(self) -> dict[str, int]:
        return {
            "handoffs_held": self._leases.held,
            "handoffs_claimed": self._leases.claimed,
            "handoffs_expired": self._leases.expired,
        }

    async def start(self, sockets: Sequence[socket.socket]) -> None:
        for sock in sockets:
            server = await asyncio.start_server(self._accept, sock=sock, backlog=socket.SOMAXCONN)
            self._servers.append(server)

    async def aclose(self) -> None:
        for server in self._servers:
            server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def offer(
        self, request: Request, prefill: Callable[[], Awaitable[tuple[Delta, HeldKv]]]
    ) -> Delta:
        """The context leg: run `prefill`, and hold its KV cache under a lease."""
        asked = request.handoff
        ticket = Ticket.issue(self.endpoint, asked)
        await self._leases.reserve(ticket.lease, len(request.prompt))
        try:
            delta, kv = await prefill()
        except BaseException:
            self._leases.release(ticket.lease)
            raise
        # A generation leg that started first needs the first token, even one that ends it.
        if delta.finish_reason == "stop" and not asked.generation_first:
            self._leases.release(ticket.lease)
            kv.release()
            return delta
        assert delta.token
        self._leases.fill(ticket.lease, Prefilled(prompt_digest(request.prompt), delta.token, kv))
        delta.finish_reason = delta.finish_reason or "length"
        delta.handoff = Handoff(
            asked.shared_id,
            (delta.token.id,),
            ticket.encode(),
            disagg_request_id=asked.disagg_request_id,
            first_logprobs=ranked_logprobs(delta.token),
        )
        return delta

    def release(self, handoff: Handoff) -> None:
        self._leases.release(Ticket.of(handoff).lease)

    async def pull(self, request: Request, receive: Receiver[T]) -> tuple[Token, T]:
        """The generation leg: claim a hand-off. Returns its first token, and what was received."""
        handoff = request.handoff
        ticket = Ticket.of(handoff)
        if self._signer is not None and not self._signer.is_on(ticket.endpoint):
            raise RequestError(
                "the hand-off is not from a context worker of this cluster: across machines or "
                "users, give the proxy and every worker the same internal_request_auth_key"
            )
        digest = prompt_digest(request.prompt)
        claim = Claim(ticket.lease, self._fingerprint, digest, handoff.generation_first)
        # The claim outlives an aborted request, because nothing else would end the lease early.
        task = self._keep(asyncio.create_task(self._claim(ticket.endpoint, claim, receive)))
        await asyncio.wait([task])
        first_token, received = task.result()
        if handoff.first_tokens not in ((), (first_token.id,)):
            raise transfer_failed("first_gen_tokens is not what the context worker produced")
        return as_asked(first_token, request.sampling.logprobs), received

    async def _claim(self, endpoint: str, claim: Claim, receive: Receiver[T]) -> tuple[Token, T]:
        try:
            async with asyncio.timeout(self._timeout):
                reader, writer = await asyncio.open_connection(*_address(endpoint))
                with closing(writer):
                    writer.write(frame(claim))
                    reply = self._replies.decode(await read_frame(reader))
                    if isinstance(reply, Denial):
                        raise transfer_failed(DENIALS[reply.reason])
                    return reply.first_token, await receive(reader, writer)
        except TimeoutError:
            raise transfer_failed(f"no KV cache arrived within {self._timeout:g} s") from None
        except (OSError, EOFError, ValueError) as error:
            source = "/".join(endpoint.split("/")[:3])  # without its signature
            log.warning("KV transfer from %r failed: %r", source, error)
            raise transfer_failed("the context worker cannot be reached, or broke off") from error

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._keep(asyncio.create_task(self._answer(reader, writer)))

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        prefilled = None
        try:
            async with asyncio.timeout(self._timeout):
                claim = self._claims.decode(await read_frame(reader))
                prefilled = await self._leases.claim(claim.lease, wait=claim.wait)
                writer.write(frame(reply := self._reply(claim, prefilled)))
                if prefilled and isinstance(reply, Grant):
                    await prefilled.kv.send(reader, writer)
                writer.close()
                await writer.wait_closed()
        except (OSError, EOFError, ValueError) as error:
            log.debug("A KV transfer was not completed: %r", error)
        finally:
            writer.transport.abort()
            if prefilled:
                prefilled.kv.release()

    def _reply(self, claim: Claim, prefilled: Prefilled | None) -> Grant | Denial:
        if prefilled is None:
            return Denial("gone")
        if claim.model != self._fingerprint:
            return Denial("model")
        if claim.prompt_digest != prefilled.prompt_digest:
            return Denial("prompt")
        return Grant(prefilled.first_token)

    def _keep(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, RequestError):  # its request reports those
            log.error("A KV transfer failed", exc_info=error)


def as_asked(token: Token, num_logprobs: int | None) -> Token:
    """A context worker may have been asked for more logprobs than this one."""
    if num_logprobs is None:
        return Token(token.id)
    if token.logprobs is None:
        raise RequestError("logprobs must be asked of the context worker too", param="logprobs")
    return Token(token.id, replace(token.logprobs, top=token.logprobs.top[:num_logprobs]))


def _address(endpoint: str) -> tuple[str, int]:
    url = urlsplit(endpoint)
    if url.scheme != "tcp" or not url.hostname or not url.port:
        raise ValueError("expected tcp://host:port")
    return url.hostname, url.port
