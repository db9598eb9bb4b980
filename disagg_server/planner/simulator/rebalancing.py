"""Replays `proxy.rebalance`: the proxy's own meter and decisions, with simulated moves."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from disagg_server.common.core.roles import ROLES, Role
from disagg_server.planner.simulator.admission import AdmissionReplay, Clients, Result
from disagg_server.planner.simulator.baselines import SimRoutingRequest
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.simulator.replay import percentile
from disagg_server.planner.simulator.speeds import Speeds
from disagg_server.planner.trace.model import Trace, TraceRequest
from disagg_server.proxy.rebalancing.balance import Balance, sample_seconds
from disagg_server.proxy.rebalancing.meter import Meter
from disagg_server.proxy.rebalancing.plan import Move, other
from disagg_server.proxy.routing.lease import Lease, PoolObserver
from disagg_server.proxy.routing.worker import Worker

_PERCENTILES = (("p50", 50), ("p90", 90), ("p99", 99))
_MAX_MOVES_SHOWN = 20
_IDLE_DWELLS = 10  # after so long with no request, nothing is left to forget


class Moved(NamedTuple):
    """A move, and when its worker began to drain."""

    at: float
    move: Move


class SimRebalancer(PoolObserver):
    """Rebalances the workers of one replay. A moved worker gets its new role's speeds."""

    def __init__(self, scenario: Scenario[Speeds], trace: Trace, replay: AdmissionReplay) -> None:
        config = scenario.config
        [(self._router, scheduler)] = replay.proxies
        self.moves: list[Moved] = []
        self.balance = Balance(config, legs_overlap=False)
        self._meter = Meter(self._router, scheduler, trace.tokens_per_block, legs_overlap=False)
        self._cluster, self._clock = replay.cluster, replay.cluster.clock
        self._moves_workers = config.proxy.rebalance
        self._interval = sample_seconds(config)
        self._idle_seconds = _IDLE_DWELLS * config.proxy.rebalance_dwell
        self._active_at, self._ticking = 0.0, False
        self._decodes_from: dict[int, float] = {}  # by the identity of the trace's request
        replay.on_send = self._arrived
        for role in ROLES:
            self._router.pool(role).observers.append(self)

    def on_assigned(self, lease: Lease) -> None:
        if lease.worker.role == "generation":
            self._decodes_from[id(_traced(lease))] = self._clock.time()

    def on_released(self, lease: Lease) -> None:
        request, now = _traced(lease), self._clock.time()
        self._active_at = now
        if lease.worker.role == "generation":
            started_at = self._decodes_from.pop(id(request), now)
            if lease.finished:
                self._meter.answered(now - started_at, request.output_tokens)
        elif id(request) in self._decodes_from:  # its generation worker was reserved
            self._decodes_from[id(request)] = now

    def _arrived(self) -> None:
        self._active_at = self._clock.time()
        if not self._ticking:
            self._meter.take()  # the time in which nothing happened
            self._tick_later()
        self._meter.arrivals += 1

    def _tick_later(self) -> None:
        """Ticks stop in a long silence, or the replay would never end."""
        now = self._clock.time()
        self._ticking = now - self._active_at < self._idle_seconds
        if self._ticking:
            self._clock.call_at(now + self._interval, self._tick)

    def _tick(self) -> None:
        for url, standing in list(self.balance.moving.items()):
            if not (worker := self._worker(url, other(standing.role))).in_flight:
                self._switch(worker)
        self.balance.add(self._meter.take())
        for move in self.balance.moves(lambda _: self._moves_workers):
            self.moves.append(Moved(self._clock.time(), move))
            pool = self._router.pool(other(move.role))
            self._worker(move.url, pool.role).draining = True
            pool.set_workers(pool.workers)
        self._tick_later()

    def _worker(self, url: str, role: Role) -> Worker:
        return next(each for each in self._router.pool(role).workers if each.address.url == url)

    def _switch(self, worker: Worker) -> None:
        old, new = self._router.pool(worker.role), self._router.pool(other(worker.role))
        old.set_workers([each for each in old.workers if each is not worker])
        moved = Worker(worker.address, new.role)
        self._cluster.start_worker(new.role, [moved])
        new.set_workers([*new.workers, moved])
        self.balance.ended(worker.address.url, worked=True)


def _traced(lease: Lease) -> TraceRequest:
    assert isinstance(lease.request, SimRoutingRequest)
    return lease.request.traced


def compare(
    scenario: Scenario[Speeds], trace: Trace, clients: Clients, speed: float
) -> dict[str, Any] | None:
    """The config's split beside rebalancing from it, as data. None unless the config rebalances."""
    if not scenario.config.proxy.rebalance:
        return None
    fixed = AdmissionReplay(scenario, trace, clients).run(speed)
    replay = AdmissionReplay(scenario, trace, clients)
    rebalancer = SimRebalancer(scenario, trace, replay)
    rebalanced = replay.run(speed)
    return {
        "fixed": _summary(fixed),
        "rebalanced": _summary(rebalanced),
        "moves": [
            {"seconds": at, "role": move.role, "reason": move.reason}
            for at, move in rebalancer.moves
        ],
    }


def _summary(results: Sequence[Result]) -> dict[str, Any]:
    answered = [each for each in results if each.ended_at < math.inf]
    gaps = [
        (each.ended_at - each.first_token_at) / (each.request.output_tokens - 1)
        for each in answered
        if each.request.output_tokens > 1
    ]
    return {
        "answered": len(answered),
        "first_token_seconds": _percentiles([r.first_token_at - r.arrived_at for r in answered]),
        "inter_token_seconds": _percentiles(gaps),
    }


def _percentiles(values: list[float]) -> dict[str, float | None]:
    values.sort()
    return {name: percentile(values, at) if values else None for name, at in _PERCENTILES}


def as_text(data: dict[str, Any], speed: float) -> str:
    names = [name for name, _ in _PERCENTILES]
    rows = [["split", "answered", *(f"{what} {n}" for what in ("TTFT", "ITL") for n in names)]]
    for split in ("fixed", "rebalanced"):
        row = [split, f"{data[split]['answered']:,}"]
        for key, scale in (("first_token_seconds", 1), ("inter_token_seconds", 1000)):
            row += ("-" if t is None else f"{scale * t:.2f}" for t in data[split][key].values())
        rows.append(row)
    moves = data["moves"]
    lines = [f"With proxy.rebalance, through the scheduler, at {speed:g}x:", ""]
    lines += (row[0].ljust(12) + "".join(cell.rjust(10) for cell in row[1:]) for row in rows)
    lines += ["", "TTFT is in seconds, and ITL in ms. The tables above keep the config's split."]
    lines.append(f"{len(moves):,} move{'s' * (len(moves) != 1)}{':' if moves else '.'}")
    for move in moves[:_MAX_MOVES_SHOWN]:
        lines.append(f"At {move['seconds']:,.0f} s, to {move['role']}: {move['reason']}.")
    if len(moves) > _MAX_MOVES_SHOWN:
        lines.append("--json has them all.")
    return "\n".join(lines)
