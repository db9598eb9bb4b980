"""What every request for the workers goes through: reading, admission, and error handling."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import monotonic

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from disagg_server.common.clock import LoopClock
from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.proxy.admission.bodies import Bodies
from disagg_server.proxy.admission.content_encoding import is_gzipped
from disagg_server.proxy.admission.queue import Admission
from disagg_server.proxy.admission.refusals import COUNTED_BY_HANDLER, Refusals
from disagg_server.proxy.http.access import CALLER
from disagg_server.proxy.http.asgi_client import AsgiClient, respond_to_nobody
from disagg_server.proxy.http.client import Client, internal_error
from disagg_server.proxy.http.errors import error_response, id_header, route_path
from disagg_server.proxy.http.server.direct_client import SCOPE_KEY, DirectClient
from disagg_server.proxy.telemetry.record import RequestRecord
from disagg_server.proxy.telemetry.recorder import Recorder
from disagg_server.proxy.tenants.quotas import Quotas

log = logging.getLogger(__name__)

_LAST_EVENT_SECONDS = 1.0  # for clients to read the error that ends their request
_POLL_SECONDS = 0.02

# Answers the client or raises `ApiError`, given the path, the scope and the body.
Handler = Callable[[str, Scope, bytes, Client], Awaitable[None]]


def _early_refusal(error: ApiError, record: RequestRecord, scope: Scope) -> Response:
    """The response to a request whose body has not been read."""
    error.headers += ((b"x-request-id", record.id), *id_header(record.id, scope))
    error.headers += record.headers_for_client()
    return error_response(error, scope)


class RequestHandler:
    """Reads and admits each request, runs its `Handler`, and records how it ended."""

    def __init__(self, settings: ProxySettings, recorder: Recorder) -> None:
        self._recorder = recorder
        self.refusals = Refusals()
        self.admission = Admission(settings, self.refusals)
        self.bodies = Bodies(settings, self.refusals)
        self.quotas = Quotas(LoopClock(), self.refusals)
        self.quotas.configure(settings.tenants)
        self._drain_timeout = settings.drain_timeout
        self._running = recorder.running
        self._ended = False

    async def serve(
        self, handler: Handler, path: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        task = asyncio.current_task()
        assert task is not None
        client: Client | None = None
        direct: DirectClient | None = scope.pop(SCOPE_KEY, None)
        body, failure, permit, caller = None, None, None, scope.get(CALLER)
        record = self._recorder.open(path, scope["headers"])
        self._running[task] = record
        try:
            if caller is not None:
                caller.mark(record)
                permit = self.quotas.open(record, scope["headers"])
                if permit is not None and not permit.is_taken:
                    await self.quotas.confirm(permit, record)
            self.admission.check_room(record.tenant)
            # Read the body before admission, so that a slow upload takes no concurrency slot and
            # we notice a disconnect.
            if direct is not None and (arrived := direct.whole_body()) is not None:
                body, arrived = self.bodies.keep(arrived), None
            elif (body := await self.bodies.read(scope["headers"], receive)) is None:
                await respond_to_nobody(send)
                return
            client = direct or AsgiClient(receive, send)
            client.record = record
            client.watch(task.cancel)
            if body and is_gzipped(scope["headers"]):
                body = await self.bodies.decompress(body)
            if not self.admission.enter():
                await self.admission.wait(record.tenant, len(body))
            try:
                await handler(path, scope, body, client)
                record.status = 200
            finally:
                self.admission.leave()
        except ApiError as error:
            drop_tracebacks(failure := error)
            if error.code in COUNTED_BY_HANDLER:
                self.refusals.counts[error.code] += 1
        except asyncio.CancelledError as cancelled:
            gone = client is not None and client.gone
            # We cancel once for a disconnect and once for shutdown. Any more came from outside.
            ours = gone + self._ended
            if not ours or min(task.uncancel() for _ in range(ours)):
                raise
            drop_tracebacks(cancelled)
            if not gone:
                failure = self.refusals.refuse(
                    "shutting_down", "The server shut down before the answer was complete."
                )
        except Exception:
            log.exception("A request failed inside the proxy", extra=record.log_fields())
            failure = internal_error()
        finally:
            del self._running[task]
            if failure is not None:
                record.fail(failure)
            if body is not None:
                self.bodies.release(body)
                body = None  # a slow reader may keep us here for long
            if client is not None and failure is not None:
                client.fail(failure, scope)
            self._recorder.close(record)
            if permit is not None:
                self.quotas.close(permit, record)
            if caller is not None:
                self.admission.charge_output(record.tenant, record.output_tokens)
            if client is not None:
                await client.close()
            elif failure is not None:
                await _early_refusal(failure, record, scope)(scope, receive, send)

    async def refuse(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse a request before `serve`, and still give it a record."""
        record = self._recorder.open(route_path(scope), scope["headers"])
        record.fail(error)
        self._recorder.close(record)
        await _early_refusal(error, record, scope)(scope, receive, send)

    async def drain(self, is_busy: Callable[[], bool]) -> None:
        """Give the requests `drain_timeout` to finish, and end the rest with an error."""
        await _wait_while(lambda: is_busy() and not self._ended, self._drain_timeout)
        if is_busy():
            if count := self.admission.in_flight + self.admission.queued:
                log.warning("Requests that did not finish, and end with an error: %d", count)
            self.end_requests()
            await _wait_while(is_busy, _LAST_EVENT_SECONDS)

    def end_requests(self) -> None:
        """End every request with an error, which for a stream is its last event."""
        if not self._ended:
            self._ended = True
            for task in self._running:
                task.cancel()


async def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = monotonic() + seconds
    while condition() and monotonic() < deadline:  # noqa: ASYNC110 (only at shutdown)
        await asyncio.sleep(_POLL_SECONDS)
