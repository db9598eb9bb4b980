"""Routers that tell each other their load, over a channel that may lose, delay or repeat."""

import itertools
import logging
import random
from functools import partial

import msgspec
import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.common.core.address import Address
from disagg_server.common.core.roles import ROLES
from disagg_server.planner.simulator.clock import SimClock
from disagg_server.proxy.routing.lease import Timing
from disagg_server.proxy.routing.prompt import Prompt, Scope, block_hashes
from disagg_server.proxy.routing.registry import make_pool
from disagg_server.proxy.routing.replicas import messages
from disagg_server.proxy.routing.replicas.mirror import Mirror
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.routing.worker import Worker
from disagg_server.proxy.scheduling.decode_room import DecodeRoom

BLOCK = 32
DELAY = 0.002
FRESH = itertools.count(100_000)


class Fleet:
    """Replicas on one simulated clock. `drops` decides which deliveries are lost."""

    def __init__(self, replicas=2, workers=4, router="kv_cache_aware", **proxy):
        self.config = parse_config({"router": router, "proxy": proxy}).config
        self.urls = [f"http://w{number}.invalid:1" for number in range(workers)]
        self.clock, self.routers, self.mirrors, self.sent = SimClock(), [], [], []
        self.drops = lambda: False
        for _ in range(replicas):
            self.join()
        self.run(0.5)

    def join(self, replica=None, name=("model",)):
        pools = [make_pool(self.config, role, self.urls, self.clock) for role in ROLES]
        router = Router(self.config, *pools, self.clock)
        mirror = Mirror(self.config, self.clock, replica)
        mirror.add(name, router)
        mirror.to_replicas = self.publish
        self.routers.append(router)
        self.mirrors.append(mirror)
        mirror.start()
        return router

    def publish(self, data):
        self.sent.append(data)
        for mirror in self.mirrors:
            if not self.drops():
                self.clock.call_at(self.clock.time() + DELAY, partial(mirror.receive, data))

    def run(self, seconds=0.05):
        self.clock.run(self.clock.time() + seconds)


def tokens(count=10 * BLOCK, after=()):
    return [*after, *itertools.islice(FRESH, count)]


def request(ids, scope=None, **fields):
    prompt = Prompt.of_blocks(block_hashes(ids, BLOCK), BLOCK, len(ids) + 1, scope or Scope.of())
    return RoutingRequest(4 * len(ids), prompt, **fields)


def loads(pool):
    return [(worker.in_flight, worker.bytes_in_flight) for worker in pool.workers]


def hits(pool, ids, scope=None):
    asked = request(ids, scope)
    pool.match(asked)
    return {worker.address.url: hit for worker, hit in asked.hits().items()}


@pytest.mark.parametrize("role", ROLES)
def test_a_peer_sees_a_lease_within_milliseconds_and_remembers_its_prompt(role):
    fleet, chat, scope = Fleet(), tokens(), Scope.of(salt="pepper")
    one, other = (router.pool(role) for router in fleet.routers)
    lease = one.lease(request(chat, scope))
    fleet.run(DELAY)
    assert loads(other) == loads(one) != [(0, 0)] * 4
    lease.finish()
    fleet.run()
    assert loads(other) == [(0, 0)] * 4
    assert hits(other, chat, scope) == {lease.worker.address.url: len(chat)}
    assert hits(other, chat) == {}


def test_a_failed_prefill_is_not_remembered():
    fleet, chat = Fleet(), tokens()
    fleet.routers[0].context.lease(request(chat)).release()
    fleet.run()
    assert hits(fleet.routers[1].context, chat) == {}


def test_a_conversation_id_is_placed_by_load_and_kept_by_all():
    fleet, places = Fleet(router="conversation"), []
    for turn in range(3):
        pool = fleet.routers[turn % 2].context
        places.append([pool.lease(request(tokens(), conversation=name)) for name in "abcd"])
        fleet.run()
    urls = [[lease.worker.address.url for lease in leases] for leases in places]
    assert urls[0] == urls[1] == urls[2]
    assert sorted(urls[0]) == fleet.urls


def test_messages_hold_nothing_that_a_client_wrote():
    fleet, ids = Fleet(router="conversation"), tokens()
    texts = {"conversation": "secret-id", "model": "secret-lora", "headers": {"x": "secret"}}
    fleet.routers[0].context.lease(request(ids, Scope.of(salt="secret-salt"), **texts))
    fleet.run(2)
    assert fleet.routers[1].context.mirrored == 1
    wire = b"".join(fleet.sent)
    assert b"secret" not in wire
    assert not any(id.to_bytes(4, order) in wire for id in ids for order in ("big", "little"))


def test_a_long_conversation_sends_only_what_is_new_whichever_replica_has_the_turn():
    fleet, chat = Fleet(), tokens(90_000)
    fleet.routers[0].context.lease(request(chat)).finish()
    fleet.run()
    for turn in range(1, 5):
        chat, fleet.sent = tokens(1000, chat), []
        for role in ROLES:
            fleet.routers[turn % 2].pool(role).lease(request(chat)).finish()
            fleet.run()
        assert sum(map(len, fleet.sent)) < 5000
        assert hits(fleet.routers[0].context, chat) == hits(fleet.routers[1].context, chat)


@pytest.mark.parametrize("cause", ["lost", "new"])
def test_a_replica_that_missed_a_conversations_start_learns_it_from_a_later_turn(cause):
    fleet, chat = Fleet(), tokens(20_000)
    fleet.drops = lambda: cause == "lost"
    one = fleet.routers[0].context
    one.lease(request(chat)).finish()
    fleet.run()
    fleet.drops = lambda: False
    other = (fleet.join() if cause == "new" else fleet.routers[1]).context
    for _ in range(2):
        one.lease(request(chat := tokens(1000, chat))).finish()
        fleet.run(1.1)
    assert hits(other, chat) == hits(one, chat)


@pytest.mark.parametrize("seed", range(5))
def test_loads_agree_one_tick_after_messages_were_lost_and_repeated(seed):
    fleet, chance, leases = Fleet(replicas=3), random.Random(seed), []
    fleet.drops = lambda: chance.random() < 0.3
    for _ in range(300):
        pool = chance.choice(fleet.routers).pool(chance.choice(ROLES))
        leases.append(pool.lease(request(tokens(chance.randrange(1, 5000)))))
        if chance.random() < 0.5:
            leases.pop(chance.randrange(len(leases))).finish()
        chance.choice(fleet.mirrors).receive(chance.choice(fleet.sent))
        fleet.run(chance.random() / 50)
    fleet.drops = lambda: False
    fleet.run(1.1)
    for role in ROLES:
        pools = [router.pool(role) for router in fleet.routers]
        assert loads(pools[0]) == loads(pools[1]) == loads(pools[2])
        open_ones = sum(lease.worker.role == role for lease in leases)
        assert sum(count for count, _ in loads(pools[0])) == open_ones


def test_a_new_replica_learns_the_load_and_the_speed_at_once():
    fleet = Fleet(replicas=1)
    old = fleet.routers[0]
    for _ in range(20):
        lease = old.context.lease(request(tokens(1000)))
        fleet.run(1)
        lease.finish()
    old.queue.backlog.concurrency = 1
    old.context.lease(request(tokens(3000)))
    fleet.run(0.1)
    new = fleet.join()
    fleet.run()
    assert loads(new.context) == loads(old.context)
    assert max(new.queue.backlog.waits(new.context.workers, fleet.clock.time())) == pytest.approx(
        3, rel=0.2
    )
    assert new.queue.holds


def test_a_lease_on_a_worker_that_is_discovered_later_is_counted_then():
    fleet = Fleet()
    one, other = (router.generation for router in fleet.routers)
    one.set_workers([Worker(Address.parse("http://new.invalid:1"), "generation")])
    one.lease(request(tokens()))
    fleet.run()
    assert other.mirrored == 0
    other.set_workers([Worker(Address.parse("http://new.invalid:1"), "generation")])
    fleet.run(1)
    assert loads(other) == loads(one)


def test_another_models_pool_is_not_charged():
    fleet = Fleet()
    stranger = fleet.join(name=("other model",))
    fleet.routers[0].context.lease(request(tokens()))
    fleet.run(2)
    assert (fleet.routers[1].context.mirrored, stranger.context.mirrored) == (1, 0)


def guesses(router):
    asked = request(tokens())
    router.context.match(asked)
    return asked.affinity is not None


def test_a_dead_replicas_load_expires_and_it_is_not_estimated():
    fleet = Fleet(replicas=3)
    fleet.routers[2].generation.lease(request(tokens()))
    fleet.run()
    fleet.mirrors[2].to_replicas = None
    assert (fleet.mirrors[0].replicas, fleet.routers[0].generation.mirrored) == (3, 1)
    for _ in range(10):
        fleet.run(0.5)
        assert not guesses(fleet.routers[0])
    assert (fleet.mirrors[0].replicas, fleet.routers[0].generation.mirrored) == (2, 0)


def test_without_the_store_routing_estimates_the_replicas_that_it_last_knew():
    fleet = Fleet(replicas=3)
    mirror, router = fleet.mirrors[0], fleet.routers[0]
    fleet.routers[1].generation.lease(request(tokens()))
    fleet.run()
    fleet.drops = lambda: True
    fleet.run(60)
    assert (mirror.replicas, mirror.unheard, guesses(router)) == (3, 2, True)
    assert router.generation.mirrored == 0
    fleet.drops = lambda: False
    fleet.run(1.1)
    assert (mirror.replicas, mirror.unheard, guesses(router)) == (3, 0, False)
    assert router.generation.mirrored == 1


def test_the_configured_count_holds_until_the_store_answers():
    fleet = Fleet(replicas=0)
    fleet.config = parse_config({"router": "kv_cache_aware", "proxy": {"replicas": 4}}).config
    fleet.drops = lambda: True
    router = fleet.join()
    fleet.run(10)
    assert (fleet.mirrors[0].unheard, guesses(router)) == (3, True)
    fleet.drops = lambda: False
    fleet.run(1.1)
    assert (fleet.mirrors[0].replicas, guesses(router)) == (1, False)


def test_siblings_count_as_one_replica_and_their_leases_once():
    fleet = Fleet(replicas=1)
    first, second = fleet.join(replica=7), fleet.join(replica=7)
    fleet.mirrors[1].to_siblings = fleet.mirrors[2].receive
    first.context.lease(request(tokens()))
    fleet.run(2)
    assert [mirror.replicas for mirror in fleet.mirrors] == [2, 2, 2]
    assert (second.context.mirrored, fleet.routers[0].context.mirrored) == (1, 1)


def busy_fleet():
    """Two replicas whose one context worker has a second of work."""
    fleet = Fleet(workers=1)
    for router in fleet.routers:
        router.queue.backlog.concurrency = 1
    running = fleet.routers[0].context.lease(request(tokens(20_000)))
    fleet.run()
    return fleet, running


@pytest.mark.parametrize("first", [0, 1])
def test_a_worker_that_comes_free_gets_one_prompt_the_first_of_both_queues(first):
    (fleet, running), granted = busy_fleet(), []
    fleet.routers[1 - first].queue.submit(request(tokens(30_000)), granted.append)
    fleet.routers[first].queue.submit(request(tokens(10_000)), granted.append)
    fleet.run(0.95)
    running.finish()
    fleet.run()
    assert [lease.request.tokens for lease in granted] == [10_001]
    fleet.run(0.45)
    assert [lease.request.tokens for lease in granted] == [10_001, 30_001]


def test_a_worker_is_not_kept_idle_for_a_dead_replicas_prompt():
    (fleet, running), granted = busy_fleet(), []
    fleet.routers[1].queue.submit(request(tokens(10_000)), lambda lease: None)
    fleet.routers[0].queue.submit(request(tokens(30_000)), granted.append)
    fleet.run()
    fleet.mirrors[1].to_replicas = None
    fleet.run(0.9)
    assert not granted
    running.finish()
    assert granted


@pytest.mark.parametrize("emptied", [0, 1])
def test_a_peers_held_prompts_do_not_outlast_either_pool(emptied):
    fleet, running = busy_fleet()
    withdraw = fleet.routers[1].queue.submit(request(tokens(10_000)), lambda lease: None)
    fleet.run()
    assert fleet.routers[0].queue.queued_at_peers == 1
    fleet.drops = lambda: True
    withdraw()
    fleet.run()
    fleet.drops = lambda: False
    running.finish()
    fleet.run()
    assert fleet.routers[emptied].context.workers[0].in_flight == 0
    fleet.routers[emptied].context.set_workers([])
    fleet.run(1.1)
    assert fleet.routers[0].queue.queued_at_peers == 0


def test_waits_and_room_allow_for_what_a_peer_holds():
    fleet, _ = busy_fleet()
    one, other = fleet.routers
    room = DecodeRoom(other, 8, None)
    before = other.queue.expected_seconds(request(tokens(30_000)))
    withdraw = one.queue.submit(request(tokens(10_000)), lambda lease: None)
    fleet.run(0.02)
    added = other.queue.expected_seconds(request(tokens(30_000))) - before
    assert added == pytest.approx(0.5, abs=0.03)
    assert room.excess() == 2 + 1 - 8
    withdraw()
    fleet.run()
    assert room.excess() == 1 + 1 - 8


def test_a_local_prefill_stalls_its_worker_at_every_replica():
    fleet = Fleet(local_prefill="auto")
    chat, one, other = tokens(20_000), *fleet.routers
    lease, reason = one.reserve(request(chat))
    lease.finish()
    fleet.run()
    next_lease, reason = other.reserve(request(tokens(1000, chat)))
    assert (next_lease.worker.address, reason) == (lease.worker.address, "auto")
    fleet.run(DELAY)
    assert lease.worker.prefilling_until == pytest.approx(
        next_lease.worker.prefilling_until, abs=0.01
    )


def test_only_its_own_local_prefills_teach_a_replica_the_speed():
    fleet = Fleet(local_prefill="auto")
    lease = fleet.routers[0].placement.lease(request(tokens(20_000)), whole=True)
    fleet.run()
    lease.timing = Timing(start_seconds=3, seconds=1, tokens=100)
    lease.finish(20_000, 64)
    fleet.run()
    assert [router.queue.backlog.speed.samples for router in fleet.routers] == [1, 0]


def test_unreadable_messages_are_logged_once_and_change_nothing(caplog):
    fleet = Fleet()
    fleet.drops = lambda: True
    fleet.routers[0].context.lease(request(tokens()))
    fleet.run()
    good = fleet.sent[-1]
    update = messages.decode(good)
    update.prompts[0].keys += b"x"
    for data in (b"", b"\x02" + good[1:], good[:-3], b"\x01text", messages.encode(update)):
        fleet.mirrors[1].receive(data)
    assert fleet.routers[1].context.mirrored == 0
    [record] = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert "not of version 1" in record.message


def test_a_field_that_a_later_release_adds_is_skipped():
    fleet = Fleet()
    fleet.drops = lambda: True
    fleet.routers[0].context.lease(request(tokens()))
    fleet.run()
    fields = msgspec.msgpack.decode(fleet.sent[-1][1:])
    fleet.mirrors[1].receive(b"\x01" + msgspec.msgpack.encode([*fields, "new"]))
    assert fleet.routers[1].context.mirrored == 1
