"""However a client's bytes are split on their way, it gets the same answers."""

import asyncio
import json
import random
from itertools import pairwise

import pytest

from tests.support.harness import EVERY_FORM, path_of
from tests.support.scripted.model import expected_text
from tests.support.wire import both_fronts, chunked, connect, request

LIMITS = {"max_body_bytes": 1000, "max_header_bytes": 500}


def conversation(rng):
    """Requests for one connection, each with its text or its status."""

    def framed(data, *lines, path):
        if rng.random() < 0.3:
            lines = ("connection: upgrade", "upgrade: h2c", *lines)
        if rng.random() < 0.5:
            return request(data, *lines, path=path)
        return chunked(data, *lines, size=rng.choice([1, 7, 100, 5000]), path=path)

    for _ in range(rng.randint(1, 4)):
        body = rng.choice(list(EVERY_FORM.values())) | {"seed": rng.randrange(1000)}
        body["stop"] = "é€😀\r\n\r\n0\r\n"
        data, path = json.dumps(body, ensure_ascii=False).encode(), path_of(body)
        yield rng.choice(
            [
                (framed(data, path=path), expected_text(body)),
                (framed(data.ljust(1000), "x: " + "a" * 350, path=path), expected_text(body)),
                (framed(data, "expect: 100-continue", path=path), expected_text(body)),
                (framed(data[:-1], path=path), 400),
                (framed(data, path="/nowhere"), 404),
            ]
        )
    yield rng.choice(
        [
            (framed(data, "connection: close", path=path), expected_text(body)),
            (framed(data.ljust(1001), path=path), 413),
            (framed(data, "x: " + "a" * 500, path=path), 431),
            (framed(data, "no colon", path=path), 400),
        ]
    )


@both_fronts
@pytest.mark.parametrize("seed", range(3))
async def test_any_split_gives_the_same_answers(start, seed):
    fleet, rng = await start(proxy=LIMITS), random.Random(seed)
    for _ in range(30):
        requests, expected = zip(*conversation(rng), strict=True)
        data = b"".join(requests)
        count = min(rng.choice([0, 1, 5, 40, 300]), len(data) - 1)
        cuts = sorted(rng.sample(range(1, len(data)), count))
        async with connect(fleet.proxy.port) as wire:
            for start_at, end_at in pairwise([0, *cuts, len(data)]):
                wire.send(data[start_at:end_at])
                for _ in range(2):  # one turn to find it readable, and one to read
                    await asyncio.sleep(0)
            answers = [await wire.answer() for _ in expected]
            got = [answer.status if answer.error else answer.ok().text for answer in answers]
            assert got == list(expected), (data, cuts)
            assert await wire.ended()
    info = await fleet.proxy.info()
    assert (info["admitted_requests"], info["buffered_bytes"]) == (0, 0)
