"""SGLang's hand-off: both workers get the same body, and meet in a `bootstrap_room`."""

import secrets
from collections.abc import Mapping
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from disagg_server.common.core.address import Address
from disagg_server.common.core.errors import ApiError
from disagg_server.common.core.fields import Fields, value
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import ConcurrentDialect, Leg
from disagg_server.proxy.dialects.continuing import last_message

_DEFAULT_BOOTSTRAP_PORT = 8998
_SEED_STRIDE = 0x9E3779B97F4A7C15  # between the seeds of one request's samples
# How the message of a 500 starts when the KV did not get across. Either worker may be the cause.
_TRANSFER_FAILURES = (
    "Decode handshake failed",
    "Decode transfer failed",
    "Prefill bootstrap failed",
    "Prefill transfer failed",
)


class Sglang(ConcurrentDialect):
    name = "sglang"
    id_field = "rid"
    extension_field = "sglext"
    # It turns 503 once a /health has waited 20 s for the scheduler, even one that we hung up on.
    ready_path = "/ready"
    health_seconds = 1  # /health looks for the scheduler's output once a second

    def interpret(self, request: Request) -> Request:
        """It ignores `best_of` and `use_beam_search`."""
        if request.beam_search or request.best_of != request.n:
            return replace(request, beam_search=False, best_of=request.n)
        return request

    def why_unsplit(self, request: Request) -> None:
        """Its decode workers take no request without a prefill."""

    def sample_seed(self, seed: int, sample: int) -> int:
        return seed + sample * _SEED_STRIDE

    def merge_extensions(self, request: Request, parts: list[Fields]) -> Fields:
        """Two items have an entry for each sample. The rest are the first sample's."""
        merged = {name: item for part in reversed(parts) for name, item in part.items()}
        if "output_ids" in merged:
            merged["output_ids"] = [ids for part in parts for ids in part.get("output_ids") or [[]]]
        if request.n > 1 and (name := "spec_tokens_details") in merged:
            merged[name] = [part[name] for part in parts if name in part]
        return merged

    def transfer_failed(self, leg: Leg, error: ApiError, body: bytes) -> bool:
        return error.status == 500 and error.message.startswith(_TRANSFER_FAILURES)

    def canary(self, model: str | None) -> None:
        """Its /health generates a token, and it takes no request without a partner."""

    def continue_chat(self, request: Request, text: str, ids: Raw | None) -> Fields | None:
        """It renders a final assistant message as a user's, but not once another follows it."""
        continues = value(request.fields, "continue_final_message")
        if not continues and last_message(request).get("role") == "assistant":
            return None
        return super().continue_chat(request, text, ids)

    def requests(
        self, request: Request, context: Address, server_info: Mapping[str, Any]
    ) -> tuple[Leg, Leg]:
        port = server_info.get("disaggregation_bootstrap_port") or _DEFAULT_BOOTSTRAP_PORT
        fields = {
            **request.fields,
            "bootstrap_host": f"[{context.host}]" if ":" in context.host else context.host,
            "bootstrap_port": port,
            # Uniform, because the room also picks the data-parallel rank. Health checks use 0.
            "bootstrap_room": secrets.randbits(63) or 1,
        }
        leg = Leg(request.path, fields)
        return leg, leg
