"""A worker as the proxy knows it."""

from dataclasses import dataclass, field
from typing import Any

from disagg_server.common.core.address import Address
from disagg_server.common.core.roles import Role


@dataclass(eq=False, slots=True)
class Worker:
    """One data-parallel rank of one address, in one role. A mixed worker appears in each pool."""

    address: Address
    role: Role
    rank: int | None = None  # None unless the address has several
    in_flight: int = 0
    mirrored: int = 0  # how many of those are another process's, of this replica or another
    bytes_in_flight: int = 0  # of those requests' bodies: a stand-in for their prompt tokens
    draining: bool = False  # it gets no new requests. Call `Pool.set_workers` after a change
    prefilling_until: float = 0.0  # when a generation worker's overflow prefills should end
    model: str | None = None  # what it calls its base model
    listed: frozenset[str] = frozenset()  # every name that it serves, adapters included
    version: str | None = None  # of its engine
    server_info: dict[str, Any] = field(default_factory=dict)
    unknown_fields: frozenset[str] = frozenset()  # hand-off fields that its version rejects
