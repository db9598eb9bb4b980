"""Several proxies in front of the same simulated workers."""

from dataclasses import replace

import pytest

from disagg_server.planner.simulator import report
from disagg_server.planner.simulator.cluster import POLICIES
from disagg_server.planner.simulator.replay import Simulator
from disagg_server.planner.simulator.study import Study
from tests.planner.build import cold, request, scenario, trace

CACHE_AWARE = {"num_instances": 4, "router": "kv_cache_aware"}
TWO = {"proxy": {"replicas": 2}}
SHARING = {"proxy": {"replicas": 2, "shared_state": "redis://store.invalid"}}
# Two turns each of 200 conversations, far apart in time.
CHATS = trace(
    *(
        request(5 * (2 * chat + turn), range(100 * chat, 100 * chat + 10 + turn))
        for chat in range(200)
        for turn in range(2)
    )
)


def reused(scenario):
    return Simulator(scenario, CHATS).replay(1).reused


def test_replicas_keep_the_reuse_only_if_the_config_tells_them_of_each_other():
    alone = scenario(CACHE_AWARE)
    assert reused(replace(alone, replicas=2)) < 0.8 * reused(alone)
    assert reused(scenario(CACHE_AWARE, top=TWO)) > 0.9 * reused(alone)


def test_every_replica_hears_the_events():
    alone = scenario(CACHE_AWARE, kv_events=True)
    assert reused(replace(alone, replicas=3)) == pytest.approx(reused(alone), abs=0.005)


@pytest.mark.parametrize("policy", POLICIES)
def test_replicas_queue_at_the_same_worker(policy):
    simulator = Simulator(scenario(top=TWO).with_policy(policy), trace(*[cold(0, 1000)] * 8))
    assert simulator.replay(1).first_token == pytest.approx(range(1, 9))


def test_a_replay_repeats_and_counts_every_replicas_skips():
    top = TWO | {"conditional_disagg_config": {"max_local_prefill_length": 100}}
    pool = scenario(generation={"router": "kv_cache_aware"}, top=top)
    simulator = Simulator(pool, trace(*(request(5 * n, range(5)) for n in range(20))))
    assert simulator.replay(1).skipped == 18 / 20  # all but each replica's first
    assert simulator.replay(1) == simulator.replay(1)


def test_the_report_names_the_replicas():
    study = Study(scenario(top=TWO), CHATS, [])
    assert report.as_data(study, [])["replicas"] == 2
    assert "2 replicas" in report.describe(study)[-1]


def test_with_a_store_replicas_reuse_as_much_as_one_proxy():
    shared = scenario(CACHE_AWARE, top=SHARING)
    assert shared.message_delay == 0.002
    assert reused(shared) == reused(scenario(CACHE_AWARE))
    assert "message delay of 2 ms" in report.describe(Study(shared, CHATS, []))[-1]


@pytest.mark.parametrize("router", ["kv_cache_aware", "load_balancing"])
def test_replicas_keep_out_of_each_others_way_unless_their_messages_are_late(router):
    # Each prompt takes 1 s, and one of the four workers is always free.
    steady = trace(*(cold(0.3 * number, 1000) for number in range(100)))
    shared = scenario(CACHE_AWARE | {"router": router}, top=SHARING)

    def longest(delay):
        return Simulator(replace(shared, message_delay=delay), steady).replay(1).first_token[-1]

    assert longest(0.002) == pytest.approx(1)
    assert longest(0.9) > 1.2
