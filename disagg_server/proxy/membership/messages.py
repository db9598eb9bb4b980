"""The coordinator's events for the serving processes, and their commands to it."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

from disagg_server.common.config.models import Config
from disagg_server.common.core.kv_events import KvEvent
from disagg_server.common.core.labels import Labels
from disagg_server.common.core.roles import Role
from disagg_server.proxy.membership.sources.store import StoreCall
from disagg_server.proxy.telemetry.timings import Entry


class PoolId(NamedTuple):
    """The workers that may serve one request together."""

    model: str  # empty if the workers do not name theirs
    revision: str
    dialect: str


class WorkerStatus(Struct, frozen=True):
    """One worker in one role, as the serving processes and the admin API see it."""

    url: str
    role: Role
    state: Literal["joining", "serving", "draining"]
    problem: str | None  # why it is still joining, or why it stays although it is no longer listed
    ids: frozenset[str]  # its registration ids
    restarts: int
    revision: str
    # The rest is known once it has joined.
    pool: PoolId | None = None
    model: str | None = None  # what it calls its base model
    names: frozenset[str] = frozenset()  # by which it serves its base model
    adapters: frozenset[str] = frozenset()
    server_info: dict[str, Any] = {}
    version: str | None = None
    ranks: int = 1
    # Set if its engine can switch, and runs in the role in which it is not listed.
    switched_to: Role | None = None


class Departure(Struct, frozen=True):
    """A worker that had joined and is no longer listed, for the status page."""

    url: str
    role: Role
    model: str
    revision: str
    left_at: float  # Unix time
    is_planned: bool  # it was drained, or an operator took it out
    pool_size: int  # its model's workers in its role, just before


class MembershipSnapshot(Struct, frozen=True):
    """All workers at one moment. Each snapshot replaces the one before."""

    workers: tuple[WorkerStatus, ...] = ()
    strict: bool = False  # whether a request's `model` must be a known name
    # Every name and adapter that is expected or has been seen, whether or not it has workers now.
    known_names: frozenset[str] = frozenset()
    known_adapters: frozenset[str] = frozenset()
    cards: tuple[dict[str, Any], ...] = ()  # the union of the workers' /v1/models
    warnings: tuple[str, ...] = ()  # what the operator should correct, for as long as it holds
    departed: tuple[Departure, ...] = ()  # the latest that have not come back, oldest first

    @property
    def dialect(self) -> str | None:
        """The dialects in use, with commas between. None until the first workers have joined."""
        return ",".join(sorted({one.pool.dialect for one in self.workers if one.pool})) or None


class Reloaded(Struct, frozen=True):
    """The config has been read again. Only the settings that may change differ from before."""

    config: Config


class CacheUpdate(Struct, frozen=True, gc=False):
    """One KV cache event from the worker at `url`."""

    url: str
    event: KvEvent
    rank: int | None = None  # None: the worker has one rank, or this is for all of them


class KvReaderStatus(Struct, frozen=True):
    """Whether a worker's KV events are being read, and how often some were lost."""

    url: str
    live: bool
    gaps: dict[str, int]  # by reason


class WantedWorkers(Struct, frozen=True):
    """How many workers the load calls for."""

    counts: dict[tuple[str, Role], int]  # by model and role


ControlEvent = MembershipSnapshot | Reloaded | CacheUpdate | KvReaderStatus | WantedWorkers


Action = Literal["add", "drain", "remove", "move"]


class Edit(Struct, frozen=True):
    """An admin API command that changes the desired workers."""

    action: Action
    url: str
    role: Role | None  # None means any role. For a move, it is the new role
    labels: Labels | None = None  # for an add. None leaves them as they are


class WorkerEdits(Struct, frozen=True):
    """What the edits so far have made of one worker. Its length is the number of facts."""

    added: frozenset[Role] = frozenset()
    moved: frozenset[Role] = frozenset()  # to these
    removed: frozenset[Role] = frozenset()
    draining: frozenset[Role] = frozenset()
    labels: Labels | None = None

    def __len__(self) -> int:
        roles = (self.added, self.moved, self.removed, self.draining)
        return sum(map(len, roles)) + (self.labels is not None)

    def __str__(self) -> str:
        facts = {
            "added to": self.added,
            "moved to": self.moved,
            "removed from": self.removed,
            "drained in": self.draining,
        }
        told = (f"{fact} {role}" for fact, roles in facts.items() for role in sorted(roles))
        return ", ".join(told) or "as its sources list it"


class Refresh(Struct, frozen=True):
    """Describe a worker again, since it may have restarted or loaded an adapter.

    The new snapshot is published before the command returns.
    """

    url: str
    everywhere: bool = False  # in the other replicas too


class JoinTimings(Struct, frozen=True):
    """Join the proxy's timings with the workers' own records, for `/perf_metrics`."""

    entries: list[Entry]


Command = Edit | Refresh | JoinTimings | StoreCall
