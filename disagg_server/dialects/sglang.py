"""SGLang's hand-off: both workers get the same body, and meet in a `bootstrap_room`."""

import secrets
from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from disagg_server.core.address import Address
from disagg_server.core.errors import ApiError
from disagg_server.core.fields import Fields, value
from disagg_server.core.request import Request
from disagg_server.dialects.base import AtOnce, Leg
from disagg_server.dialects.continuing import last_message

_DEFAULT_BOOTSTRAP_PORT = 8998
# How the message of a 500 starts when the KV did not get across. Either worker may be the cause.
_TRANSFER_FAILURES = (
    "Decode handshake failed",
    "Decode transfer failed",
    "Prefill bootstrap failed",
    "Prefill transfer failed",
)


class Sglang(AtOnce):
    name = "sglang"
    id_field = "rid"
    # It turns 503 once a /health has waited 20 s for the scheduler, even one that we hung up on.
    ready_path = "/ready"
    health_seconds = 1  # /health looks for the scheduler's output once a second

    def why_unsplit(self, request: Request) -> str | None:
        if request.beam_search:
            raise _refusal("use_beam_search", "a beam search")
        if request.best_of != request.n:
            raise _refusal("best_of", "`best_of` other than `n`")
        if request.stream and request.echo and not request.chat and _wants_logprobs(request):
            # Only the prefill worker has them, and a stream does not wait for its reply.
            raise _refusal("echo", "a stream with the prompt's logprobs")
        return None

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


def _wants_logprobs(request: Request) -> bool:
    return bool(value(request.fields, "logprobs"))


def _refusal(param: str, what: str) -> ApiError:
    return ApiError(
        400,
        f"SGLang cannot split {what} between a prefill and a decode worker, and its decode "
        "workers take no request without a prefill.",
        param=param,
        code="unsupported_when_disaggregated",
    )
