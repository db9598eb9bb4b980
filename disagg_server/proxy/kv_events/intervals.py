"""Polling intervals, timeouts and back-off for the readers of KV events."""

import asyncio
import random
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Intervals:
    """A reader's polling intervals and timeouts, in seconds."""

    busy: float = 0.05  # between polls while events flow
    idle: float = 0.1  # between polls once they stop; also the first wait after a failure
    quiet: float = 5.0  # between checks of a worker that has long been silent, or is down
    rare: float = 30.0  # between checks of a worker that does not publish
    blocking: float = 1.0  # an empty poll that takes this long has waited for events
    read: float = 30.0  # for a worker's HTTP reply
    connect: float = 5.0  # for a connection, or for a ZMQ publisher to appear
    replay: float = 10.0  # for a whole replay
    replay_silence: float = 2.0  # for its next message

    def after_silence(self, seconds: float) -> float:
        return min(max(self.idle, seconds / 20), self.quiet)


async def pause(seconds: float) -> None:
    """Sleep with jitter, so that readers that started together do not poll together."""
    await asyncio.sleep(seconds * random.uniform(0.9, 1.1))
