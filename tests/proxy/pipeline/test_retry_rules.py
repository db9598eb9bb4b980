"""Which failures are retried, and the fleet's budget for that, with no sockets and no real time."""

from types import SimpleNamespace

import pytest

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.tenant import NO_TENANT
from disagg_server.planner.simulator.clock import SimClock
from disagg_server.proxy.health.failure import Kind, LegFailed
from disagg_server.proxy.pipeline.retries import Retries, RetryBudget
from disagg_server.proxy.pipeline.state import Attempt, RequestState
from disagg_server.proxy.scheduling.ticket import Ticket
from disagg_server.proxy.telemetry.record import RequestRecord
from tests.support.parsing import parse_request
from tests.support.pools import Pools

REQUEST = parse_request("/v1/completions", b'{"prompt": "Hi"}')
FAILURES = {
    "unreachable": (Kind.UNREACHABLE, 503, ""),
    "stale": (Kind.STALE, 502, ""),
    "lost": (Kind.LOST, 502, ""),
    "500": (Kind.ERROR, 500, ""),
    "429": (Kind.OVERLOADED, 429, ""),
    "400": (Kind.REFUSED, 400, "no"),
    "too_long": (Kind.REFUSED, 400, "The prompt is too long"),
    "out_of_files": (Kind.REFUSED, 429, ""),
}
# No worker dies, and each served the request before this one.
MONITOR = SimpleNamespace(
    workers={},
    probe_now=None,
    failed=lambda *_, **__: (),
    acquit=id,
    believes_refusal=lambda _: True,
)


def drain(budget):
    return sum(iter(budget.take, False))


async def attempts(failure, workers, max_retries, *, over_budget=False):
    """How often a request is tried, if each context worker fails it in the same way."""
    pools = Pools(context=workers)
    budget = RetryBudget(pools.settings.retry_budget, pools.clock)
    if over_budget:
        drain(budget)
    retries = Retries(pools.router, MONITOR, budget, pools.clock)
    record, ticket = RequestRecord(b"id", "/", 0, [], [], True), Ticket(NO_TENANT, 0, None)
    state = RequestState(record, ticket, REQUEST, None, None, max_retries, 0)
    kind, status, message = FAILURES[failure]
    while state.record.attempts < 100:
        attempt = Attempt.begin(state, None, unique_id=False)
        worker = pools.context[(attempt.number - 1) % workers]
        if not await retries.allow(attempt, LegFailed(kind, worker, ApiError(status, message), "")):
            break
    return state.record.attempts


@pytest.mark.parametrize(
    ("failure", "workers", "max_retries", "expected"),
    [
        ("lost", 8, 0, 1),
        ("lost", 8, 2, 3),
        ("lost", 1, 2, 3),  # the worker may have restarted
        ("unreachable", 8, 0, 8),  # it cost no worker any work
        ("stale", 1, 0, 5),
        ("500", 8, 2, 3),
        ("500", 2, 5, 2),  # each worker once
        ("429", 1, 5, 1),
        ("400", 8, 5, 2),  # a second opinion
        ("400", 1, 5, 1),
        ("too_long", 8, 5, 1),
        ("out_of_files", 8, 5, 1),
    ],
)
async def test_how_often_a_request_is_tried(failure, workers, max_retries, expected):
    assert await attempts(failure, workers, max_retries) == expected


@pytest.mark.parametrize(("failure", "expected"), [("lost", 1), ("500", 1), ("unreachable", 8)])
async def test_and_with_the_budget_spent(failure, expected):
    assert await attempts(failure, 8, 5, over_budget=True) == expected


@pytest.mark.parametrize(
    ("requests", "seconds", "retries"),
    [(0, 0, 0), (0, 3, 6), (0, 3600, 20), (50, 0, 10), (50, 3, 16), (100_000, 0, 120)],
)
def test_what_refills_the_budget(requests, seconds, retries):
    clock = SimClock()
    budget = RetryBudget(0.2, clock)
    assert drain(budget) == 20
    budget.requests += requests
    clock.run(seconds)
    assert drain(budget) == retries
