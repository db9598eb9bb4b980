"""SGLang's hand-off: both workers get the same body, and meet in a `bootstrap_room`."""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields, value
from disagg_server.common.core.request import Request
from disagg_server.common.core.roles import Role
from disagg_server.proxy.dialects.base import Candidate, ConcurrentDialect, Inspection, Leg, Target
from disagg_server.proxy.dialects.continuing import last_message

MODES: Mapping[Role, str] = {"context": "prefill", "generation": "decode"}
SWITCHES = "enable_pd_role_switch"

_MODE, _GRAPH_MEMORY = "disaggregation_mode", "decode_cuda_graph_memory_gb"
_SWITCHING_BACKENDS = ("mooncake", "mooncake_tcp", "mori")
_DEFAULT_BOOTSTRAP_PORT = 8998
_RANKS, _PRIORITY_SIGN = "ranks", "priority_sign"
_SEED_STRIDE = 0x9E3779B97F4A7C15  # between the seeds of one request's samples
# How the message of a 500 starts when the KV did not get across. Either worker may be the cause.
_TRANSFER_FAILURES = (
    "Decode handshake failed",
    "Decode transfer failed",
    "Prefill bootstrap failed",
    "Prefill transfer failed",
)


class Sglang(ConcurrentDialect):
    """SGLang servers started with `--disaggregation-mode prefill` and `decode`."""

    name = "sglang"
    decoders_prefill = False
    id_field = "rid"
    extension_field = "sglext"
    # /ready turns 503 once a /health has waited 20 s for the scheduler, even one that we closed.
    ready_path = "/ready"
    health_seconds = 1  # /health looks for the scheduler's output once a second
    adapter_paths = ("/load_lora_adapter", "/unload_lora_adapter")

    async def inspect(self, worker: Candidate) -> Inspection:
        sizes = (worker.server_info.get(name) for name in ("dp_size", "attn_dp_size"))
        ranks = math.prod(size for size in sizes if isinstance(size, int) and size > 1)
        found = {_RANKS: ranks, **_current_state(worker.server_info)}
        if worker.server_info.get("enable_priority_scheduling"):
            low_first = worker.server_info.get("schedule_low_priority_values_first")
            found[_PRIORITY_SIGN] = -1 if low_first else 1
        return Inspection(ranks, found)

    def on_rank(self, leg: Leg, rank: int) -> Leg:
        return replace(leg, fields={**leg.fields, "routed_dp_rank": rank})

    def with_priority(self, leg: Leg, priority: int, worker: Target) -> Leg:
        """A worker without priority scheduling may be set to abort a request that has one."""
        if (sign := worker.server_info.get(_PRIORITY_SIGN)) is None:
            return leg
        return replace(leg, fields={**leg.fields, "priority": sign * priority})

    def serves_whole(self, server_info: Mapping[str, Any]) -> bool:
        return server_info.get("disaggregation_mode") != "decode"

    def why_role_is_fixed(
        self, server_info: Mapping[str, Any], settings: ProxySettings
    ) -> str | None:
        if not server_info.get(SWITCHES):
            return "it runs without --enable-pd-role-switch"
        if server_info.get("disaggregation_transfer_backend") not in _SWITCHING_BACKENDS:
            return "SGLang switches roles only with the mooncake and mori transfer backends"
        return None

    def role_switch(self, role: Role, peers: Sequence[Mapping[str, Any]]) -> Leg:
        """Before it first captures decode graphs, a worker must be told what they take."""
        fields: dict[str, Any] = {"new_role": MODES[role]}
        sizes = [each[_GRAPH_MEMORY] for each in peers if _GRAPH_MEMORY in each]
        if role == "generation" and sizes:
            fields[_GRAPH_MEMORY] = max(sizes)
        return Leg("/pd_role_switch", fields)

    def switch_refusal(self, status: int, reply: Mapping[str, Any]) -> tuple[str | None, bool]:
        if reply.get("success") is True:
            return None, True
        never_began = status in (401, 403, 404, 405)
        message = repr(str(reply["message"])[:300]) if "message" in reply else f"status {status}"
        return message, never_began or reply.get("safe_to_restore") is True

    def adapter_model(self, base: str, adapter: str) -> str:
        """Given the adapter's name alone, SGLang would answer from the base model."""
        return f"{base}:{adapter}"

    def interpret(self, request: Request) -> Request:
        """SGLang ignores `best_of` and `use_beam_search`."""
        if request.beam_search or request.best_of != request.n:
            return replace(request, beam_search=False, best_of=request.n)
        return request

    def why_unsplit(self, request: Request) -> None:
        """Every request is split, since a decode worker refuses one that has no prefill."""

    def sample_seed(self, seed: int, sample: int) -> int:
        return seed + sample * _SEED_STRIDE

    def merge_extensions(self, request: Request, parts: list[Fields]) -> Fields:
        """`output_ids` and `spec_tokens_details` list every sample. Other keys keep the first's."""
        merged = {name: item for part in reversed(parts) for name, item in part.items()}
        if "output_ids" in merged:
            merged["output_ids"] = [ids for part in parts for ids in part.get("output_ids") or [[]]]
        if request.n > 1 and (name := "spec_tokens_details") in merged:
            merged[name] = [part[name] for part in parts if name in part]
        return merged

    def transfer_failed(self, leg: Leg, error: ApiError, body: bytes) -> bool:
        return error.status == 500 and error.message.startswith(_TRANSFER_FAILURES)

    def canary(self, model: str | None) -> None:
        """None: /health generates a token, and a worker refuses a request with only one leg."""

    def continue_chat(self, request: Request, text: str, ids: Raw | None) -> Fields | None:
        """A chat that ends with a finished assistant message cannot be continued.

        SGLang renders that message as a user's only while it is the last, so appending the answer
        would change the prompt.
        """
        continues = value(request.fields, "continue_final_message")
        if not continues and last_message(request).get("role") == "assistant":
            return None
        return super().continue_chat(request, text, ids)

    def requests(self, request: Request, context: Target) -> tuple[Leg, Leg]:
        info, host = context.server_info, context.address.host
        # Uniform, because the room also picks the data-parallel rank. Health checks use 0.
        room = secrets.randbits(62) or 1
        ranked = {}
        if context.rank is not None:
            # Older releases know only the room's remainder, and newer ones need the two to agree.
            room += (context.rank - room) % info[_RANKS]
            ranked = {"disagg_prefill_dp_rank": context.rank}
        fields = {
            **request.fields,
            "bootstrap_host": f"[{host}]" if ":" in host else host,
            "bootstrap_port": info.get("disaggregation_bootstrap_port") or _DEFAULT_BOOTSTRAP_PORT,
            "bootstrap_room": room,
            **ranked,
        }
        leg = Leg(request.path, fields)
        return leg, leg


def _current_state(server_info: Mapping[str, Any]) -> dict[str, Any]:
    """The top level of /server_info is as at launch. Each rank's scheduler has the present role."""
    listed = server_info.get("internal_states")
    states = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    found: dict[str, Any] = {SWITCHES: True} if server_info.get(SWITCHES) else {}
    if modes := sorted({str(each[_MODE]) for each in states if _MODE in each}):
        found[_MODE] = " and ".join(modes)
    for ours, theirs in (
        (_GRAPH_MEMORY, _GRAPH_MEMORY),
        ("max_running_requests", "effective_max_running_requests_per_dp"),
    ):
        if sizes := [each[theirs] for each in states if isinstance(each.get(theirs), int | float)]:
            found[ours] = max(sizes)
    return found
