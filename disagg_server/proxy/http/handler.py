"""What every request for the workers goes through: its body, its turn, and its one ending."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError, drop_tracebacks
from disagg_server.proxy.admission.bodies import Bodies
from disagg_server.proxy.admission.content_encoding import is_gzipped
from disagg_server.proxy.admission.queue import Admission
from disagg_server.proxy.admission.refusals import BAD_BODY, Refusals
from disagg_server.proxy.http.asgi_client import AsgiClient
from disagg_server.proxy.http.client import Client
from disagg_server.proxy.http.server.protocol import SCOPE_KEY, DirectClient
from disagg_server.proxy.telemetry.record import RequestRecord
from disagg_server.proxy.telemetry.recorder import Recorder

log = logging.getLogger(__name__)

# Answers the client or raises `ApiError`, given the path, the scope and the body.
Handler = Callable[[str, Scope, bytes, Client], Awaitable[None]]


def error_response(error: ApiError) -> Response:
    headers = {name.decode(): value.decode("latin-1") for name, value in error.headers}
    return Response(error.body(), error.status, headers, media_type="application/json")


def _unread(error: ApiError, record: RequestRecord) -> Response:
    error.headers += ((b"x-request-id", record.id),)
    return error_response(error)


class RequestHandler:
    def __init__(self, settings: ProxySettings, recorder: Recorder) -> None:
        self.recorder = recorder
        self.refusals = Refusals()
        self.admission = Admission(settings, self.refusals)
        self.bodies = Bodies(settings, self.refusals)
        self.draining = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._ended = False

    async def serve(
        self, handler: Handler, path: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        task = asyncio.current_task()
        assert task is not None
        client: Client | None = None
        direct: DirectClient | None = scope.pop(SCOPE_KEY, None)
        body, failure = None, None
        record = self.recorder.open(path, scope["headers"])
        self._tasks.add(task)
        try:
            self.admission.check_room()
            # Read the body before admission: a slow upload takes no place, and we see a disconnect.
            if direct is not None and direct.has_whole_body():
                body = self.bodies.keep(direct.take_body())
            elif (body := await self.bodies.read(scope["headers"], receive)) is None:
                return
            client = direct or AsgiClient(receive, send)
            client.record = record
            client.watch(task.cancel)
            if body and is_gzipped(scope["headers"]):
                body = await self.bodies.decompress(body)
            if not self.admission.enter():
                await self.admission.wait()
            try:
                await handler(path, scope, body, client)
                record.status = 200
            finally:
                self.admission.leave()
        except ApiError as error:
            drop_tracebacks(failure := error)
            if error.code in BAD_BODY:
                self.refusals.counts[error.code] += 1
        except asyncio.CancelledError as cancelled:
            gone = client is not None and client.gone
            if not self._ended and (not gone or task.uncancel()):
                raise
            drop_tracebacks(cancelled)
            if not gone:
                failure = self.refusals.refuse(
                    "shutting_down", "The server shut down before the answer was complete."
                )
        except Exception:
            log.exception("A request failed inside the proxy", extra=record.log_fields())
            failure = ApiError(
                500, "The proxy failed; its log has the cause.", code="internal_error"
            )
        finally:
            self._tasks.discard(task)
            if failure is not None:
                record.fail(failure)
            if body is not None:
                self.bodies.release(body)
                body = None  # a slow reader may keep us here for long
            if client is not None and failure is not None:
                client.fail(failure)
            self.recorder.close(record)
            if client is not None:
                await client.close()
            elif failure is not None:
                await _unread(failure, record)(scope, receive, send)

    async def turn_away(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse a request before `serve`, and still give it a record."""
        record = self.recorder.open(scope["path"], scope["headers"])
        record.fail(error)
        self.recorder.close(record)
        await _unread(error, record)(scope, receive, send)

    def end_requests(self) -> None:
        """End every request with an error, which for a stream is its last event."""
        if not self._ended:
            self._ended = True
            for task in self._tasks:
                task.cancel()
