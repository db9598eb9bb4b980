"""vLLM's MooncakeConnector. The proxy makes the hand-off, and the context reply has none.

The generation worker finds the KV by a `transfer_id` that both legs carry, and by the id of the
context worker's engine, which that worker's bootstrap server lists for each rank.
"""

import secrets

import msgspec

from disagg_server.common.config.urls import join_url
from disagg_server.common.core.address import Address
from disagg_server.common.core.fields import Fields, value, without
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import (
    Candidate,
    Inspection,
    Leg,
    Prefill,
    Target,
    only_choice,
)
from disagg_server.proxy.dialects.vllm.engine import Vllm, kv_role_of, limited, with_params

_DEFAULT_BOOTSTRAP_PORT = 8998
_BOOTSTRAP, _ENGINE_IDS = "mooncake_bootstrap", "mooncake_engine_ids"


class _Engine(msgspec.Struct):
    engine_id: str


class Mooncake(Vllm):
    """vLLM servers with MooncakeConnector."""

    needs_server_info = True  # a restart changes the engine ids

    async def inspect(self, worker: Candidate) -> Inspection:
        if worker.role != "context":
            return await super().inspect(worker)
        port = worker.labels.bootstrap_port or _DEFAULT_BOOTSTRAP_PORT
        url = join_url("http", worker.address.host, port)
        try:
            listed = await worker.get(Address.parse(url), "/query")
            engines = msgspec.json.decode(listed or b"", type=dict[int, _Engine])
        except ValueError:
            engines = {}
        if not engines:
            raise ValueError(
                f"Mooncake's bootstrap server at {url} lists no engine. If it has another port, "
                "give that as the worker's bootstrap_port"
            )
        ids = [engines[rank].engine_id for rank in sorted(engines)]
        return Inspection(len(ids), {_BOOTSTRAP: url, _ENGINE_IDS: ids, **await kv_role_of(worker)})

    def context_request(self, request: Request, worker: Target) -> Leg:
        """The worker offers its KV only if the leg ends by length, so nothing may stop it."""
        shared = {"transfer_id": secrets.token_hex(16)}
        fields = without(limited(request, 1), "stop", "stop_token_ids") | {"ignore_eos": True}
        with_params(fields, {"do_remote_decode": True, "do_remote_prefill": False, **shared})
        handoff = {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "remote_engine_id": worker.server_info[_ENGINE_IDS][worker.rank or 0],
            "remote_bootstrap_addr": worker.server_info[_BOOTSTRAP],
            **shared,
        }
        return Leg(request.path, fields, handoff=handoff)

    def verify(self, request: Request, leg: Leg, reply: Fields) -> Prefill:
        if value(only_choice(request, reply), "finish_reason") != "length":  # a grammar ended it
            return Prefill(reply, None, unsplit="ended_at_prefill")
        return Prefill(reply, leg.handoff)
