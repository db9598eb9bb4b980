"""Whether the proxy takes requests: each role needs enough healthy workers."""

import asyncio
import logging
from collections.abc import Mapping

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import Role
from disagg_server.proxy.routing.router import Router

log = logging.getLogger(__name__)


class Readiness:
    """The state behind /health, and behind the 503 that a request gets while workers are short."""

    def __init__(self, router: Router, needed: Mapping[Role, int], *, logs_changes: bool) -> None:
        self.needed = needed
        self.problem: str | None = "some workers are still starting"  # None when ready
        self.draining = False  # shutdown has begun: /health fails, but requests are still served
        self._router = router
        self._logs_changes = logs_changes
        self._ready = asyncio.Event()

    def check(self) -> None:
        """Raises a 503 until the first workers have joined, and while a role has too few."""
        if self.problem:
            raise ApiError(
                503,
                f"The cluster is not ready: {self.problem}.",
                code="not_ready",
                headers=((b"retry-after", b"1"),),
            )

    async def wait(self) -> None:
        await self._ready.wait()

    def update(self) -> None:
        """Count the healthy workers again, after a change in membership or health."""
        context, generation = self._router.context, self._router.generation
        was_ready, self.problem = not self.problem, None
        for pool in (generation, context):
            if (count := len(pool.usable)) < (needed := self.needed[pool.role]):
                self.problem = f"{count} {pool.role} workers are healthy, and it needs {needed}"
        if self.problem and was_ready:
            self._ready.clear()
            if self._logs_changes:
                log.warning("Not ready: %s", self.problem)
        elif not self.problem and not was_ready:
            self._ready.set()
            if self._logs_changes:
                counts = len(context.usable), len(generation.usable)
                log.info("Ready, with %d context and %d generation workers", *counts)
