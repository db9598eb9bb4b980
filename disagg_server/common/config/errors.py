"""Config errors, which name the key and the fix. They omit values, which may be secret."""

import re
from collections.abc import Sequence
from typing import TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from disagg_server.common.config.placement import right_place
from disagg_server.common.config.spelling import near_miss
from disagg_server.common.core.errors import StartupError

Model = TypeVar("Model", bound=BaseModel)

_MAPPING = "must be a mapping: `key: value` lines, indented below it"
_FIXES = {
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
    "dict_type": _MAPPING,
    "float_parsing": "must be a number, with no unit or separator",
    "float_type": "must be a number",
    "int_from_float": "must be a whole number",
    "int_parsing": "must be a whole number, with no unit or separator",
    "int_type": "must be a whole number",
    "missing": "is required. Add it",
    "model_type": _MAPPING,
    "path_not_file": "must be the path of a file that exists",
    "string_type": "must be text. Put it in quotes",
    "tuple_type": "must be a list: one `- item` line for each entry",
}


class ConfigError(StartupError):
    """The config cannot be used."""


def validate(model: type[Model], data: object, *where: str) -> Model:
    """Validate `data`. `where` is its path of keys in the file, for error messages."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = [
            f"{key_path(*where, *problem['loc']) or 'the file'}: {_fix(model, problem)}"
            for problem in error.errors()
        ]
        raise ConfigError("\n  ".join(problems)) from None


def key_path(*keys: object) -> str:
    """Join keys into a path such as `context_servers.urls[0]`."""
    parts = (f"[{k}]" if isinstance(k, int) else f".{k}" for k in keys)
    # With no space after the colon, as in `{api_key:secret}`, YAML takes the value into the key.
    return "".join(re.sub(r"(?s)([:=]).+", r"\1***", part) for part in parts).removeprefix(".")


def _fix(model: type[BaseModel], problem: ErrorDetails) -> str:
    kind, context = problem["type"], problem.get("ctx", {})
    if kind == "extra_forbidden":
        known = _keys_at(model, problem["loc"][:-1])
        if meant := near_miss(str(problem["loc"][-1]), known):
            return f"is not a known key. Did you mean {meant}?"
        if place := right_place(str(problem["loc"][-1])):
            return f"is not a known key here. {place}"
        return f"is not a known key. Remove it, or use one of: {', '.join(known)}."
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        meant = near_miss(str(problem["input"]), choices)
        return f"must be {context['expected']}." + (f" Did you mean {meant}?" if meant else "")
    if kind == "value_error":
        return f"{context['error']}.".replace("?.", "?")
    return _FIXES.get(kind, problem["msg"].replace("Input should", "must")) + "."


def _keys_at(model: type[BaseModel], location: Sequence[int | str]) -> list[str]:
    for key in location:
        if field := model.model_fields.get(str(key)):
            model = _model_in(field.annotation) or model
    return list(model.model_fields)


def _model_in(annotation: object) -> type[BaseModel] | None:
    """The block that a field holds, alone or inside a list, a mapping or a union."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
