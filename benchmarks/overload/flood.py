"""An interactive tenant, beside a batch tenant that sends three times the capacity."""

import random
from collections.abc import Iterator, Sequence

from benchmarks.overload.cases import CAPACITY, Fleet, Serve, trace_of
from benchmarks.verdict import Verdict
from disagg_server.planner.simulator.admission import Clients, Result
from disagg_server.planner.simulator.replay import percentile

_TENANTS = {
    "chat": {"api_keys": ["chat"], "priority": 1},
    "batch": {"api_keys": ["batch"], "priority": -1},
}
_CHAT_RATE, _BATCH_RATE = 1.0, 3 * CAPACITY
_FLOOD_AT, _SECONDS, _GRACE = 20.0, 100.0, 3.0
_MAX_SLOWDOWN, _MIN_THROUGHPUT = 1.5, 0.95


def flood(serve: Serve, fleet: Fleet, seed: int = 0) -> Iterator[str | Verdict]:
    draw = random.Random(seed)
    chat = list(fleet.requests(draw, _CHAT_RATE, 0, _SECONDS, "chat"))
    both = trace_of(chat, fleet.requests(draw, _BATCH_RATE, _FLOOD_AT, _SECONDS, "batch"))
    config, seconds = fleet.config(tenants=_TENANTS), _SECONDS + _GRACE
    alone = serve(config, trace_of(chat), Clients(), seconds)
    shared = serve(config, both, Clients(), seconds)
    nameless = trace_of(each._replace(tenant="") for each in both.requests)
    plain = serve(fleet.config(), nameless, Clients(), seconds)

    usual, flooded = _chat_ttft(alone), _chat_ttft(shared)
    yield f"{fleet.name}: p90 TTFT of chat is {usual:.3f} s alone, {flooded:.3f} s in the flood"
    ratio = flooded / usual
    yield Verdict("p90 TTFT against alone", f"{ratio:.2f}x", "1.5x", ratio <= _MAX_SLOWDOWN)
    share = _throughput(shared) / _throughput(plain)
    met = share >= _MIN_THROUGHPUT
    yield Verdict("Throughput against a plain queue", f"{share:.1%}", "95% or more", met)


def _chat_ttft(results: Sequence[Result]) -> float:
    own = (r for r in results if r.request.tenant == "chat" and r.arrived_at >= _FLOOD_AT)
    return percentile(sorted(each.first_token_at - each.arrived_at for each in own), 90)


def _throughput(results: Sequence[Result]) -> int:
    requests = (each.request for each in results if each.ended_at <= _SECONDS + _GRACE)
    return sum(each.prompt_tokens + each.output_tokens for each in requests)
