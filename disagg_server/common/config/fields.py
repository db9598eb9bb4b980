"""Pydantic field types that accept the usual ways of writing a value."""

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    model_validator,
)

from disagg_server.common.config.spelling import same_name, with_known_keys
from disagg_server.common.config.urls import normalise_host, normalise_url
from disagg_server.common.core.labels import revision_name


def canonical_name(value: object) -> object:
    """Normalise a choice's spelling, so that `Round-Robin` becomes `round_robin`."""
    if isinstance(value, str):
        return "_".join(value.lower().replace("-", " ").split())
    return value


def role_choice(*choices: str) -> BeforeValidator:
    """As `AnyCase`, for choices that name a role: `prefill_first` is `context_first`."""
    return BeforeValidator(lambda value: same_name(str(canonical_name(value)), choices) or value)


def _not_boolean(value: object) -> object:
    # YAML reads `yes` and `on` as true, which pydantic would take for 1.
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _not_empty(secret: SecretStr) -> SecretStr:
    if not secret.get_secret_value().strip():
        raise ValueError("is empty. Give it a value, or remove the key")
    return secret


def fits_header(secret: SecretStr) -> SecretStr:
    """Check that a key is valid in a header, and strip the newline that files often add."""
    key = secret.get_secret_value().strip()
    if not key.isascii() or not key.isprintable():
        raise ValueError("must be printable ASCII, since it travels in a header")
    return SecretStr(key)


def as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _split_keys(value: object) -> object:
    """A variable has commas between its keys, and a file has a line for each."""
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [
        key
        for item in items
        for key in (item.strip().split("\n") if isinstance(item, str) else [item])
    ]


AnyCase = BeforeValidator(canonical_name)
Integer = Annotated[int, BeforeValidator(_not_boolean)]
Count = Annotated[Integer, Field(ge=0)]
Size = Annotated[Integer, Field(ge=1)]
Number = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Secret = Annotated[SecretStr, AfterValidator(_not_empty)]
ApiKey = Annotated[Secret, AfterValidator(fits_header)]
ApiKeys = Annotated[tuple[ApiKey, ...], BeforeValidator(_split_keys)]
Host = Annotated[str, AfterValidator(normalise_host)]
Port = Annotated[Size, Field(le=65535)]
Revision = Annotated[str, BeforeValidator(revision_name)]
Url = Annotated[str, BeforeValidator(normalise_url)]


class Block(BaseModel):
    """The base of every config mapping.

    A key may use any name of a role, and a key with no value gets its default.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = with_known_keys(data, cls.model_fields)
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}
