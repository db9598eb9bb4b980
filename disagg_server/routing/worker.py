"""A worker as the proxy knows it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from disagg_server.core.address import Address

Role = Literal["context", "generation"]


@dataclass(eq=False, slots=True)
class Worker:
    """One address in one role. A mixed worker appears once in each pool."""

    address: Address
    role: Role
    in_flight: int = 0
    bytes_in_flight: int = 0  # of those requests' bodies: a stand-in for their prompt tokens
    model: str | None = None  # what it calls its base model
    server_info: dict[str, Any] = field(default_factory=dict)
    unknown_fields: frozenset[str] = frozenset()  # hand-off fields that its version rejects
