"""When a worker is ejected, readmitted or taken for hung: default settings, simulated time."""

from dataclasses import dataclass, field

import pytest

from disagg_server.proxy.health.hangs import Hangs
from disagg_server.proxy.health.probe import ProbeResult, State
from disagg_server.proxy.health.stuck_handoffs import StuckHandoffs
from tests.support.pools import Pools


def happen(health, event, now=0):
    if event == "answer":
        health.traffic.answers += 1
        health.successes += 1
    elif event == "strike":
        health.strike(now)
    elif event.startswith("canary_"):
        health.tested(ProbeResult(State[event[7:].upper()], event), False, now)
    else:
        health.probed(ProbeResult(State[event.upper()], event), now)


@pytest.mark.parametrize(
    ("events", "with_peers", "alone"),
    [
        ("gone", True, True),
        ("unwell unwell", False, False),
        ("unwell unwell unwell", True, True),
        ("unwell unwell well unwell unwell", False, False),
        ("silent silent silent", True, True),
        ("silent silent answer silent silent", False, False),  # busy, not frozen
        ("unknown unknown unknown", False, False),
        ("strike strike", False, False),
        ("strike strike strike", True, False),
        ("strike strike answer strike strike", False, False),
        ("canary_unwell", True, True),
        ("canary_silent", True, False),
        ("canary_well", False, False),
    ],
)
@pytest.mark.parametrize("workers", [1, 3])
def test_what_ejects_a_worker(events, with_peers, alone, workers):
    pools = Pools(context=workers)
    worker = pools.context[0]
    for event in events.split():
        happen(pools.health[worker], event)
    assert (worker not in pools.router.context.usable) == (alone if workers == 1 else with_peers)


def test_each_relapse_doubles_the_wait_up_to_a_minute():
    pools = Pools()
    health, now, waits = pools.health[pools.context[0]], 0, []
    for _ in range(7):
        happen(health, "canary_unwell", now)
        waits.append(next(wait for wait in range(100) if health.may_return(now + wait)))
        now += waits[-1]
        health.readmit(now)
    assert waits == [2, 4, 8, 16, 32, 60, 60]


@pytest.mark.parametrize(
    ("ejected_by", "seconds", "room"),
    [
        ("gone", 0, 1),
        ("gone", 5, 32),
        ("gone", 10, None),
        ("canary_unwell", 600, 3),  # until it has answered a request
    ],
)
def test_a_readmitted_workers_share_grows(ejected_by, seconds, room):
    pools = Pools()
    worker = pools.context[0]
    health = pools.health[worker]
    happen(health, ejected_by)
    health.readmit(100)
    health.tick(100 + seconds)

    def is_full(in_flight):
        worker.in_flight = in_flight
        return worker not in pools.router.context.sound()

    assert next(filter(is_full, range(5000)), None) == room


@dataclass(eq=False)
class Waiting:
    """A call that never gets an answer."""

    worker: object
    pair: tuple | None = None
    size: int = 0
    moves: int = 0
    streams: bool = True
    started_at: float = 0
    has_output: bool = False
    moved: list = field(default_factory=list)

    def presume_hung(self, why, *, transfer=False):
        self.moved.append(why)


def first_moved(pools, call, answering, sweep):
    """The second at which the call is first moved, while the `answering` workers serve others."""
    pools.health[call.worker].traffic.calls.add(call)
    for now in range(1, 1000):
        for worker in answering:
            happen(pools.health[worker], "answer")
        for health in pools.health.values():
            health.tick(now)
        sweep(now)
        if call.moved:
            return now
    return None


@pytest.mark.parametrize(
    ("role", "call", "peers_answer", "second"),
    [
        ("context", {}, True, 30),
        ("context", {}, False, None),  # nothing shows that a peer would do better
        ("context", {"size": 400_000}, True, 50),
        ("context", {"moves": 1}, True, 120),
        ("context", {"moves": 2}, True, 480),
        ("generation", {}, True, 30),
        ("generation", {"streams": False}, True, None),  # it may be a long answer
    ],
)
def test_when_a_request_is_moved_off_a_silent_worker(role, call, peers_answer, second):
    pools = Pools()
    silent, *peers = getattr(pools, role)
    hangs = Hangs(pools.settings, 30, start_canary=id)

    def sweep(now):
        assert hangs.sweep(pools.health.values(), {}, now, 1) == []  # no canary is unanswered

    assert first_moved(pools, Waiting(silent, **call), peers * peers_answer, sweep) == second


@pytest.mark.parametrize(
    ("call", "answering", "second"),
    [
        ({}, "context generation", 31),
        ({}, "context", None),  # then the silent worker is the suspect, not the pair
        ({}, "generation", None),
        ({"has_output": True}, "context generation", None),
        ({"moves": 1}, "context generation", 121),
    ],
)
def test_when_a_request_is_moved_off_a_stuck_handoff(call, answering, second):
    pools = Pools()
    source, target = pools.context[0], pools.generation[0]
    handoffs = StuckHandoffs(pools.settings, 30, pools.router.pairs)
    waiting = Waiting(target, (source.address, target.address), **call)

    def sweep(now):
        handoffs.sweep(pools.health.values(), now)

    workers = [getattr(pools, role)[0] for role in answering.split()]
    assert first_moved(pools, waiting, workers, sweep) == second
