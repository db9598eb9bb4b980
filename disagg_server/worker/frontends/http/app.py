"""A worker's routes, and the server that runs them."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from disagg_server import __version__
from disagg_server.common.net.listener import BACKLOG
from disagg_server.worker.engine import Engine, Tokenizer
from disagg_server.worker.engines.settings import Settings
from disagg_server.worker.frontends.http.completions import Completions
from disagg_server.worker.frontends.http.kv_events import kv_cache_events
from disagg_server.worker.frontends.http.metrics import metrics_response

KEEP_ALIVE_SECONDS = 75
SHUTDOWN_SECONDS = 2


def create_app(
    engine: Engine, tokenizer: Tokenizer, settings: Settings, model: str, role: str | None
) -> Starlette:
    info = engine.info
    card = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "disagg-server",
        "simulated": info.simulated,
    }
    server_info = {
        "disaggregated_params": {"ctx_dp_rank": 0, "ctx_info_endpoint": [info.context_endpoint]},
        "engine": info.name,
        "simulated": info.simulated,
        "server_role": role,
        "tokens_per_block": info.tokens_per_block,
        "max_batch_size": info.max_batch_size,
        "max_seq_len": info.max_seq_len,
        "kv_tokens": engine.load().kv_blocks_total * info.tokens_per_block,
    }

    async def health(request: Request) -> Response:
        fault = engine.fault()
        return JSONResponse({"error": fault}, 503) if fault else Response()

    async def metrics(request: Request) -> Response:
        return metrics_response(engine)

    async def events(request: Request) -> Response:
        return kv_cache_events(engine)

    def get(path: str, content: Callable[[], object]) -> Route:
        async def endpoint(request: Request) -> Response:
            return JSONResponse(content())

        return Route(path, endpoint)

    def post(path: str, *, chat: bool) -> Route:
        endpoint = Completions(engine, tokenizer, settings, model, chat=chat)
        return Route(path, endpoint, methods=["POST"])

    return Starlette(
        routes=[
            post("/v1/completions", chat=False),
            post("/v1/chat/completions", chat=True),
            Route("/kv_cache_events", events, methods=["POST"]),
            Route("/health", health),
            Route("/metrics", metrics),
            get("/version", lambda: {"version": __version__}),
            get("/v1/models", lambda: {"object": "list", "data": [card]}),
            get("/server_info", lambda: server_info),
            get("/stats", engine.stats),
        ]
    )


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        on_ready: Callable[[], None],
        registered: AbstractAsyncContextManager[None],
    ) -> None:
        super().__init__(config)
        self._on_ready = on_ready
        self._registered = registered

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def main_loop(self) -> None:
        async with self._registered:
            await super().main_loop()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(SHUTDOWN_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        # Requests then end as if their clients had left. uvicorn's own time limit would cancel
        # them, and log a traceback for each.
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def serve_http(
    app: Starlette,
    sockets: list[socket.socket],
    on_ready: Callable[[], None],
    registered: AbstractAsyncContextManager[None],
) -> None:
    """Serve until SIGINT or SIGTERM. `registered` is left while requests are still taken."""
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server = _Server(config, on_ready, registered)
    # uvicorn raises the signal again once it has stopped. With this handler, that is a clean exit.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    await server.serve(sockets)
