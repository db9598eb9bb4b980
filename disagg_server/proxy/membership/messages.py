"""The coordinator's news for the serving processes, and their commands to it."""

from typing import Any, Literal

from msgspec import Struct

from disagg_server.common.core.kv_events import KvEvent
from disagg_server.common.core.roles import Role
from disagg_server.proxy.membership.sources.store import StoreCall
from disagg_server.proxy.telemetry.timings import Entry


class WorkerStatus(Struct, frozen=True):
    url: str
    role: Role
    state: Literal["joining", "serving", "draining"]
    problem: str | None  # why it is still joining, or why it stays although it is no longer listed
    ids: frozenset[str]  # under which it has registered
    restarts: int
    model: str | None
    server_info: dict[str, Any]


class MembershipSnapshot(Struct, frozen=True):
    """The whole membership."""

    dialect: str | None = None  # None until enough workers have been met to tell
    listings: tuple[WorkerStatus, ...] = ()
    base_models: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()  # what the operator should correct, for as long as it holds


class CacheUpdate(Struct, frozen=True, gc=False):
    url: str
    event: KvEvent


class KvReaderStatus(Struct, frozen=True):
    url: str
    live: bool
    gaps: dict[str, int]  # by reason


ControlEvent = MembershipSnapshot | CacheUpdate | KvReaderStatus


Action = Literal["add", "drain", "remove", "move"]


class Edit(Struct, frozen=True):
    action: Action
    url: str
    role: Role | None  # None: whichever it has. For a move, the new one


class Refresh(Struct, frozen=True):
    """The worker is back, perhaps restarted. News of that comes before the answer."""

    url: str


class JoinTimings(Struct, frozen=True):
    entries: list[Entry]


Command = Edit | Refresh | JoinTimings | StoreCall
