"""A hand-off whose reply cannot be written is freed, however late its connection closes."""

import asyncio

import httpx
import pytest
import uvicorn

from disagg_server.common.net.listener import listen
from disagg_server.worker.engines.load import EngineOptions, load_engine
from disagg_server.worker.frontends.http import completions
from disagg_server.worker.frontends.http.app import create_app
from tests.support.waiting import until
from tests.support.worker_legs import context_request


@pytest.mark.parametrize(("closes", "held"), [("before the write", 0), ("after the write", 1)])
async def test_a_handoff_is_held_just_if_its_reply_was_written(monkeypatch, closes, held):
    loaded = load_engine(EngineOptions("sim", None, "127.0.0.1", None, (), "warning"))
    sockets, has_left = listen("127.0.0.1", 0), completions._has_left
    url = f"http://127.0.0.1:{sockets[0].getsockname()[1]}/v1/completions"

    def close():
        for connection in list(server.server_state.connections):
            connection.transport.close()  # as the event loop does when it reads the client's EOF

    def check_and_close(receive):
        left = has_left(receive)
        if closes == "before the write":
            close()
        else:
            asyncio.get_running_loop().call_soon(close)
        return left

    monkeypatch.setattr(completions, "_has_left", check_and_close)
    async with loaded.running() as engine, httpx.AsyncClient(trust_env=False) as http:
        app = create_app(engine, loaded.tokenizer, loaded.settings, "sim", None)
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
        serving = asyncio.create_task(server.serve(sockets))
        try:
            await until(lambda: server.started)
            asking = http.post(url, json=context_request({"prompt": "Hi", "max_tokens": 4}))
            [reply] = await asyncio.gather(asking, return_exceptions=True)
            await until(lambda: not server.server_state.tasks)
            assert isinstance(reply, httpx.Response) == bool(held)
            assert engine.stats()["handoffs_held"] == held
        finally:
            server.should_exit = True
            await serving
