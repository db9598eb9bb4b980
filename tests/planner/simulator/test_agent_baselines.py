"""The rules of 2026, each on a trace that shows what sets it apart."""

from dataclasses import replace

import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.simulator.replay import Simulator
from disagg_server.planner.trace.model import Trace, TraceRequest


def turn(at, blocks, conversation=None):
    return TraceRequest(at, 1000 * len(blocks) + 1, 2, tuple(blocks), conversation=conversation)


def timeline(policy, *requests, workers=2, **args):
    config = parse_config({"context_servers": {"num_instances": workers}}).config
    scenario = Scenario.of(config, prefill_tokens_per_second=1000, cache_tokens=20_000)
    scenario = replace(scenario.with_policy(policy), baseline_args=args)
    return Simulator(scenario, Trace(requests, 1000)).timeline(1)


@pytest.mark.parametrize(
    ("policy", "args", "stays"),
    [
        ("least_token_work", {}, True),
        ("lmetric", {}, False),
        ("llm_d", {}, True),
        ("smetric", {}, False),
        ("smetric", {"target_scale": 10}, True),
    ],
)
def test_whether_a_turn_waits_3_s_for_a_cache_that_saves_5(policy, args, stays):
    cached = range(5)
    busy = turn(10, [*cached, 7, 8, 9])
    times = timeline(policy, turn(0, cached), busy, turn(10, cached), **args)
    assert times.first_token[2] == pytest.approx(3 if stays else 5, abs=0.1)


def test_llm_d_waits_for_a_cache_even_if_that_takes_longer():
    requests = (
        turn(0, range(5)),
        turn(10, [*range(5), 9]),
        turn(10, [*range(5), 10]),
        *(turn(10, [*range(5), 11 + n]) for n in range(8)),
    )
    assert max(timeline("llm_d", *requests).first_token) == pytest.approx(10, abs=0.1)
    assert max(timeline("least_token_work", *requests).first_token) < 9.1


@pytest.mark.parametrize(("args", "waits"), [({}, 65), ({"max_wait_seconds": 10}, 14)])
def test_thunder_agent_makes_a_conversation_wait_until_it_fits(args, waits):
    first, second = turn(0, range(10), 1), turn(11, range(20, 30), 2)
    times = timeline("thunder_agent", first, second, workers=1, **args)
    assert times.first_token[1] == pytest.approx(waits + 10, abs=5)
