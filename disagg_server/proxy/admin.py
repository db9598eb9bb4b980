"""The admin API: list, add, drain, remove and move workers."""

from typing import Any, get_args

import msgspec
from fastapi import APIRouter, Depends, Request

from disagg_server.config.urls import normalise_url
from disagg_server.coordinator.messages import Action, Edit
from disagg_server.core.errors import ApiError
from disagg_server.proxy.api_keys import Keys
from disagg_server.proxy.cluster import Cluster
from disagg_server.proxy.info import worker_states
from disagg_server.proxy.small_body import small_body
from disagg_server.routing.worker import Role

_PREFIX = "/admin/workers"
_ACTIONS: tuple[Action, ...] = get_args(Action)
ADMIN_PATHS = frozenset({_PREFIX, *(f"{_PREFIX}/{action}" for action in _ACTIONS)})
_BODY = {
    "type": "object",
    "required": ["url"],
    "properties": {
        "url": {"type": "string", "examples": ["gpu-4:8001"]},
        "role": {"enum": ["context", "generation"]},
    },
}
_SPEC = {"requestBody": {"required": True, "content": {"application/json": {"schema": _BODY}}}}


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    role: Role | None = None


def admin_routes(cluster: Cluster, keys: Keys) -> APIRouter:
    async def authorise(request: Request) -> None:
        if not keys.admit(request.scope):
            message = "The admin key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise cluster.gate.refusals.refuse("invalid_api_key", message)

    routes = APIRouter(prefix=_PREFIX, tags=["admin"], dependencies=[Depends(authorise)])

    @routes.get("")
    async def list_workers() -> dict[str, list[dict[str, Any]]]:
        return {"workers": worker_states(cluster, await cluster.hub.counts())}

    def add_edit(action: Action) -> None:
        async def edit(request: Request) -> dict[str, list[dict[str, Any]]]:
            body = await small_body(request, _Body)
            try:
                url = normalise_url(body.url)
            except ValueError as error:
                raise ApiError(400, f"`url` {error}.", param="url") from None
            if body.role is None and action in ("add", "move"):
                raise ApiError(400, "`role` must be context or generation.", param="role")
            if action == "move":
                _check_drained(url, (await list_workers())["workers"])
            await cluster.hub.execute(Edit(action, url, body.role))
            return await list_workers()

        name = f"{action}_worker"
        routes.add_api_route(f"/{action}", edit, methods=["POST"], name=name, openapi_extra=_SPEC)

    for action in _ACTIONS:
        add_edit(action)
    return routes


def _check_drained(url: str, workers: list[dict[str, Any]]) -> None:
    for worker in workers:
        if worker["url"] == url and worker["state"] not in ("drained", "joining"):
            raise ApiError(
                409,
                f"{url} is {worker['state']}, with {worker['in_flight']} requests in flight. "
                "Drain it, and move it once it is listed as drained.",
                code="not_drained",
            )
