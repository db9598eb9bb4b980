"""The context policy and queue of `kv_cache_aware`, against workers that take time."""

import heapq
import itertools
import random
from types import SimpleNamespace

import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.common.core.errors import ApiError
from disagg_server.proxy.routing.prompt import Prompt
from disagg_server.proxy.routing.registry import make_pool
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.routing.speed import PrefillSpeed

BLOCK = 100


class World:
    """Simulated time, and context workers that compute `lanes` prompts side by side."""

    def __init__(self, workers=1, lanes=1, speed=10_000, **settings):
        self.now, self.lanes, self.speed = 0.0, lanes, speed
        self._events, self._order = [], itertools.count()
        data = {"router": {"type": "kv_cache_aware", "tokens_per_block": BLOCK}, **settings}
        self.config = parse_config(data).config
        self.pool = make_pool(self.config, "context", urls(workers), self)
        generation = make_pool(self.config, "generation", urls(1), self)
        self.router = Router(self.config, self.pool, generation, self)
        self.queue = self.router.queue
        self._free = {worker: [0.0] * lanes for worker in self.pool.workers}
        self._fresh = itertools.count(10**6)

    def time(self):
        return self.now

    def call_at(self, when, callback):
        timer = SimpleNamespace(live=True)
        timer.cancel = lambda: setattr(timer, "live", False)
        heapq.heappush(self._events, (when, next(self._order), timer, callback))
        return timer

    def run(self, seconds=1e6):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            when, _, timer, callback = heapq.heappop(self._events)
            if timer.live:
                self.now = max(self.now, when)
                callback()
        self.now = end if seconds < 1e6 else self.now

    def request(self, tokens, prefix=()):
        ids = [*prefix, *itertools.islice(self._fresh, tokens // BLOCK - len(prefix))]
        return RoutingRequest(tokens, Prompt.of_blocks(ids, BLOCK, tokens))

    def send(self, tokens, prefix=(), frozen=False):
        job = SimpleNamespace(sent=self.now, worker=None, took=None)

        def grant(lease):
            job.worker, lanes = lease.worker, self._free[lease.worker]
            done = max(self.now, lanes[0]) + (tokens - lease.hit) / self.speed
            heapq.heapreplace(lanes, done)
            if not frozen:
                self.call_at(done + 0.002, lambda: finish(lease))

        def finish(lease):
            job.took = self.now - job.sent
            lease.finish(tokens, lease.hit)

        job.withdraw = self.queue.submit(self.request(tokens, prefix), grant)
        return job

    def warm_up(self):
        for _ in range(3 * self.lanes * len(self.pool.workers)):
            self.send(5000)
        self.run()
        return self


def urls(count):
    return [f"http://w:{port}" for port in range(1, count + 1)]


@pytest.mark.parametrize("speed", [200, 20_000, 300_000])
def test_speed_is_learnt_whatever_it_is(speed):
    def seconds(tokens, cached):
        return 0.02 + (tokens - cached) / speed * (1 + (tokens + cached) / 2 / 50_000)

    learnt, rng = PrefillSpeed(), random.Random(1)
    for _ in range(200):
        tokens = rng.randrange(100, 60_000)
        cached = rng.choice([0, rng.randrange(tokens)])
        learnt.observe(tokens, cached, seconds(tokens, cached) * rng.uniform(0.9, 1.1))
    for case in [(8000, 0), (50_000, 0), (50_000, 40_000)]:
        assert learnt.overhead + learnt.work(*case) == pytest.approx(seconds(*case), rel=0.15)


def test_a_short_prompt_passes_long_ones_and_the_worker_never_idles():
    world = World().warm_up()
    long = [world.send(20_000) for _ in range(3)]
    short = world.send(500)
    world.run()
    assert short.took < 2.1
    assert max(job.took for job in long) < 6.1


def test_holding_can_be_switched_off():
    world = World(proxy={"hold_prefills": False}).warm_up()
    assert all(world.send(20_000).worker for _ in range(5))


def test_short_prompts_are_not_held_so_that_a_worker_can_batch_them():
    world = World().warm_up()
    assert all(world.send(200).worker for _ in range(100))
    world.send(2000)  # which may go as a probe for a higher concurrency
    assert not world.send(2000).worker


@pytest.mark.parametrize(("tokens", "pause"), [(1100, 0.1), (440, 0.04)], ids=["held", "not held"])
def test_short_prompts_that_never_stop_do_not_starve_a_long_one(tokens, pause):
    world = World().warm_up()
    world.send(5000)
    long = world.send(100_000)
    for _ in range(round(120 / pause)):  # two minutes, at a little more than the worker can do
        world.send(tokens)
        world.run(pause)
    assert long.took < 40


@pytest.mark.parametrize("lanes", [1, 2, 8])
def test_a_worker_that_computes_side_by_side_is_kept_full(lanes):
    world = World(workers=2, lanes=lanes).warm_up()
    jobs = [world.send(10_000) for _ in range(40 * lanes)]
    world.run()
    assert max(job.took for job in jobs) < 20 * 1.15


def test_too_few_lanes_are_found_out():
    world = World(lanes=8).warm_up()
    world.queue.backlog.concurrency = 1  # as a pause in the worker might have suggested
    jobs = [world.send(10_000) for _ in range(400)]
    world.run()
    assert max(job.took for job in jobs) < 50 * 1.5


def test_a_frozen_worker_repels_prompts():
    world = World(workers=2).warm_up()
    frozen = world.send(1000, prefix=range(10), frozen=True).worker
    world.run(2)
    jobs = [world.send(1100, prefix=range(10)) for _ in range(3)]
    world.run(5)
    assert all(job.worker is not frozen and job.took for job in jobs)


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("stuck", [1, 3])
def test_stuck_prefills_do_not_block_the_only_worker(lanes, stuck):
    world = World(lanes=lanes).warm_up()
    for _ in range(stuck):
        world.send(1000, frozen=True)
    world.run(2)
    jobs = [world.send(2000) for _ in range(20)]
    world.run(20)
    assert all(job.took for job in jobs)
    later = world.send(2000)
    world.run(1)
    assert later.took == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize(("tokens", "hold"), [(100, True), (5000, True), (5000, False)])
def test_a_worker_with_a_stuck_prefill_takes_its_share_again(tokens, hold):
    world = World(workers=2, proxy={"hold_prefills": hold}).warm_up()
    stuck = world.send(1000, frozen=True).worker
    world.run(100)
    jobs = []
    for _ in range(150_000 // tokens):  # ten seconds, at half as much again as one worker can do
        jobs.append(world.send(tokens))
        world.run(tokens / 15_000)
    world.run(3)
    assert all(job.took for job in jobs)
    assert sum(job.worker is stuck for job in jobs) > len(jobs) / 4


def test_a_retry_reaches_the_worker_with_a_stuck_prefill_while_the_failed_one_idles():
    world, leases = World(workers=2).warm_up(), []
    stuck = world.send(1000, frozen=True).worker
    world.run(0.5)
    retry = world.request(1000)
    retry.failed = {worker.address for worker in world.pool.workers if worker is not stuck}
    world.queue.submit(retry, leases.append)
    world.run(2)
    assert [lease.worker for lease in leases] == [stuck]


def test_a_frozen_worker_is_tried_less_and_less_often():
    world = World().warm_up()
    jobs = [world.send(1000, frozen=True) for _ in range(50)]
    tried = []
    for _ in range(2):
        world.run(30)
        tried.append(sum(job.worker is not None for job in jobs))
    assert 0 < tried[1] - tried[0] < 3 < tried[0] < 8


def test_a_stuck_prefill_that_ends_at_last_teaches_nothing():
    world = World().warm_up()
    stuck = world.pool.lease(world.request(1000))
    world.run(5)
    world.send(1000)
    world.run(60)
    backlog = world.queue.backlog
    work = backlog.speed.work(1000, 0)
    stuck.finish(1000, 0)
    assert (backlog.concurrency, backlog.speed.work(1000, 0)) == (1, work)
    assert world.pool.workers[0].in_flight == 0


@pytest.mark.parametrize("shared", [20, 199])
@pytest.mark.parametrize("warm", [False, True])
def test_a_popular_prefix_spreads(shared, warm):
    world = World(workers=4).warm_up() if warm else World(workers=4)
    jobs = [world.send(20_000, prefix=range(shared)) for _ in range(200)]
    world.run()
    assert len({job.worker for job in jobs}) == 4


def test_one_swamped_worker_does_not_turn_affinity_off():
    world = World(workers=3)
    owner = world.send(3000, prefix=range(30)).worker
    world.run()
    swamped = next(worker for worker in world.pool.workers if worker is not owner)
    for _ in range(100):
        world.pool.charge(swamped, world.request(5000))
    assert world.send(3500, prefix=range(30)).worker is owner


def test_a_hit_is_worth_a_wait_but_not_any_wait():
    for busy, stays in [(10_000, True), (100_000, False)]:
        world = World(workers=2).warm_up()
        owner = world.send(10_000, prefix=range(100)).worker
        world.run()
        assert world.send(10_000 + busy, prefix=range(100)).worker is owner
        turn = world.send(10_100, prefix=range(100))
        world.run()
        assert (turn.worker is owner) == stays


def test_a_withdrawn_prompt_is_never_granted():
    world = World().warm_up()
    first, second = world.send(10_000), world.send(10_000)
    second.withdraw()
    world.run()
    assert (first.withdraw, second.worker, world.queue.queued) == (None, None, 0)
    assert world.pool.workers[0].in_flight == 0


def test_prefills_overflow_only_while_a_generation_worker_is_sooner():
    world = World(proxy={"overflow_prefills": True}).warm_up()
    router = world.router
    assert router.reserve(world.request(2000)).skip_prefill is None
    world.send(30_000)
    assert router.reserve(world.request(50_000)).skip_prefill is None
    reasons = [router.reserve(world.request(4000)).skip_prefill for _ in range(10)]
    assert reasons == ["overflow"] * 4 + [None] * 6


def test_in_a_large_pool_prompts_that_wait_for_a_hit_hold_up_no_others():
    world = World(workers=1000)
    world.queue.backlog.concurrency = 1
    prefix = range(300)
    world.send(30_000, prefix)
    for _ in range(3):
        world.send(30_100, prefix)
    others = [world.send(30_000) for _ in range(50)]
    assert sum(job.worker is None for job in others) <= 2


def test_a_shortlist_finds_the_hit_and_uses_every_idle_worker():
    world = World(workers=300)
    first = [world.send(3000, range(100 * i, 100 * i + 30)) for i in range(300)]
    assert len({job.worker for job in first}) == 300
    world.run()
    gone = first[0].worker
    world.pool.eject(gone)
    again = [world.send(3100, range(100 * i, 100 * i + 30)) for i in range(150)]
    assert again[0].worker is not gone
    assert sum(a.worker is b.worker for a, b in zip(again, first, strict=False)) >= 148


def filtered_world(**settings):
    """Two context workers, of which each request may use those that its header lists."""
    router = {"type": "kv_cache_aware", "filters": ["tests.api.policies:Named"]}
    world = World(workers=2, router=router, **settings)
    world.queue.backlog.concurrency = 1
    return world


def only_on(world, number, tokens):
    request = world.request(tokens)
    request.headers = {"X-Workers": urls(2)[number]}
    return request


def test_prompts_that_a_filter_ties_to_a_busy_worker_hold_up_no_others():
    world, tied, other = filtered_world(), [], []
    for _ in range(100):
        world.queue.submit(only_on(world, 0, 10_000), tied.append)
    world.queue.submit(only_on(world, 1, 20_000), other.append)
    assert {lease.worker for lease in tied} == {world.pool.workers[0]}
    assert [lease.worker for lease in other] == [world.pool.workers[1]]
    assert world.queue.queued


def test_overflow_counts_only_the_context_workers_that_a_filter_allows():
    world = filtered_world(proxy={"overflow_prefills": True})
    world.pool.lease(only_on(world, 0, 100_000))
    assert world.router.reserve(only_on(world, 0, 4000)).skip_prefill == "overflow"
    world.pool.eject(world.pool.workers[0])
    with pytest.raises(ApiError, match="no healthy context worker"):
        world.router.reserve(only_on(world, 0, 4000))
    assert world.router.generation.workers[0].in_flight == 1
