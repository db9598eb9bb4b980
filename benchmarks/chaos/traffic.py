"""Mixed requests, and a client that is cheap enough to share two cores with the fleet."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from benchmarks.failures import Failed
from benchmarks.load import Connection
from benchmarks.outcome import Json, Outcome, read_outcome
from benchmarks.scripted.script import prose


def mixed(serial: int, chance: random.Random) -> Json:
    """No two prompts are the same, so no two answers are. Many share a prefix."""
    text = f"{prose(chance.choice((0, 0, 200, 200, 4000)))} Request {serial}:"
    prompt = chance.choices(
        [
            {"prompt": text},
            {"messages": [{"role": "user", "content": text}]},
            {"prompt": [1000 + serial, *range(300, 300 + chance.randrange(200))]},
            {"prompt": [text, text + " again"]},
        ],
        (4, 4, 1, 1),
    )[0]
    extra = chance.choices(
        [
            {},
            {"n": 2, "seed": serial},
            {"stop": [" luna stella", " aqua"]},
            {"logprobs": True if "messages" in prompt else 1},
        ],
        (7, 1, 1, 1),
    )[0]
    body = {"model": "sim", **prompt, **extra, "max_tokens": chance.choice((1, 2, 8, 16, 32, 64))}
    if chance.random() < 0.7:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body


def poison_marker(role: str) -> str:
    """A request with this among its stop strings crashes each worker of that role."""
    return f"poison for {role}"


def poison(role: str, serial: int, chance: random.Random) -> Json:
    extra = chance.choice([{}, {"stream": True}, {"n": 12}, {"prompt": list("abcdefgh")}])
    return {"model": "sim", "prompt": f"Poison {serial}", "stop": [poison_marker(role)], **extra}


async def ask(port: int, body: Json) -> Outcome:
    connection = await _send(port, body)
    try:
        status, reply = await connection.reply()
    except Failed as failure:
        return Outcome(0, str(failure))
    finally:
        connection.close()
    outcome = read_outcome(status, reply.decode())
    if outcome.usage is not None:
        outcome.usage = (*outcome.usage[:3], 0)  # what is cached depends on who was asked
    return outcome


async def leave(port: int, body: Json, after: float) -> None:
    connection = await _send(port, body)
    with suppress(TimeoutError, Failed):
        await asyncio.wait_for(connection.reply(), after)
    connection.close()


async def each(items: Iterable[int], work: Callable[[int], Awaitable[None]], lanes: int) -> None:
    remaining = iter(items)

    async def lane() -> None:
        for item in remaining:
            await work(item)

    await asyncio.gather(*(lane() for _ in range(lanes)))


async def _send(port: int, body: Json) -> Connection:
    loop, data = asyncio.get_running_loop(), json.dumps(body).encode()
    _, connection = await loop.create_connection(Connection, "127.0.0.1", port)
    path = b"/v1/chat/completions" if "messages" in body else b"/v1/completions"
    head = b"POST %b HTTP/1.1\r\nhost: chaos\r\ncontent-length: %d\r\n\r\n" % (path, len(data))
    connection.send(head + data)
    return connection
