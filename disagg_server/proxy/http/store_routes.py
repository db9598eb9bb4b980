"""The routes of the built-in cluster store, as TensorRT-LLM's workers call them."""

from collections.abc import Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse

from disagg_server.common.core.errors import ApiError
from disagg_server.proxy.http.small_body import small_body
from disagg_server.proxy.membership.sources.store import StoreCall
from disagg_server.proxy.multiprocess.control_plane import ControlPlane

STORE_PATHS = frozenset({"/set", "/expire", "/get", "/delete", "/get_prefix"})

# Set by a proxy, or by a browser on some page's behalf: the sender is not the one that we see.
_NOT_DIRECT = ("forwarded", "x-forwarded-", "x-real-ip", "via", "origin", "sec-fetch-site")


class _Item(msgspec.Struct):
    key: str
    value: str
    ttl: float = -1
    overwrite_if_exists: bool = False


def store_routes(
    networks: Sequence[IPv4Network | IPv6Network], control_plane: ControlPlane
) -> APIRouter:
    async def authorise(request: Request) -> None:
        if any(name.startswith(_NOT_DIRECT) for name in request.headers):
            raise _forbidden("a request that was forwarded")
        try:
            peer = ip_address(request.client.host if request.client else "")
        except ValueError:  # an embedding server may listen on a Unix socket
            peer = None
        if peer is None or not any(peer in network for network in networks):
            raise _forbidden("this address, which proxy.store_networks does not list")

    async def answer(call: StoreCall) -> Response:
        result = await control_plane.execute(call)
        return JSONResponse({"result": result}, 200 if result else 400)

    routes = APIRouter(dependencies=[Depends(authorise)], include_in_schema=False)

    @routes.post("/set")
    async def set_key(request: Request) -> Response:
        item = await small_body(request, _Item)
        return await answer(
            StoreCall("set", item.key, item.value, item.ttl, item.overwrite_if_exists)
        )

    @routes.get("/expire")
    async def expire(key: str, ttl: float) -> Response:
        return await answer(StoreCall("expire", key, ttl=ttl))

    @routes.get("/get")
    async def get(key: str) -> Response:
        return await answer(StoreCall("get", key))

    @routes.delete("/delete")
    async def delete(key: str) -> Response:
        return await answer(StoreCall("delete", key))

    @routes.get("/get_prefix")
    async def get_prefix(key_prefix: str, keys_only: bool = False) -> Response:
        return await answer(StoreCall("get_prefix", key_prefix, keys_only=keys_only))

    return routes


def _forbidden(whom: str) -> ApiError:
    return ApiError(403, f"The cluster store does not answer {whom}.", code="forbidden")
