"""Turns `response_format` and a forced `tool_choice` into a guided decoding constraint."""

from collections.abc import Sequence
from typing import Any

import msgspec

from disagg_server.worker.engine import Guide, RequestError
from disagg_server.worker.frontends.http.schema import (
    ChatBody,
    CompletionBody,
    Function,
    NamedTool,
    ResponseFormat,
)


def forces_call(body: ChatBody) -> bool:
    return body.tool_choice not in (None, "none", "auto")


def guide_of(body: CompletionBody | ChatBody) -> Guide | None:
    if isinstance(body, ChatBody) and forces_call(body):
        return _json_guide(_call_schema(_forced_functions(body)))
    return _format_guide(body.response_format) if body.response_format else None


def _forced_functions(body: ChatBody) -> list[Function]:
    functions = [tool.function for tool in body.tools or ()]
    wanted = "a call"
    if isinstance(body.tool_choice, NamedTool):
        wanted = body.tool_choice.function.name
        functions = [function for function in functions if function.name == wanted]
    if not functions:
        problem = f"tool_choice asks for {wanted}, but tools has no such function"
        raise RequestError(problem, param="tool_choice")
    return functions


def _call_schema(functions: Sequence[Function]) -> dict[str, Any]:
    """The schema of one call to any of the functions: `{"name": ..., "arguments": {...}}`."""
    calls = []
    for index, function in enumerate(functions):
        parameters = function.parameters or {"properties": {}}
        # A model that may add undeclared arguments can go on adding them until `max_tokens`.
        closed = {"additionalProperties": False} if "properties" in parameters else {}
        root = f"#/anyOf/{index}/properties/arguments"
        arguments = {"type": "object"} | closed | _moved(parameters, root)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": function.name}, "arguments": arguments},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    return {"anyOf": calls}


def _moved(schema: Any, root: str) -> Any:
    """A copy of `schema` whose references still work when it is placed at `root`."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    if isinstance(target := moved.get("$ref"), str) and target.partition("/")[0] == "#":
        moved["$ref"] = root + target[1:]
    return moved


def _format_guide(format: ResponseFormat) -> Guide | None:
    match format:
        case ResponseFormat(type="text"):
            return None
        case ResponseFormat(type="json_object"):
            return Guide("json_object")
        case ResponseFormat(type="json_schema", json_schema={"schema": dict(schema)}):
            return _json_guide(schema)
        case ResponseFormat(type="json", schema=dict(schema)):
            return _json_guide(schema)
        case ResponseFormat(type="regex", regex=str(text)):
            return Guide("regex", text)
        case ResponseFormat(type="ebnf", ebnf=str(text)):
            return Guide("grammar", text)
    needed = {"json_schema": "json_schema.schema", "json": "schema"}.get(format.type, format.type)
    problem = f"a response_format of type {format.type} needs the field {needed}"
    raise RequestError(problem, param="response_format")


def _json_guide(schema: dict[str, Any]) -> Guide:
    return Guide("json_schema", msgspec.json.encode(schema).decode())
