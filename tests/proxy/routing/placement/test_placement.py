"""`proxy.local_prefill: auto`, on simulated workers and over sockets."""

import random

import pytest

from disagg_server.common.config.errors import ConfigError
from disagg_server.common.config.load import parse_config
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.simulator.replay import Simulator, percentile
from disagg_server.planner.trace.model import Trace, TraceRequest
from tests.proxy.pipeline.test_aggregated import NO_CONTEXT, cut_after
from tests.proxy.routing.test_served import served_by
from tests.support.harness import PROMPT, STREAM
from tests.support.streams import assert_undisturbed

AUTO = {"proxy": {"local_prefill": "auto"}}


def conversations(count):
    """Each has 40 blocks of its own, and 20 turns about 10 s apart."""
    draw, requests = random.Random(0), []
    for number in range(count):
        at = 1.5 * number
        for _ in range(20):
            blocks = tuple(range(100 * number, 100 * number + 40))
            requests.append(TraceRequest(at, 40 * 512 + 100, 100, blocks))
            at += draw.uniform(9, 11)
    return Trace(tuple(sorted(requests)))


def replay(trace, settings, **speeds):
    pools = {"context_servers": {"num_instances": 2}, "generation_servers": {"num_instances": 4}}
    config = parse_config(pools | {"router": "kv_cache_aware"} | settings).config
    return Simulator(Scenario.of(config, **speeds), trace).replay(1)


def test_conversations_that_outgrow_the_prefill_caches_stay_in_the_decode_workers():
    trace, cache = conversations(16), 5 * 40 * 512
    assert replay(trace, {}, cache_tokens=cache).reused < 0.7
    assert replay(trace, AUTO, cache_tokens=cache).reused > 0.9


def test_long_uncached_prompts_do_not_stall_streams():
    requests = tuple(TraceRequest(0.7 * n, 20_000, 400) for n in range(100))
    outcome = replay(Trace(requests), AUTO)
    assert outcome.skipped < 0.2
    assert percentile(outcome.inter_token, 90) < 0.015


@pytest.mark.parametrize("engine", ["trtllm", "generation_first", "vllm"])
async def test_a_next_turn_is_computed_by_its_decode_worker_and_can_be_resumed(start, engine):
    fleet = await start(engine, generation=2, **AUTO)
    first = PROMPT | STREAM | {"prompt": [5] * 4096}
    context, owner = await served_by(fleet, first)
    assert context == 0
    turn = first | {"prompt": [5] * 4096 + [6] * 8}
    assert await served_by(fleet, turn) == (None, owner)
    assert (await fleet.proxy.info())["skipped_prefills"] == {"auto": 1}

    cut_after(fleet.generation[owner], 2)
    assert_undisturbed(await fleet.post(turn), turn)


async def test_a_decode_worker_is_not_asked_again_for_a_prompt_that_exceeds_its_step(start):
    fleet = await start("trtllm", **AUTO)
    [decoder], first = fleet.generation, PROMPT | STREAM | {"prompt": [5] * 4096}
    await served_by(fleet, first)
    message = "The sum of prompt length (4104), query length (0) should not exceed max_num_tokens"
    error = {"object": "error", "message": f"{message} (256)", "type": "BadRequestError"}
    decoder.script.append(lambda call: call.reply(error, 400))
    for more, calls in ((8, 3), (16, 4)):
        turn = first | {"prompt": [5] * 4096 + [6] * more}
        assert await served_by(fleet, turn) == (0, 0)
        assert len(decoder.calls) == calls


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"generation_servers": {"router": "round_robin"}}, "Set generation_servers.router.type"),
        ({"conditional_disagg_config": {"max_local_prefill_length": 1}}, "Remove those"),
        ({"proxy": {"local_prefill": "always"}}, "must be 'auto'"),
    ],
)
def test_a_config_that_contradicts_it_is_refused(data, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(AUTO | data)


async def test_on_sglang_every_turn_goes_to_the_prefill_worker_that_holds_it(start):
    fleet = await start("sglang", context=2, generation=2, **AUTO)
    first = PROMPT | STREAM | {"prompt": [5] * 4096}
    owner, _ = await served_by(fleet, first)
    assert owner is not None
    for more in (8, 16, 24):
        turn = first | {"prompt": [5] * 4096 + [6] * more}
        assert (await served_by(fleet, turn))[0] == owner


@pytest.mark.parametrize("context", [0, 1])
async def test_with_no_prefill_worker_a_next_turn_still_finds_its_cache(start, context):
    proxy = AUTO["proxy"] | {"fallback_to_aggregated": True}
    pools = {} if context else NO_CONTEXT
    fleet = await start("vllm", context=context, generation=3, proxy=proxy, **pools)
    for worker in fleet.context:
        await worker.stop()
    first = PROMPT | STREAM | {"prompt": [5] * 4096}
    _, owner = await served_by(fleet, first)
    for more in (8, 16):
        turn = first | {"prompt": [5] * 4096 + [6] * more}
        assert await served_by(fleet, turn) == (None, owner)


def test_a_large_pool_keeps_conversations_cached_too():
    pools = {"context_servers": {"num_instances": 40}, "generation_servers": {"num_instances": 80}}
    assert replay(conversations(16), AUTO | pools).reused > 0.94
