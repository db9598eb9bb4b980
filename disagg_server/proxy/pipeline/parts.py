"""Runs the parts of a fanned-out request side by side, as far as the proxy's limits allow."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol

from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.common.core.request import Request

# Every part sends its own copy of the body. This bounds one request's copies in flight.
_MAX_BYTES = 32 << 20
_STARTED_IN_A_TURN = 8  # of the event loop. A thousand at once would hold up others for 50 ms


class Slots(Protocol):
    """The limit on concurrent requests."""

    def enter(self) -> bool:
        """Take a slot if one is free."""

    def leave(self) -> None: ...


async def run_parts(
    parts: Sequence[Request], run: Callable[[int], Coroutine[Any, Any, None]], slots: Slots
) -> None:
    """`run` takes a part's index. The first failure cancels the other parts, and is raised.

    One part at a time uses the request's own slot, so the request always gets on. Each further
    part needs a free slot, and gives it back at its end, to the head of the queue if there is one.
    """
    most = max(_MAX_BYTES // max(part.size for part in parts), 1)
    waiting = deque(range(len(parts)))
    running: set[asyncio.Task[None]] = set()
    ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()

    def on_end(task: asyncio.Task[None]) -> None:
        running.remove(task)
        if running:
            slots.leave()
        # A fault of our own keeps its traceback, for the log.
        if not task.cancelled() and isinstance(error := task.exception(), ApiError):
            drop_tracebacks(error)
        ended.put_nowait(task)

    try:
        while waiting or running or not ended.empty():
            while ended.empty() and waiting and len(running) < most:
                if running and not slots.enter():
                    break
                task = asyncio.create_task(run(waiting.popleft()))
                running.add(task)
                task.add_done_callback(on_end)
                if len(running) % _STARTED_IN_A_TURN == 0:
                    await asyncio.sleep(0)
            (await ended.get()).result()
    finally:
        for task in running:
            task.cancel()
        if running:
            await asyncio.wait(running)
