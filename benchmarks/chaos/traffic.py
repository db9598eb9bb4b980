"""Mixed requests, and a client that is cheap enough to share two cores with the fleet."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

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


async def ask(port: int, body: Json, key: str = "none") -> Outcome:
    connection = await _send(port, body, key)
    try:
        status, reply = await connection.reply()
    except Failed as failure:
        return Outcome(0, str(failure))
    finally:
        connection.close()
    return read_outcome(status, reply.decode())


def uncached(outcome: Outcome) -> Outcome:
    """What is cached depends on who was asked."""
    return replace(outcome, usage=outcome.usage and (*outcome.usage[:3], 0))


async def leave(port: int, body: Json, key: str, after: float) -> Outcome | None:
    """None unless the answer came in time."""
    connection = await _send(port, body, key)
    try:
        status, reply = await asyncio.wait_for(connection.reply(), after)
    except (TimeoutError, Failed):
        return None
    finally:
        connection.close()
    return read_outcome(status, reply.decode())


async def each(items: Iterable[int], work: Callable[[int], Awaitable[None]], lanes: int) -> None:
    remaining = iter(items)

    async def lane() -> None:
        for item in remaining:
            await work(item)

    await asyncio.gather(*(lane() for _ in range(lanes)))


async def _send(port: int, body: Json, key: str) -> Connection:
    loop, data = asyncio.get_running_loop(), json.dumps(body).encode()
    _, connection = await loop.create_connection(Connection, "127.0.0.1", port)
    path = b"/v1/chat/completions" if "messages" in body else b"/v1/completions"
    head = b"POST %b HTTP/1.1\r\nhost: chaos\r\nx-api-key: %b\r\n" % (path, key.encode())
    connection.send(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(data), data))
    return connection
