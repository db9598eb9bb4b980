"""Gives a request to a pool of its model, and to another if that one cannot serve it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from disagg_server.common.core.bounded import SMALL_BYTES
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields, encode, value
from disagg_server.common.core.request import Request
from disagg_server.proxy.models.names import Resolved
from disagg_server.proxy.models.pool import ModelPool
from disagg_server.proxy.models.revisions import choose_revision, conversation_key
from disagg_server.proxy.models.table import ModelTable
from disagg_server.proxy.pipeline.downstream import Recipient

_RETRY_AFTER = ((b"retry-after", b"1"),)

RawHeaders = Iterable[tuple[bytes, bytes]]


async def complete(
    table: ModelTable, request: Request, client: Recipient, headers: RawHeaders
) -> None:
    """Answer the client, or raise `ApiError`.

    In a rollout, a revision's last worker of some role may leave while a request is under way. If
    the client has nothing yet, that request starts again on another revision.
    """
    record = client.record
    tried: tuple[ModelPool, ...] = ()
    if (pool := table.only_pool(request.model)) is not None:
        routed, record.model, record.revision = request, pool.id.model, pool.id.revision
    else:
        pool, routed = _route(table, request, client, headers, tried)
    asked = request.n * len(request.prompts) if request.prompts else request.n
    answers = asked if asked <= table.settings.max_handoffs else 1
    while True:
        pool.meter.arrivals += answers
        try:
            await pool.pipeline.complete(routed, client)
            return pool.meter.served(record)
        except ApiError as error:
            if error.status < 500 and error.status != 429:  # more workers would not serve it
                pool.meter.arrivals -= answers
            if error.status not in (502, 503) or record.delivered:
                raise
            if pool.serves(routed.required_model):
                raise
            tried = (*tried, pool)
            try:
                pool, routed = _route(table, request, client, headers, tried)
            except ApiError:
                raise error from None


def resolve(table: ModelTable, name: str | None, fields: Mapping[str, Any]) -> Resolved:
    """Raises a 404 for an unknown name, and a 503 while no worker has said what it serves."""
    if not table.models and not table.snapshot.strict:
        raise not_ready("The cluster", table.problem)
    found = table.names.resolve(name)
    if found.model.adapters and 0 < len(fields.get("lora_path", b"")) <= SMALL_BYTES:
        adapter = value(fields, "lora_path")  # SGLang's other way to choose one
        if isinstance(adapter, str) and adapter in found.model.adapters and not found.is_adapter:
            return found._replace(required=adapter)
    return found


def serving_pools(table: ModelTable, found: Resolved) -> Sequence[ModelPool]:
    """The revisions that can serve a name. Raises a 503 if there is none."""
    model = found.model
    if model.problem is not None:
        subject = f"The model {model.name!r}" if table.snapshot.strict else "The cluster"
        raise not_ready(subject, model.problem)
    if found.required is None:
        return model.serving
    if pools := [pool for pool in model.serving if pool.serves(found.required)]:
        return pools
    raise not_ready(f"The model {found.required!r}", "it needs a healthy worker in each role")


def for_workers(fields: Fields, found: Resolved, pool: ModelPool) -> Fields:
    """`fields`, with `model` as this pool's workers know it."""
    name = found.renamed
    if found.is_adapter and found.required is not None:
        name = pool.dialect.adapter_model(pool.id.model, found.required)
    return fields if name is None else {**fields, "model": Raw(encode(name))}


def not_ready(subject: str, problem: str | None) -> ApiError:
    message = f"{subject} is not ready: {problem}."
    return ApiError(503, message, code="not_ready", headers=_RETRY_AFTER)


def _route(
    table: ModelTable,
    request: Request,
    client: Recipient,
    headers: RawHeaders,
    tried: Sequence[ModelPool],
) -> tuple[ModelPool, Request]:
    found = resolve(table, request.model, request.fields)
    client.record.model = found.model.name
    pools = serving_pools(table, found)
    if tried and not (pools := [pool for pool in pools if pool not in tried]):
        raise not_ready("The model", "every revision has failed")
    pool = pools[0]
    if len(pools) > 1:
        key = conversation_key(request, headers)
        pool = choose_revision(pools, table.settings.revision_weights, key)
    client.record.revision = pool.id.revision
    if found.required is not None or found.renamed is not None:
        fields = for_workers(dict(request.fields), found, pool)
        model = found.renamed or request.model
        request = replace(request, fields=fields, model=model, required_model=found.required)
    return pool, request
