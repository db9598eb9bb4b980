"""What SGLang makes awkward about a second attempt, and about an answer of one token."""

import pytest

from tests.support.scripted.model import Answer, expected_text
from tests.support.streams import dies
from tests.support.waiting import until


async def test_a_retry_has_a_rid_of_its_own_and_the_client_sees_its_own(start, body):
    async def dies_before_output(call):
        await until(lambda: fleet.p.rids)
        call.reset()

    fleet = await start("sglang", generation=2)
    fleet.d.script.append(dies_before_output)
    result = (await fleet.post(body | {"rid": "r0x"})).ok()
    assert (result.text, result.parts[0]["id"]) == (expected_text(body), "r0x")
    first, second = (sent["rid"] for sent in fleet.p.bodies)
    assert first == "r0x"
    assert not second.startswith(first)  # or aborting the first would abort it too


@pytest.mark.parametrize("body", ["completion-stream", "chat-stream"], indirect=True)
async def test_each_request_of_a_resumption_has_a_rid_of_its_own(start, body):
    fleet = await start("sglang")
    dies(fleet.d, 2)
    result = (await fleet.post(body | {"rid": "r0x"})).ok()
    assert (result.text, result.parts[0]["id"]) == (expected_text(body), "r0x")
    assert len(fleet.p.rids) == len(fleet.p.calls) == 3


async def test_a_stop_on_the_only_token_stands(start, body):
    """The prefill worker checks no stop string, and reports that token with `length`."""

    async def stopped(call):
        await fleet.d.collect(call)
        await Answer(body, [""], finish="stop").send(call)

    fleet, body = await start("sglang"), body | {"max_tokens": 1}
    fleet.d.script.append(stopped)
    result = (await fleet.post(body | {"stop": expected_text(body)})).ok()
    assert (result.text, result.finish) == ("", "stop")
