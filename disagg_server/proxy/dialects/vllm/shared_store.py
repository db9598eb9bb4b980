"""vLLM's connectors that pass KV through a store, such as LMCache's and MooncakeStoreConnector.

There is no hand-off. The context worker writes the prompt's KV to the store, and the generation
worker looks it up by the prompt's hashes. What it does not find there, it computes.
"""

from disagg_server.common.core.fields import Fields
from disagg_server.common.core.request import Request
from disagg_server.proxy.dialects.base import Leg, Prefill, Target, only_choice
from disagg_server.proxy.dialects.vllm.engine import Vllm, limited


class SharedStore(Vllm):
    """vLLM servers that share a KV store."""

    def context_request(self, request: Request, worker: Target) -> Leg:
        return Leg(request.path, limited(request, 1))

    def verify(self, request: Request, leg: Leg, reply: Fields) -> Prefill:
        only_choice(request, reply)
        return Prefill(reply, None)
