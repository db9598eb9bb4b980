"""The official SDKs run tool loops on every engine, and see no sign of a worker that is lost."""

import logging

import pytest

from tests.proxy.endpoints.agents import both_apis
from tests.support.harness import every_engine
from tests.support.scripted.agent import ROUNDS, AgentFleet


async def loop(agent, *, stream):
    agent.history.clear()
    agent.say("Go")
    turns = [await agent.turn(stream=stream)]
    while turns[-1].calls:
        turns.append(await agent.turn(stream=stream))
    return turns


@both_apis
@every_engine
async def test_a_loop_is_the_same_with_a_cut_at_any_event(start, connect, caplog, engine, api):
    caplog.set_level(logging.ERROR)
    fleet = await start(engine, proxy={"retry_budget": 10})
    fleet.check_after, model, agent = False, AgentFleet(fleet), connect(api, fleet)
    wanted = await loop(agent, stream=False)
    assert [len(turn.calls) for turn in wanted] == [1] * ROUNDS + [0]
    assert all(turn.reasoning and turn.text and turn.ending == "done" for turn in wanted)
    assert await loop(agent, stream=True) == wanted

    lengths = [stream.events for stream in model.streams]
    for cut in range(max(lengths)):
        agent.history.clear()
        agent.say("Go")
        for turn, length in zip(wanted, lengths, strict=True):
            model.cuts, streams = [cut] * (cut < length), len(model.streams)
            got = await agent.turn(stream=True)
            assert (got, got.deltas, model.cuts) == (turn, turn.text, []), cut
            assert len(model.streams) - streams >= 1 + (cut < length - 1)
    await fleet.settled()


@both_apis
async def test_a_cut_that_is_not_resumed_raises(start, connect, caplog, api):
    caplog.set_level(logging.ERROR)
    fleet = await start("vllm", max_retries=0)
    fleet.check_after, model, agent = False, AgentFleet(fleet), connect(api, fleet)
    await loop(agent, stream=True)
    for cut in range(model.streams[0].events):
        agent.history.clear()
        agent.say("Go")
        model.cuts = [cut]
        with pytest.raises(api.errors, match="generation worker"):
            await agent.turn(stream=True)
    await fleet.settled()


@both_apis
@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_that_the_limit_cuts_is_never_shown(start, connect, api, stream):
    fleet = await start("vllm")
    fleet.check_after, agent = False, connect(api, fleet)
    AgentFleet(fleet)
    whole = (await loop(agent, stream=stream))[0]
    for limit in range(6, whole.usage[2] - 1):  # the last token only ends the answer
        agent.history.clear()
        agent.say("Go")
        turn = await agent.turn(stream=stream, limit=limit)
        assert (turn.calls, turn.ending) == ([], "length"), limit
        assert turn.text.startswith(whole.text)
