"""One model: its revisions, and whether they can serve it."""

from collections.abc import Mapping, Sequence

from disagg_server.common.core.roles import ROLES, Role
from disagg_server.proxy.models.pool import ModelPool


class Model:
    """A model and its pools. Call `update` after a change in their workers or health."""

    def __init__(self, name: str, pools: Sequence[ModelPool] = ()) -> None:
        self.name = name
        self.pools = pools
        self.names: frozenset[str] = frozenset()
        self.adapters: frozenset[str] = frozenset()
        self.serving: Sequence[ModelPool] = ()  # the pools that may get a request
        self.problem: str | None = "it has no workers"  # None when it is ready

    def update(self, weights: Mapping[str, float]) -> None:
        complete = [pool for pool in self.pools if pool.serves()]
        serving = [pool for pool in complete if weights.get(pool.id.revision) != 0]
        self.problem = self._shortage(serving or self.pools)
        if self.problem is None and not serving:
            self.problem = (
                "proxy.revision_weights gives 0 to each revision that is healthy"
                if complete
                else "no revision has healthy workers in both roles"
            )
        self.serving = () if self.problem else serving

    def healthy(self, role: Role) -> int:
        return _healthy(self.pools, role)

    def _shortage(self, pools: Sequence[ModelPool]) -> str | None:
        for role in ROLES:
            count, needed = _healthy(pools, role), min(pool.needed(role) for pool in pools)
            if count < needed:
                return f"{count} {role} workers are healthy, and it needs {needed}"
        return None


def _healthy(pools: Sequence[ModelPool], role: Role) -> int:
    return sum(len(pool.router.pool(role).addresses) for pool in pools)
