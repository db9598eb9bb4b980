"""What the OpenAPI page says of the routes whose requests FastAPI itself never parses."""

from collections.abc import Callable, Iterable
from typing import Any

_SHARED = {
    "model": {"type": ["string", "null"]},
    "max_tokens": {"type": ["integer", "null"], "minimum": 0},
    "n": {"type": ["integer", "null"], "minimum": 1},
    "temperature": {"type": ["number", "null"]},
    "top_p": {"type": ["number", "null"]},
    "seed": {"type": ["integer", "null"]},
    "stop": {"type": ["string", "array", "null"], "items": {"type": "string"}},
    "stream": {"type": ["boolean", "null"]},
    "stream_options": {
        "type": ["object", "null"],
        "properties": {"include_usage": {"type": ["boolean", "null"]}},
    },
}
_TEXT = {"type": "string"}
_TOKENS = {"type": "array", "minItems": 1, "items": {"type": "integer", "minimum": 0}}
_PROMPTS = {"type": "array", "minItems": 1, "items": {"anyOf": [_TEXT, _TOKENS]}}
_MESSAGES = {
    "type": "array",
    "minItems": 1,
    "items": {"type": "object", "required": ["role"], "properties": {"role": _TEXT, "content": {}}},
}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type", "param", "code"],
            "properties": {
                "message": _TEXT,
                "type": _TEXT,
                "param": {"type": ["string", "null"]},
                "code": {"type": ["string", "integer", "null"]},
            },
        }
    },
}
_ERRORS = {
    "default": {"description": "An error.", "content": {"application/json": {"schema": _ERROR}}}
}


def _operation(name: str, schema: dict[str, Any], example: Any) -> dict[str, Any]:
    body = {
        "schema": {"type": "object", "required": [name], "properties": {name: schema, **_SHARED}},
        "example": {"model": "my-model", name: example, "max_tokens": 32},
    }
    return {
        "description": "As in OpenAI's API. Fields not listed here reach the workers unchanged.",
        "requestBody": {"required": True, "content": {"application/json": body}},
        "responses": {
            "200": {
                "description": "The answer: whole, or as server-sent events if `stream` is true.",
                "content": {"application/json": {}, "text/event-stream": {}},
            },
            **_ERRORS,
        },
    }


def with_bearer(make: Callable[[], dict[str, Any]], open_paths: Iterable[str]) -> dict[str, Any]:
    """The schema from `make`, in which all but `open_paths` need an API key."""
    spec = make()
    schemes = spec.setdefault("components", {}).setdefault("securitySchemes", {})
    schemes["api_key"] = {"type": "http", "scheme": "bearer"}
    spec["security"] = [{"api_key": []}]
    for path in open_paths:
        spec["paths"][path]["get"]["security"] = []
    return spec


COMPLETION = _operation("prompt", {"anyOf": [_TEXT, _TOKENS, _PROMPTS]}, "The capital of France is")
CHAT_COMPLETION = _operation("messages", _MESSAGES, [{"role": "user", "content": "Hello"}])

MAY_FAIL = {"responses": _ERRORS}
MODELS = {"description": "The models, as a worker lists them.", **MAY_FAIL}
RELAYED_GET = {"tags": ["relayed to a worker"], **MAY_FAIL}
RELAYED_POST = {
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": {"type": "object"}}},
    },
    **RELAYED_GET,
}
