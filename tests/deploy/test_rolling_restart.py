"""Two proxies with a store, behind the real HAProxy, with the configs that Compose mounts."""

import asyncio
import signal
import socket
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import yaml

from benchmarks.chaos.fleet import Server
from benchmarks.process import Process
from interop.rollout import counts_replicas, restart_in_turn, streaming
from tests.support.programs import program
from tests.support.store import Store
from tests.support.waiting import until
from tests.support.worker_process import running, sim

COMPOSE = Path(__file__).parents[2] / "deploy/compose"
KEY = {"internal_request_auth_key": "rollout"}
TOKENS_PER_SECOND = 40


def start_haproxy(haproxy, folder, stack, proxies):
    # Bound but not listening, so that no other test is given the port.
    reserved = stack.enter_context(socket.socket())
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    port = reserved.getsockname()[1]
    env = {f"PROXY_{n}": f"127.0.0.1:{proxies[f'proxy-{n}'].port}" for n in (1, 2)}
    command = [haproxy, "-f", str(COMPOSE / "haproxy.cfg")]
    process = Process(command, None, folder / "haproxy.log", env | {"BIND": f"127.0.0.1:{port}"})
    stack.callback(process.kill)
    return process, port


def is_ready(proxy):
    return httpx.get(f"{proxy.url}/health", trust_env=False, timeout=30).status_code == 200


async def test_no_request_fails_while_the_proxies_restart_in_turn(tmp_path):
    haproxy = program("haproxy")
    config = yaml.safe_load((COMPOSE / "proxy.yaml").read_text())
    # So that the stream is still running when its proxy closes its port.
    long_tokens = (config["proxy"]["shutdown_grace"] + 1) * TOKENS_PER_SECOND
    specs = sim(**KEY), sim(decode=TOKENS_PER_SECOND, **KEY)
    with running(tmp_path, *specs) as (context, generation), ExitStack() as stack:
        store = stack.enter_context(closing(Store(tmp_path)))
        await store.start()
        config["proxy"]["shared_state"] = store.url
        config["context_servers"]["urls"] = [context.url]
        config["generation_servers"]["urls"] = [generation.url]
        config |= KEY | {"hostname": "127.0.0.1"}
        proxies = {name: Server(name, tmp_path, stack) for name in ("proxy-1", "proxy-2")}
        await asyncio.gather(
            *(p.launch(config | {"port": p.port}, "disaggregated", "-c") for p in proxies.values())
        )
        await until(lambda: all(map(is_ready, proxies.values())))
        balancer, port = start_haproxy(haproxy, tmp_path, stack, proxies)
        await until(lambda: balancer.obituary() or balancer.listeners())
        assert {found for _, found in balancer.listeners()} == {port}, balancer.obituary()

        async def restart(name):
            process = proxies[name].process
            process.signal(signal.SIGTERM)
            await until(process.obituary)
            assert process.obituary().startswith("ended with status 0")
            await proxies[name].start()

        async with streaming(f"http://127.0.0.1:{port}", lanes=6, tokens=16) as clients:
            await restart_in_turn(clients, list(proxies), restart, long_tokens)

        assert clients.failures() == []
        await until(lambda: all(counts_replicas(each.url, 2) for each in proxies.values()))
        long_streams = [a.proxy for a in clients.answers if a.body["max_tokens"] == long_tokens]
        assert long_streams == list(proxies)
        for answer in clients.answers:
            alone = context.ask(answer.body | {"stream": False, "stream_options": None})
            assert answer.outcome.choices[0].text == alone["choices"][0]["text"]
    log = (tmp_path / "haproxy.log").read_text()
    for name in proxies:
        assert f"proxies/{name} is DOWN" in log
    for path in tmp_path.glob("proxy-*.log"):
        assert "Traceback" not in path.read_text()
