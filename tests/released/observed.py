"""The part of the public surface that is read from what the commands and servers really send.

Only the command line and HTTP are used, so that this also runs on the released code.
"""

import asyncio
import json
import re
import sys
from contextlib import AsyncExitStack, chdir
from pathlib import Path

import httpx
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from disagg_server.cli.main import main
from tests.support.scripted.kv import Kv
from tests.support.scripted.server import replies
from tests.support.scripted.trtllm import Worker, engine_error
from tests.support.waiting import TIMEOUT_SECONDS, until
from tests.support.worker_process import running, sim

PLANNER = Path(__file__).parents[1] / "planner"
PROMPT = {"model": "m", "prompt": "Hi", "max_tokens": 2}
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
ROUTER_TYPES = ("round_robin", "load_balancing", "kv_cache_aware", "conversation")
WORKER_TIMING = {
    "Server-Timing": "server_queue;dur=1, server_ttft;dur=8",
    "X-TRTLLM-Start-End-Time": "server-start;ts=1, server-end;ts=2, server-kv-start;ts=1, "
    "server-kv-end;ts=2",
}
_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array"}


def fields(source, value, path=""):
    """A line for each field of a JSON value, and one more for its type unless it is null."""
    if path:
        yield f"{source} {path}"
        if value is not None:
            yield f"{source} {path} ({_JSON_TYPES.get(type(value), 'object')})"
    if isinstance(value, dict):
        for key, item in value.items():
            yield from fields(source, item, f"{path}.{'URL' if '://' in key else key}")
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, dict):
                yield from fields(source, item, path + "[]")


def tool_output(folder):
    profile, manifest = PLANNER / "profile/profile_v1.json", PLANNER / "manifest/files/anchors.yaml"
    rows = [
        {
            "timestamp": 1000 * second,
            "input_length": 600,
            "output_length": 3,
            "hash_ids": [1, second],
        }
        for second in range(2, 8)
    ]
    (folder / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trace, targets = ("--trace", "trace.jsonl"), ("--ttft_ms", 2000, "--itl_ms", 50)
    with chdir(folder):
        for router in ROUTER_TYPES:
            Path("config.yaml").write_text(f"router: {{type: {router}}}")
            checked = _json_of("check", "-c", "config.yaml")
            yield f"check .context.router = {checked['context']['router']}"
        yield from fields("check", checked)
        Path("config.yaml").write_text("sim: {prefill_tokens_per_second: 1000}")
        simulate = ("simulate", "-c", "config.yaml", *trace, "--jobs", 1, "--no_plot")
        yield from fields("simulate", _json_of(*simulate))
        for load in (trace, ("--rate", 1, "--isl", 500, "--osl", 20)):
            yield from fields("plan", _json_of("plan", profile, *load, *targets))
        yield from (f"plan writes {path.name}" for path in Path("plan").iterdir())
        yield from fields("manifest --info", _json_of("manifest", manifest, "--info"))


def _json_of(*words):
    result = CliRunner().invoke(main, [*map(str, words), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def worker_routes(folder):
    with running(folder, sim()) as (worker,):
        for path in ("/health", "/version", "/v1/models", "/server_info", "/stats"):
            yield from _reply(worker.http.get(path))
        yield from _reply(worker.post(PROMPT | {"model": "sim", "prompt": "x" * 100}))
        yield from _reply(worker.post(CHAT | {"model": "sim"}))
        yield from _reply(worker.http.post("/kv_cache_events"))
        yield from _reply(worker.post({"prompt": []}))


def _reply(response, *, with_fields=True):
    request = response.request
    source = f"{request.method} {request.url.path} {response.status_code}"
    yield source
    for name in response.headers:
        if re.match("x-|retry-after|www-authenticate|allow|server-timing", name):
            yield f"{source} header {name}"
    if with_fields and response.content and "json" in response.headers["content-type"]:
        body = response.json()
        yield from fields(source, body)
        if response.is_error and "error" in body:
            yield f"{source} type {body['error']['type']}, code {body['error']['code']}"


async def proxy_surface(folder):
    """The proxy's routes, its metrics and its timing files, from one run."""
    async with AsyncExitStack() as stack:
        kv = Kv()
        context, generation = Worker(kv), Worker(kv)
        for worker in (context, generation):
            stack.push_async_callback(worker.close)
            await worker.start()
        context.serve = lambda call: call.reply(context.prefill(call.body), headers=WORKER_TIMING)
        http = await _start_proxy(stack, folder)
        routes = [line async for line in _proxy_routes(http, context, generation)]
        metrics = list(_metrics((await http.get("/metrics")).text))
    # The proxy has stopped, so its timing file is complete.
    [file] = (folder / "timings").iterdir()
    timings = [f"is named {re.sub('-disagg-.*[.]', '-disagg-*.', file.name)}"]
    for line in map(json.loads, file.read_text().splitlines()):
        timings += [*fields("line", line), f"line .status = {line['status']}"]
        timings.append(f"line .schema_version = {line['schema_version']}")
    return {"proxy routes": routes, "metrics": metrics, "timing files": timings}


async def _start_proxy(stack, folder):
    config = {
        "hostname": "127.0.0.1",
        "port": 0,
        "router": {"type": "kv_cache_aware"},
        "disagg_cluster": {"cluster_uri": "http://127.0.0.1:1", "cluster_name": "c"},
        "perf_metrics_max_requests": 9,
        "return_perf_metrics": True,
        "perf_metrics_output_dir": "timings",
        "proxy": {"api_keys": ["k"], "admin_key": "k", "max_body_bytes": 4000},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    command = ("disaggregated", "-c", "config.yaml", "--report_addr", "address")
    with (folder / "log").open("wb") as log:
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "disagg_server", *command, cwd=folder, stderr=log
        )
    stack.push_async_callback(process.wait)
    stack.callback(lambda: process.returncode is None and process.terminate())
    address = folder / "address"
    await until(lambda: address.exists() or process.returncode is not None)
    assert address.exists(), (folder / "log").read_text()
    client = httpx.AsyncClient(
        base_url=f"http://{address.read_text().strip()}",
        headers={"authorization": "Bearer k", "x-trtllm-return-metrics": "1"},
        timeout=TIMEOUT_SECONDS,
        trust_env=False,
    )
    return await stack.enter_async_context(client)


async def _proxy_routes(http, context, generation):
    replied = [await http.get("/health"), await http.post("/v1/completions", json=PROMPT)]
    for role, worker in enumerate((context, generation)):
        record = {"worker_id": str(role), "host": "127.0.0.1", "port": worker.port, "role": role}
        item = {"key": f"/trtllm-disagg/c/workers/{role}", "value": json.dumps(record)}
        replied.append(await http.post("/set", json=item))

    async def is_ready():
        return (await http.get("/health")).is_success

    await until(is_ready)
    # The fields of these replies are the worker's, or not promised.
    relayed = [await http.post("/v1/completions", json=PROMPT)]
    generation.script.append(replies(engine_error("no"), 400))
    replied.append(await http.post("/v1/completions", json=PROMPT))
    relayed += [await http.post("/v1/chat/completions", json=CHAT), await http.get("/v1/models")]
    pages = ("/", "/status", "/docs", "/openapi.json", "/metrics", "/metrics/")
    for path in (*pages, "/prometheus/metrics", "/prometheus/metrics/"):
        relayed.append(await http.get(path))
    relayed += [await http.head(path) for path in ("/", "/health", "/live")]

    for path in ("/health", "/live", "/version", "/cluster_info", "/perf_metrics"):
        replied.append(await http.get(path))
    key, target = {"key": "k"}, {"url": generation.url, "role": "generation"}
    replied += [
        await http.post("/set", json=key | {"value": "v", "ttl": 600, "overwrite_if_exists": True}),
        await http.get("/expire", params=key | {"ttl": 600}),
        await http.get("/get", params=key),
        await http.get("/get_prefix", params={"key_prefix": "k", "keys_only": True}),
        await http.delete("/delete", params=key),
        await http.get("/get", params=key),
        await http.get("/get", params=key, headers={"via": "1.1 other"}),
        await http.get("/admin/workers"),
        await http.get("/admin/workers", headers={"authorization": "Bearer wrong"}),
        await http.post("/v1/completions", json=PROMPT, headers={"authorization": "Bearer wrong"}),
        await http.post("/v1/chat/completions", content=b"not JSON"),
        await http.post("/v1/completions", json={"prompt": "x" * 5000}),
        await http.get("/v1/completions"),
        await http.get("/no_such_route"),
    ]
    for action in ("move", "drain", "move", "remove", "add"):
        replied.append(await http.post(f"/admin/workers/{action}", json=target))
    await until(is_ready)

    for path, methods in (await http.get("/openapi.json")).json()["paths"].items():
        for method in methods:
            yield f"{method.upper()} {path}"
    for response in (*replied, *relayed):
        for line in _reply(response, with_fields=response in replied):
            yield line


def _metrics(text):
    for family in text_string_to_metric_families(text):
        yield f"{family.name} is a {family.type}"
        for sample in family.samples:
            yield f"{sample.name}{{{', '.join(sorted(sample.labels))}}}"
            for label, value in sample.labels.items():
                if label not in ("worker", "version", "le"):
                    yield f"{sample.name} has {label}={value}"
