"""SIGHUP takes keys, tenants, limits and the certificate from the config again."""

import asyncio
import signal
import ssl
import sys

import httpx
import pytest
import trustme

from tests.proxy.tenants.callers import key, tenants
from tests.support.harness import PROMPT
from tests.support.program import MANY
from tests.support.waiting import until
from tests.support.wire import hold

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it looks for processes in /proc"),
    pytest.mark.parametrize("processes", [1, 2]),
]


async def hup(fleet, **proxy):
    """Whether the config was taken."""
    program = fleet.proxy

    def outcomes():
        return [program.log().count(words) for words in ("were reloaded", "nothing has changed")]

    before = outcomes()
    program.configure(fleet.config(fleet.settings | {"proxy": proxy}))
    program.process.send_signal(signal.SIGHUP)
    await until(lambda: outcomes() != before, program.log)
    return outcomes()[0] > before[0]


async def become(fleet, status, name, path="/v1/models"):
    """Wait until every process gives that key this status."""

    async def all_do():
        replies = [await fleet.proxy.http.get(path, headers=key(name)) for _ in range(MANY)]
        return {reply.status_code for reply in replies} == {status}

    await until(all_do, fleet.proxy.log)


async def test_keys_change_and_the_proxy_never_opens(run, processes, tmp_path):
    fleet = await run(processes=processes, proxy={"admin_key": "root"})
    file = tmp_path / "keys.txt"
    settings = tenants(a={"api_keys": "${file:keys.txt}"}) | {"admin_key": "root"}
    file.write_text("hush-old\nhush-kept\n")
    assert await hup(fleet, **settings)
    await become(fleet, 401, "nobody")
    release = hold(fleet.p)
    post = fleet.proxy.http.post("/v1/completions", json=PROMPT, headers=key("hush-old"))
    running = asyncio.create_task(post)
    await until(lambda: fleet.p.open)

    file.write_text("hush-kept\nhush-new\n")
    assert await hup(fleet, **settings | {"admin_key": "root2", "monitor_key": "monitor"})
    for name, status in [("hush-old", 401), ("hush-kept", 200), ("hush-new", 200)]:
        await become(fleet, status, name)
    await become(fleet, 200, "monitor", "/metrics")
    await become(fleet, 401, "root", "/admin/workers")
    await become(fleet, 200, "root2", "/admin/workers")
    release.set()
    assert (await running).status_code == 200

    file.write_text("\n")
    for opening in (settings, {}, {"api_keys": []}, {"monitor_key": "monitor"}):
        assert not await hup(fleet, **opening)
    await become(fleet, 401, "nobody")
    await become(fleet, 200, "hush-new")
    assert "hush" not in fleet.proxy.log()


async def test_limits_change_and_what_was_spent_stays_spent(run, processes):
    fleet = await run(processes=processes)
    http = fleet.proxy.http
    assert await hup(fleet, **tenants(a={"requests_per_minute": 2}, b={}))
    await become(fleet, 429, "a")
    small = {"max_body_bytes": 100, "max_concurrent_requests": 1, "max_queued_requests": 0}
    assert await hup(fleet, **tenants(a={"requests_per_minute": 1}, c={}), **small)
    await become(fleet, 401, "b")
    assert (await http.get("/v1/models", headers=key("a"))).status_code == 429

    http.headers.update(key("c"))
    (await fleet.post(PROMPT | {"prompt": "x" * 100})).refused(413)
    release = hold(fleet.p, processes)
    posts = [asyncio.create_task(fleet.post(PROMPT)) for _ in range(MANY)]
    await until(lambda: sum(post.done() for post in posts) == MANY - processes)
    release.set()
    assert [each.status for each in await asyncio.gather(*posts)].count(200) == processes
    assert "need a restart" not in fleet.proxy.log()


async def test_a_renewed_certificate_is_served_and_a_broken_one_is_not(run, processes, tmp_path):
    pem = tmp_path / "server.pem"
    settings = {"tls_cert_file": str(pem)}

    def renew():
        authority, trusting = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(trusting)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        return trusting

    async def is_served(trusting):
        url = fleet.proxy.http.base_url.copy_with(scheme="https", path="/live")
        async with httpx.AsyncClient(verify=trusting, trust_env=False, timeout=60) as http:
            try:
                for _ in range(MANY):
                    await http.get(url, headers={"connection": "close"})
            except httpx.ConnectError:
                return False
        return True

    old = renew()
    fleet = await run(processes=processes, ready=False, proxy=settings)
    assert await is_served(old)
    new = renew()
    assert not await is_served(new)
    assert await hup(fleet, **settings)
    await until(lambda: is_served(new))

    pem.write_text("half written")
    assert not await hup(fleet, **settings)
    assert await is_served(new)
    renewed = renew()
    assert await hup(fleet)  # it does not fall back to plain HTTP
    await until(lambda: "need a restart to take effect: proxy.tls_cert_file" in fleet.proxy.log())
    await until(lambda: is_served(renewed))
