"""Which worker suffers what, and when. A pair of workers that can hand off always stays up."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import combinations, cycle

from benchmarks.chaos import traffic
from benchmarks.chaos.fleet import Fleet, Server
from benchmarks.chaos.usage import POISONING

# A worker that is back counts as up once the proxy has had this long to find out.
_SETTLE_SECONDS = 1.5
_STATUSES = (429, 500, 400, 503)
_POISON_EVERY, _RACKS_EVERY = 9, 16  # turns
_MAX_POISONED = 2


@dataclass(frozen=True)
class Pace:
    gap: tuple[float, float]  # seconds between faults
    length: tuple[float, float]  # of a freeze or a run of errors. A hang lasts three times as long
    recovery: float  # the proxy's longest wait before it tries a worker or a pair again


class Havoc:
    """Starts faults, which overlap, and counts them."""

    def __init__(self, fleet: Fleet, pace: Pace, chance: random.Random) -> None:
        self.faults: Counter[str] = Counter()
        self.escaped: list[str] = []  # poison requests that were not stopped as they should be
        self._fleet = fleet
        self._roles = {"generation": fleet.generation, "context": fleet.context}
        self._down: set[Server] = set()
        self._split = False  # into two racks, with no hand-off between them
        self._changed = asyncio.Condition()
        self._pace = pace
        self._chance = chance
        self._statuses = cycle(_STATUSES)

    async def run(self, until: asyncio.Event) -> None:
        """Returns with every worker up again."""
        kinds = cycle(("killed", "frozen", "restarted", "hung", "failing"))
        async with asyncio.TaskGroup() as faults:
            for turn, role in enumerate(cycle(self._roles), 1):
                await asyncio.sleep(self._chance.uniform(*self._pace.gap))
                if until.is_set():
                    return
                if turn % _POISON_EVERY == 0:
                    for victim in await self._poison(role, turn):
                        faults.create_task(self._suffer(victim, victim.kill_for, 0))
                elif turn % _RACKS_EVERY == 2 and not self._split:
                    await self._until(lambda: self._survives(set(), split=True))
                    self._split = True
                    faults.create_task(self._split_racks())
                elif victims := [
                    one
                    for one in self._roles[role]
                    if one not in self._down and self._survives({one}, split=self._split)
                ]:
                    victim = self._chance.choice(victims)
                    self._down.add(victim)
                    faults.create_task(self._strike(victim, next(kinds)))

    def _survives(self, victims: set[Server], *, split: bool) -> bool:
        context, generation = (
            {n % 2 if split else 0 for n, one in enumerate(role) if one not in self._down | victims}
            for role in self._roles.values()
        )
        return bool(context & generation)

    async def _until(self, condition: Callable[[], bool]) -> None:
        async with self._changed:
            await self._changed.wait_for(condition)

    async def _strike(self, victim: Server, kind: str) -> None:
        self.faults[kind] += 1
        status = next(self._statuses) if kind == "failing" else None
        fault, seconds = {
            "killed": (victim.kill_for, (0, 2)),
            "frozen": (victim.freeze_for, self._pace.length),
            "restarted": (victim.restart_after, (0, 0.5)),
            "hung": (lambda seconds: victim.hang_for(3 * seconds), self._pace.length),
            "failing": (lambda seconds: victim.fail_for(status, seconds), self._pace.length),
        }[kind]
        settle = self._pace.recovery if kind in ("hung", "failing") else 0
        await self._suffer(victim, fault, self._chance.uniform(*seconds), settle)

    async def _suffer(
        self,
        victim: Server,
        fault: Callable[[float], Awaitable[None]],
        seconds: float,
        settle: float = 0,
    ) -> None:
        await fault(seconds)
        await asyncio.sleep(_SETTLE_SECONDS + settle)
        async with self._changed:
            self._down.remove(victim)
            self._changed.notify_all()

    async def _split_racks(self) -> None:
        self.faults["split into racks"] += 1
        context = self._fleet.context
        for number, server in enumerate(self._fleet.generation):
            await server.isolate_from(context[1 - number % 2 :: 2])
        await asyncio.sleep(self._pace.length[1])
        for server in self._fleet.generation:
            await server.isolate_from([])
        async with self._changed:
            self._split = False
            self._changed.notify_all()

    async def _poison(self, role: str, serial: int) -> list[Server]:
        """Sent three times, as an SDK would. Gives the workers that it crashed."""
        servers = self._roles[role]
        pairs = list(map(set, combinations(servers, _MAX_POISONED)))
        await self._until(
            lambda: (
                self._down.isdisjoint(servers)
                and all(self._survives(pair, split=self._split) for pair in pairs)
            )
        )
        self.faults["poison requests"] += 1
        body = traffic.poison(role, serial, self._chance)
        outcomes = [await traffic.ask(self._fleet.proxy.port, body, POISONING) for _ in range(3)]
        dead = [server for server in servers if server.process.obituary()]
        self.faults["crashed by poison"] += len(dead)
        if len(dead) > _MAX_POISONED or outcomes[-1].status != 422:
            self.escaped.append(f"{body} crashed {len(dead)} and got {outcomes[-1]}")
        self._down.update(dead)
        return dead
