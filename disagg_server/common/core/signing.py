"""TensorRT-LLM's signature on a hand-off, which a worker checks before it pulls any KV."""

import hmac
import json
from collections.abc import Mapping

SIGNATURE_HEADER = "x-trtllm-disagg-auth"
AUTH_KEY_VARIABLE = "DISAGG_INTERNAL_REQUEST_AUTH_KEY"  # gives the proxy and workers their key

_ALWAYS_SIGNED = ("ctx_info_endpoint", "encoded_opaque_state")
SIGNED_FIELDS = (*_ALWAYS_SIGNED, "multimodal_cache_salt")


def sign_handoff(key: str, params: Mapping[str, object]) -> str | None:
    """The header's value for these `disaggregated_params`, or None if they need no signature."""
    signed = {
        name: params.get(name)
        for name in SIGNED_FIELDS
        if name in _ALWAYS_SIGNED or params.get(name) is not None
    }
    if all(value is None for value in signed.values()):
        return None
    message = json.dumps(signed, sort_keys=True, separators=(",", ":"))
    return "sha256=" + hmac.digest(key.encode(), message.encode(), "sha256").hex()
