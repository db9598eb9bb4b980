"""`disagg-server serve`, with faults that a signal cannot cause. `POST /fault` switches them.

Run as `python -m benchmarks.chaos.worker serve ...`.
"""

import asyncio
import base64
import json
import os
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from benchmarks.chaos.traffic import poison_marker
from benchmarks.outcome import Json
from disagg_server.cli.main import main
from disagg_server.worker.frontends.http import app as worker_app


class Faulty:
    """Wraps a worker's routes. /health is never affected."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._faults: Json = {}
        self._running = asyncio.Event()
        self._running.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or scope["path"] == "/kv_cache_events":
            return await self._app(scope, receive, send)
        body = await Request(scope, receive).body()
        if scope["path"] == "/fault":
            self._faults |= json.loads(body)
            self._running.clear() if self._faults.get("hung") else self._running.set()
            return await Response()(scope, receive, send)
        await self._running.wait()
        if refusal := self._refusal(json.loads(body)):
            return await refusal(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    def _refusal(self, request: Json) -> Response | None:
        if status := self._faults.get("status"):
            return _error(status, "CUDA error: an illegal memory access was encountered")
        params = request.get("disaggregated_params") or {}
        role = params.get("request_type", "").removesuffix("_only")
        if poison_marker(role) in (request.get("stop") or ()):
            os._exit(1)
        source = params.get("ctx_info_endpoint") or ""
        source += base64.b64decode(params.get("encoded_opaque_state") or "").decode()
        if role == "generation" and any(at in source for at in self._faults.get("unreachable", ())):
            return _error(400, "KV cache transfer failed: no route to the context worker")
        return None


def _error(status: int, message: str) -> Response:
    return JSONResponse({"object": "error", "message": message, "code": status}, status)


if __name__ == "__main__":
    create_app = worker_app.create_app

    def create_faulty_app(*arguments: Any) -> Any:
        return Faulty(create_app(*arguments))

    worker_app.create_app = create_faulty_app  # type: ignore[assignment]
    main()
