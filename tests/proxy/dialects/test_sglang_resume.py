"""Cut streams that real SGLang servers resumed wrongly, with a 200."""

from tests.support.harness import PROMPT
from tests.support.scripted.model import Answer
from tests.support.streams import TEN, assert_undisturbed, dies


async def test_cached_tokens_are_those_of_the_first_prefill_even_if_its_reply_is_late(start):
    """A second prefill of the prompt would count its hit on the first one's KV."""

    async def replies_after_the_cut(call):
        answer = await fleet.p.transfer(call)
        fleet.p.cached = 3
        while any((await fleet.proxy.info())["in_flight"]["generation"].values()):
            pass  # until the proxy has seen the cut
        await answer.send(call)

    fleet, body = await start("sglang"), PROMPT | TEN
    fleet.p.script.append(replies_after_the_cut)
    dies(fleet.d, 3)
    assert_undisturbed(await fleet.post(body), body)


async def test_text_that_ends_in_white_space_is_replayed(start):
    """Two newlines in one event would come back as one token, and so pass the count of events."""

    def says(*texts, cut=False):
        async def handler(call):
            await fleet.d.collect(call)
            chunks = Answer(call.body, texts).chunks()
            if cut:
                await call.start_stream()
                await call.event(chunks[0])
                await call.end_stream()
            else:
                await call.stream(chunks)

        fleet.d.script.append(handler)

    fleet, body = await start("sglang"), PROMPT | TEN
    says("\n", " w1", cut=True)
    says("\n", " w1")
    assert (await fleet.post(body)).ok().text == "\n w1"
    assert [sent["prompt"] for sent in fleet.d.bodies] == [body["prompt"]] * 2
