"""What a tenant's request may ask for, and the fields of it that are not the tenant's to set."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from disagg_server.common.config.tenants import TenantSettings
from disagg_server.common.core.bounded import SMALL_BYTES, small_value, too_complex
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import NULL, Fields, encode, is_set, value
from disagg_server.common.core.request import Request
from disagg_server.proxy.models import dispatch
from disagg_server.proxy.models.names import Resolved, model_not_found
from disagg_server.proxy.models.table import ModelTable

_USAGE_AT_THE_END = {"include_usage": True, "continuous_usage_stats": False}


class Rules:
    """One tenant's list of models, and its cache salt."""

    def __init__(self, settings: TenantSettings) -> None:
        self.models = None if settings.models is None else frozenset(settings.models)
        salt = settings.cache_salt
        self._secret = sha256(salt.get_secret_value().encode()).digest() if salt else b""
        self._salt = _salt(self._secret)

    def edited(self, fields: Fields, *, salted: bool = True) -> Fields:
        """Routing hashes a prompt under the salt in its fields, so it keeps tenants apart too."""
        if not self._secret and "priority" not in fields:
            return fields
        fields = fields.copy()
        fields.pop("priority", None)
        if not (self._secret and salted):
            return fields
        if (own := fields.get("cache_salt")) is None or own == NULL:
            fields["cache_salt"] = self._salt
        elif len(own) <= SMALL_BYTES:
            fields["cache_salt"] = _salt(self._secret + bytes(own))  # it divides the tenant further
        else:
            raise too_complex(f"`cache_salt` is larger than {SMALL_BYTES} bytes.", "cache_salt")
        return fields

    def check_model(self, table: ModelTable, name: str | None, fields: Mapping[str, Any]) -> None:
        """Another tenant's model gets the same 404 as one that does not exist."""
        if self.models is None:
            return
        if not table.models:
            dispatch.resolve(table, name, fields)  # a 503, while no name is known yet
        if name is None:
            only = None if is_set(fields, "model") else table.names.resolve(None).model.name
            if only is None or not self.allows(table, only):
                raise ApiError(400, "`model` must name a model. See /v1/models.", param="model")
            name = only
        elif not self.allows(table, name):
            raise model_not_found(name)
        if is_set(fields, "lora_path"):  # SGLang's other way to choose an adapter
            adapter, found = small_value(fields, "lora_path"), table.names.known.get(name)
            full_name = f"{found.model.name}:{adapter}" if found else ""
            if not (isinstance(adapter, str) and self.allows(table, full_name)):
                problem = "`lora_path` must name an adapter. See /v1/models."
                raise ApiError(404, problem, param="lora_path", code="model_not_found")
        if is_set(fields, "lora_request"):  # TensorRT-LLM's, which loads any path
            problem = "This key has a list of models, and so cannot use `lora_request`."
            raise ApiError(403, problem, param="lora_request", code="forbidden")

    def allows(self, table: ModelTable, name: str) -> bool:
        """Whether the name is listed, or stands for the same weights as one that is."""
        if self.models is None:
            return True
        known = table.names.known
        if (found := known.get(name)) is None:
            # Some engines answer any name with the model that they have, which may be another's.
            return name in self.models and "" in table.models
        if name in self.models:
            return True
        listed = filter(None, map(known.get, self.models))
        return _weights(found) in map(_weights, listed)


def asking_for_usage(request: Request) -> Request:
    """An event may hold several tokens, so only the worker can count those of a stream."""
    options = (value(request.fields, "stream_options") or {}) | _USAGE_AT_THE_END
    fields = {**request.fields, "stream_options": Raw(encode(options))}
    return replace(request, fields=fields, include_usage=True, continuous_usage=False)


def _weights(found: Resolved) -> tuple[str, str | None]:
    return found.model.name, found.required if found.is_adapter else None


def _salt(secret: bytes) -> Raw:
    """Workers get a digest, since vLLM limits a salt's length and characters."""
    return Raw(b'"%b"' % sha256(secret).hexdigest()[:32].encode())
