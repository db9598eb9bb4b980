"""The `proxy.tenants` block: the teams that share the fleet, with their keys and quotas."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from disagg_server.common.config.fields import (
    ApiKeys,
    Block,
    Integer,
    Number,
    Secret,
    Size,
    as_list,
)
from disagg_server.common.config.served_models import ModelName

MAX_PRIORITY = 100  # in either direction, so that it maps onto an engine's range from 0 to 1


class TenantSettings(Block):
    """One tenant. Without keys, only a gateway or a trace can name it."""

    model_config = ConfigDict(allow_inf_nan=False)

    api_keys: ApiKeys = ()
    priority: Annotated[Integer, Field(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0
    weight: Annotated[Number, Field(gt=0)] = 1.0
    requests_per_minute: Size | None = None
    tokens_per_minute: Size | None = None
    max_concurrent_requests: Size | None = None
    models: Annotated[tuple[ModelName, ...], BeforeValidator(as_list)] | None = None
    cache_salt: Secret | None = None


def _by_name(tenants: object) -> object:
    """A name may be a number, and needs no settings."""
    if not isinstance(tenants, dict):
        return tenants
    return {
        str(name) if type(name) is int else name: {} if settings is None else settings
        for name, settings in tenants.items()
    }


def _plain_name(name: str) -> str:
    # A name goes into labels and log lines, and comes from a gateway's header.
    if not re.fullmatch(r"[\w.@/-]{1,128}", name, re.ASCII):
        raise ValueError("must be a name of up to 128 letters, digits and the signs . _ - @ /")
    return name


TenantName = Annotated[str, AfterValidator(_plain_name)]
Tenants = Annotated[dict[TenantName, TenantSettings], BeforeValidator(_by_name)]
