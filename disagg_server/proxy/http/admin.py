"""The admin API: list, add, drain, remove and move workers, and load adapters on them."""

from collections import Counter
from typing import Annotated, Any, get_args

import httpx
import msgspec
from fastapi import APIRouter, Depends, Request

from disagg_server.common.config.urls import normalise_url
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.labels import DEFAULT_REVISION, Labels, revision_name
from disagg_server.common.core.roles import ROLE_ALIASES, parse_role
from disagg_server.proxy.http.admin_adapters import ADAPTER_PATHS, add_adapter_routes
from disagg_server.proxy.http.cluster_view import ClusterView
from disagg_server.proxy.http.small_body import small_body
from disagg_server.proxy.membership.messages import Action, Edit
from disagg_server.proxy.multiprocess.control_plane import ControlPlane
from disagg_server.proxy.tenants.keys import Keyring

_PREFIX = "/admin/workers"
_ACTIONS: tuple[Action, ...] = get_args(Action)
ADMIN_PATHS = frozenset({_PREFIX, *(f"{_PREFIX}/{action}" for action in _ACTIONS), *ADAPTER_PATHS})
_BODY = {
    "type": "object",
    "required": ["url"],
    "properties": {
        "url": {"type": "string", "examples": ["gpu-4:8001"]},
        "role": {"enum": list(ROLE_ALIASES)},
        "revision": {"type": "string", "description": "For add."},
        "bootstrap_port": {"type": "integer", "description": "For add, with vLLM's Mooncake."},
    },
}
_SPEC = {"requestBody": {"required": True, "content": {"application/json": {"schema": _BODY}}}}
_UNHEARD = (
    "Some replicas could not be reached through the shared state. They get this edit once they "
    "can be, and `in_flight` leaves out their requests."
)


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    role: str | None = None
    revision: str | int | None = None
    bootstrap_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None


def admin_routes(
    view: ClusterView,
    control_plane: ControlPlane,
    workers: httpx.AsyncClient,
    keyring: Keyring,
) -> APIRouter:
    async def authorise(request: Request) -> None:
        keyring.check_admin(request.scope["headers"])

    routes = APIRouter(tags=["admin"], dependencies=[Depends(authorise)])
    add_adapter_routes(routes, view.models, control_plane, workers)

    @routes.get(_PREFIX)
    async def list_workers() -> dict[str, list[dict[str, Any]]]:
        return {"workers": view.workers_with((await control_plane.traffic()).in_flight)}

    def add_edit(action: Action) -> None:
        async def edit(request: Request) -> dict[str, Any]:
            body = await small_body(request, _Body)
            try:
                url = normalise_url(body.url)
            except ValueError as error:
                raise ApiError(400, f"`url` {error}.", param="url") from None
            role = parse_role(body.role or "")
            if role is None and (body.role is not None or action in ("add", "move")):
                message = "`role` must be context (or prefill) or generation (or decode)."
                raise ApiError(400, message, param="role")
            before = [one for one in (await list_workers())["workers"] if one["url"] == url]
            if action == "move":
                _check_drained(before)
            await control_plane.execute(Edit(action, url, role, _labels(action, body)))
            traffic = await control_plane.traffic()  # a replica answers once it has the edit
            after = view.workers_with(traffic.in_flight)
            reduced = [] if action == "add" else before
            shortages = [_shortage(each, view, after) for each in reduced]
            differences = view.shared.differences if view.shared else ()
            unheard = None if traffic.is_complete else _UNHEARD
            warning = " ".join(filter(None, [*shortages, *differences, unheard]))
            return {"workers": after} | ({"warning": warning} if warning else {})

        path, name = f"{_PREFIX}/{action}", f"{action}_worker"
        routes.add_api_route(path, edit, methods=["POST"], name=name, openapi_extra=_SPEC)

    for action in _ACTIONS:
        add_edit(action)
    return routes


def _labels(action: Action, body: _Body) -> Labels | None:
    if body.revision is None and body.bootstrap_port is None:
        return None
    if action != "add":
        raise ApiError(400, "`revision` and `bootstrap_port` can be given only to add.")
    try:
        revision = DEFAULT_REVISION if body.revision is None else revision_name(body.revision)
    except ValueError as error:
        raise ApiError(400, f"`revision` {error}.", param="revision") from None
    return Labels(revision, body.bootstrap_port or 0)


def _shortage(
    edited: dict[str, Any], view: ClusterView, workers: list[dict[str, Any]]
) -> str | None:
    """A warning if the edited worker's role has too few left for its model to be ready."""
    role, model = edited["role"], view.models.models.get(edited["model"])
    needed = min(pool.needed(role) for pool in model.pools) if model else view.minimal[role]
    peers = (
        each for each in workers if each["model"] in (edited["model"], None) or not edited["model"]
    )
    states = Counter(worker["state"] for worker in peers if worker["role"] == role)
    serving = states.pop("serving", 0)
    if serving >= needed:
        return None
    others = ", ".join(f"{count} {state}" for state, count in states.items())
    return (
        f"Too few {role} workers are left serving: {serving}, and the proxy needs {needed}"
        f"{f' ({others})' if others else ''}. New requests get 503 until one is added or recovers."
    )


def _check_drained(workers: list[dict[str, Any]]) -> None:
    for worker in workers:
        if worker["state"] not in ("drained", "joining"):
            raise ApiError(
                409,
                f"{worker['url']} is {worker['state']}, with {worker['in_flight']} requests in "
                "flight. Drain it, and move it once it is listed as drained.",
                code="not_drained",
            )
