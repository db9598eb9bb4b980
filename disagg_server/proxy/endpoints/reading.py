"""Reading a request's fields. Text stays `Raw`: parsing it would cost more than all the rest."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Raw, ValidationError, json

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import BAD_JSON, NULL, Fields
from disagg_server.common.core.long_lists import decode_list

T = TypeVar("T")

QUOTE = ord('"')
_MAX_QUOTED = 100


def decoder(kind: type[T]) -> Callable[[Any], T]:
    return json.Decoder(kind).decode


decode_flag = decoder(bool)
decode_string = decoder(str)
decode_strings = decoder(list[str])
decode_token_limit: Callable[[Raw], int] = json.Decoder(Annotated[int, Meta(ge=1)]).decode


def read(fields: Fields, name: str, decode: Callable[[Raw], T]) -> T | None:
    """Decode a field, or give None for one that is missing or null. Raises a 400 that names it."""
    raw = fields.get(name, NULL)
    if raw == NULL:
        return None
    try:
        return decode(raw)
    except BAD_JSON as error:
        raise invalid(name, error) from None


async def read_list(fields: Fields, name: str, decode: Callable[[Any], list[T]]) -> list[T]:
    """As `read`, for a list that may be long. One that is missing or null is empty."""
    raw = fields.get(name, NULL)
    try:
        return [] if raw == NULL else await decode_list(raw, decode)
    except BAD_JSON as error:
        raise invalid(name, error) from None


def require(fields: Fields, name: str, decode: Callable[[Raw], T]) -> T:
    if (found := read(fields, name, decode)) is None:
        raise ApiError(400, f"`{name}` is required.", param=name)
    return found


def invalid(param: str, problem: object) -> ApiError:
    return ApiError(400, f"`{param}` is not valid: {problem}.", param=param)


def is_string(raw: Raw) -> bool:
    return memoryview(raw)[0] == QUOTE


def string(raw: Raw, name: str) -> Raw:
    """`raw`, if it is a JSON string."""
    if memoryview(raw)[0] != QUOTE:
        raise ValidationError(f"`{name}` must be a string")
    return raw


def unsupported(what: str, kind: str) -> ValidationError:
    return ValidationError(f"{what} of type `{kind[:_MAX_QUOTED]}` is not supported")
