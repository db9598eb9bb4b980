"""A worker's OpenAPI schema. The request bodies come from the types that parse them."""

from typing import Any

import msgspec

from disagg_server import __version__
from disagg_server.worker.frontends.http.schema import ChatBody, CompletionBody

TITLE = "disagg-server worker"

_COMPLETIONS: dict[str, tuple[type, dict[str, Any]]] = {
    "/v1/completions": (CompletionBody, {"prompt": "The capital of France is"}),
    "/v1/chat/completions": (ChatBody, {"messages": [{"role": "user", "content": "Hello"}]}),
}
_OTHERS = {
    "/kv_cache_events": ("post", "Take the unread KV events"),
    "/health": ("get", "200, or 503 if the engine has failed"),
    "/metrics": ("get", "The counters, for Prometheus"),
    "/version": ("get", "This package's version"),
    "/v1/models": ("get", "The model"),
    "/server_info": ("get", "The engine, its limits and its address for hand-offs"),
    "/stats": ("get", "The counters, as JSON"),
}


def openapi_schema() -> dict[str, Any]:
    responses = {"200": {"description": "Success."}, "default": {"description": "An error."}}
    bodies, components = msgspec.json.schema_components(
        [body for body, _ in _COMPLETIONS.values()], ref_template="#/components/schemas/{name}"
    )
    paths: dict[str, Any] = {}
    for (path, (_, example)), body in zip(_COMPLETIONS.items(), bodies, strict=True):
        content = {"application/json": {"schema": body, "example": {**example, "max_tokens": 32}}}
        request = {"required": True, "content": content}
        summary = "As in OpenAI's API, with TensorRT-LLM's fields"
        paths[path] = {"post": {"summary": summary, "requestBody": request, "responses": responses}}
    for path, (method, summary) in _OTHERS.items():
        paths[path] = {method: {"summary": summary, "responses": responses}}
    return {
        "openapi": "3.1.0",
        "info": {"title": TITLE, "version": __version__},
        "paths": paths,
        "components": {"schemas": components},
    }
