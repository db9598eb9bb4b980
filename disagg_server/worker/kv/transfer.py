"""How KV cache gets from a context worker to a generation worker.

It has a TCP port of its own, so that it works the same behind any frontend. One connection carries
one hand-off: a `Claim`, then a `Grant` and the KV cache as raw bytes, or else a `Denial`. Each
message is JSON after a four-byte length.
"""

import asyncio
import logging
import secrets
import socket
from collections.abc import Sequence
from contextlib import closing
from hashlib import sha256
from typing import Literal, TypeVar
from urllib.parse import urlsplit

import msgspec

from disagg_server.worker.engine import KV_TRANSFER_FAILED, Handoff, RequestError, Token
from disagg_server.worker.kv.leases import Leases, Prefilled
from disagg_server.worker.kv.signer import HandoffSigner
from disagg_server.worker.model import ModelInfo, pack_tokens

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_MESSAGE_BYTES = 1 << 16
DENIALS = {
    "gone": "the hand-off was already used, has expired or was cancelled",
    "model": "the context worker runs another model",
    "prompt": "the hand-off was made for another prompt",
}


class Ticket(msgspec.Struct, frozen=True):
    """Where a lease is, and its key. Encoded, it is a hand-off's opaque state."""

    endpoint: str
    lease: str

    @classmethod
    def issue(cls, endpoint: str, handoff: Handoff) -> "Ticket":
        # Legs that start at once have nothing in common but the request's id.
        shared = handoff.generation_first
        return cls(endpoint, f"request-{handoff.shared_id}" if shared else secrets.token_hex(16))

    @classmethod
    def of(cls, handoff: Handoff) -> "Ticket":
        if handoff.opaque_state is not None:
            try:
                return msgspec.json.decode(handoff.opaque_state, type=cls)
            except (ValueError, RecursionError):
                raise _failed("encoded_opaque_state was not made by this kind of worker") from None
        if handoff.generation_first and handoff.context_endpoint:
            return cls.issue(handoff.context_endpoint, handoff)
        missing = "ctx_info_endpoint" if handoff.generation_first else "encoded_opaque_state"
        raise RequestError(f"a generation_only request needs {missing}", param=missing)

    def encode(self) -> bytes:
        return msgspec.json.encode(self)


class Claim(msgspec.Struct, frozen=True):
    lease: str
    model: str
    prompt_digest: str
    wait: bool


class Grant(msgspec.Struct, frozen=True, tag=True):
    first_token: Token


class Denial(msgspec.Struct, frozen=True, tag=True):
    reason: Literal["gone", "model", "prompt"]


def prompt_digest(prompt: Sequence[int]) -> str:
    return sha256(pack_tokens(prompt)).hexdigest()


class Transceiver:
    """Both ends of the transfer: any worker may play either role."""

    def __init__(
        self, model: ModelInfo, leases: Leases, timeout: float, seal: HandoffSigner | None
    ) -> None:
        self._seal = seal  # None where the frontend has checked the proxy's signature
        self._model = model
        self._leases = leases
        self._timeout = timeout
        self._servers: list[asyncio.Server] = []
        self._tasks: set[asyncio.Task[object]] = set()
        self._claims = msgspec.json.Decoder(Claim)
        self._replies = msgspec.json.Decoder(Grant | Denial)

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

    async def pull(
        self, handoff: Handoff, prompt: Sequence[int], tokens_per_block: int
    ) -> tuple[Token, list[bytes]]:
        """The first token, and the prompt's KV cache in blocks, of which the last may be short."""
        ticket = Ticket.of(handoff)
        if self._seal is not None and not self._seal.is_on(ticket.endpoint):
            raise RequestError(
                "the hand-off is not from a context worker of this cluster: across machines or "
                "users, give the proxy and every worker the same internal_request_auth_key"
            )
        claim = self._claim(ticket, prompt, tokens_per_block, handoff.generation_first)
        # The claim outlives an aborted request, because nothing else would end the lease early.
        task = self._keep(asyncio.create_task(claim))
        await asyncio.wait([task])
        first_token, blocks = task.result()
        if handoff.first_tokens not in ((), (first_token.id,)):
            raise _failed("first_gen_tokens is not what the context worker produced")
        return first_token, blocks

    async def _claim(
        self, ticket: Ticket, prompt: Sequence[int], tokens_per_block: int, wait: bool
    ) -> tuple[Token, list[bytes]]:
        claim = Claim(ticket.lease, self._model.fingerprint, prompt_digest(prompt), wait)
        try:
            async with asyncio.timeout(self._timeout):
                reader, writer = await asyncio.open_connection(*_address(ticket.endpoint))
                with closing(writer):
                    writer.write(_frame(claim))
                    reply = self._replies.decode(await _read_frame(reader))
                    if isinstance(reply, Denial):
                        raise _failed(DENIALS[reply.reason])
                    # Sizes come from our own model and prompt, never from the peer.
                    blocks = []
                    for start in range(0, len(prompt), tokens_per_block):
                        count = min(tokens_per_block, len(prompt) - start)
                        size = count * self._model.kv_bytes_per_token
                        blocks.append(await reader.readexactly(size))
                    return reply.first_token, blocks
        except TimeoutError:
            raise _failed(f"no KV cache arrived within {self._timeout:g} s") from None
        except (OSError, EOFError, ValueError) as error:
            source = "/".join(ticket.endpoint.split("/")[:3])  # without its seal
            log.warning("KV transfer from %r failed: %r", source, error)
            raise _failed("the context worker cannot be reached, or broke off") from error

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._keep(asyncio.create_task(self._answer(reader, writer)))

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                claim = self._claims.decode(await _read_frame(reader))
                prefilled = await self._leases.claim(claim.lease, wait=claim.wait)
                writer.writelines(self._reply(claim, prefilled))
                writer.close()
                await writer.wait_closed()
        except (OSError, EOFError, ValueError) as error:
            log.debug("A KV transfer was not completed: %r", error)
        finally:
            writer.transport.abort()

    def _reply(self, claim: Claim, prefilled: Prefilled | None) -> list[bytes]:
        if prefilled is None:
            return [_frame(Denial("gone"))]
        if claim.model != self._model.fingerprint:
            return [_frame(Denial("model"))]
        if claim.prompt_digest != prefilled.prompt_digest:
            return [_frame(Denial("prompt"))]
        return [_frame(Grant(prefilled.first_token)), *prefilled.kv]

    def _keep(self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, RequestError):  # that is for the client, if it is there
            log.error("A KV transfer failed", exc_info=error)


def _failed(cause: str) -> RequestError:
    return RequestError(f"KV cache transfer failed: {cause}", code=KV_TRANSFER_FAILED)


def _address(endpoint: str) -> tuple[str, int]:
    url = urlsplit(endpoint)
    if url.scheme != "tcp" or not url.hostname or not url.port:
        raise ValueError("expected tcp://host:port")
    return url.hostname, url.port


def _frame(message: msgspec.Struct) -> bytes:
    body = msgspec.json.encode(message)
    return len(body).to_bytes(4) + body


async def _read_frame(reader: asyncio.StreamReader) -> bytes:
    size = int.from_bytes(await reader.readexactly(4))
    if size > MAX_MESSAGE_BYTES:
        raise ValueError("not a KV transfer message")
    return await reader.readexactly(size)
