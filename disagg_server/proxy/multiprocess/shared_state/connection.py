"""A replica's connection to the store: one channel, the leader's lease, and reconnecting."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, NoReturn, Protocol

from redis.asyncio import Redis
from redis.asyncio.client import PubSub
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from disagg_server.common.background import Background
from disagg_server.common.backoff import Backoff
from disagg_server.common.config.shared_state import StoreAddress

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0
TIMEOUT_SECONDS = 2.0  # a store that takes longer to answer is away
EXPIRY_SECONDS = 5.0  # of a silent replica, and of its lease as the leader
_FIRST_PAUSE, _MAX_PAUSE = 0.05, 1.0
_GOODBYE_SECONDS = 0.5

STORE_ERRORS = (RedisError, OSError)  # `TimeoutError` is an `OSError`

# KEYS: the salt, the leader. ARGV: a salt to use if there is none, our name, the lease in ms.
_RENEW = """
redis.call('SET', KEYS[1], ARGV[1], 'NX')
local leader = redis.call('GET', KEYS[2]) or ARGV[2]
if leader == ARGV[2] then redis.call('SET', KEYS[2], leader, 'PX', ARGV[3]) end
return {redis.call('GET', KEYS[1]), leader}
"""
_RESIGN = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class Subscriber(Protocol):
    """What a `Connection` reports to."""

    async def prepare(self) -> None:
        """The store answers, and the channel is subscribed to but not yet read."""

    def on_connected(self) -> None: ...

    def on_disconnected(self) -> None:
        """Also called after each attempt that fails."""

    def on_record(self, record: bytes) -> None:
        """All replicas get the channel's records in one order, their own included."""

    def goodbye(self) -> bytes:
        """The last record to publish."""


class Connection:
    """Nothing is kept for a store that is away: what matters is sent again after connecting."""

    def __init__(self, address: StoreAddress, prefix: str, name: str) -> None:
        self.address = address
        self.prefix = prefix
        self.problem: str | None = "it has not answered yet"  # None while connected
        self.outages = 0
        self.leader: str | None = None
        self.salt = secrets.token_bytes(16)  # the first replica's becomes that of all
        self._name = name
        self._causes: set[str] = set()  # of this outage, each logged once
        self._channel = f"{prefix}:messages:{address.database}"  # databases share their channels
        self._client: Redis | None = None
        self._subscription: PubSub | None = None
        self._lease_ends_at = 0.0
        self._unsent: list[tuple[Any, ...]] = []
        self._has_unsent = asyncio.Event()
        self._pong = asyncio.Event()

    @property
    def is_leader(self) -> bool:
        """The lease is timed from before we asked for it, so it ends here before it does there."""
        return self.leader == self._name and monotonic() < self._lease_ends_at

    def key(self, name: str) -> str:
        return f"{self.prefix}:{name}"

    def publish(self, record: bytes) -> None:
        self.send("PUBLISH", self._channel, record)

    def send(self, *command: object) -> None:
        """Queue a command whose reply is not needed. It is dropped while the store is away."""
        if self.problem is None:
            self._unsent.append(command)
            self._has_unsent.set()

    async def call(self, *command: object) -> Any:
        """Raises one of `STORE_ERRORS`."""
        if self._client is None:
            raise ConnectionError(self.problem)
        async with asyncio.timeout(TIMEOUT_SECONDS):
            return await self._client.execute_command(*command)  # type: ignore[no-untyped-call]

    def explain(self, error: BaseException) -> str:
        """An error as a phrase, without the password."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"it did not answer within {TIMEOUT_SECONDS:g} s"
        # A server quotes the arguments of a command that it does not know, such as AUTH.
        text = str(error).partition(", with args")[0] or type(error).__name__
        if password := self.address.password:
            text = text.replace(password.get_secret_value(), "***")
        return text.rstrip(".")

    @asynccontextmanager
    async def open(self, subscriber: Subscriber) -> AsyncIterator[None]:
        """Stay connected, as far as the store allows."""
        tasks = Background()
        tasks.start(self._reconnect(subscriber))
        try:
            yield
        finally:
            try:
                await self._leave(subscriber)
            finally:
                await tasks.close(0)
                await self._close_client()

    async def _reconnect(self, subscriber: Subscriber) -> NoReturn:
        backoff = Backoff(_FIRST_PAUSE)
        while True:
            client = self._client = _make_client(self.address)
            channel = self._subscription = client.pubsub()
            try:
                # In a task of its own, since before Python 3.13 a task group that fails leaves
                # its task marked as cancelled.
                await asyncio.create_task(self._serve(client, channel, subscriber))
            except Exception as error:  # of any kind, since serving must go on
                if self.problem is None:
                    backoff.reset()
                self._disconnected(self.explain(error))
                subscriber.on_disconnected()
            await self._close_client()
            await asyncio.sleep(backoff.next_delay(_MAX_PAUSE))

    async def _close_client(self) -> None:
        parts, self._subscription, self._client = (self._subscription, self._client), None, None
        for part in parts:
            if part is not None:
                await _briefly(part.aclose)

    async def _serve(self, client: Redis, channel: PubSub, subscriber: Subscriber) -> None:
        self.salt = await self._renew()
        async with asyncio.timeout(TIMEOUT_SECONDS):
            await channel.subscribe(self._channel)
            await channel.get_message(timeout=None)  # the confirmation
        await subscriber.prepare()
        self.problem = None
        message = "Sharing state through %s under the prefix %r, as the replica %s"
        log.info(message, self.address, self.prefix, self._name)
        subscriber.on_connected()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._read(channel, subscriber))
            tasks.create_task(self._write(client))
            tasks.create_task(self._keep_alive(channel))

    async def _read(self, channel: PubSub, subscriber: Subscriber) -> None:
        async for message in channel.listen():
            if message["type"] == "message":
                subscriber.on_record(message["data"])
            else:
                self._pong.set()

    async def _write(self, client: Redis) -> None:
        while await self._has_unsent.wait():
            self._has_unsent.clear()
            commands, self._unsent = self._unsent, []
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            async with asyncio.timeout(TIMEOUT_SECONDS):
                replies = await pipeline.execute(raise_on_error=False)
            for reply in replies:  # raised here, since the client would quote the command
                if isinstance(reply, Exception):
                    raise reply

    async def _keep_alive(self, channel: PubSub) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._pong.clear()
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await channel.ping()
                await self._pong.wait()
            if self.problem is None and await self._renew() != self.salt:  # not while leaving
                raise ConnectionError("it was emptied")

    async def _renew(self) -> bytes:
        """Take or keep the leader's lease, unless another replica has it. Returns the salt."""
        asked_at, keys = monotonic(), (self.key("salt"), self.key("leader"))
        lease = int(EXPIRY_SECONDS * 1000)
        salt, leader = await self.call("EVAL", _RENEW, 2, *keys, self.salt, self._name, lease)
        was_leader, self.leader = self.is_leader, leader.decode(errors="replace")
        self._lease_ends_at = asked_at + EXPIRY_SECONDS
        if self.is_leader and not was_leader:
            log.info("This replica is now the leader")
        return bytes(salt)

    def _disconnected(self, problem: str) -> None:
        if self.problem is None or not self.outages:
            self.outages += 1
            self._causes.clear()
            log.warning(
                "The shared state at %s is away: %s. Until it is back, this replica routes by "
                "hashing, and keeps to its share of each quota",
                self.address,
                problem,
            )
        elif problem not in self._causes:  # such as a wrong password, once the server is up
            log.warning("The shared state at %s is still away: %s", self.address, problem)
        self._causes.add(problem)
        self.problem, self.leader, self._unsent = problem, None, []

    async def _leave(self, subscriber: Subscriber) -> None:
        """So that the others need not wait for this replica, or its lease, to expire."""

        async def leave() -> None:
            await self.call("EVAL", _RESIGN, 1, self.key("leader"), self._name)
            await self.call("PUBLISH", self._channel, subscriber.goodbye())

        if self.problem is None:
            self.problem = "the proxy is shutting down"
            await _briefly(leave)


async def _briefly(work: Callable[[], Awaitable[None]]) -> None:
    with suppress(*STORE_ERRORS):
        async with asyncio.timeout(_GOODBYE_SECONDS):
            await work()


def _make_client(address: StoreAddress) -> Redis:
    """The client neither retries nor times out, since `Connection` does both."""
    tls_files: dict[str, Any] = address.tls_files
    return Redis(
        host=address.host,
        port=address.port,
        db=address.database,
        username=address.user,
        password=address.password.get_secret_value() if address.password else None,
        ssl=address.tls,
        **tls_files,
        protocol=2,
        retry=Retry(NoBackoff(), 0),
        socket_timeout=None,
    )
