"""One leg sent to one worker, with every way that can go wrong turned into a `LegFailed`."""

import asyncio
from time import monotonic
from typing import Protocol, cast

from msgspec import Struct

from disagg_server.common.core.errors import ApiError, Headers, drop_tracebacks
from disagg_server.common.core.fields import BAD_JSON, Fields
from disagg_server.common.core.reply import is_error, read_refusal, split_reply
from disagg_server.common.net.upstream.exchange import (
    Exchange,
    Receiver,
    ReplyTooLarge,
    Transport,
    TransportError,
)
from disagg_server.common.net.write_batch import Pieces
from disagg_server.proxy.dialects.base import Dialect, Leg
from disagg_server.proxy.health.failure import LOCAL_ERRORS, Kind, LegFailed, kind_of_status
from disagg_server.proxy.health.traffic import Traffic
from disagg_server.proxy.routing.pairs import Pair
from disagg_server.proxy.routing.worker import Worker
from disagg_server.proxy.telemetry import timings
from disagg_server.proxy.telemetry.record import OK, LegRecord

# Errors that the proxy itself finds in a reply, by their code.
_FOUND = {
    "bad_stream": Kind.LOST,
    **dict.fromkeys(("reply_too_large", "resume_diverged", "untranslatable_reply"), Kind.REFUSED),
}
_BROKEN = (Kind.UNREACHABLE, Kind.STALE, Kind.LOST, Kind.ERROR)
_NOT_SENT = cast(Exchange, None)


class Owner(Protocol):
    """The attempt that a call belongs to."""

    @property
    def pair(self) -> Pair | None: ...

    @property
    def moves(self) -> int: ...

    def count_move(self) -> None: ...

    @property
    def progress(self) -> int:
        """Grows whenever its stream does."""

    def can_move(self) -> bool:
        """Whether it would carry on elsewhere, if this call failed now."""


class _Stalled(TransportError):
    pass


class _StuckTransfer(TransportError):
    pass


class UpstreamCall(Struct, eq=False):
    """One HTTP request to a worker, which starts when it is made.

    Its owner must `close` it, or `drop` it once it is `abandoned`. The health checks see it as a
    `PendingCall`, whose methods are described there.
    """

    _transport: Transport
    _dialect: Dialect
    worker: Worker
    _traffic: Traffic
    owner: Owner | None
    leg: Leg
    _headers: Headers
    _connect_timeout: float
    _receiver: Receiver | None = None
    record: LegRecord | None = None
    _is_large: bool = False

    lingers: bool = False  # set it to have a cancelled `body` abandon the call, and not end it
    abandoned: bool = False
    refusal: bytes = b""  # the body of a reply other than 200
    size: int = 0  # of the request's body
    exchange: Exchange = _NOT_SENT
    _omit: frozenset[str] = frozenset()
    _paused: bool = False
    _progress: int = 0
    _progress_at: float = 0.0

    def __post_init__(self) -> None:
        self._omit = self.worker.unknown_fields
        self.exchange = self._send()

    @property
    def streams(self) -> bool:
        return self._receiver is not None

    @property
    def started_at(self) -> float | None:
        return None if self.record is None else self.record.started_at

    @property
    def pair(self) -> Pair | None:
        return self.owner.pair if self.owner and self.worker.role == "generation" else None

    @property
    def has_output(self) -> bool:
        return self.owner is not None and self.streams and self.owner.progress > 0

    @property
    def moves(self) -> int:
        return 0 if self.owner is None else self.owner.moves

    async def body(self) -> bytes:
        """The body of the worker's 200, unless the receiver got it."""
        traffic, record = self._traffic, self.record
        traffic.calls.add(self)
        try:
            while True:
                try:
                    if (waiter := self.exchange.waiter()) is not None:
                        await waiter
                    body = self.exchange.body()
                except TransportError as error:
                    drop_tracebacks(error)  # the exchange keeps it, and its frames lead back here
                    raise self._broken(error) from None
                except ApiError as error:  # the receiver found it in the stream
                    raise self.failure(error) from None
                if self.exchange.status == 200:
                    break
                self._negotiate(body)
        except LegFailed:
            self.worker.unknown_fields = frozenset()  # it may have come back as another version
            raise
        except asyncio.CancelledError:
            if self.lingers:
                self._abandon()
            raise
        finally:
            traffic.calls.discard(self)
            if record is not None:
                record.ended_at = monotonic()
        traffic.answers += 1
        # Remember rejected fields only after a success without them. Otherwise a client could have
        # a field dropped for everyone, by getting its name quoted in a refusal.
        self.worker.unknown_fields = self._omit
        if record is not None:
            record.outcome = OK
            if record.timing is not None and self.exchange.headers:
                record.timing = timings.from_headers(self.exchange.headers)
        return body

    def _negotiate(self, refusal: bytes) -> None:
        """Send again without the fields that an older worker rejects, before its engine runs."""
        rejected = self._dialect.rejected_fields(self.leg, self.exchange.status, refusal)
        if rejected <= self._omit or self.abandoned:
            raise self._refused(refusal)
        self._omit |= rejected
        self.exchange = self._send()
        if self._paused:
            self.exchange.pause()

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
        return self._failed(error, f"answered 200, then failed ({error.status})")

    def bad_reply(self, error: ApiError) -> LegFailed:
        """For a reply that failed one of our own checks, whose message the client should see."""
        return self._ended(Kind.ERROR, error, "answered 200 with an unusable reply")

    def silence(self, now: float) -> float | None:
        progress = self.owner.progress if self.owner and self._receiver else 0
        if not progress:
            return None
        if progress != self._progress:
            self._traffic.answers += 1
        if progress != self._progress or self._paused:
            self._progress, self._progress_at = progress, now
        return now - self._progress_at

    def give_up(self, why: str) -> None:
        if self.owner is None or self.owner.can_move():
            self.exchange.fail(_Stalled(why))

    def presume_hung(self, why: str, *, transfer: bool = False) -> None:
        if self.owner is None or self.owner.can_move():
            if self.owner is not None:
                self.owner.count_move()
            self.exchange.fail((_StuckTransfer if transfer else _Stalled)(why))

    def pause(self) -> None:
        self._paused = True
        self.exchange.pause()

    def resume(self) -> None:
        self._paused = False
        self.exchange.resume()

    def close(self) -> None:
        if not self.abandoned:
            self.exchange.close()

    def drop(self) -> None:
        """Close the connection now, unless the reply has ended."""
        self.exchange.fail(TransportError("abandoned"))

    def _abandon(self) -> None:
        """Send nothing more. `body` can be awaited again, and ends at a stream's next bytes."""
        self.abandoned = True
        if not self.exchange.sent:
            self.exchange.close()
        elif self._receiver is not None:
            self.exchange.stop_at_next_data()
            self.resume()

    def _send(self) -> Exchange:
        leg = self.leg
        body: bytes | Pieces
        if self._is_large:
            body = leg.pieces(self._omit)
            self.size = sum(map(len, body))
        else:
            body = leg.body(self._omit)
            self.size = len(body)
        exchange = self._transport.send(
            self.worker.address,
            leg.path,
            leg.headers + self._headers,
            body,
            connect_timeout=self._connect_timeout,
            receiver=self._receiver,
        )
        if (record := self.record) is not None:
            if record.headers is not None:
                exchange.headers = record.headers = {}
            elif record.timing is not None:
                exchange.headers = {}
        return exchange

    def _broken(self, cause: TransportError) -> LegFailed:
        role, kind = self.worker.role, Kind.STALE if self.exchange.stale else Kind.LOST
        error = ApiError(502, f"The connection to the {role} worker broke.", code="worker_lost")
        if cause.errno in LOCAL_ERRORS:
            kind, problem = Kind.REFUSED, "The server has too many connections. Try again shortly."
            error = ApiError(
                429, problem, code="too_many_open_files", headers=((b"retry-after", b"1"),)
            )
        elif not self.exchange.sent:
            kind = Kind.UNREACHABLE
            error = ApiError(503, f"No {role} worker could be reached.", code="worker_unreachable")
        elif isinstance(cause, _StuckTransfer):
            kind, error = Kind.TRANSFER, _transfer_error()
        elif isinstance(cause, _Stalled):
            kind, error.message = Kind.STALLED, f"The {role} worker stopped answering."
        elif isinstance(cause, ReplyTooLarge):
            kind = Kind.REFUSED
            error = ApiError(502, f"The {role} worker's {cause}.", code="reply_too_large")
        return self._ended(kind, error, str(cause))

    def _refused(self, body: bytes) -> LegFailed:
        self.refusal = body
        status, retry_after = self.exchange.status, self.exchange.retry_after
        error = read_refusal(status, body, ((b"retry-after", retry_after),) if retry_after else ())
        return self._failed(error, f"answered {status}")

    def _failed(self, error: ApiError, cause: str) -> LegFailed:
        if self._dialect.transfer_failed(self.leg, error, self.refusal):
            return self._ended(Kind.TRANSFER, _transfer_error(), "the KV transfer failed")
        if fault := self._dialect.own_fault(error, self.refusal):
            return self._ended(Kind.ERROR, fault, f"{cause}. {fault.message.rstrip('.')}")
        kind = _FOUND.get(str(error.code)) or kind_of_status(error.status)
        return self._ended(kind, error, cause)

    def _ended(self, kind: Kind, error: ApiError, cause: str) -> LegFailed:
        if self.record is not None:
            self.record.outcome = kind.value
        if kind in _BROKEN:
            self._traffic.broken_at = min(self._traffic.broken_at, monotonic())
        return LegFailed(kind, self.worker, error, cause)


def _transfer_error() -> ApiError:
    problem = "The KV cache could not be passed from the context worker."
    return ApiError(502, problem, code="kv_transfer_failed")
