"""Work that outlives its request, such as releasing a hand-off after the client has left."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")


class Background:
    """A set of background tasks. It logs their failures, and waits for them at shutdown."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def close(self, grace: float) -> None:
        """Wait up to `grace` seconds for all tasks, new ones included, then cancel the rest."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + grace
        while self._tasks:
            _, late = await asyncio.wait(self._tasks, timeout=max(deadline - loop.time(), 0))
            for task in late:
                task.cancel()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task failed", exc_info=error)
