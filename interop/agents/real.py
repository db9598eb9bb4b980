"""One client of each API on a real model, which is so small that its first call is forced."""

import json
import sys

from benchmarks.failures import Failed
from benchmarks.process import Process
from benchmarks.scorecard import Scorecard
from interop.agents import run
from interop.openapi_check import reported_url
from interop.servers import Launcher
from interop.vllm_servers import MODEL, VllmLauncher

_CLIENTS = ("openai-agents", "langchain-anthropic")


def check_up(card: Scorecard, launcher: Launcher) -> None:
    config = {"hostname": "127.0.0.1", "port": 0, "model": MODEL, "engine": "cpu"}
    (launcher.logs / "up.yaml").write_text(json.dumps(config))
    command = [sys.executable, "-m", "disagg_server", "up", "-c", "up.yaml"]
    cluster = Process([*command, "--report_addr", "address"], None, launcher.logs / "up.log")
    launcher.callback(cluster.kill)
    _forced_loops(card, "up", reported_url(cluster, launcher.logs))


def check_vllm(card: Scorecard, launcher: VllmLauncher) -> None:
    _forced_loops(card, "vLLM", launcher.pair("pull").proxy.url)


def _forced_loops(card: Scorecard, server: str, url: str) -> None:
    for client in _CLIENTS:
        try:
            loops = run.tool_loops(client, url, MODEL, forced=True)
            if len(loops) != 2 or not all(loop["calls"] and loop["text"] for loop in loops):
                raise Failed(f"{client} on {server}: {loops}")
        except Failed as failure:
            card.add(failure)
        else:
            card.add(f"ok {client} on {server}, whole and streamed: {loops}")
