"""One leg sent to one worker, with every way that can go wrong turned into a `LegFailed`."""

from disagg_server.core.errors import ApiError
from disagg_server.core.fields import BAD_JSON, Fields
from disagg_server.core.reply import is_error, read_refusal, split_reply
from disagg_server.dialects.base import Dialect, Leg
from disagg_server.routing.worker import Worker
from disagg_server.upstream.exchange import Exchange, Receiver, Transport, TransportError


class LegFailed(Exception):
    """What the retry loop needs to know of a failure. `error` is for the client, and so names no
    address; `cause` is for the log, and so quotes nothing that could hold a prompt."""

    def __init__(self, call: "Call", error: ApiError, cause: str, *, refused: bool = False) -> None:
        super().__init__(cause)
        self.error = error
        self.worker = call.worker
        self.sent = call.exchange.sent
        self.stale = call.exchange.stale
        self.refused = refused  # the worker itself answered with this error


class Call:
    """Starts when it is made. Its owner must `close` it."""

    __slots__ = (
        "_abandoned",
        "_connect_timeout",
        "_dialect",
        "_leg",
        "_omit",
        "_paused",
        "_receiver",
        "_transport",
        "exchange",
        "refusal",
        "worker",
    )

    def __init__(
        self,
        transport: Transport,
        dialect: Dialect,
        worker: Worker,
        leg: Leg,
        connect_timeout: float,
        receiver: Receiver | None = None,
    ) -> None:
        self.worker = worker
        self.refusal = b""  # the body of a reply other than 200
        self._transport = transport
        self._dialect = dialect
        self._leg = leg
        self._paused = False
        self._abandoned = False
        self._connect_timeout = connect_timeout
        self._receiver = receiver
        self._omit = worker.unknown_fields
        self.exchange = self._send()

    async def body(self) -> bytes:
        """The body of the worker's 200, unless the receiver got it."""
        try:
            return await self._negotiate()
        except LegFailed:
            self.worker.unknown_fields = frozenset()  # it may have come back as another version
            raise

    async def _negotiate(self) -> bytes:
        """Send again without the fields that an older worker rejects, before its engine runs."""
        while True:
            exchange = self.exchange
            try:
                body = await exchange.result()
            except TransportError as error:
                raise self._broken(str(error)) from error
            except ApiError as error:  # the receiver found it in the stream
                raise self.failure(error) from None
            if exchange.status == 200:
                # Remember only what a success confirms, or a client could teach us a lie by
                # getting a field's name quoted in a refusal.
                self.worker.unknown_fields = self._omit
                return body
            rejected = self._dialect.rejected_fields(self._leg, exchange.status, body)
            if rejected <= self._omit or self._abandoned:
                raise self._refused(body)
            self._omit |= rejected
            self.exchange = self._send()
            if self._paused:
                self.exchange.pause()

    async def reply(self) -> Fields:
        return self.read(await self.body())

    def read(self, body: bytes) -> Fields:
        """Split an unstreamed reply, or one chunk of a stream."""
        try:
            reply = split_reply(body)
        except BAD_JSON:
            problem = f"The {self.worker.role} worker's reply is not a completion in JSON."
            raise self.failure(ApiError(502, problem)) from None
        if is_error(reply):
            raise self.failure(read_refusal(None, body))
        return reply

    def failure(self, error: ApiError) -> LegFailed:
        """For a 200 that turned out to hold no answer."""
        return LegFailed(self, error, f"answered 200, then failed ({error.status})", refused=True)

    def pause(self) -> None:
        self._paused = True
        self.exchange.pause()

    def resume(self) -> None:
        self._paused = False
        self.exchange.resume()

    def abandon(self) -> None:
        """Send nothing more. A reply to what was sent can still be read."""
        self._abandoned = True
        if not self.exchange.sent:
            self.exchange.close()

    def close(self) -> None:
        self.exchange.close()

    def _send(self) -> Exchange:
        leg = self._leg
        return self._transport.post(
            self.worker.address,
            leg.path,
            leg.headers,
            leg.body(self._omit),
            connect_timeout=self._connect_timeout,
            receiver=self._receiver,
        )

    def _broken(self, cause: str) -> LegFailed:
        role = self.worker.role
        if self.exchange.sent:
            error = ApiError(502, f"The connection to the {role} worker broke.", code="worker_lost")
        else:
            error = ApiError(503, f"No {role} worker could be reached.", code="worker_unreachable")
        return LegFailed(self, error, cause)

    def _refused(self, body: bytes) -> LegFailed:
        self.refusal = body
        status, retry_after = self.exchange.status, self.exchange.retry_after
        error = read_refusal(status, body, ((b"retry-after", retry_after),) if retry_after else ())
        return LegFailed(self, error, f"answered {status}", refused=True)
