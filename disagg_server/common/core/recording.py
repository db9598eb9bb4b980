"""The format in which the proxy records its traffic, and the planner reads it."""

from typing import Annotated

from msgspec import Meta, Struct

FORMAT, VERSION = "disagg-server-trace", 1
HASHED_TOKENS = 256  # about so many tokens lie between two hashes

_Tokens = Annotated[int, Meta(ge=0, lt=2**32)]
_Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class RecordedRequest(Struct, omit_defaults=True, gc=False):
    """One line of a recording. Each names the format, so files can be cut and joined."""

    format: str
    version: int
    timestamp: _Seconds  # of its arrival, in Unix time
    seconds: _Seconds  # until its answer ended
    input_length: _Tokens
    output_length: _Tokens
    model: str | None = None
    tenant: str = ""
    conversation: int | None = None  # the salted hash of the id that its client gave
    hashed_tokens: _Tokens = 0  # how much of the prompt `hash_ids` cover
    hash_ids: tuple[int, ...] = ()  # each is of the prompt up to there
