"""`scripts/interop smg`: the real smg gateway in front of the gRPC worker, with the real model."""

import json
import re
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import httpx

from benchmarks.envs import ensure_env
from benchmarks.failures import Failed
from benchmarks.process import Process, free_ports
from disagg_server.common.tokenizer.hub_tokenizer import HubTokenizer
from interop import matrix
from interop.namespace import confirm

VERSION = "1.13.0"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Json = dict[str, Any]

_WAIT_SECONDS = 180
# Which worker caches each prompt: an order that no blind policy follows.
_HOLDERS = (0, 1, 1, 1, 0, 0, 1, 0, 0, 0, 1, 1)
_GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 12}
_CHAT = {"messages": [{"role": "user", "content": "Name the three primary colours."}]}
_COMPLETION = {"prompt": "The three primary colours are"}
_REQUESTS: dict[str, Json] = {
    "a completion": _COMPLETION,
    "a chat": _CHAT,
    "a chat that ends by itself": {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "max_tokens": 40,
    },
    "one token": _COMPLETION | {"max_tokens": 1},
    "a stop string inside a token": _COMPLETION | {"stop": ["ich are"]},
    "a stop string in the first token": _COMPLETION | {"stop": ["he"]},
    "text beyond ASCII": {"prompt": "你好，世界 🌍 café\n" * 2, "max_tokens": 15},  # noqa: RUF001
    "two choices": _CHAT | {"n": 2, "temperature": 0.5, "top_k": 1},
    "a seeded sample": _COMPLETION | {"temperature": 0.9, "top_p": 0.9, "seed": 7},
}


@dataclass
class Server:
    url: str
    log: Path


@click.command()
def smg() -> None:
    """Compare smg over our gRPC worker, with and without remote prefill, with our HTTP worker."""
    from disagg_server.worker.engines.cpu.download import fetch_model

    program = ensure_env("smg", [f"smg=={VERSION}"]) / "bin/smg"
    folder, logs = fetch_model(MODEL), Path(tempfile.mkdtemp(prefix="interop-smg-"))
    click.echo(f"smg {VERSION}, {MODEL}; logs in {logs}")
    try:
        with httpx.Client(timeout=120, trust_env=False) as http, _worker(logs, "http") as plain:
            # The second gateway is given a folder that does not exist, and so asks GetTokenizer.
            for name, flags, tokenizer in (
                ("local", [], folder),
                ("remote", ["--remote-prefill-endpoint", plain.url], logs / "absent"),
            ):
                click.echo(f"\nWith {name} prefill:")
                with (
                    _worker(logs, name, "--grpc", *flags) as worker,
                    _gateway(http, program, [worker], tokenizer) as gateway,
                ):
                    _answers(http, gateway, plain, remote=bool(flags))
                    _extras(http, gateway, plain)
                    _disconnect(http, gateway, worker, plain)
            click.echo("\nWith two simulated workers:")
            with (
                _worker(logs, "first", "--grpc", engine="sim") as first,
                _worker(logs, "second", "--grpc", engine="sim") as second,
                _gateway(http, program, [first, second], folder) as gateway,
            ):
                _steering(http, gateway, [first, second], folder)
    except Failed as failure:
        raise click.ClickException(str(failure)) from None


def _answers(http: httpx.Client, gateway: Server, plain: Server, *, remote: bool) -> None:
    before, choices = _stats(http, plain)["handoffs_claimed"], 0
    for name, request in _REQUESTS.items():
        body = _GREEDY | request
        wanted = _ask(http, plain, body)
        got = [_ask(http, gateway, body | {"stream": stream}) for stream in (False, True)]
        confirm(got == [wanted] * 2, f"{name}, whole and streamed, is as over HTTP", (got, wanted))
        choices += 2 * len(wanted)
    _wait(lambda: not _stats(http, plain)["handoffs_held"], "a hand-off is still held")
    claimed = _stats(http, plain)["handoffs_claimed"] - before
    confirm(claimed == choices * remote, f"{claimed} of {choices} choices came by a hand-off")


def _extras(http: httpx.Client, gateway: Server, plain: Server) -> None:
    body = _GREEDY | _CHAT | {"max_tokens": 4, "logprobs": True, "top_logprobs": 2}
    got, wanted = (
        http.post(_url(server, body), json=body).raise_for_status().json()
        for server in (gateway, plain)
    )
    entries = [reply["choices"][0]["logprobs"]["content"] for reply in (got, wanted)]
    same = len(entries[0]) == len(entries[1]) and all(
        abs(a["logprob"] - b["logprob"]) < 1e-3 and len(a["top_logprobs"]) == 2
        for a, b in zip(*entries, strict=True)
    )
    confirm(same, "logprobs are as over HTTP", entries)
    confirm(got["usage"]["total_tokens"] == wanted["usage"]["total_tokens"], "so is usage", got)
    cached = got["usage"]["prompt_tokens_details"]["cached_tokens"]
    confirm(cached == 32, "a repeated prompt reports its cached block", got["usage"])
    body = _GREEDY | _CHAT | {"response_format": matrix.KINDS["JSON schema"]["response_format"]}
    got, wanted = (_ask(http, server, body) for server in (gateway, plain))
    confirm(got == wanted, "an answer under a JSON schema is as over HTTP", (got, wanted))
    body = _GREEDY | _CHAT | {"response_format": matrix.BAD_SCHEMA}
    refused = http.post(_url(gateway, body), json=body)
    named = refused.status_code == 400 and "guided decoding failed" in refused.text
    confirm(named, "what the engine refuses is a 400 that names the cause", refused.text)


def _disconnect(http: httpx.Client, gateway: Server, worker: Server, plain: Server) -> None:
    def aborted() -> list[str]:
        return re.findall(r"was aborted after (\d+) tokens", worker.log.read_text())

    earlier = len(aborted())
    body = _GREEDY | _COMPLETION | {"max_tokens": 8000, "ignore_eos": True, "stream": True}
    with http.stream("POST", _url(gateway, body), json=body) as response:
        next(response.raise_for_status().iter_bytes())
    _wait(lambda: len(aborted()) > earlier, "the worker goes on after a disconnect")
    tokens = int(aborted()[-1])
    confirm(tokens < 100, f"a disconnect aborts the request, after {tokens} of 8000 tokens")
    body = _GREEDY | _COMPLETION
    same = _ask(http, gateway, body) == _ask(http, plain, body)
    confirm(same, "the engine's only place is free for the next request")
    stats = _stats(http, plain)
    confirm(stats["handoffs_held"] == stats["handoffs_expired"] == 0, "no hand-off is left", stats)


def _steering(http: httpx.Client, gateway: Server, workers: Sequence[Server], folder: Path) -> None:
    """Prompts are cached behind the gateway's back, so only events can tell it where they are."""
    import grpc
    from smg_grpc_proto import trtllm_service_pb2 as pb
    from smg_grpc_proto.generated.trtllm_service_pb2_grpc import TrtllmServiceStub

    tokenizer, steered = HubTokenizer(folder), 0
    for number, holder in enumerate(_HOLDERS):
        text = f"Story {number}. " + "The quick brown fox jumps over the lazy dog. " * 12
        ids = {"input_token_ids": tokenizer.encode(text, add_special_tokens=False)}
        target = workers[holder].url.removeprefix("grpc://")
        with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
            list(
                TrtllmServiceStub(channel).Generate(pb.GenerateRequest(tokenized=ids, max_tokens=1))
            )
        time.sleep(0.5)
        body = _GREEDY | {"prompt": text, "max_tokens": 1}
        usage = http.post(_url(gateway, body), json=body).raise_for_status().json()["usage"]
        steered += bool((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
    confirm(steered == len(_HOLDERS), f"KV events steered {steered} of {len(_HOLDERS)} prompts")


def _url(server: Server, body: Json) -> str:
    return server.url + ("/v1/chat/completions" if "messages" in body else "/v1/completions")


def _ask(http: httpx.Client, server: Server, body: Json) -> dict[int, tuple[str, str | None]]:
    """The text and the finish reason of each choice."""
    response = http.post(_url(server, body), json=body)
    if response.status_code != 200:
        raise Failed(f"{body} got {response.status_code}: {response.text}")
    replies = re.findall(r"^data: (\{.*)", response.text, re.M) or [response.text]
    choices: dict[int, tuple[str, str | None]] = {}
    for choice in (choice for reply in replies for choice in json.loads(reply)["choices"]):
        text, ending = choices.get(choice["index"], ("", None))
        message = choice.get("message") or choice.get("delta") or {}
        text += choice.get("text") or message.get("content") or ""
        choices[choice["index"]] = text, choice.get("finish_reason") or ending
    return choices


def _stats(http: httpx.Client, worker: Server) -> Json:
    return dict(http.get(worker.url + "/stats").json())


def _wait(condition: Callable[[], object], problem: str, process: Process | None = None) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition():
        if process and (obituary := process.obituary()):
            raise Failed(f"{problem}: it {obituary}")
        if time.monotonic() > deadline:
            raise Failed(f"{problem} after {_WAIT_SECONDS} s")
        time.sleep(0.1)


@contextmanager
def _worker(logs: Path, name: str, *flags: str, engine: str = "cpu") -> Iterator[Server]:
    log, address = logs / f"{name}.log", logs / f"{name}.address"
    command = [sys.executable, "-m", "disagg_server", "serve", MODEL, "--engine", engine, *flags]
    command += ["--host", "127.0.0.1", "--port", "0", "--report_addr", str(address)]
    with ExitStack() as stack:
        process = Process([*command, "--max_batch_size", "1"], None, log)
        stack.callback(process.kill)
        _wait(address.exists, f"the {name} worker is not ready", process)
        yield Server(f"{'grpc' if flags else 'http'}://{address.read_text().strip()}", log)
    if "Traceback" in log.read_text():
        raise Failed(f"{log} has a traceback")


@contextmanager
def _gateway(
    http: httpx.Client, program: Path, workers: Sequence[Server], tokenizer: Path
) -> Iterator[Server]:
    port, metrics_port = free_ports(2)
    gateway = Server(f"http://127.0.0.1:{port}", workers[0].log.with_suffix(".smg.log"))
    command = [str(program), "launch", "--model-path", str(tokenizer)]
    command += ["--worker-urls", *(worker.url for worker in workers)]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
    # It takes a missing folder for a name on the Hub, and knows no offline mode. So its Hub is a
    # port of ours that refuses, and its cache is empty.
    hub = socket.socket()
    hub.bind(("127.0.0.1", 0))
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
        "HF_HOME": str(gateway.log.with_name("hub")),
    }
    process = Process([*command, "--worker-startup-check-interval", "1"], None, gateway.log, env)

    def ready() -> bool:
        if port in {port for _, port in process.listeners()}:
            with suppress(httpx.HTTPError):
                return http.get(gateway.url + "/readiness").status_code == 200
        return False

    try:
        _wait(ready, "smg is not ready", process)
        yield gateway
    finally:
        process.kill()
        hub.close()
