"""Time that moves only when a test says so, for a proxy that otherwise runs for real."""

from time import monotonic

from disagg_server.planner.simulator.clock import SimClock
from tests.support.waiting import loop_turns


class ManualClock(SimClock):
    """Stands in for the proxy's `Clock`: request deadlines, heartbeats, stalls and routing.

    A test can then use the default limits, and neither waits for them nor races them.
    """

    def __init__(self):
        super().__init__()
        self.run(monotonic())  # the proxy compares some of its times with the real clock's

    async def advance(self, seconds):
        """The proxy first handles what it has been sent, and afterwards what has fallen due."""
        await loop_turns()
        self.run(self.time() + seconds)
        await loop_turns()

    def hangs_for(self, seconds):
        """A scripted handler that never answers, while that much time passes."""

        async def handler(call):
            await self.advance(seconds)
            await call.left.wait()

        return handler
