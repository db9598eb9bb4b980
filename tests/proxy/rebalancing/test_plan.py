"""The pure functions: from demand to the wanted workers and to a move."""

import pytest

from disagg_server.proxy.rebalancing.demand import Demand
from disagg_server.proxy.rebalancing.plan import Limits, Standing, next_move, wanted_workers

ONE_EACH = {"context": 1, "generation": 1}


def fleet(context, generation, **changes):
    """Workers p0, p1… and d0, d1…. `changes` has fields, by worker."""
    names = [(f"p{n}", "context") for n in range(context)]
    names += [(f"d{n}", "generation") for n in range(generation)]
    return [Standing(name, role, **changes.get(name, {})) for name, role in names]


@pytest.mark.parametrize(
    ("demand", "workers", "expected"),
    [
        (Demand(3.9, 0.9), fleet(3, 3), (5, 2)),
        (Demand(0, 0), fleet(3, 3), (1, 1)),
        (None, fleet(3, 2), (3, 2)),
        (Demand(6, 6), fleet(1, 1, d0={"ranks": 4}), (8, 2)),
        (Demand(2, 2), fleet(0, 0), (3, 3)),
    ],
)
def test_wanted_workers(demand, workers, expected):
    assert tuple(wanted_workers(demand, workers, ONE_EACH).values()) == expected


COSTLY, CHEAP = {"cache_seconds": 60}, {"cache_seconds": 5}
MOVES = {
    "prefill is short": ([(4, 0.5)], fleet(3, 3), "d0"),
    "decode is short": ([(0.5, 4)], fleet(3, 3), "p0"),
    "uneven, but both have room": ([(2.3, 0.1)], fleet(3, 3), None),
    "both are short": ([(4, 4)], fleet(3, 3), None),
    "one is far shorter": ([(9, 3.5)], fleet(3, 3), "d0"),
    "it would only swap the shortage": ([(3, 1.8)], fleet(3, 3), None),
    "a spike": ([(4, 0.5), (2, 0.5)], fleet(3, 3), None),
    "the shortage is over": ([(2, 0.5), (4, 0.5)], fleet(3, 3), None),
    "the giver was busy just before": ([(4, 0.5), (4, 3)], fleet(3, 3), None),
    "the last of a role": ([(9, 0)], fleet(3, 1), None),
    "aggregated": ([(0, 9)], fleet(0, 3), None),
    "the giver has just gained one": ([(4, 0.5)], fleet(3, 3, d2={"moved_ago": 59}), None),
    "its dwell time is over": ([(4, 0.5)], fleet(3, 3, d0={"moved_ago": 60}), "d0"),
    "a second in one direction": ([(4, 0.5)], fleet(3, 3, p0={"moved_ago": 0}), "d0"),
    "one cannot switch": ([(4, 0.5)], fleet(3, 2, d0={"movable": False}), "d1"),
    "the cheapest cache": ([(1.2, 2.7)], fleet(3, 3, p0=COSTLY, p1=COSTLY, p2=CHEAP), "p2"),
    "every cache is dear": ([(1.2, 2.7)], fleet(3, 3, p0=COSTLY, p1=COSTLY, p2=COSTLY), None),
    "a dear cache is worth it": ([(1.2, 6)], fleet(3, 3, p0=COSTLY, p1=COSTLY, p2=COSTLY), "p0"),
    "too many ranks to spare": ([(3, 3)], fleet(3, 2, d0={"ranks": 4}, d1={"ranks": 1}), "d1"),
}


@pytest.mark.parametrize("case", MOVES)
def test_moves(case):
    demands, workers, expected = MOVES[case]
    move = next_move([Demand(*each) for each in demands], workers, Limits(60, ONE_EACH))
    assert (move and move.url) == expected


def test_a_role_keeps_its_minimum():
    limits = Limits(60, {"context": 1, "generation": 3})
    assert next_move([Demand(9, 0)], fleet(3, 3), limits) is None
    assert next_move([Demand(9, 0)], fleet(3, 4), limits).role == "context"


def test_the_reason_has_the_figures():
    move = next_move([Demand(0.5, 4.5)], fleet(2, 3, p0=CHEAP, p1=COSTLY), Limits(50, ONE_EACH))
    assert move.reason == (
        "the load is 150% of what the generation workers can take, and 25% for context. It should "
        "become 112% and 60%, with 5.0 s of prefill for the lost cache"
    )
