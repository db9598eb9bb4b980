"""Messages between the supervisor and the serving processes, besides the coordinator's."""

from typing import Literal, NamedTuple

from disagg_server.common.config.models import Config
from disagg_server.common.core.address import Address
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.membership.messages import ControlEvent
from disagg_server.proxy.routing.replicas.messages import PluginFacts
from disagg_server.proxy.tenants.accounts import Account, Totals


class Welcome(NamedTuple):
    """The supervisor's first message: all that a new process needs to start."""

    config: Config
    number: int  # from 0. A replacement has the number of the process that it replaces
    log_level: int
    past_events: list[ControlEvent | HealthStatus]
    accounts: dict[str, Account]  # what each tenant has spent of its quotas
    salt: bytes  # of the hashes that `proxy.record_dir` gets


class Leases(NamedTuple):
    """A message of one process's `Mirror`, for the others'. The supervisor only relays it."""

    data: bytes
    facts: PluginFacts


class Spending(NamedTuple):
    """What one process has taken of the quotas, by tenant. The supervisor relays it."""

    number: int
    totals: dict[str, Totals]
    wants_receipt: bool  # a request waits for it, since its tenant is near a limit


class Relayed(NamedTuple):
    """The receipt for a `Spending`. Its sender has by now been sent all that came before that."""


class Replaced(NamedTuple):
    """That process died or is new: drop its requests, and publish all of yours again."""

    number: int


class Stop(NamedTuple):
    """Shut down: after the grace period, without it, or without waiting for requests either."""

    how: Literal["drain", "stop", "now"]


class AskCounts(NamedTuple):
    """Asks a child for its `Counts`, or the supervisor for their sum."""


class StoreCall(NamedTuple):
    """A call to a method of the supervisor's response store."""

    method: Literal["put", "get", "delete"]
    owner: str
    argument: object


class AskAnswers(NamedTuple):
    """Has this worker just answered a request?"""

    address: Address
