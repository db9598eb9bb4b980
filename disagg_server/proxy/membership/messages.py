"""The coordinator's events for the serving processes, and their commands to it."""

from typing import Any, Literal

from msgspec import Struct

from disagg_server.common.core.kv_events import KvEvent
from disagg_server.common.core.roles import Role
from disagg_server.proxy.membership.sources.store import StoreCall
from disagg_server.proxy.telemetry.timings import Entry


class WorkerStatus(Struct, frozen=True):
    """One worker in one role, as the serving processes and the admin API see it."""

    url: str
    role: Role
    state: Literal["joining", "serving", "draining"]
    problem: str | None  # why it is still joining, or why it stays although it is no longer listed
    ids: frozenset[str]  # its registration ids
    restarts: int
    model: str | None
    server_info: dict[str, Any]


class MembershipSnapshot(Struct, frozen=True):
    """All workers at one moment. Each snapshot replaces the one before."""

    dialect: str | None = None  # None until the first workers have joined
    workers: tuple[WorkerStatus, ...] = ()
    base_models: frozenset[str] = frozenset()
    warnings: tuple[str, ...] = ()  # what the operator should correct, for as long as it holds


class CacheUpdate(Struct, frozen=True, gc=False):
    """One KV cache event from the worker at `url`."""

    url: str
    event: KvEvent


class KvReaderStatus(Struct, frozen=True):
    """Whether a worker's KV events are being read, and how often some were lost."""

    url: str
    live: bool
    gaps: dict[str, int]  # by reason


ControlEvent = MembershipSnapshot | CacheUpdate | KvReaderStatus


Action = Literal["add", "drain", "remove", "move"]


class Edit(Struct, frozen=True):
    """An admin API command that changes the desired workers."""

    action: Action
    url: str
    role: Role | None  # None means any role. For a move, it is the new role


class Refresh(Struct, frozen=True):
    """Describe an ejected worker again before it is readmitted, since it may have restarted.

    The new snapshot is published before the command returns.
    """

    url: str


class JoinTimings(Struct, frozen=True):
    """Join the proxy's timings with the workers' own records, for `/perf_metrics`."""

    entries: list[Entry]


Command = Edit | Refresh | JoinTimings | StoreCall
