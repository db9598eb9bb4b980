"""The demo: streams one answer, and shows each worker's share of the work from its counters."""

import json
import shlex
import time
from collections.abc import Iterator
from typing import Any

import click
import httpx

from disagg_server.common.core.errors import StartupError
from disagg_server.launcher.cluster import LocalCluster

QUESTION = "Why is the sky blue? Answer in two sentences."
MAX_TOKENS = 80
_COUNTER_PHRASES = {
    "prompt_tokens_received": "received the KV cache of {} prompt tokens",
    "prompt_tokens_cached": "found {} prompt tokens in its cache",
    "prompt_tokens_computed": "computed {} prompt tokens",
    "tokens_generated": "generated {} tokens",
}


def curl_line(cluster: LocalCluster) -> str:
    url, body = f"{cluster.url}/v1/chat/completions", json.dumps(_request(cluster))
    line = shlex.join(["curl", url, "-H", "Content-Type: application/json", "-d", body])
    return line + ' -H "Authorization: Bearer $API_KEY"' if cluster.proxy_headers else line


def show_one_answer(cluster: LocalCluster) -> None:
    before = _counters(cluster)
    request = _request(cluster) | {"stream": True, "temperature": 0}
    click.echo(f"\n> {QUESTION}\n")
    started, first = time.monotonic(), None
    for text in _stream(cluster, request):
        first = first or time.monotonic()
        click.echo(text, nl=False)
    ended = time.monotonic()
    click.echo("\n")

    for name, after in _counters(cluster).items():
        click.echo(f"{name}: {_describe_work(before[name], after)}")
    click.echo(
        f"First token after {(first or ended) - started:.2f} s, last after {ended - started:.2f} s."
    )
    if any(counters["engine"] == "sim" for counters in before.values()):
        click.echo("The sim engine runs no model: its text and its speed are simulated.")


def _describe_work(before: dict[str, Any], after: dict[str, Any]) -> str:
    counts = {name: after[name] - before[name] for name in _COUNTER_PHRASES}
    if not any(counts.values()):
        return "was not needed"
    # Show zero computed tokens too: it proves that the generation worker skipped prefill.
    shown = {name: n for name, n in counts.items() if n or name == "prompt_tokens_computed"}
    return ", ".join(
        _COUNTER_PHRASES[name].format(n).replace("tokens", "token" if n == 1 else "tokens")
        for name, n in shown.items()
    )


def _request(cluster: LocalCluster) -> dict[str, Any]:
    return {
        "model": _get(cluster, f"{cluster.url}/v1/models", cluster.proxy_headers)["data"][0]["id"],
        "messages": [{"role": "user", "content": QUESTION}],
        "max_tokens": MAX_TOKENS,
    }


def _counters(cluster: LocalCluster) -> dict[str, dict[str, Any]]:
    return {
        worker.plan.name: _get(cluster, f"{worker.url}/stats")
        for worker in cluster.workers
        if worker.plan.engine != "trtllm"  # its server has no such counters
    }


def _get(cluster: LocalCluster, url: str, headers: dict[str, str] | None = None) -> Any:
    try:
        reply = cluster.http.get(url, headers=headers)
    except httpx.TransportError as error:
        raise StartupError(f"{url} did not answer: {error!r}") from error
    if not reply.is_success:
        raise StartupError(f"{url} answered {reply.status_code}: {reply.text}")
    return reply.json()


def _stream(cluster: LocalCluster, request: dict[str, Any]) -> Iterator[str]:
    url = f"{cluster.url}/v1/chat/completions"
    try:
        with cluster.http.stream("POST", url, json=request, headers=cluster.proxy_headers) as reply:
            if not reply.is_success:
                reply.read()
                raise StartupError(f"the demo's request got {reply.status_code}: {reply.text}")
            # Not `iter_lines`, which also breaks at separators that JSON text may hold.
            pending = b""
            for received in reply.iter_bytes():
                *lines, pending = (pending + received).split(b"\n")
                for line in lines:
                    if line.strip() == b"data: [DONE]":
                        return
                    if line.startswith(b"data:"):
                        yield from _texts(json.loads(line.removeprefix(b"data:")))
    except httpx.TransportError as error:
        raise StartupError(f"the demo's request failed: {error!r}") from error
    raise StartupError("the demo's answer was cut short.")


def _texts(event: dict[str, Any]) -> Iterator[str]:
    if "error" in event:
        raise StartupError(f"the demo's answer failed: {event['error']['message']}")
    for choice in event["choices"]:
        if text := choice["delta"].get("content"):
            yield text
