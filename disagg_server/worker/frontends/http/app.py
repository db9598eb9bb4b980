"""A worker's routes."""

import time
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from disagg_server import __version__
from disagg_server.common.net.docs_page import SCHEMA_PATH, docs_routes
from disagg_server.worker.engine import Engine, Tokenizer
from disagg_server.worker.engines.settings import Settings
from disagg_server.worker.frontends.http.completions import Completions
from disagg_server.worker.frontends.http.kv_events import kv_cache_events
from disagg_server.worker.frontends.http.metrics import metrics_response
from disagg_server.worker.frontends.http.openapi import TITLE, openapi_schema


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
            get(SCHEMA_PATH, openapi_schema),
            *docs_routes(TITLE),
        ]
    )
