"""Which worker suffers what, and when."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass

from benchmarks.chaos.fleet import Fleet, Server

# A worker that is back counts as up once the proxy has had this long to find out.
_SETTLE_SECONDS = 1.5


@dataclass(frozen=True)
class Pace:
    gap: tuple[float, float]  # seconds between faults
    freeze: tuple[float, float]


class Havoc:
    def __init__(self, fleet: Fleet, pace: Pace, chance: random.Random) -> None:
        self.faults: Counter[str] = Counter()
        self._up = [list(fleet.generation), list(fleet.context)]
        self._pace = pace
        self._chance = chance

    async def run(self, until: asyncio.Event) -> None:
        """Returns with every worker up again."""
        chance, turn = self._chance, 0
        async with asyncio.TaskGroup() as faults:
            while not until.is_set():
                await asyncio.sleep(chance.uniform(*self._pace.gap))
                up = self._up[turn % 2]
                if len(up) > 1:
                    victim = up.pop(chance.randrange(len(up)))
                    faults.create_task(self._strike(victim, up, turn % 3))
                turn += 1

    async def _strike(self, victim: Server, up: list[Server], kind: int) -> None:
        name, fault, seconds = (
            ("killed", victim.kill_for, (0, 2)),
            ("frozen", victim.freeze_for, self._pace.freeze),
            ("restarted", victim.restart_after, (0, 0.5)),
        )[kind]
        self.faults[name] += 1
        await fault(self._chance.uniform(*seconds))
        await asyncio.sleep(_SETTLE_SECONDS)
        up.append(victim)
