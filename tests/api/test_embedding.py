"""`Proxy` in someone else's FastAPI app under stock uvicorn, through the public names alone."""

import asyncio
import json
import logging
import os
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
import openai
import pytest
import uvicorn
from fastapi import FastAPI

from disagg_server.api import Proxy, StartupError, config_from_dict
from tests.support.harness import CHAT, COMPLETIONS, MESSAGES, PROMPT, STREAM, Fleet, Result
from tests.support.scripted.model import expected_text
from tests.support.scripted.server import hangs
from tests.support.waiting import until
from tests.support.wire import connect, hold, request


@pytest.fixture
async def fleets(monkeypatch):
    """Makes a prefill and a decode worker, and a `proxy` for them that is not running yet."""
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)  # reading the system's certificates is slow
    async with AsyncExitStack() as stack:

        async def make(*, started=True, **settings):
            fleet = Fleet("trtllm", 1, 1, {})
            for worker in fleet.workers:
                stack.push_async_callback(worker.close)
                if started:
                    await worker.start()
            fleet.proxy = Proxy(config_from_dict(fleet.config(settings)))
            return fleet

        yield make


@pytest.fixture
async def host(caplog):
    """Serves an app that has these proxies mounted, and returns a client. Nothing may fail."""

    async def pass_through(request, call_next):
        return await call_next(request)

    @asynccontextmanager
    async def serving(mounts, *, middleware=False, expected_errors=0):
        app = FastAPI()
        if middleware:
            app.middleware("http")(pass_through)
        app.get("/own")(lambda: "the host's")
        for prefix, proxy in mounts.items():
            app.mount(prefix, proxy.asgi)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            task = asyncio.create_task(server.serve([listener]))
            try:
                async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
                    yield http
            finally:
                server.should_exit = True
                await task
        errors = [record for record in caplog.records if record.levelno >= logging.ERROR]
        assert len(errors) == expected_errors, caplog.text

    return serving


@asynccontextmanager
async def ready(proxy):
    async with proxy:
        await proxy.wait_ready()
        yield


def sends_one_token(worker):
    async def handler(call):
        answer = await worker.collect(call)
        await call.start_stream()
        await call.event(answer.token(" first"))
        await hangs(call)

    worker.script.append(handler)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["", "/llm", "/v1", "/team/a b"])
async def test_the_openai_sdk_under_any_prefix(fleets, host, prefix):
    proxy = (await fleets()).proxy
    async with ready(proxy), host({prefix: proxy}, middleware=True) as http:
        base_url = f"{str(http.base_url).rstrip('/')}{prefix}/v1"
        sdk = openai.AsyncOpenAI(base_url=base_url, api_key="unused", http_client=http)
        assert (await sdk.completions.create(**PROMPT)).choices[0].text == expected_text(PROMPT)
        stream = await sdk.chat.completions.create(**MESSAGES, stream=True)
        pieces = [chunk.choices[0].delta.content or "" async for chunk in stream]
        assert "".join(pieces) == expected_text(MESSAGES)
        assert [model.id async for model in sdk.models.list()] == ["m"]
        assert (await http.get("/own")).json() == "the host's"
        Result(await http.post(f"{prefix}/completions", json=PROMPT)).refused(404)


async def test_the_operators_routes_and_keys_under_a_prefix(fleets, host):
    fleet = await fleets(proxy={"api_keys": ["client"], "admin_key": "admin"})
    client, admin = ({"authorization": f"Bearer {key}"} for key in ("client", "admin"))
    async with ready(fleet.proxy), host({"/llm": fleet.proxy}) as http:
        for path in ("/llm/health", "/llm/live", "/llm/"):
            assert (await http.get(path)).status_code == 200
        for path in ("/llm/status", "/llm/metrics", "/llm/admin/workers", "/llm/llm/health"):
            Result(await http.get(path)).refused(401)
        Result(await http.post(f"/llm{CHAT}", json=MESSAGES)).refused(401)

        http.headers.update(client)
        Result(await http.post(f"/llm{CHAT}", json=MESSAGES)).ok()
        metrics = (await http.get("/llm/metrics")).text
        assert 'requests_total{mode="whole",outcome="ok",route="chat",status="200"} 1' in metrics
        assert 'outcome="invalid",route="chat",status="401"} 1' in metrics
        assert (await http.get("/llm/status")).json()["totals"]["requests"]["ok"] == 1
        assert "/llm/openapi.json" in (await http.get("/llm/docs")).text
        spec = (await http.get("/llm/openapi.json")).json()
        assert spec["servers"] == [{"url": "/llm"}]
        assert {CHAT, "/admin/workers"} <= spec["paths"].keys()
        assert spec["security"] == [{"api_key": []}]

        drain = {"url": "/llm/admin/workers/drain", "json": {"url": fleet.d.url}}
        Result(await http.post(**drain)).refused(401)
        workers = (await http.post(**drain, headers=admin)).json()["workers"]
        assert [worker["state"] for worker in workers] == ["serving", "drained"]
        assert not fleet.proxy.is_ready


@pytest.mark.slow
@pytest.mark.parametrize("middleware", [False, True], ids=["bare", "middleware"])
@pytest.mark.parametrize("moment", ["uploading", "waiting", "streaming"])
async def test_a_client_that_leaves_frees_its_worker(fleets, host, moment, middleware):
    async def info():
        return (await http.get("/llm/cluster_info")).json()

    async def uploading():
        return (await info())["buffered_bytes"]

    async def recorded():
        return (await http.get("/llm/status")).json()["totals"]["requests"]

    fleet = await fleets()
    data = request(PROMPT | STREAM, path=f"/llm{COMPLETIONS}")
    async with ready(fleet.proxy), host({"/llm": fleet.proxy}, middleware=middleware) as http:
        async with connect(http.base_url.port) as wire:
            if moment == "uploading":
                wire.send(data[:-1])
                await until(uploading)
            elif moment == "waiting":
                fleet.d.script.append(hangs)
                wire.send(data)
                await until(lambda: fleet.d.open)
            else:
                sends_one_token(fleet.d)
                wire.send(data)
                await wire.reader.readuntil(b" first")  # so the stream is not held back
        assert await until(recorded) == {"client_left": 1}
        await until(lambda: not fleet.d.open)
        after = await info()
        assert (after["admitted_requests"], after["buffered_bytes"]) == (0, 0)


async def test_two_proxies_share_nothing(fleets, host):
    one, other = await fleets(), await fleets()
    async with ready(one.proxy), host({"/a": one.proxy, "/b": other.proxy}) as http:
        async with ready(other.proxy):
            for prefix in ("/a", "/b", "/b"):
                Result(await http.post(prefix + COMPLETIONS, json=PROMPT)).ok()
            assert (len(one.d.calls), len(other.d.calls)) == (1, 2)
            assert "\ntotal_requests_total 1.0" in (await http.get("/a/metrics")).text
            assert "\ntotal_requests_total 2.0" in (await http.get("/b/metrics")).text
        Result(await http.post(f"/a{COMPLETIONS}", json=PROMPT)).ok()
        assert "async with proxy" in Result(await http.get("/b/health")).refused(503)


async def test_it_starts_before_its_workers(fleets, host):
    fleet = await fleets(started=False)
    async with fleet.proxy as proxy, host({"": proxy}) as http:
        waiting = asyncio.create_task(proxy.wait_ready())
        assert "not ready" in Result(await http.post(COMPLETIONS, json=PROMPT)).refused(503)
        assert not proxy.is_ready
        assert not waiting.done()
        for worker in fleet.workers:
            await worker.start()
        await waiting
        assert proxy.is_ready
        Result(await http.post(COMPLETIONS, json=PROMPT)).ok()


@pytest.mark.slow
async def test_a_failed_start_is_raised_logged_and_fails_the_probes(fleets, host, caplog):
    fleet = await fleets(started=False, proxy={"server_start_timeout": 0.01})
    async with fleet.proxy as proxy, host({"": proxy}, expected_errors=1) as http:
        with pytest.raises(StartupError, match=f"{fleet.p.url}.*server_start_timeout"):
            await proxy.wait_ready()
        assert fleet.p.url in caplog.text
        assert not proxy.is_ready
        for path in ("/health", "/live"):
            assert fleet.p.url not in Result(await http.get(path)).refused(503)


async def test_leaving_the_block_lets_requests_finish(fleets, host):
    fleet = await fleets()
    release = hold(fleet.d)
    async with host({"": fleet.proxy}) as http:

        async def release_once_stopping():
            await until(lambda: not fleet.proxy.is_ready)
            Result(await http.post(COMPLETIONS, json=PROMPT)).refused(503)
            release.set()

        async with ready(fleet.proxy):
            posting = asyncio.create_task(http.post(COMPLETIONS, json=PROMPT))
            await until(lambda: fleet.d.open)
            releasing = asyncio.create_task(release_once_stopping())
        assert Result(await posting).ok().text == expected_text(PROMPT)
        await releasing


@pytest.mark.parametrize("middleware", [False, True], ids=["bare", "middleware"])
async def test_a_stream_that_outlasts_the_drain_ends_with_an_error(fleets, host, middleware):
    fleet = await fleets(proxy={"drain_timeout": 0})
    sends_one_token(fleet.d)
    async with host({"": fleet.proxy}, middleware=middleware) as http:
        async with ready(fleet.proxy):
            post = http.build_request("POST", COMPLETIONS, json=PROMPT | STREAM)
            response = await http.send(post, stream=True)
        await response.aread()
        assert "shut down" in Result(response).cut()


async def test_it_leaves_no_task_behind_and_can_run_again(fleets):
    fleet = await fleets()
    transport = httpx.ASGITransport(fleet.proxy.asgi)
    for _ in range(2):
        async with ready(fleet.proxy), httpx.AsyncClient(transport=transport) as http:
            Result(await http.post(f"http://x{CHAT}", json=MESSAGES | STREAM)).ok()
            with pytest.raises(RuntimeError, match="already running"):
                await fleet.proxy.__aenter__()
        files = [task.get_coro().cr_code.co_filename for task in asyncio.all_tasks()]
        assert [file for file in files if f"{os.sep}disagg_server{os.sep}" in file] == []


async def test_waiting_for_a_proxy_that_is_not_running_does_not_hang(fleets):
    proxy = (await fleets(started=False)).proxy
    with pytest.raises(RuntimeError, match="async with proxy"):
        await proxy.wait_ready()
    async with proxy:
        waiting = asyncio.create_task(proxy.wait_ready())
        await asyncio.sleep(0)
    with pytest.raises(RuntimeError, match="stopped before"):
        await waiting


async def test_the_store_refuses_a_peer_without_an_ip_address():
    registry = {"cluster_uri": "http://127.0.0.1:1", "cluster_name": "c"}
    async with Proxy(config_from_dict({"disagg_cluster": registry})) as proxy:
        for peer, status in (("127.0.0.1", 200), ("testclient", 403)):
            transport = httpx.ASGITransport(proxy.asgi, client=(peer, 1))
            async with httpx.AsyncClient(transport=transport) as http:
                item = json.dumps({"key": peer, "value": "v"})
                assert (await http.post("http://x/set", content=item)).status_code == status
