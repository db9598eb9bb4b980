import math

import pytest

from disagg_server.planner.simulator.capacity import find_capacity
from disagg_server.planner.simulator.cluster import POLICIES
from disagg_server.planner.simulator.replay import Simulator, percentile
from tests.planner.build import chats, cold, scenario, trace


def steady(gap=1):
    return Simulator(scenario(), trace(*(cold(n * gap, 1000) for n in range(10))))


@pytest.mark.parametrize("gap", [0.001, 1, 1000])
@pytest.mark.parametrize("target", [1.01, 2, 8.5])
def test_capacity_is_just_under_the_exact_speed(gap, target):
    # Each takes 1 s, so the ninth of ten has its first token after 9 - 8 * gap / speed.
    exact = 8 * gap / (9 - target)
    assert exact / 1.006 < find_capacity(steady(gap), target) <= exact


@pytest.mark.parametrize(("target", "capacity"), [(0.9, 0), (9.5, math.inf)])
def test_a_target_that_speed_cannot_change(target, capacity):
    assert find_capacity(steady(), target) == capacity


@pytest.mark.parametrize(("long", "met"), [(2, True), (3, False)])
def test_one_in_ten_may_be_late(long, met):
    requests = (cold(10 * n, 3000 if n < long else 100) for n in range(20))
    assert Simulator(scenario(), trace(*requests)).meets(1, target=2) is met


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("speed", [0.5, 4])
def test_the_searchs_short_cut_agrees_with_a_full_replay(policy, speed):
    simulator = Simulator(scenario({"num_instances": 2}).with_policy(policy), chats())
    p90 = percentile(simulator.replay(speed).first_token, 90)
    assert simulator.meets(speed, p90 * 1.001)
    assert not simulator.meets(speed, p90 * 0.999)
