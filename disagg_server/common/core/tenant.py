"""Who a request is from, as far as scheduling needs to know."""

from msgspec import Struct


class Tenant(Struct, frozen=True, gc=False):
    """A team that shares the fleet. Higher priority goes first, and equals share by weight."""

    name: str
    priority: int = 0
    weight: float = 1.0


# Every request of a proxy without tenants, and those that carry one of the plain `api_keys`.
NO_TENANT = Tenant("")
