"""Pools that share their workers with other replicas, and hear nothing from them."""

import itertools
import os
import subprocess
import sys
from collections import Counter

import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.common.core.address import Address
from disagg_server.common.core.kv_events import Stored
from disagg_server.planner.simulator.clock import SimClock
from disagg_server.proxy.routing.prefill_queue import PrefillQueue
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.registry import make_pool
from disagg_server.proxy.routing.replicas.affinity import rendezvous
from disagg_server.proxy.routing.replicas.branch_points import MIN_BRANCHES, BranchPoints
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.routing.worker import Worker

BLOCK = 100
URLS = [f"http://w{number}.invalid:1" for number in range(4)]
SYSTEM = (1, 2, 3)
FRESH = itertools.count(1000)

every_pool = pytest.mark.parametrize(
    ("router", "role"),
    [("kv_cache_aware", "context"), ("kv_cache_aware", "generation"), ("conversation", "context")],
)


def replica(router="kv_cache_aware", role="context", urls=URLS, replicas=2, clock=None):
    config = parse_config({"router": router, "proxy": {"replicas": replicas}}).config
    return make_pool(config, role, urls, clock or SimClock(), BLOCK)


def blocks(count=10, prefix=SYSTEM):
    return (*prefix, *itertools.islice(FRESH, count))


def request(ids, **fields):
    tokens = BLOCK * len(ids) + 1
    return RoutingRequest(4 * tokens, Prompt.of_blocks(ids, BLOCK, tokens), **fields)


def serve(pool, ids, **fields):
    lease = pool.lease(request(ids, **fields))
    lease.finish()
    return lease.worker.address.url


def target(pool, ids):
    asked = request(ids)
    pool.match(asked)
    return asked.affinity and asked.affinity.worker


def warm(pool):
    """Another process sends every worker the system prompt, which becomes a branch point."""
    for worker in itertools.islice(itertools.cycle(pool.workers), MIN_BRANCHES + 1):
        pool.mirror(worker, request(blocks())).finish()
    return pool


def workers(urls=URLS):
    return [Worker(Address.parse(url), "context") for url in urls]


def test_keys_spread_evenly_and_only_those_of_a_leaving_worker_move():
    everyone = workers()
    owners = {key: rendezvous(key, everyone) for key in range(-2000, 2000)}
    assert all(900 < Counter(owners.values())[worker] < 1100 for worker in everyone)
    moved = {owner for key, owner in owners.items() if rendezvous(key, everyone[1:]) is not owner}
    assert moved == {everyone[0]}


def test_another_process_finds_the_same_targets():
    code = (
        f"from {__name__} import *; pool = replica()\n"
        "print(*(target(pool, [key]).address.url for key in range(20)))"
    )
    environ = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    theirs = subprocess.check_output([sys.executable, "-c", code], env=environ, text=True)
    assert theirs.split() == [target(replica(), [key]).address.url for key in range(20)]


def test_a_fork_takes_many_different_branches_and_the_deepest_counts():
    points = BranchPoints()
    for _ in range(2 * MIN_BRANCHES):
        points.learn([1, 2, 3], 2)
    assert points.first_distinctive([1, 2, 3, 4]) == 0
    for branch in range(100, 100 + MIN_BRANCHES):
        points.learn([1, branch], 1)
        points.learn([1, 2, branch], 2)
    assert [points.first_distinctive(keys) for keys in ([1, 2, 3, 4], [1, 5, 6], [7, 8], [])] == [
        2,
        1,
        0,
        0,
    ]


def test_the_table_is_bounded_and_keeps_a_fork_in_use():
    points = BranchPoints()
    for prefix in range(6000):
        for branch in range(MIN_BRANCHES):
            points.learn([prefix, -1 - branch], 1)
        assert points.first_distinctive([0, -1]) == 1
    for prefix in range(10_000, 50_000):
        points.learn([prefix, -1], 1)
    assert len(points) < 21_000
    assert (points.first_distinctive([0, -1]), points.first_distinctive([1, -1])) == (1, 0)


@every_pool
def test_a_follow_up_through_another_replica_finds_its_worker(router, role):
    one, other = warm(replica(router, role)), warm(replica(router, role, URLS[::-1]))
    chats = [blocks() for _ in range(60)]
    firsts = [serve(one, chat) for chat in chats]
    assert [serve(other, blocks(2, chat)) for chat in chats] == firsts
    assert set(firsts) == set(URLS)


@every_pool
def test_load_overrides_the_target(router, role):
    pool = warm(replica(router, role))
    crowded = pool.workers[0]
    chats = (chat for chat in iter(blocks, None) if target(pool, chat) is crowded)
    leases = [pool.lease(request(chat)) for chat in itertools.islice(chats, 40)]
    assert leases[0].worker is crowded
    assert all(8 <= worker.in_flight <= 13 for worker in pool.workers)


@every_pool
def test_a_known_hit_outweighs_the_target(router, role):
    pool, chat = warm(replica(router, role)), blocks()
    away = next(worker for worker in pool.workers if worker is not target(pool, chat))
    pool.mirror(away, request(chat)).finish()
    assert serve(pool, blocks(2, chat)) == away.address.url


@every_pool
def test_a_home_that_failed_or_is_ejected_is_passed_over(router, role):
    pool, chat = warm(replica(router, role)), blocks()
    first = target(pool, chat)
    assert serve(pool, chat, failed={first.address}) != first.address.url
    pool.eject(first)
    assert target(pool, chat) in pool.usable
    pool.admit(first)
    assert target(pool, chat) is first


def test_a_worker_that_joins_gets_its_prompts():
    grown, whole = replica(urls=URLS[:2]), replica()
    grown.set_workers([*grown.workers, *workers(URLS[2:])])
    chats = [blocks(prefix=()) for _ in range(60)]
    assert [serve(grown, chat) for chat in chats] == [serve(whole, chat) for chat in chats]


def test_a_presumed_hit_skips_no_prefill_and_is_not_indexed():
    skipping = {"conditional_disagg_config": {"max_local_prefill_length": 10**6}}
    config = parse_config({"router": "kv_cache_aware"} | skipping).config
    generation = replica(role="generation")
    router, asked = Router(config, replica(), generation, SimClock()), request(blocks())
    lease, skip = router.reserve(asked)
    assert lease.worker is asked.affinity.worker
    assert asked.affinity.hit > 0
    assert (skip, lease.hit, len(generation.index)) == (None, 0, 0)


def test_there_is_no_target_alone_or_where_events_tell_the_truth():
    chat, pool = blocks(), replica()
    assert target(replica(replicas=1), chat) is None
    pool.index.apply(target(pool, chat), Stored(None, [1], [range(BLOCK)]))
    assert target(pool, chat) is None


def test_nothing_sets_a_bare_system_prompt_apart():
    assert target(warm(replica()), SYSTEM) is None


def test_replicas_place_a_conversation_id_alike_and_keep_it_when_workers_join():
    one, other = replica("conversation", urls=URLS[:3]), replica("conversation", urls=URLS[2::-1])
    other.lease(request(blocks(500)))

    def places(pool):
        return [serve(pool, blocks(), conversation=str(number)) for number in range(40)]

    firsts = places(one)
    assert places(other) == firsts
    assert set(firsts) == set(URLS[:3])
    one.set_workers([*one.workers, *workers(URLS[3:])])
    assert places(one) == firsts


@pytest.mark.parametrize(("replicas", "used"), [(1, 4), (2, 1)])
def test_a_replica_prefers_the_worker_that_it_last_saw_free(replicas, used):
    clock = SimClock()
    pool, chosen = replica(replicas=replicas, clock=clock), set()
    pool.mirror(pool.workers[0], RoutingRequest(400_000)).finish()  # some prefills are long
    for _ in range(8):
        lease = pool.lease(RoutingRequest(8000))
        chosen.add(lease.worker)
        clock.run(clock.time() + 0.1)
        lease.finish()
    assert len(chosen) == used


def test_prompts_that_wait_for_their_targets_hold_up_no_others():
    clock, leases = SimClock(), []
    pool = replica(urls=[f"http://w{number}.invalid:1" for number in range(500)], clock=clock)
    queue = PrefillQueue(pool, pool.policy, clock, hold=True)
    queue.backlog.concurrency = 1
    for _ in range(300):
        queue.submit(request(blocks(100, prefix=())), leases.append)
    assert 0 < queue.queued < 5
    assert len(leases) > 295
