"""The scheduler's behaviour over minutes of load, on simulated time."""

import math
import random
from collections import Counter

import pytest

from benchmarks.overload.burst import burst
from benchmarks.overload.cases import CAPACITY, PREFILL_BOUND, decode_bound, simulated, trace_of
from benchmarks.overload.flood import flood
from benchmarks.verdict import Verdict
from disagg_server.planner.simulator.admission import Clients
from disagg_server.planner.simulator.replay import percentile
from disagg_server.planner.trace.model import TraceRequest
from disagg_server.proxy.scheduling.capacity import Capacity
from disagg_server.proxy.scheduling.overload import Overload

DECODE_BOUND = decode_bound(10)
both_fleets = pytest.mark.parametrize("fleet", [PREFILL_BOUND, DECODE_BOUND], ids=lambda f: f.name)
both_forms = pytest.mark.parametrize("stream", [True, False])


def missed(lines):
    return [line.what for line in lines if isinstance(line, Verdict) and not line.met]


def serve(fleet, rates, clients=None, seconds=40, until=math.inf, **proxy):
    draw = random.Random(0)
    trace = trace_of(*(fleet.requests(draw, r, 0, seconds, name) for name, r in rates.items()))
    return simulated(fleet.config(**proxy), trace, clients or Clients(), until)


def answered(results):
    return [each for each in results if each.ended_at < math.inf]


@both_fleets
@both_forms
def test_goodput_holds_through_a_burst_and_recovers(fleet, stream):
    assert missed(burst(simulated, fleet, stream=stream)) == []


def test_the_burst_is_a_collapse_if_nobody_notices(monkeypatch):
    monkeypatch.setattr(Overload, "abandoned", lambda *_: None)
    assert "Goodput in the burst" in missed(burst(simulated, PREFILL_BOUND, stream=True))


@both_fleets
@both_forms
@pytest.mark.parametrize("tenant", ["", "batch"])
def test_patient_clients_are_never_refused_and_get_the_whole_fleet(fleet, stream, tenant):
    results = serve(fleet, {tenant: 3 * CAPACITY}, Clients(stream=stream), seconds=20)
    assert sum(each.refusals for each in results) == 0
    assert len(results) / max(each.ended_at for each in results) > 0.9 * CAPACITY


def test_clients_too_impatient_for_an_idle_fleet_cause_no_refusal():
    results = serve(DECODE_BOUND, {"": 1}, Clients(2, retries=0, stream=False), seconds=120)
    assert (answered(results), sum(each.refusals for each in results)) == ([], 0)


@both_fleets
def test_under_overload_the_lowest_priority_is_refused_first(fleet):
    tenants = {"chat": {"priority": 1}}
    results = serve(fleet, {"chat": 2, "batch": 10}, Clients(10), tenants=tenants)
    refused = Counter(each.request.tenant for each in results if each.refusals)
    assert (refused["chat"], refused["batch"] > 100) == (0, True)


@pytest.mark.parametrize("fleet", [PREFILL_BOUND, decode_bound(32)], ids=lambda f: f.name)
def test_a_flood_hardly_slows_a_higher_priority(fleet):
    assert missed(flood(simulated, fleet)) == []


@both_fleets
def test_equal_priorities_share_by_weight(fleet):
    results = serve(fleet, {"a": 8, "b": 8}, until=40, tenants={"b": {"weight": 3}})
    late = Counter(each.request.tenant for each in answered(results) if each.ended_at > 15)
    assert late["b"] / late["a"] == pytest.approx(3, rel=0.2)


def test_a_flood_is_held_back_after_a_load_too_light_to_be_modelled(monkeypatch):
    modelled, arrived = [], Capacity.arrived
    monkeypatch.setattr(Capacity, "arrived", lambda *args: (modelled.append(1), arrived(*args)))
    light = [TraceRequest(n / 20, 20, 2, tenant="ab"[n % 2]) for n in range(1000)]
    heavy = [TraceRequest(51, 1000, 2, tenant="b")] * 100
    last = TraceRequest(55, 20, 2, tenant="a")
    config = PREFILL_BOUND.config(tenants={"a": {"priority": 1}})
    results = simulated(config, trace_of(light, heavy, [last]), Clients(), math.inf)
    assert len(modelled) < 400
    assert results[-1].first_token_at - last.arrival < 2.5  # the flood takes 20 s


def test_a_lower_priority_does_not_starve():
    results = serve(PREFILL_BOUND, {"a": 10, "b": 2}, until=40, tenants={"a": {"priority": 5}})
    late = Counter(each.request.tenant for each in answered(results) if each.ended_at > 10)
    assert 0.05 < late["b"] / late.total() < 0.15


@both_fleets
def test_a_ttft_target_is_kept_at_nearly_full_throughput(fleet):
    results = serve(fleet, {"": 2 * CAPACITY}, Clients(retries=0), seconds=60, ttft_target=2)
    settled = [each for each in answered(results) if each.arrived_at > 10]
    assert percentile(sorted(each.first_token_at - each.arrived_at for each in settled), 90) < 2
    assert len(settled) / 50 > 0.9 * CAPACITY


def test_an_itl_target_is_kept():
    fleet = decode_bound(128)._replace(output_tokens=100)  # a step takes 17 to 50 ms
    results = serve(fleet, {"": 50}, Clients(retries=0), seconds=30, itl_target=0.02)
    settled = [each for each in answered(results) if each.arrived_at > 15]
    gaps = sorted((r.ended_at - r.first_token_at) / (r.request.output_tokens - 1) for r in settled)
    assert 0.018 < percentile(gaps, 50) < percentile(gaps, 95) < 0.021


@both_fleets
def test_targets_that_cannot_be_met_refuse_nothing_on_an_idle_fleet(fleet):
    requests = [TraceRequest(10 * n, fleet.prompt_tokens, fleet.output_tokens) for n in range(10)]
    config = fleet.config(ttft_target=0.01, itl_target=0.001)
    assert len(answered(simulated(config, trace_of(requests), Clients(retries=0), math.inf))) == 10
