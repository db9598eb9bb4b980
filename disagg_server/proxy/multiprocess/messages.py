"""Messages between the serving processes and their hub, besides the coordinator's.

`Leases`, `Spending`, `Heartbeat` and `AskTraffic` also go to other replicas. Any change to them
but a last field with a default needs a new `records.VERSION`.
"""

from typing import Any, Literal, NamedTuple, Protocol

from msgspec import Struct

from disagg_server.common.config.models import Config
from disagg_server.common.core.address import Address
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.membership.messages import ControlEvent
from disagg_server.proxy.multiprocess.statistics import Collect, Counts
from disagg_server.proxy.routing.replicas.messages import PluginFacts
from disagg_server.proxy.tenants.accounts import Account, Usage


class Welcome(NamedTuple):
    """The supervisor's first message: all that a new process needs to start."""

    config: Config
    replica: str  # the name of this one
    number: int  # from 0. A replacement has the number of the process that it replaces
    log_level: int
    past_events: list[ControlEvent | HealthStatus]
    accounts: dict[str, Account]  # what each tenant has spent of its quotas
    salt: bytes  # of the hashes that `proxy.record_dir` gets


class Leases(Struct, array_like=True):
    """A message of one process's `Mirror`, for the others'. The hub only relays it."""

    data: bytes
    facts: PluginFacts | None = None  # None if it goes through the store


class Spending(Struct, array_like=True):
    """What one process has taken of the quotas, by tenant.

    It comes back to its sender, which by then has been sent all that came before it.
    """

    replica: str
    number: int
    usage: dict[str, Usage]
    is_awaited: bool  # by a request, since its tenant is near a limit


class Heartbeat(Struct, frozen=True):
    """What a replica says of itself, each second. `/cluster_info` shows all but `digests`."""

    version: str
    age_seconds: float = 0.0
    processes: int = 0
    is_ready: bool = False
    draining: bool = False
    in_flight: int = 0
    queued: int = 0
    requests: dict[str, int] = {}  # that have ended, by outcome
    output_tokens: int = 0
    digests: dict[str, bytes] = {}  # of the settings that all replicas must agree on, by name


class ReplicaStatus(NamedTuple):
    name: str
    silent_seconds: float
    heartbeat: Heartbeat


class SharedState(Struct, frozen=True):
    """The store and the replicas, as one replica sees them. Sent each second, and on a change."""

    url: str
    prefix: str
    problem: str | None  # why the store is away
    name: str  # of this replica
    leader: str | None
    replicas: tuple[ReplicaStatus, ...]  # while the store is away, the last known
    count: int  # of the replicas, with any that only `proxy.replicas` tells of
    shares_quotas: bool  # if not, the store is away or slow, and each replica keeps to its share
    outages: int
    skipped_records: int
    lost: tuple[str, ...]  # the replicas that went silent lately, and have not been replaced
    differences: tuple[str, ...]  # a sentence for each setting in which another replica differs


PeerMessage = Leases | Spending | SharedState


class Processes(Protocol):
    """A replica's serving processes, as their hub reaches them."""

    def publish(self, event: ControlEvent) -> None: ...

    def relay(self, message: PeerMessage) -> None: ...

    async def counts(self) -> Counts | None:
        """Their sum. None until one has reported."""

    async def collect(self, query: Collect) -> list[Any]: ...


class Replaced(NamedTuple):
    """That process died or is new: drop its requests, and publish all of yours again."""

    number: int


class Stop(NamedTuple):
    """Shut down: after the grace period, without it, or without waiting for requests either."""

    how: Literal["drain", "stop", "now"]


class AskCounts(NamedTuple):
    """Asks a child for its `Counts`, or the supervisor for their sum."""


class AskTraffic(Struct):
    """Asks the supervisor for the `Traffic` of all replicas, or another replica for its own."""


class CollectEverywhere(NamedTuple):
    """Asks the supervisor for the records of all replicas."""

    query: Collect


class StoreCall(NamedTuple):
    """A call to a method of the supervisor's response store."""

    method: Literal["put", "get", "delete"]
    owner: str
    argument: object


class AskAnswers(NamedTuple):
    """Has this worker just answered a request?"""

    address: Address
