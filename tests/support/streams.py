"""Streams that a scripted worker breaks off or holds open."""

import asyncio
import re

from tests.support.harness import PROMPT, STREAM
from tests.support.scripted.model import expected_text, prompt_ids, usage
from tests.support.scripted.server import either
from tests.support.waiting import loop_turns, until

TEN = {"max_tokens": 10, **STREAM}


def dies(worker, after, how="reset", edit=None, on_answer=None):
    """The worker's next stream ends after that many tokens. `how` may be a handler."""

    async def handler(call):
        if not call.body.get("stream"):  # one of the proxy's auxiliary requests
            worker.script.appendleft(handler)
            await worker.serve(call)
            return
        answer = await worker.collect(call)
        if answer is None:  # SGLang's other leg failed, so this stream never started
            worker.script.appendleft(handler)
            return
        if on_answer:
            on_answer(answer)
        chunks = answer.chunks()[: after + answer.chat]
        await call.start_stream()
        for chunk in edit(chunks) if edit else chunks:
            await call.event(chunk)
        await loop_turns()  # a reset discards what the proxy has not read
        if how == "reset":
            call.reset()
        elif how == "mid-event":
            await call.send(b'data: {"id": "cmpl-1", "choices": [{"te')
        elif how == "clean end":
            await call.end_stream()
        elif how == "early done":
            await call.event("[DONE]")
            await call.end_stream()
        elif how == "error":
            await call.event({"error": {"message": "the engine died", "code": 500}})
            await call.end_stream()
        elif how == "abort":
            await call.event(answer.token("", "abort"))
            await call.event("[DONE]")
            await call.end_stream()
        elif how == "stall":
            await call.left.wait()
        else:
            await how(call)

    worker.script.append(handler)


def assert_undisturbed(result, body):
    result.ok()
    assert (result.text, result.finish) == (expected_text(body), "length")
    assert result.usage == usage(len(prompt_ids(body)), body["max_tokens"])
    roles = [choice for choice in result.choices if "role" in choice.get("delta", ())]
    assert len(roles) == ("messages" in body)
    assert not re.search(r'token_ids":\s*\[', result.response.text)


async def held_stream(fleet, worker):
    """A stream that `worker` has begun, and a way to let it end."""
    go = asyncio.Event()

    async def handler(call):
        first, *rest = (await worker.collect(call)).chunks()
        await call.start_stream()
        await call.event(first)
        await go.wait()
        for chunk in [*rest, "[DONE]"]:
            await call.event(chunk)
        await call.end_stream()

    worker.script.append(handler)
    post = asyncio.ensure_future(fleet.post(PROMPT | STREAM))
    await until(lambda: worker.open)
    return post, go


def pauses(worker, after, *, then_dies=False):
    """The worker's next stream waits after that many tokens, until the event returned is set."""
    go, rest = asyncio.Event(), []

    def keep_the_rest(answer):
        rest.extend(answer.chunks()[after + answer.chat :])

    async def wait(call):
        if not await either(go, call.left):
            return
        if then_dies:
            call.reset()
            return
        for chunk in [*rest, "[DONE]"]:
            await call.event(chunk)
        await call.end_stream()

    dies(worker, after, wait, on_answer=keep_the_rest)
    return go
