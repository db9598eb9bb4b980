"""How KV cache gets from a context worker to a generation worker.

It has a TCP port of its own, so that it works the same behind any frontend. One connection carries
one hand-off: a `Claim`, then a `Grant` and the KV cache in its engine's format, or else a `Denial`.
Each message is JSON after a four-byte length. transceiver.py has both ends.
"""

import asyncio
import secrets
from collections.abc import Sequence
from hashlib import sha256
from typing import Literal

import msgspec

from disagg_server.worker.engine import KV_TRANSFER_FAILED, Handoff, RequestError, Token
from disagg_server.worker.model import pack_tokens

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
                raise transfer_failed(
                    "encoded_opaque_state was not made by this kind of worker"
                ) from None
        if handoff.generation_first and handoff.context_endpoint:
            return cls.issue(handoff.context_endpoint, handoff)
        missing = "ctx_info_endpoint" if handoff.generation_first else "encoded_opaque_state"
        raise RequestError(f"a generation_only request needs {missing}", param=missing)

    def encode(self) -> bytes:
        return msgspec.json.encode(self)


class Claim(msgspec.Struct, frozen=True):
    """Asks for a lease. With `wait`, its prefill may not have ended yet."""

    lease: str
    model: str
    prompt_digest: str
    wait: bool


class Grant(msgspec.Struct, frozen=True, tag=True):
    """The KV cache follows."""

    first_token: Token


class Denial(msgspec.Struct, frozen=True, tag=True):
    """No KV cache follows. `DENIALS` explains each reason."""

    reason: Literal["gone", "model", "prompt"]


def prompt_digest(prompt: Sequence[int]) -> str:
    return sha256(pack_tokens(prompt)).hexdigest()


def transfer_failed(cause: str) -> RequestError:
    return RequestError(f"KV cache transfer failed: {cause}", code=KV_TRANSFER_FAILED)


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.json.encode(message)
    return len(body).to_bytes(4) + body


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    size = int.from_bytes(await reader.readexactly(4))
    if size > MAX_MESSAGE_BYTES:
        raise ValueError("not a KV transfer message")
    return await reader.readexactly(size)
