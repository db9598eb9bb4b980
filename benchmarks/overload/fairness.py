"""Fair sharing on a real trace of 27 tenants, beside the Virtual Token Counter (VTC).

The rule and the measure are those of Sheng et al., "Fairness in Serving Large Language Models",
OSDI 2024. Both rules decide only the order: they hold requests back alike.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from benchmarks.overload.cases import Fleet, decode_bound
from benchmarks.verdict import Verdict
from disagg_server.planner.simulator.admission import AdmissionReplay, Clients, Result
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.trace.model import Trace, TraceRequest
from disagg_server.proxy.scheduling.fair_queue import OUTPUT_PRICE
from disagg_server.proxy.scheduling.shares import Shares
from disagg_server.proxy.scheduling.ticket import Ticket, Usage

_WINDOW, _WINDOW_STEP = 60.0, 5.0
_STEP_SECONDS = 0.05  # of a full batch
_BATCH_SIZES = (8, 12, 16)
_BLOCK_TOKENS, _PREFIX_BLOCKS, _CACHED_PREFIXES = 512, 8, 3
_PREFIXED = Fleet(
    "prefixes",
    {
        "context_servers": {
            "num_instances": 2,
            "router": "kv_cache_aware",
            "kv_cache_config": {"max_tokens": _CACHED_PREFIXES * _PREFIX_BLOCKS * _BLOCK_TOKENS},
            "sim": {"prefill_tokens_per_second": 1500},
        },
        "generation_servers": {"num_instances": 2},
    },
    prompt_tokens=0,
    output_tokens=0,
)


class Vtc(Shares):
    """Charges 1 for each prompt token at the start, and 2 for each output token as it comes."""

    def __init__(self) -> None:
        super().__init__()
        self._tickets: dict[Ticket, None] = {}

    def next(self, now: float) -> Ticket:
        for ticket in self._tickets:
            if ticket.output_at is not None:
                self._charge(ticket, (now - ticket.output_at) / _STEP_SECONDS)
        return super().next(now)

    def in_place_of(self, due: Ticket) -> Ticket:
        return due

    def start(self, ticket: Ticket, now: float, *, queued: bool) -> None:
        super().start(ticket, now, queued=queued)
        self._tickets[ticket] = None
        self._charge(ticket, 0)

    def settle(self, ticket: Ticket, now: float, usage: Usage) -> None:
        del self._tickets[ticket]
        self._charge(ticket, usage.output_tokens)

    def _charge(self, ticket: Ticket, outputs: float) -> None:
        assert ticket.request is not None
        service = ticket.request.tokens + OUTPUT_PRICE * outputs
        self.queue.charge(ticket.tenant, service - ticket.charged)
        ticket.charged = service


def fairness(trace: Trace) -> Iterator[str | Verdict]:
    differences: dict[str, list[float]] = {"ours": [], "VTC": [], "first come": []}
    for size in _BATCH_SIZES:
        fleet = decode_bound(size)
        runs = (
            _replay(fleet, trace, Shares),
            _replay(fleet, trace, Vtc),
            _replay(fleet, _with(trace, lambda each: each._replace(tenant="")), Shares),
        )
        for found, results in zip(differences.values(), runs, strict=True):
            found.append(_service_difference(trace, results))
        shown = ", ".join(f"{name} {found[-1]:.0f}" for name, found in differences.items())
        yield f"Mean service difference with batches of {size}, in tokens a second: {shown}"
    ratio = fmean(differences["ours"]) / fmean(differences["VTC"])
    yield Verdict("Service difference against VTC's", f"{ratio:.2f}x", "1x or less", ratio <= 1)

    prefixed = _with_system_prompts(trace)
    ours, vtc = (_replay(_PREFIXED, prefixed, rule) for rule in (Shares, Vtc))
    yield (
        f"With a system prompt of {_PREFIX_BLOCKS * _BLOCK_TOKENS:,} tokens for each tenant, the "
        f"service difference is {_service_difference(prefixed, ours):.0f}, and VTC's "
        f"{_service_difference(prefixed, vtc):.0f}"
    )
    ratio = _answered(ours) / _answered(vtc)
    yield Verdict("Throughput against VTC's", f"{ratio:.2f}x", "more than 1x", ratio > 1)


def _replay(fleet: Fleet, trace: Trace, rule: type[Shares]) -> Sequence[Result]:
    """No request expires, so that each rule has the same backlog to choose from."""
    scenario = Scenario.of(fleet.config(request_timeout=10 * trace.duration))
    return AdmissionReplay(scenario, trace, Clients(), rule).run(until=trace.duration)


def _with(trace: Trace, change: Callable[[TraceRequest], TraceRequest]) -> Trace:
    return replace(trace, requests=tuple(map(change, trace.requests)))


def _with_system_prompts(trace: Trace) -> Trace:
    names = sorted({each.tenant for each in trace.requests})

    def prefixed(request: TraceRequest) -> TraceRequest:
        first = names.index(request.tenant) * _PREFIX_BLOCKS
        tokens = request.prompt_tokens + _PREFIX_BLOCKS * _BLOCK_TOKENS
        blocks = tuple(range(first, first + _PREFIX_BLOCKS))
        return request._replace(prompt_tokens=tokens, blocks=blocks)

    return replace(_with(trace, prefixed), tokens_per_block=_BLOCK_TOKENS)


def _answered(results: Sequence[Result]) -> int:
    return sum(each.ended_at < math.inf for each in results)


def _service_difference(trace: Trace, results: Sequence[Result]) -> float:
    """How much less than the best-served tenant the others got, as far as they asked for more."""
    sums = []
    for step in range(int((trace.duration - _WINDOW) / _WINDOW_STEP) + 1):
        start = step * _WINDOW_STEP
        end = start + _WINDOW
        asked, served = Counter[str](), Counter[str]()
        for request, result in zip(trace.requests, results, strict=True):
            if start <= request.arrival < end:
                asked[request.tenant] += (
                    request.prompt_tokens + OUTPUT_PRICE * request.output_tokens
                )
            served[request.tenant] += _service(result, end) - _service(result, start)
        most = max(served.values())
        sums.append(sum(min(most - got, abs(asked[name] - got)) for name, got in served.items()))
    return fmean(sums) / _WINDOW


def _service(result: Result, until: float) -> int:
    if until < result.first_token_at:
        return 0
    request = result.request
    seconds = result.ended_at - result.first_token_at
    if seconds == math.inf:
        seconds = request.output_tokens * _STEP_SECONDS
    share = min((until - result.first_token_at) / seconds, 1) if seconds else 1
    return request.prompt_tokens + round(OUTPUT_PRICE * request.output_tokens * share)
