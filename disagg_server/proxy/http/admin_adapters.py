"""The admin API's routes that load and unload a LoRA adapter on every worker of a model."""

import asyncio
from typing import Annotated, Any

import httpx
import msgspec
from fastapi import APIRouter, Request
from starlette.responses import JSONResponse

from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.reply import read_refusal
from disagg_server.proxy.http.small_body import small_body
from disagg_server.proxy.membership.messages import Refresh
from disagg_server.proxy.models import dispatch
from disagg_server.proxy.models.model import Model
from disagg_server.proxy.models.table import ModelTable
from disagg_server.proxy.multiprocess.control_plane import ControlPlane

ADAPTER_PATHS = _LOAD, _UNLOAD = "/admin/adapters/load", "/admin/adapters/unload"
_WORKERS_AT_ONCE = 32

_Name = Annotated[str, msgspec.Meta(min_length=1)]


class _Unload(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    name: _Name
    model: str | None = None  # needed only if there are several


class _Load(_Unload, kw_only=True):
    path: _Name  # as the workers find it


def add_adapter_routes(
    routes: APIRouter, table: ModelTable, control_plane: ControlPlane, http: httpx.AsyncClient
) -> None:
    turns = asyncio.Semaphore(_WORKERS_AT_ONCE)

    async def call(url: str, path: str, body: dict[str, str]) -> str | None:
        """The reason, if it failed."""
        async with turns:
            try:
                reply = await http.post(url + path, json=body)
            except httpx.HTTPError as error:
                return f"it did not answer: {str(error) or type(error).__name__}"
            await control_plane.execute(Refresh(url, everywhere=True))
        if reply.is_success:
            return None
        message = read_refusal(reply.status_code, reply.content).message
        return f"{path} answered {reply.status_code}: {message}"

    async def change(asked: _Unload, body: dict[str, str]) -> JSONResponse:
        """Workers that are as wanted already are left alone, so a call can be repeated."""
        model, loading = _base_model(table, asked), isinstance(asked, _Load)
        paths = _paths(model, loading=loading)
        listing = {w.url for w in table.snapshot.workers if asked.name in w.adapters}
        due = [url for url in paths if (url in listing) != loading]
        problems = await asyncio.gather(*(call(url, paths[url], body) for url in due))
        failed = {url: problem for url, problem in zip(due, problems, strict=True) if problem}
        workers = [{"url": url, "problem": failed.get(url)} for url in paths]
        reply = {"model": model.name, "name": asked.name, "workers": workers}
        if not failed:
            return JSONResponse(reply)
        url, problem = next(iter(failed.items()))
        error = ApiError(502, f"{len(failed)} of {len(paths)} workers failed. At {url}, {problem}")
        return JSONResponse(reply | msgspec.json.decode(error.body()), error.status)

    @routes.post(_LOAD, openapi_extra=_spec(_Load))
    async def load_adapter(request: Request) -> JSONResponse:
        asked = await small_body(request, _Load)
        return await change(asked, {"lora_name": asked.name, "lora_path": asked.path})

    @routes.post(_UNLOAD, openapi_extra=_spec(_Unload))
    async def unload_adapter(request: Request) -> JSONResponse:
        asked = await small_body(request, _Unload)
        return await change(asked, {"lora_name": asked.name})


def _base_model(table: ModelTable, asked: _Unload) -> Model:
    model = dispatch.resolve(table, asked.model, {}).model
    if not model.pools:
        raise dispatch.not_ready(f"The model {model.name!r}", model.problem)
    if asked.name in table.snapshot.known_names:
        raise ApiError(400, "`name` is the name of a base model.", param="name")
    return model


def _paths(model: Model, *, loading: bool) -> dict[str, str]:
    """The route to call, by the url of each worker."""
    paths: dict[str, str] = {}
    for pool in model.pools:
        if pool.dialect.adapter_paths is None:
            problem = "TensorRT-LLM has no route for adapters. Send `lora_request` in each request."
            raise ApiError(400, problem, param="model")
        load, unload = pool.dialect.adapter_paths
        urls = (key[0] for key in pool.members.workers if key not in pool.members.leaving)
        paths |= dict.fromkeys(urls, load if loading else unload)
    return paths


def _spec(body: type) -> dict[str, Any]:
    schema = msgspec.json.schema(body)["$defs"][body.__name__]
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
