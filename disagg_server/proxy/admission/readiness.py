"""Whether the proxy takes requests: some model needs enough healthy workers."""

import asyncio
import logging

from disagg_server.common.core.roles import ROLES
from disagg_server.proxy.models.dispatch import not_ready
from disagg_server.proxy.models.table import STARTING, ModelTable

log = logging.getLogger(__name__)


class Readiness:
    """The state behind /health. It also logs each model's changes."""

    def __init__(self, *, logs_changes: bool) -> None:
        self.problem: str | None = STARTING  # None when ready
        self.draining = False  # shutdown has begun: /health fails, but requests are still served
        self._logs_changes = logs_changes
        self._ready = asyncio.Event()
        self._ready_models: set[str] = set()

    def check(self) -> None:
        """Raises a 503 until the first workers have joined, and while no model is ready."""
        if self.problem:
            raise not_ready("The cluster", self.problem)

    async def wait(self) -> None:
        await self._ready.wait()

    def update(self, table: ModelTable) -> None:
        """Call this after a change in membership or health."""
        self.problem = table.problem
        self._ready.clear() if self.problem else self._ready.set()
        ready = {name for name, model in table.models.items() if model.problem is None}
        if self._logs_changes:
            for name in sorted(ready ^ self._ready_models):
                _log_change(table, name)
        self._ready_models = ready


def _log_change(table: ModelTable, name: str) -> None:
    model, which = table.models.get(name), f" to serve {name}" if table.snapshot.strict else ""
    if model is not None and model.problem is None:
        counts = (model.healthy(role) for role in ROLES)
        log.info("Ready%s, with %d context and %d generation workers", which, *counts)
    elif which or table.problem:
        log.warning("Not ready%s: %s", which, model.problem if model else "it has no workers")
