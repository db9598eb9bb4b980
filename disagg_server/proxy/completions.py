"""The two completion routes, as bare ASGI: FastAPI's own work would cost more than all of ours."""

import asyncio
import logging

from starlette.types import Receive, Scope, Send

from disagg_server.core.errors import ApiError, drop_tracebacks
from disagg_server.core.request import check_chat_template, parse_request
from disagg_server.proxy.asgi_client import AsgiClient
from disagg_server.proxy.client import Client
from disagg_server.proxy.cluster import Cluster
from disagg_server.proxy.protocol import SCOPE_KEY

log = logging.getLogger(__name__)


async def complete(cluster: Cluster, path: str, scope: Scope, receive: Receive, send: Send) -> None:
    body = await _read_body(receive)
    if body is None:
        return
    client: Client = scope.pop(SCOPE_KEY, None) or AsgiClient(receive, send)
    task = asyncio.current_task()
    assert task is not None
    client.watch(task.cancel)
    try:
        service = cluster.service()
        request = parse_request(path, body, scope["headers"] if cluster.by_conversation else None)
        if not cluster.config.allow_request_chat_template:
            check_chat_template(request.fields)
        await service.complete(request, client)
    except ApiError as error:
        client.fail(error)
        drop_tracebacks(error)
    except asyncio.CancelledError as cancelled:
        if not client.gone or task.uncancel():
            raise
        drop_tracebacks(cancelled)
    except Exception:
        log.exception("A request failed inside the proxy")
        client.fail(ApiError(500, "The proxy failed; its log has the cause."))
    finally:
        await client.close()


async def _read_body(receive: Receive) -> bytes | None:
    """None if the client left before it had sent all of it."""
    pieces = []
    while True:
        message = await receive()
        if message["type"] != "http.request":
            return None
        pieces.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(pieces)
