"""What the supervisor and the serving processes say to each other, beside the coordinator's own."""

from typing import Literal, NamedTuple

from disagg_server.common.config.models import Config
from disagg_server.common.core.address import Address
from disagg_server.proxy.health.worker_health import HealthStatus
from disagg_server.proxy.membership.messages import ControlEvent


class Welcome(NamedTuple):
    config: Config
    number: int  # from 0. A replacement has the number of the process that it replaces
    log_level: int
    so_far: list[ControlEvent | HealthStatus]


class Leases(NamedTuple):
    """One process's, for the others to mirror. The supervisor does not look inside."""

    number: int
    pickled: bytes


class Replaced(NamedTuple):
    """The leases of that process are void, and its successor knows none of yours."""

    number: int


class Stop(NamedTuple):
    how: Literal["drain", "stop", "now"]


class AskCounts(NamedTuple):
    pass


class AskAnswers(NamedTuple):
    """Has this worker just answered a request?"""

    address: Address
