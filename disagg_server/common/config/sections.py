"""`context_servers` and `generation_servers`, and what they inherit from the top level."""

from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict

from disagg_server.common.config.errors import ConfigError, key_path, validate
from disagg_server.common.config.fields import Block, Count, Secret, Size
from disagg_server.common.config.models import SECTIONS as SECTIONS
from disagg_server.common.config.models import Section
from disagg_server.common.config.routers import Router, RouterArgs, RouterKeys
from disagg_server.common.config.variables import expand
from disagg_server.common.config.worker_lists import ListedWorker, WorkerList
from disagg_server.common.core.labels import NO_LABELS

AUTH_KEY = "internal_request_auth_key"
# Every other key of a section is a worker argument, and is passed on unchanged.
OWN_KEYS = ("num_instances", "urls", "router", AUTH_KEY)


class _KvCacheKeys(Block):
    model_config = ConfigDict(extra="allow")

    tokens_per_block: Size | None = None


class SectionKeys(Block):
    """The keys of a section whose values we check."""

    model_config = ConfigDict(extra="allow")

    num_instances: Count | None = None
    urls: WorkerList | None = None
    router: Any = None
    internal_request_auth_key: Secret | None = None
    tensor_parallel_size: Size | None = None
    pipeline_parallel_size: Size | None = None
    context_parallel_size: Size | None = None
    max_batch_size: Size | None = None
    max_num_tokens: Size | None = None
    kv_cache_config: _KvCacheKeys | None = None


def read_keys(block: object, environ: Mapping[str, str], *where: str) -> dict[str, Any]:
    """The checked keys of a section, or those of the top level that sections inherit."""
    if isinstance(block, dict):
        block = block | {k: expand(block[k], environ, *where, k) for k in OWN_KEYS if k in block}
    keys = validate(SectionKeys, block, *where).model_dump(exclude_unset=True)
    if "router" in keys:
        keys["router"] = _read_router(keys["router"], *where, "router")
    return keys


def _read_router(block: object, *where: str) -> Router:
    if not isinstance(block, dict):
        block = {"type": block}
    args = validate(RouterArgs, block, *where).model_dump(exclude_unset=True)
    keys = validate(RouterKeys, block, *where)
    return Router(
        type=keys.type, args=args, scorer_args=keys.args, filters=keys.filters, scorers=keys.scorers
    )


def inherit(name: str, own: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    """Copy top-level keys into a section. As in TensorRT-LLM, it may not contradict them."""
    for key, value in shared.items():
        if key in own and _unquoted(own[key]) != _unquoted(value):
            raise ConfigError(
                f"{key_path(name, key)}: differs from the top-level {key}, which both sections "
                "inherit. Make them equal, or set it in each section and not at the top level."
            )
    return shared | own


def _unquoted(value: object) -> object:
    if isinstance(value, dict):
        return {key: _unquoted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_unquoted(item) for item in value]
    if isinstance(value, str) and value.replace(".", "", 1).isdecimal():
        return float(value) if "." in value else int(value)
    return value


def build_section(name: str, keys: dict[str, Any]) -> Section:
    listed = [ListedWorker(**entry) for entry in keys.get("urls", ())]
    urls = tuple(worker.url for worker in listed)
    num_instances = keys.get("num_instances", len(urls) or 1)
    if urls and num_instances != len(urls):
        raise ConfigError(
            f"{name}.num_instances: is {num_instances}, but urls lists {len(urls)}. "
            "Make them agree, or remove num_instances."
        )
    worker_args = {key: value for key, value in keys.items() if key not in OWN_KEYS}
    return Section(
        num_instances=num_instances,
        urls=urls,
        labels={each.url: each.labels for each in listed if each.labels != NO_LABELS},
        router=_with_worker_args(keys.get("router", Router()), worker_args),
        worker_args=worker_args,
    )


def _with_worker_args(router: Router, worker_args: dict[str, Any]) -> Router:
    """A router also learns its workers' limits, block size and model, as in TensorRT-LLM."""
    defaults = {"tokens_per_block": worker_args.get("kv_cache_config", {}).get("tokens_per_block")}
    if router.type == "kv_cache_aware":
        defaults["model_path"] = worker_args.get("model")
    limits = {k: worker_args[k] for k in ("max_batch_size", "max_num_tokens") if k in worker_args}
    args = {key: value for key, value in defaults.items() if value} | router.args | limits
    return router.model_copy(update={"args": args})
