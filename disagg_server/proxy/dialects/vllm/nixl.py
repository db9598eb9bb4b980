"""vLLM's hand-off over NIXL: `kv_transfer_params`.

With NixlConnector the generation worker pulls the KV. With NixlPushConnector it asks the context
worker to push it, naming it by `transfer_id` (vLLM 0.36) or by X-Request-Id (0.32).

The generation worker trusts the parameters completely. Given another prompt's, or ones that were
used already, it answers 200 with text from someone else's KV. The pipeline ensures that each is
used once, with the prompt that made it, and within its lease.
"""

import random
import re

from msgspec import Raw

from disagg_server.common.core.fields import BAD_JSON, NULL, Fields, is_set, split_object
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import (
    Leg,
    Prefill,
    Target,
    bad_context_reply,
    only_choice,
)
from disagg_server.proxy.dialects.vllm.engine import (
    PARAMS,
    Vllm,
    limited,
    refuses_limits,
    with_params,
)

_TRANSFER_ID = "transfer_id"
_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
_PUSH = Raw(b'"push"')
_TRUE = Raw(b"true")
_WHERE = ("remote_engine_id", "remote_host", "remote_port", "remote_request_id")
# A list of block ids, or one for each group of layers. There may be thousands, so none is parsed.
_lists_blocks = re.compile(rb"\[[\s\[\],]*[^\s\[\],]").match
# Longer than any model's context, and still a 32-bit integer.
_IMPOSSIBLE_LENGTH = 2**31 - 1


class Nixl(Vllm):
    """vLLM servers with NixlConnector (pull mode) or NixlPushConnector (push mode)."""

    def context_request(self, request: Request, worker: Target) -> Leg:
        """Always send a `transfer_id`: only the reply shows the mode, and pull mode ignores it.

        No client sees it, so it need only be unique, which takes no system call.
        """
        params = {**_PREFILL, _TRANSFER_ID: f"{random.getrandbits(128):032x}"}
        return Leg(request.path, with_params(limited(request, 1), params))

    def verify(self, request: Request, leg: Leg, reply: Fields) -> Prefill:
        """The worker holds KV even if its one token ended the answer, so generation always runs."""
        only_choice(request, reply)
        try:
            params = split_object(reply[PARAMS])
        except (KeyError, *BAD_JSON):
            raise bad_context_reply(
                f"has no `{PARAMS}`. Start it with NixlConnector in --kv-transfer-config, "
                "or set proxy.kv_connector to the one that it runs"
            ) from None
        if params.get("do_remote_prefill") != _TRUE:
            raise bad_context_reply(f"does not set `do_remote_prefill` in its `{PARAMS}`")
        if _pushes(params):
            params[_TRANSFER_ID] = leg.fields[PARAMS][_TRANSFER_ID]  # the reply does not echo it
            # The generation worker's engine reads this one without a default.
            if not is_set(params, "tp_size"):
                raise bad_context_reply(f"has no `tp_size` in its `{PARAMS}`")
        elif not _lists_blocks(params.get("remote_block_ids", NULL)):
            # With no blocks to pull, the generation worker's engine exits on an assertion.
            raise bad_context_reply(f"has no `remote_block_ids` in its `{PARAMS}`")
        for name in _WHERE:
            # Older servers find their blocks without a request id, and have no such key.
            if params.get(name, NULL) == NULL and (name in params or name != "remote_request_id"):
                raise bad_context_reply(f"has no `{name}` in its `{PARAMS}`")
        return Prefill(reply, params)

    def release_request(self, request: Request, prefill: Prefill) -> Leg:
        """A generation worker that rejects a request tells the context worker to free its KV.

        In push mode it does not, so it must collect the KV, for one token.
        """
        fields = limited(request, 1 if _pushes(prefill.handoff or {}) else _IMPOSSIBLE_LENGTH)
        return Leg(request.path, with_params(fields, prefill.handoff))

    def left_unclaimed(self, leg: Leg, status: int, body: bytes) -> bool:
        """True only for a refusal of the length limits in push mode.

        A wrong guess is costly: a worker that asks for KV that is gone waits for it forever.
        """
        return status == 400 and _pushes(leg.fields[PARAMS]) and refuses_limits(body) is not None


def _pushes(params: Fields) -> bool:
    return bool(params.get("transfer_mode") == _PUSH)
