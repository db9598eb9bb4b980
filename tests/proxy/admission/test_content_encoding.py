"""Every route that reads a body takes gzip within its limits, and names any other encoding."""

import asyncio
import gzip
import random

import pytest

from disagg_server.common.config.proxy import ProxySettings
from disagg_server.common.core.errors import ApiError
from disagg_server.proxy.admission.bodies import Bodies
from disagg_server.proxy.admission.refusals import Refusals
from tests.support.harness import COMPLETIONS, PROMPT
from tests.support.scripted.model import expected_text
from tests.support.wire import as_bytes, ask, both_fronts, chunked, refusals, request

GZIP = "content-encoding: gzip"
ADMIN = "authorization: Bearer admin"
PLAIN = as_bytes(PROMPT)
ZIPPED = gzip.compress(PLAIN)


@both_fronts
@pytest.mark.parametrize("framed", [request, chunked])
async def test_a_gzipped_body_is_served_as_the_plain_one(start, framed):
    fleet = await start("vllm")
    body = PROMPT | {"image": random.Random(0).randbytes(1 << 20).hex() + "A" * (1 << 20)}
    answer = await ask(fleet.proxy, framed(gzip.compress(as_bytes(body), 1), GZIP))
    assert answer.ok().text == expected_text(PROMPT)
    assert fleet.d.bodies[0]["image"] == body["image"]
    assert fleet.proxy.app.handler.bodies.buffered == 0


async def test_every_spelling_of_gzip_and_of_no_encoding(start):
    fleet = await start()
    joined = gzip.compress(PLAIN[:9]) + gzip.compress(b"") + gzip.compress(PLAIN[9:])
    for coding, data in {
        "GZip": ZIPPED,
        "x-gzip": ZIPPED,
        "identity, gzip": ZIPPED,
        "gzip": joined,
        "identity": PLAIN,
        "": PLAIN,
    }.items():
        (await ask(fleet.proxy, request(data, f"Content-Encoding: {coding}"))).ok()


async def test_relayed_and_admin_routes_read_gzip(start):
    fleet = await start("vllm", context=2, proxy={"admin_key": "admin"})
    worker = as_bytes({"url": fleet.p.url})
    for path, data in (("/tokenize", PLAIN), ("/admin/workers/drain", worker)):
        plain = await ask(fleet.proxy, request(data, ADMIN, path=path))
        zipped = await ask(fleet.proxy, request(gzip.compress(data), ADMIN, GZIP, path=path))
        assert plain.status < 300
        assert (zipped.status, zipped.parts) == (plain.status, plain.parts)


async def test_bombs_and_other_encodings_are_refused_on_every_route(start):
    fleet = await start(proxy={"admin_key": "admin", "max_body_bytes": 100_000})
    bomb = gzip.compress(PLAIN.ljust(100_001))
    for path in (COMPLETIONS, "/tokenize", "/admin/workers/drain"):
        (await ask(fleet.proxy, request(bomb, ADMIN, GZIP, path=path))).refused(413)
        for coding in ("br", "gzip, gzip"):
            line = f"content-encoding: {coding}"
            answer = await ask(fleet.proxy, request(ZIPPED, ADMIN, line, path=path))
            assert f"`{coding}`" in answer.refused(415)
            assert answer.response.headers["accept-encoding"] == "gzip"
    assert await refusals(fleet.proxy) == {"body_too_large": 2, "unsupported_encoding": 4}
    assert fleet.proxy.app.handler.bodies.buffered == 0
    (await ask(fleet.proxy, request(gzip.compress(PLAIN.ljust(100_000)), GZIP))).ok()


async def test_bad_gzip_names_its_fault(start):
    fleet = await start()
    for data, fault in (
        (PLAIN, "incorrect header check"),
        (ZIPPED[:-1], "cut short"),
        (ZIPPED[:-8] + bytes(8), "incorrect data check"),
        (ZIPPED + b"more", "incorrect header check"),
        (gzip.compress(b"") * 5000, "more than 4096 members"),
    ):
        assert fault in (await ask(fleet.proxy, request(data, GZIP))).refused(400)
    assert "Content-Encoding: gzip" in (await ask(fleet.proxy, request(ZIPPED))).refused(400)
    assert fleet.p.calls == []


async def test_the_content_counts_towards_the_limit_for_all_bodies():
    bodies = Bodies(ProxySettings(max_buffered_bytes=10_000), Refusals())
    zipped = gzip.compress(bytes(6000))
    assert await bodies.decompress(bodies.keep(zipped)) == bytes(6000)
    with pytest.raises(ApiError, match="no memory"):
        await bodies.decompress(bodies.keep(zipped))
    assert bodies.buffered == 6000 + len(zipped)


async def test_bombs_expand_one_at_a_time_and_a_small_body_does_not_wait_for_them():
    limit = 16 << 20
    bodies = Bodies(ProxySettings(max_body_bytes=limit), Refusals())
    bomb = gzip.compress(bytes(2 * limit), 1)
    bombs = [asyncio.create_task(bodies.decompress(bomb)) for _ in range(4)]
    held = [0]
    while not all(task.done() for task in bombs):
        await asyncio.sleep(0)
        held.append(bodies.buffered)
        if len(held) == 20:
            assert await bodies.decompress(ZIPPED) == PLAIN
            assert not any(task.done() for task in bombs)
    assert [task.exception().status for task in bombs] == [413] * 4
    assert limit / 2 < max(held) <= limit + len(PLAIN)
    assert len(held) > 200  # turns that the loop had meanwhile
