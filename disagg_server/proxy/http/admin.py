"""The admin API: list, add, drain, remove and move workers."""

from collections import Counter
from typing import Any, get_args

import msgspec
from fastapi import APIRouter, Depends, Request

from disagg_server.common.config.urls import normalise_url
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.roles import ROLE_ALIASES, Role, parse_role
from disagg_server.proxy.admission.refusals import Refusals
from disagg_server.proxy.http.api_keys import Keys
from disagg_server.proxy.http.cluster_view import ClusterView
from disagg_server.proxy.http.small_body import small_body
from disagg_server.proxy.membership.messages import Action, Edit
from disagg_server.proxy.multiprocess.control_plane import ControlPlane

_PREFIX = "/admin/workers"
_ACTIONS: tuple[Action, ...] = get_args(Action)
ADMIN_PATHS = frozenset({_PREFIX, *(f"{_PREFIX}/{action}" for action in _ACTIONS)})
_BODY = {
    "type": "object",
    "required": ["url"],
    "properties": {
        "url": {"type": "string", "examples": ["gpu-4:8001"]},
        "role": {"enum": list(ROLE_ALIASES)},
    },
}
_SPEC = {"requestBody": {"required": True, "content": {"application/json": {"schema": _BODY}}}}


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    role: str | None = None


def admin_routes(
    view: ClusterView, control_plane: ControlPlane, keys: Keys, refusals: Refusals
) -> APIRouter:
    async def authorise(request: Request) -> None:
        if not keys.admit(request.scope):
            message = "The admin key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise refusals.refuse("invalid_api_key", message)

    routes = APIRouter(prefix=_PREFIX, tags=["admin"], dependencies=[Depends(authorise)])

    @routes.get("")
    async def list_workers() -> dict[str, list[dict[str, Any]]]:
        return {"workers": view.worker_states(await control_plane.counts())}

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
            await control_plane.execute(Edit(action, url, role))
            after = (await list_workers())["workers"]
            reduced = [] if action == "add" else [one["role"] for one in before]
            shortages = [_shortage(each, view.readiness.needed[each], after) for each in reduced]
            warning = " ".join(filter(None, shortages))
            return {"workers": after} | ({"warning": warning} if warning else {})

        name = f"{action}_worker"
        routes.add_api_route(f"/{action}", edit, methods=["POST"], name=name, openapi_extra=_SPEC)

    for action in _ACTIONS:
        add_edit(action)
    return routes


def _shortage(role: Role, needed: int, workers: list[dict[str, Any]]) -> str | None:
    """A warning if the role has too few serving workers for the proxy to be ready."""
    states = Counter(worker["state"] for worker in workers if worker["role"] == role)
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
