"""What a serving process tells its peers about its load.

Messages pass through a store that others may read, so they hold only numbers and hashes. They hold
no time of day or clock reading, since machines' clocks differ. A new field goes last and has a
default, which older readers skip. Any other change needs a new `VERSION`.
"""

from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from disagg_server.proxy.routing.prompt import Scope

VERSION = 1
_HEADER = bytes([VERSION])

Count = Annotated[int, Meta(ge=0, le=1 << 40)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]

# By lease: the model and headers that plugins' hooks are given. They are the client's text, so
# they travel beside a message, and only between the processes of one replica.
PluginFacts = Mapping[int, tuple[str | None, Mapping[str, str] | None]]


class PackedPrompt(Struct, array_like=True, gc=False):
    """A `Prompt`'s blocks. `PromptPacker` makes and reads it."""

    chunks: list[int]  # the leading blocks, which peers have had before
    keys: bytes  # of the rest
    hashes: bytes
    block_tokens: Count
    text_bytes: Count
    scope: Scope | None  # None for the base scope


class Opened(Struct, array_like=True, gc=False):
    """A lease that has begun."""

    id: int
    worker: int  # a hash of its pool, role, address and rank
    size: Count
    tokens: Count
    hit: Count
    prompt: Count | None  # its place in `Update.prompts`
    conversation: int | None  # a hash of its id
    prefills_locally: bool


class Closed(Struct, array_like=True, gc=False):
    """A lease that has ended."""

    id: int
    finished: bool
    prompt_tokens: int | None
    cached_tokens: int | None
    timing: tuple[Seconds, Seconds, Count] | None


class Held(Struct, array_like=True, gc=False):
    """A `PeerPrompt`."""

    priority: int
    rank: Annotated[float, Meta(ge=-1e9, le=1e9)]
    work: Seconds
    bonuses: dict[int, Seconds]


class Learnt(Struct, array_like=True, gc=False):
    """What a `Backlog` knows of its workers."""

    samples: Count
    speed: tuple[Seconds, Seconds, Seconds]
    concurrency: Annotated[int, Meta(ge=1)] | None


class Queue(Struct, array_like=True, gc=False):
    """One pool's `PrefillQueue`. It replaces the last that was sent."""

    pool: int  # a hash of its name
    held: list[Held]
    learnt: Learnt


class Totals(Struct, array_like=True):
    """All of a process's load. It corrects whatever a lost message has left wrong."""

    leases: list[Opened]  # without their prompts
    lacks_chunks: bool  # asks peers to send whole prompts again


class Update(Struct, array_like=True):
    """The changes since a process's last message."""

    replica: int
    process: int
    sequence: int
    prompts: list[PackedPrompt]
    opened: list[Opened]
    closed: list[Closed]
    totals: Totals | None
    queues: list[Queue] = []  # those that have changed, or all if there are totals


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Update).decode


def encode(update: Update) -> bytes:
    return _HEADER + _encode(update)


def decode(data: bytes) -> Update:
    """Raises `ValueError` for anything but an update of this version."""
    if not data.startswith(_HEADER):
        raise ValueError(f"it is not of version {VERSION}")
    return _decode(memoryview(data)[1:])
