"""What the proxy must know of vLLM, whichever KV connector it runs."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.fields import BAD_JSON, Fields, is_set, value
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import (
    Candidate,
    Inspection,
    Leg,
    Prefill,
    SequentialDialect,
    Target,
    unstreamed,
)
from disagg_server.proxy.dialects.continuing import only_text

PARAMS = "kv_transfer_params"
KV_ROLE = "kv_role"

_find_engines = re.compile(rb'^vllm:num_requests_running\{[^}]*\bengine="(\d+)"', re.M).findall
# Releases before 0.10 may refuse a priority. A build from source calls itself 0.1.dev.
_refuses_priority = re.compile(r"0\.\d\.\d").match
# Refusals of the limits on length, which the context leg replaces and so cannot check.
refuses_limits = re.compile(rb"m(?:ax|in)_(?:completion_)?tokens").search


class Vllm(SequentialDialect):
    """The base of each connector, which adds `context_request` and `verify`."""

    name = "vllm"
    token_ids_field = "return_token_ids"
    adapter_paths = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")

    async def inspect(self, worker: Candidate) -> Inspection:
        """Only the metrics say how many ranks stand behind this server: each is an `engine`."""
        metrics = await worker.get(worker.address, "/metrics")
        return Inspection(len(set(_find_engines(metrics or b""))) or 1, await kv_role_of(worker))

    def why_role_is_fixed(
        self, server_info: Mapping[str, Any], settings: ProxySettings
    ) -> str | None:
        kv_role = server_info.get(KV_ROLE, settings.kv_role)
        if kv_role is None:
            return "vLLM does not report its kv_role. If that is kv_both, set proxy.kv_role to it"
        return None if kv_role == "kv_both" else f"its kv_role is {kv_role!r}, and not kv_both"

    def on_rank(self, leg: Leg, rank: int) -> Leg:
        return replace(leg, headers=(*leg.headers, (b"x-data-parallel-rank", b"%d" % rank)))

    def with_priority(self, leg: Leg, priority: int, worker: Target) -> Leg:
        """Lower goes first. A worker with another scheduling policy ignores it."""
        if not priority or _refuses_priority(worker.version or ""):
            return leg
        return replace(leg, fields={**leg.fields, "priority": -priority})

    def why_unsplit(self, request: Request) -> str | None:
        """A request with `best_of` is split, since vLLM ignores that field."""
        if request.beam_search:
            return "beam_search"  # it runs as many engine requests, and none gets the parameters
        if is_set(request.fields, "prompt_embeds"):
            return "prompt_embeds"  # each one is a prompt of its own
        if is_set(request.fields, "prompt_logprobs") or (
            request.echo and _wants_logprobs(request.fields)
        ):
            return "prompt_logprobs"  # the generation worker must compute the whole prompt for them
        return None

    def generation_request(self, request: Request, prefill: Prefill) -> Leg:
        return Leg(request.path, with_params(dict(request.fields), prefill.handoff))

    def release_request(self, request: Request, prefill: Prefill) -> Leg:
        """A generation worker collects the KV, for one token."""
        return Leg(request.path, with_params(limited(request, 1), prefill.handoff))

    def continue_chat(self, request: Request, text: str, ids: Raw | None) -> Fields | None:
        """Send both messages and ids: an older server reads the first, a newer one the second.

        A chat with media gets no ids, since the server would use them and drop the media.
        """
        fields = super().continue_chat(request, text, ids)
        if fields is not None and ids is not None and only_text(request):
            fields[PARAMS] = {"prompt_token_ids": ids}
        return fields


class _TransferConfig(Struct):
    kv_role: str


class _VllmConfig(Struct):
    kv_transfer_config: _TransferConfig


class _ServerInfo(Struct):
    vllm_config: _VllmConfig


async def kv_role_of(worker: Candidate) -> dict[str, str]:
    """vLLM has a /server_info only under VLLM_SERVER_DEV_MODE."""
    if "vllm_config" not in worker.server_info:
        return {}
    body = await worker.get(worker.address, "/server_info?config_format=json")
    try:
        config = json.decode(body or b"", type=_ServerInfo).vllm_config
    except BAD_JSON:
        return {}
    return {KV_ROLE: config.kv_transfer_config.kv_role[:40]}


def with_params(fields: Fields, params: Fields | None) -> Fields:
    """Add `params` to any that `continue_chat` has set. A client's own were dropped earlier."""
    if params is not None:
        fields[PARAMS] = fields[PARAMS] | params if PARAMS in fields else params
    return fields


def limited(request: Request, max_tokens: int) -> Fields:
    fields = unstreamed(request)
    fields["max_tokens"] = max_tokens
    fields.pop("max_completion_tokens", None)  # it would win over `max_tokens`
    fields.pop("min_tokens", None)  # above `max_tokens` it is a 400
    return fields


def _wants_logprobs(fields: Mapping[str, Any]) -> bool:
    logprobs = value(fields, "logprobs")
    return logprobs is not None and logprobs is not False
