"""`scripts/interop sglang-ranks`: routing to the two ranks of a real SGLang prefill server."""

import json
import tempfile
import time
import uuid
from pathlib import Path

import click
import httpx

from benchmarks.failures import Failed
from benchmarks.outcome import Json
from benchmarks.scorecard import Scorecard
from disagg_server.common.core.request import CHAT, COMPLETIONS
from interop.namespace import isolated, require
from interop.servers import Launcher, Server
from interop.sglang_servers import MODEL, VERSION, SglangServers, prepare

# The order in which prompts come again. A policy that is blind to the cache cannot follow it.
_AGAIN = (0, 2, 4, 1, 3, 6, 5, 7, 9, 8, 11, 10, 13, 15, 12, 14)
# Fixed ports are safe in our own network. Rank r publishes on the port plus r.
_EVENTS = {"publisher": "zmq", "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5567"}


@click.command("sglang-ranks")
def sglang_ranks() -> None:
    """Check that a repeated prompt finds its cache among an SGLang server's ranks."""
    require(ip="iproute2")
    logs, card = Path(tempfile.mkdtemp(prefix="interop-sglang-")), Scorecard()
    click.echo(f"SGLang {VERSION}, {MODEL}; logs in {logs}")
    env, model = prepare()
    with (
        isolated(),
        httpx.Client(timeout=300, trust_env=False) as http,
        Launcher(http, logs) as launcher,
    ):
        servers = SglangServers(launcher, env, model)
        flags = ("--dp-size", "2", "--kv-events-config", json.dumps(_EVENTS))
        prefill = servers.prefill(launcher.port(), *flags, SGLANG_CPU_OMP_THREADS_BIND="0|1")
        decode = servers.decode()
        prefill.wait_until_ready()
        decode.wait_until_ready()

        def proxy(name: str, **router: object) -> Server:
            context = {"urls": [prefill.url], "router": router}
            return launcher.proxy(name, context, {"urls": [decode.url]})

        blind = proxy("blind", type="round_robin")
        hits = _hits(blind, blind)
        _judge(card, 0 < hits < len(_AGAIN), "under round_robin, which must miss some", hits)
        aware = proxy("aware", type="kv_cache_aware")
        hits = _hits(aware, aware)
        _judge(card, hits == len(_AGAIN), "under kv_cache_aware", hits)
        aware.process.kill()
        # The first of each prompt goes behind this proxy's back, so only events can steer it.
        steered = proxy(
            "steered", type="kv_cache_aware", model_path=model, track_routed_blocks=False
        )
        hits = _hits(blind, steered)
        _judge(card, hits == len(_AGAIN), "steered by KV events alone", hits)
    raise SystemExit(bool(card.failures))


def _hits(first: Server, second: Server) -> int:
    """Send new prompts through one proxy and again through another, and count the cache hits."""
    bodies = [_body(chat=number % 4 > 1) for number in range(len(_AGAIN))]
    for body in bodies:
        if _is_cached(first, body):
            raise Failed("a new prompt was cached already")
    time.sleep(1)  # for the KV events
    return sum(_is_cached(second, bodies[number]) for number in _AGAIN)


def _body(*, chat: bool) -> Json:
    text = uuid.uuid4().hex + " The quick brown fox jumps over the lazy dog." * 14
    prompt: Json = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
    return {"model": MODEL, "max_tokens": 2, "temperature": 0, **prompt}


def _is_cached(proxy: Server, body: Json) -> bool:
    path = CHAT if "messages" in body else COMPLETIONS
    usage = proxy.http.post(proxy.url + path, json=body).raise_for_status().json()["usage"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return bool(cached >= 0.9 * usage["prompt_tokens"])


def _judge(card: Scorecard, holds: bool, case: str, hits: int) -> None:
    line = f"{hits} of {len(_AGAIN)} repeated prompts hit their cache {case}"
    card.add(f"ok {line}" if holds else Failed(line))
