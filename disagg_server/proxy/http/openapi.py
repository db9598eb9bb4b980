"""What the OpenAPI page says of the routes whose requests FastAPI itself never parses."""

from collections.abc import Callable, Iterable
from typing import Any

from disagg_server.common.core.request import MESSAGES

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

_ANTHROPIC_ERROR = {
    "type": "object",
    "required": ["type", "error"],
    "properties": {"error": {"type": "object", "required": ["type", "message"]}},
}
_ANTHROPIC_ERRORS = {
    "default": {
        "description": "An error.",
        "content": {"application/json": {"schema": _ANTHROPIC_ERROR}},
    }
}
_ID = {"parameters": [{"name": "id", "in": "path", "required": True, "schema": _TEXT}]}
_HELLO = [{"role": "user", "content": "Hello"}]


def _completion(name: str, schema: dict[str, Any], example: Any) -> dict[str, Any]:
    description = "As in OpenAI's API. Fields not listed here reach the workers unchanged."
    return _operation(
        description, [name], {name: schema, **_SHARED}, {name: example, "max_tokens": 32}
    )


def _operation(
    description: str,
    required: list[str],
    properties: dict[str, Any],
    example: dict[str, Any],
    errors: dict[str, Any] = _ERRORS,
) -> dict[str, Any]:
    body = {
        "schema": {"type": "object", "required": required, "properties": properties},
        "example": {"model": "my-model", **example},
    }
    return {
        "description": description,
        "requestBody": {"required": True, "content": {"application/json": body}},
        "responses": {
            "200": {
                "description": "The answer: whole, or as server-sent events if `stream` is true.",
                "content": {"application/json": {}, "text/event-stream": {}},
            },
            **errors,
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


COMPLETION = _completion(
    "prompt", {"anyOf": [_TEXT, _TOKENS, _PROMPTS]}, "The capital of France is"
)
CHAT_COMPLETION = _completion("messages", _MESSAGES, _HELLO)
RESPONSE = _operation(
    "As in OpenAI's Responses API, without hosted tools, files or `background`.",
    ["model"],
    {"model": _TEXT, "input": {"type": ["string", "array", "null"]}, "stream": _SHARED["stream"]},
    {"input": "Hello", "max_output_tokens": 32},
)
MESSAGE = _operation(
    "As in Anthropic's Messages API, without hosted tools or files.",
    ["model", "messages", "max_tokens"],
    {
        "model": _TEXT,
        "messages": _MESSAGES,
        "max_tokens": {"type": "integer", "minimum": 1},
        "stream": _SHARED["stream"],
    },
    {"messages": _HELLO, "max_tokens": 32},
    _ANTHROPIC_ERRORS,
)
COUNT_TOKENS = _operation(
    "The number of tokens in a Messages request's prompt.",
    ["model", "messages"],
    {"model": _TEXT, "messages": _MESSAGES},
    {"messages": _HELLO},
    _ANTHROPIC_ERRORS,
) | {"responses": _ANTHROPIC_ERRORS}

MAY_FAIL = {"responses": _ERRORS}
MODELS = {"description": "All models, adapters and aliases.", **MAY_FAIL}
MODEL = {"description": "One of the models.", **_ID, **MAY_FAIL}
GET_RESPONSE = {"description": "A response, while it is in the store.", **_ID, **MAY_FAIL}
DELETE_RESPONSE = {"description": "Removes a response from the store.", **_ID, **MAY_FAIL}


def relayed(method: str, path: str) -> dict[str, Any]:
    errors = _ANTHROPIC_ERRORS if path.startswith(MESSAGES) else _ERRORS
    operation: dict[str, Any] = {"tags": ["relayed to a worker"], "responses": errors}
    if method == "POST":
        content = {"application/json": {"schema": {"type": "object"}}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation
