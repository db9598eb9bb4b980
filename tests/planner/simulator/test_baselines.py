import pytest

from disagg_server.planner.simulator.baselines import SimRoutingRequest
from disagg_server.planner.simulator.cluster import SimCluster
from tests.planner.build import BLOCK, cold, request, scenario

PROMPT = request(0, range(10))  # 1,000 tokens


def picks(policy, *states, times=1, **args):
    """Each worker's state is the prompt's blocks that it holds, its requests and queued tokens."""
    context = {"num_instances": len(states), "router": {"type": "kv_cache_aware", **args}}
    cluster = SimCluster(scenario(context).with_policy(policy), BLOCK)
    pool = cluster.routers[0].context
    for worker, (blocks, in_flight, queued) in zip(pool.workers, states, strict=True):
        worker.in_flight = in_flight
        cluster.workers[worker].cache.store(request(0, range(blocks)))
        if queued:
            cluster.workers[worker].prefill(cold(0, queued), lambda cached: None)
    chosen = []
    for _ in range(times):
        with pool.lease(SimRoutingRequest(4000, None, traced=PROMPT)) as worker:
            chosen.append(pool.workers.index(worker))
    return chosen


@pytest.mark.parametrize(
    ("policy", "args", "holder", "wins"),
    [
        # Half the prompt is worth half a batch.
        ("trtllm_old", {}, (5, 31, 0), True),
        ("trtllm_old", {}, (5, 33, 0), False),
        ("trtllm_old", {"max_batch_size": 8}, (5, 3, 0), True),
        ("trtllm_old", {"max_batch_size": 8}, (5, 5, 0), False),
        # 100 tokens are 3 whole blocks of 32, and each is worth 4 requests.
        ("trtllm_new", {}, (1, 11, 0), True),
        ("trtllm_new", {}, (1, 13, 0), False),
        ("trtllm_new", {"load_weight": 1, "tokens_per_block": 20}, (1, 4, 0), True),
        ("trtllm_new", {"load_weight": 1, "tokens_per_block": 20}, (1, 6, 0), False),
        ("trtllm_new", {"load_cap": 0.5, "max_batch_size": 8}, (9, 3, 0), True),
        ("trtllm_new", {"load_cap": 0.5, "max_batch_size": 8}, (9, 4, 0), False),
        # A cached token is worth a queued one, however many requests there are.
        ("least_token_work", {}, (5, 99, 499), True),
        ("least_token_work", {}, (5, 1, 501), False),
    ],
)
def test_where_a_busy_cache_loses_to_an_idle_worker(policy, args, holder, wins):
    assert picks(policy, (0, 0, 0), holder, **args) == [1 if wins else 0]


def test_the_load_cap_is_lifted_when_all_are_over_it():
    assert picks("trtllm_new", (0, 4, 0), (9, 5, 0), load_cap=0.5, max_batch_size=8) == [1]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [("trtllm_old", [0, 0, 0]), ("trtllm_new", [0, 1, 0]), ("least_token_work", [0, 1, 0])],
)
def test_ties(policy, expected):
    assert picks(policy, (2, 1, 0), (2, 1, 0), times=3) == expected
