"""A worker's lifecycle in Dynamo's runtime: serve, register, publish, and drain at shutdown."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import asdict, dataclass
from functools import partial

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime, Endpoint

from disagg_server.common.core.errors import StartupError
from disagg_server.common.tokenizer.files import local_folder
from disagg_server.worker.engine import Engine
from disagg_server.worker.engines.load import Loaded
from disagg_server.worker.engines.remote_prefill import RemotePrefill
from disagg_server.worker.frontends.dynamo.handler import Handler
from disagg_server.worker.frontends.dynamo.prefill import DynamoPrefill
from disagg_server.worker.frontends.dynamo.publisher import Publisher

log = logging.getLogger(__name__)

DRAIN_SECONDS = 5.0
WATCH_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class Role:
    """A worker's place in a Dynamo deployment: its task, endpoints and model name."""

    task: str
    endpoint: str
    prefill_endpoint: str | None  # set only for a decode worker
    model_name: str
    publishes: bool


async def serve_until_signalled(loaded: Loaded, role: Role) -> None:
    stop = asyncio.Event()

    def on_ready() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)

    # Until the worker is ready, let Ctrl-C kill it: no Python handler can run while the runtime
    # waits for etcd.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    await serve(loaded, role, stop, on_ready)


async def serve(
    loaded: Loaded, role: Role, stop: asyncio.Event, on_ready: Callable[[], None]
) -> None:
    runtime = _connect()
    async with AsyncExitStack() as stack:
        stack.callback(runtime.shutdown)
        engine = await stack.enter_async_context(loaded.running())
        if name := role.prefill_endpoint:
            transport = DynamoPrefill(await runtime.endpoint(name).client(), name)
            engine = await stack.enter_async_context(aclosing(RemotePrefill(engine, transport)))
        runtime.register_engine_route("stats", partial(_stats, engine))
        endpoint = runtime.endpoint(role.endpoint)
        key = loaded.settings.internal_request_auth_key
        handler = Handler(engine, loaded.tokenizer, prefills=role.task == "prefill", auth_key=key)
        stack.push_async_callback(handler.abort_all)

        tasks: list[asyncio.Future[None]] = []
        stack.push_async_callback(_cancel, tasks)
        if role.publishes:
            tasks.append(asyncio.create_task(Publisher(engine, endpoint).run()))
        if role.task != "prefill":
            await _register(endpoint, engine, loaded.tokenizer_source, role)
        tasks.append(asyncio.ensure_future(endpoint.serve_endpoint(handler.generate)))
        tasks.append(asyncio.ensure_future(_watch(engine, stop)))
        on_ready()
        log.info(
            "Serving %s as a %s worker on %s, with the id %d",
            *(role.model_name, role.task, role.endpoint, endpoint.connection_id()),
        )
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not stop.is_set():
            cause = ended.pop().exception() or "Dynamo's runtime has shut down"
            raise StartupError(f"the worker cannot go on: {cause}")
        await endpoint.unregister_endpoint_instance()
        await _drain(handler, engine)


def _connect() -> DistributedRuntime:
    discovery = os.environ.get("DYN_DISCOVERY_BACKEND", "etcd")
    plane = os.environ.get("DYN_REQUEST_PLANE", "tcp")
    log.info("Joining Dynamo through %s discovery", discovery)
    try:
        return DistributedRuntime(asyncio.get_running_loop(), discovery, plane)
    except Exception as error:
        raise StartupError(
            f"cannot join Dynamo through {discovery} discovery: {error}. Give the worker the same "
            "DYN_ variables as the frontend. On one machine, DYN_DISCOVERY_BACKEND=file will do."
        ) from error


async def _register(endpoint: Endpoint, engine: Engine, source: str, role: Role) -> None:
    info, config = engine.info, ModelRuntimeConfig()
    config.context_length = info.max_seq_len
    config.max_num_seqs = info.max_batch_size
    config.enable_local_indexer = config.kv_event_publishing_enabled = role.publishes
    if num_blocks := engine.load().kv_blocks_total:
        config.total_kv_blocks = num_blocks
    try:
        await register_model(
            ModelInput.Tokens,
            ModelType.Chat | ModelType.Completions,
            endpoint,
            str(folder.absolute()) if (folder := local_folder(source)) else source,
            role.model_name,
            # A decode worker calls prefill itself, so Dynamo's frontend sees it as aggregated too.
            worker_type=WorkerType.Aggregated,
            kv_cache_block_size=info.tokens_per_block,
            runtime_config=config,
            ignore_weights=True,
        )
    except Exception as error:
        raise StartupError(
            f"Dynamo cannot register {source}: {error}. "
            "Its frontend needs config.json and the tokenizer from there: "
            "check --model-path, and `tokenizer` in --extra-engine-args."
        ) from error


async def _stats(engine: Engine, _body: object) -> dict[str, int | str]:
    return {**engine.stats(), **asdict(engine.load())}


async def _watch(engine: Engine, stop: asyncio.Event) -> None:
    """Return on `stop`. Raise if the engine fails, or the router would keep choosing it."""
    while not (fault := engine.fault()):
        try:
            await asyncio.wait_for(stop.wait(), WATCH_SECONDS)
            return
        except TimeoutError:
            continue
    raise StartupError(fault)


async def _drain(handler: Handler, engine: Engine) -> None:
    """Give requests time to finish, and hand-offs to be claimed."""
    deadline = time.monotonic() + DRAIN_SECONDS
    while time.monotonic() < deadline:
        if not handler.num_active and not engine.load().kv_blocks_used:
            return
        await asyncio.sleep(0.05)


async def _cancel(tasks: list[asyncio.Future[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
