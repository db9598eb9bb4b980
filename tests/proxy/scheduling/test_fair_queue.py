from collections import Counter

import pytest

from disagg_server.common.core.tenant import Tenant
from disagg_server.proxy.scheduling.fair_queue import FairQueue

A, B, DOUBLE = Tenant("a"), Tenant("b"), Tenant("double", weight=2)
HIGH, LOW = Tenant("high", 1), Tenant("low", -1)


def filled(*tenants, count=100):
    queue = FairQueue()
    for tenant in tenants:
        for number in range(count):
            queue.push(tenant, (tenant.name, number), 0)
    return queue


def take(queue, count, now=0, **costs):
    names = []
    for _ in range(count):
        tenant = queue.next_tenant(now)
        queue.serve(tenant, queue.head(tenant), costs.get(tenant.name, 1))
        names.append(tenant.name)
    return names


def test_one_tenant_is_served_in_order_of_arrival():
    queue = filled(A, count=3)
    queue.discard(A, ("a", 1))
    take(queue, 1)
    assert (queue.head(A), len(queue)) == (("a", 2), 1)


def test_equals_share_by_weight_and_by_cost():
    assert Counter(take(filled(A, DOUBLE), 90)) == {"a": 30, "double": 60}
    assert Counter(take(filled(A, B), 100, a=4)) == {"a": 20, "b": 80}


def test_an_idle_tenant_earns_no_credit():
    queue = filled(A)
    take(queue, 50)
    for number in range(50):
        queue.push(B, number, 0)
    assert Counter(take(queue, 20)) == {"a": 10, "b": 10}


@pytest.mark.parametrize(("waited", "turns"), [(1, 0), (2, 5)])
def test_a_lower_priority_gets_one_turn_in_eleven_once_it_has_waited(waited, turns):
    assert take(filled(LOW, HIGH), 55, waited).count("low") == turns


def test_no_priority_starves_among_several():
    assert set(take(filled(LOW, A, HIGH), 25, now=5)) == {"high", "a", "low"}


@pytest.mark.parametrize(
    ("waiting", "new", "displaced"),
    [((LOW, A), HIGH, LOW), ((A,), B, A), ((A,), A, None), ((A, B), A, None), ((A,), LOW, None)],
)
def test_who_gives_up_a_place_in_a_full_queue(waiting, new, displaced):
    wanted = displaced and (displaced, (displaced.name, 2))
    assert filled(*waiting, count=3).displaced_by(new) == wanted
