"""This proxy as one of several replicas: it joins its processes' messages to the others'."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from time import monotonic
from typing import Any, NamedTuple

from msgspec.structs import replace

from disagg_server import __version__
from disagg_server.common.background import Background
from disagg_server.common.config.models import Config
from disagg_server.common.config.shared_state import store_address
from disagg_server.proxy.endpoints.responses.store import ResponseStore
from disagg_server.proxy.membership.coordinator import Coordinator
from disagg_server.proxy.multiprocess.messages import (
    Heartbeat,
    Leases,
    Processes,
    ReplicaStatus,
    SharedState,
    Spending,
)
from disagg_server.proxy.multiprocess.shared_state import connection
from disagg_server.proxy.multiprocess.shared_state.agreement import Agreement
from disagg_server.proxy.multiprocess.shared_state.channel import Channel
from disagg_server.proxy.multiprocess.shared_state.connection import STORE_ERRORS, Connection
from disagg_server.proxy.multiprocess.shared_state.edits import SharedEdits
from disagg_server.proxy.multiprocess.shared_state.records import RecordReader
from disagg_server.proxy.multiprocess.shared_state.responses import DeleteCopies, SharedResponses
from disagg_server.proxy.multiprocess.shared_state.roster import Roster
from disagg_server.proxy.multiprocess.statistics import Counts
from disagg_server.proxy.telemetry.metrics import RELAYED

log = logging.getLogger(__name__)

# How long a claim on a quota waits for the store. After that, and until the store has caught up,
# requests do not wait, and this replica keeps to its share.
_CLAIM_SECONDS = 0.25
# The wait for the store's admin edits, so that a replica does not start with a removed worker.
_START_SECONDS = 2.0


class Hello(NamedTuple):
    """The sender may have missed messages, and asks for all that the others know."""

    heartbeat: Heartbeat


class Goodbye(NamedTuple):
    """The sender has shut down."""


class Replica:
    """The `Subscriber` of the connection to the store."""

    def __init__(
        self,
        config: Config,
        name: str,
        coordinator: Coordinator,
        processes: Processes,
        own_responses: ResponseStore,
    ) -> None:
        settings = config.proxy
        assert settings.shared_state is not None
        self.name = name
        self._configured_count = settings.replicas
        self._processes = processes
        self._started_at = monotonic()
        self._reader = reader = RecordReader()
        self._store = store = Connection(
            store_address(settings.shared_state), settings.shared_state_prefix, name
        )
        self.channel = channel = Channel(name, store.publish, reader)
        self.edits = SharedEdits(settings, name, coordinator, store, channel, reader)
        self.responses = SharedResponses(
            settings, own_responses, store, reader, lambda asked: self.ask(asked, bool)
        )
        self._has_tried = asyncio.Event()  # to connect, with or without success
        self._roster = Roster(connection.EXPIRY_SECONDS)
        self._agreement = Agreement(name, config)
        self._figures = Heartbeat(__version__)
        self._unechoed: deque[tuple[Spending, asyncio.TimerHandle]] = deque()
        self._late_echoes = 0  # of reports that our processes have been given without them
        channel.on(Leases, lambda _, leases: processes.relay(Leases(leases.data)))
        channel.on(Spending, self._on_spending)
        channel.on(Heartbeat, self._on_heartbeat)
        channel.on(Hello, self._on_hello)
        channel.on(Goodbye, self._on_goodbye)
        channel.answer(DeleteCopies, self.responses.delete_copies)

    @property
    def is_connected(self) -> bool:
        return self._store.problem is None

    @property
    def is_leader(self) -> bool:
        return self._store.is_leader

    @property
    def count(self) -> int:
        """Of all replicas. Without the store it is the last known, or the config's if more."""
        return max(len(self._roster) + 1, 1 if self.is_connected else self._configured_count)

    def state(self) -> SharedState:
        store, now = self._store, monotonic()
        own = ReplicaStatus(self.name, 0.0, self._heartbeat)
        return SharedState(
            url=str(store.address),
            prefix=store.prefix,
            problem=store.problem,
            name=self.name,
            leader=store.leader,
            replicas=tuple(sorted([own, *self._roster.statuses(now)])),
            count=self.count,
            shares_quotas=self._shares_quotas,
            outages=store.outages,
            skipped_records=self._reader.skipped,
            lost=tuple(self._roster.lost),
            differences=self._agreement.differences,
        )

    def reload(self, config: Config) -> None:
        self.edits.settings = config.proxy
        self._agreement.configure(config)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = Background()
        async with aclosing(self.channel), self._store.open(self), aclosing(self.responses):
            try:
                tasks.start(self._beat())
                await asyncio.wait([tasks.start(self._has_tried.wait())], timeout=_START_SECONDS)
                yield
            finally:
                await tasks.close(0)

    def send(self, message: Leases | Spending) -> None:
        """Publish a process's message. Our own processes get it when the store echoes it.

        So all processes of all replicas see the claims on a quota in one order.
        """
        if isinstance(message, Leases):
            self.channel.send(message)
        elif self._shares_quotas:
            timer = asyncio.get_running_loop().call_later(_CLAIM_SECONDS, self._stop_waiting)
            self._unechoed.append((message, timer))
            self.channel.send(message)
        else:
            self._processes.relay(message)

    async def ask(self, question: object, type: Any) -> Mapping[str, Any]:
        """The other replicas' answers, by name. One that is slow, or out of reach, is left out."""
        return await self.channel.ask(self._roster if self.is_connected else (), question, type)

    # The `Subscriber` of the connection.

    async def prepare(self) -> None:
        await self.edits.load()

    def on_connected(self) -> None:
        self._roster.listen(monotonic())
        self.channel.send(Hello(self._heartbeat))
        self.edits.share()
        self._publish_state()
        self._has_tried.set()

    def on_disconnected(self) -> None:
        self._stop_waiting()
        self._late_echoes = 0
        self._has_tried.set()

    def on_record(self, record: bytes) -> None:
        try:
            self.channel.receive(record)
        except Exception:  # its types were right, but not its values
            log.debug("A message of another replica could not be applied", exc_info=True)
            self._reader.skip_damaged()

    def goodbye(self) -> bytes:
        return self.channel.record(Goodbye())

    @property
    def _heartbeat(self) -> Heartbeat:
        return replace(self._figures, digests=self._agreement.digests(self.edits.key_id))

    @property
    def _shares_quotas(self) -> bool:
        return self.is_connected and not self._late_echoes

    def _on_spending(self, sender: str, spending: Spending) -> None:
        if sender != self.name:
            if self._shares_quotas and sender in self._roster:
                self._processes.relay(replace(spending, replica=sender))
        elif self._late_echoes:
            self._late_echoes -= 1
            if not self._late_echoes:
                self.channel.send(Hello(self._heartbeat))
                self._publish_state()
        else:
            own, timer = self._unechoed.popleft()
            timer.cancel()
            self._processes.relay(own)

    def _stop_waiting(self) -> None:
        unechoed, self._unechoed = self._unechoed, deque()
        self._late_echoes += len(unechoed)
        self._publish_state()
        for spending, timer in unechoed:
            timer.cancel()
            self._processes.relay(spending)

    def _on_heartbeat(self, sender: str, heartbeat: Heartbeat) -> None:
        if sender != self.name and self._roster.hear(sender, heartbeat, monotonic()):
            self._publish_state()

    def _on_hello(self, sender: str, hello: Hello) -> None:
        if sender != self.name:
            self._roster.hear(sender, hello.heartbeat, monotonic())
            self.channel.send(self._heartbeat)
            self.edits.share()
            self._publish_state()

    def _on_goodbye(self, sender: str, _: Goodbye) -> None:
        self._roster.drop(sender, "left")
        self._publish_state()

    async def _beat(self) -> None:
        while True:
            await self._tick()
            await asyncio.sleep(connection.HEARTBEAT_SECONDS)

    async def _tick(self) -> None:
        if counts := await self._processes.counts():
            self._figures = _heartbeat(counts, monotonic() - self._started_at)
        if self.is_connected:
            self.channel.send(self._heartbeat)
            self._roster.expire(monotonic())
            self._agreement.compare(self.edits.key_id, self._roster.current())
        self.edits.refresh()
        self._publish_state()
        if self.is_connected and self.edits.has_new_key:
            with suppress(*STORE_ERRORS):  # the connection finds the fault too, and reports it
                await self.edits.load()

    def _publish_state(self) -> None:
        """Each process answers this with a report on all its accounts."""
        self._processes.relay(self.state())


def _heartbeat(counts: Counts, age: float) -> Heartbeat:
    now, totals = counts["now"], counts["totals"]
    requests: dict[str, int] = {}
    for (route, _, outcome, _), count in totals["requests"].items():
        if route != RELAYED:
            requests[outcome] = requests.get(outcome, 0) + count
    queued = now["queued_requests"] + now["queued_prefills"] + sum(now["waiting_requests"].values())
    return Heartbeat(
        version=__version__,
        age_seconds=round(age, 1),
        processes=now["processes"],
        is_ready=counts["readiness"]["ready"] == now["processes"],
        draining=counts["readiness"]["draining"] > 0,
        in_flight=now["admitted_requests"],
        queued=queued,
        requests=requests,
        output_tokens=totals["output_tokens"],
    )
