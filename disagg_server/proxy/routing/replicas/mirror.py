"""Shares this process's load and placements with its peers, and applies theirs.

A peer is another process of this replica (a *sibling*), or one of another replica. The messages
may be lost, late or repeated. Changes are sent at once, and totals at every tick. A peer that
stays silent loses its leases. While the store is away, routing estimates the other replicas' load.
"""

import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from math import inf

import msgspec
from xxhash import xxh3_64_intdigest

from disagg_server.common.clock import Clock, Timer
from disagg_server.common.config.models import Config
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.prefill_queue import PrefillQueue
from disagg_server.proxy.routing.replicas import messages, queues
from disagg_server.proxy.routing.replicas.journal import LeaseJournal, WorkerName
from disagg_server.proxy.routing.replicas.messages import PluginFacts, Totals, Update
from disagg_server.proxy.routing.replicas.packing import PromptPacker
from disagg_server.proxy.routing.replicas.peer import Peer
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.routing.worker import Worker

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0
# Silence is counted in ticks, so that a process that has itself been paused drops no peer.
_EXPIRY_TICKS = 3
# The least time between two messages. Round robin ignores load, so it can wait longer.
_INTERVAL, _ROUND_ROBIN_INTERVAL = 0.01, 0.25


def _key(*name: str | int | None) -> int:
    return xxh3_64_intdigest(repr(name).encode())


class Mirror:
    """One process's end of the exchange, for all its pools. It does no I/O."""

    def __init__(self, config: Config, clock: Clock, replica: int | None = None) -> None:
        """`replica` is a 64-bit id that siblings share."""
        # The transports. They must not block, and may drop a message.
        self.to_replicas: Callable[[bytes], object] | None = None
        self.to_siblings: Callable[[bytes, PluginFacts], object] | None = None
        self.replicas = config.proxy.replicas  # as last known, this one included
        self.unheard = self.replicas - 1  # how many of them routing has to estimate
        self._configured_replicas = config.proxy.replicas
        self._clock = clock
        self._process = secrets.randbits(64)
        self._replica = self._process if replica is None else replica
        routers = (config.context.router, config.generation.router)
        self._has_plugins = any(each.has_plugins for each in routers)
        ignores_load = not self._has_plugins and all(each.type == "round_robin" for each in routers)
        self._interval = _ROUND_ROBIN_INTERVAL if ignores_load else _INTERVAL
        self._places_prefills = config.proxy.local_prefill == "auto"
        self._packer = PromptPacker()
        self._journal = LeaseJournal(self._packer, self._send_soon)
        self._workers: dict[int, tuple[Pool, Worker]] = {}  # by their keys in messages
        self._pools: dict[Pool, Sequence[Worker]] = {}  # those that have workers
        self._queues: dict[int, PrefillQueue] = {}  # of those pools, by their keys
        self._changed_queues: set[int] = set()
        self._peers: dict[int, Peer] = {}
        # For each other replica: the ticks since it was heard, less those without a store.
        self._absences: dict[int, int] = {}
        self._ticks_since_echo = inf
        self._sequence = 0
        self._sent_at = -inf
        self._totals_due = False
        self._send_timer: Timer | None = None
        self._tick_timer: Timer | None = None
        self._has_warned = False

    def add(self, name: Sequence[str], router: Router) -> None:
        """Share a router's pools, before they have leases. `name` is the same in every process."""
        if router.queue is not None:
            router.queue.on_change = partial(self._on_queue_change, _key(*name))
        for pool, queue in ((router.context, router.queue), (router.generation, None)):
            pool.journal = self._journal
            pool.on_membership = partial(self._on_membership, name, pool, queue)
            pool.on_membership()

    def start(self) -> None:
        """Tick now, and from now on."""
        self._tick_timer = self._clock.call_at(self._clock.time() + TICK_SECONDS, self.start)
        self.tick()

    def close(self) -> None:
        """Send the last changes, and stop."""
        if self._tick_timer is not None:
            self._tick_timer.cancel()
        self._send()
        self.to_replicas = self.to_siblings = None

    def tick(self) -> None:
        """Send the totals, and expire those of peers."""
        for process, peer in list(self._peers.items()):
            peer.silent_ticks += 1
            if peer.silent_ticks > _EXPIRY_TICKS:
                self._peers.pop(process).release_all()
        if not self._ticks_since_echo:
            absences = self._absences.items()
            self._absences = {id: ticks + 1 for id, ticks in absences if ticks < _EXPIRY_TICKS}
        self._ticks_since_echo += 1
        self._count_replicas()
        self._totals_due = True
        self._send()

    def receive(self, data: bytes, facts: PluginFacts | None = None) -> None:
        """Take a sibling's message with its `facts`, or any of the store's.

        The store must also bring this replica's own messages back. That echo shows that it works,
        and so that a silent replica has gone.
        """
        try:
            update = messages.decode(data)
            if facts is None and update.replica == self._replica:
                self._on_echo()
            else:
                self._apply(update, facts)
        except (ValueError, msgspec.DecodeError) as error:
            level = logging.DEBUG if self._has_warned else logging.WARNING
            log.log(level, "A message about another replica's load is ignored: %s", error)
            self._has_warned = True

    def _on_echo(self) -> None:
        was_away, self._ticks_since_echo = self._ticks_since_echo > _EXPIRY_TICKS, 0
        if was_away:
            self._count_replicas()

    def _apply(self, update: Update, facts: PluginFacts | None) -> None:
        if facts is None:
            self._absences[update.replica] = 0
        peer = self._peers.get(update.process)
        if peer is None:
            peer = Peer(update.replica, self._workers, self._queues, self._packer)
            self._peers[update.process] = peer
            self._count_replicas()
            self._totals_due = True  # it may be new, and should not route blind until our tick
            self._send_soon()
        if update.sequence > peer.sequence:
            if update.totals is not None and update.totals.lacks_chunks:
                self._packer.age()
            peer.apply(update, facts)

    def _count_replicas(self) -> None:
        replicas, unheard = 1 + len(self._absences), 0
        if self._ticks_since_echo > _EXPIRY_TICKS:
            replicas = max(replicas, self._configured_replicas)
            unheard = replicas - len({self._replica, *(p.replica for p in self._peers.values())})
        if (replicas, unheard) != (self.replicas, self.unheard):
            self.replicas, self.unheard = replicas, unheard
            for pool in self._pools:
                pool.set_replicas(replicas, unheard)

    def _on_membership(self, name: Sequence[str], pool: Pool, queue: PrefillQueue | None) -> None:
        names = self._journal.names
        if pool not in self._pools:
            pool.set_replicas(self.replicas, self.unheard)
        for worker in self._pools.pop(pool, ()):
            self._workers.pop(names.pop(worker).key, None)
        with_prompts = pool.index is not None or self._places_prefills
        for worker in pool.workers:
            key = _key(*name, worker.role, worker.address.url, worker.rank)
            names[worker] = WorkerName(key, with_prompts)
            self._workers[key] = pool, worker
        if pool.workers:
            self._pools[pool] = pool.workers
        if queue is not None:
            self._queues[_key(*name)] = queue
            if not pool.workers:
                del self._queues[_key(*name)]

    def _on_queue_change(self, key: int) -> None:
        self._changed_queues.add(key)
        self._send_soon()

    def _send_soon(self) -> None:
        if self._send_timer is None:
            when = max(self._sent_at + self._interval, self._clock.time())
            self._send_timer = self._clock.call_at(when, self._send)

    def _send(self) -> None:
        if self._send_timer is not None:
            self._send_timer.cancel()
            self._send_timer = None
        journal, packer, totals = self._journal, self._packer, None
        prompts, opened = journal.take_opened()
        facts: PluginFacts = {}
        if self._has_plugins and (opened or self._totals_due):
            facts = journal.plugin_facts(0 if self._totals_due else opened[0].id)
        closed = journal.take_closed()
        changed, self._changed_queues = self._changed_queues, set()
        described = [
            queues.describe(key, self._queues[key], journal.names)
            for key in (self._queues if self._totals_due else changed & self._queues.keys())
        ]
        if self._totals_due:
            totals = Totals(journal.still_open(), packer.lacks_chunks)
            self._totals_due = packer.lacks_chunks = False
        elif not (opened or closed or described):
            return
        self._sequence += 1
        self._sent_at = self._clock.time()
        sender = self._replica, self._process, self._sequence
        data = messages.encode(Update(*sender, prompts, opened, closed, totals, described))
        if self.to_siblings is not None:
            self.to_siblings(data, facts)
        if self.to_replicas is not None:
            self.to_replicas(data)
