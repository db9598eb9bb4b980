"""Puts a worker together and runs it."""

import logging
import socket
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import uvloop

from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.extras import require_extra
from disagg_server.common.core.labels import DEFAULT_REVISION, Labels
from disagg_server.common.net.listener import host_port, listen, report_address
from disagg_server.worker.engines.checkpoint import DEFAULT_MODEL
from disagg_server.worker.engines.flags import choose_engine
from disagg_server.worker.engines.load import EngineOptions, load_engine
from disagg_server.worker.engines.settings import Settings
from disagg_server.worker.frontends.http.app import create_app
from disagg_server.worker.frontends.http.prefill import context_address
from disagg_server.worker.frontends.http.server import serve_http

log = logging.getLogger(__name__)

_REGISTRIES = ("disagg_cluster_uri", "metadata_server_config_file")
# The options that TensorRT-LLM's server has under the same names.
_SERVING = (
    "host",
    "port",
    "log_level",
    "report_addr",
    "served_model_name",
    "server_role",
    *_REGISTRIES,
)


@dataclass(frozen=True, slots=True)
class Options:
    """The command-line options of `serve`."""

    model: str | None = None
    engine: str | None = None
    host: str = "localhost"
    port: int = 8000
    report_addr: Path | None = None
    served_model_name: str | None = None
    server_role: str | None = None
    served_revision: str = DEFAULT_REVISION
    disagg_cluster_uri: str | None = None
    metadata_server_config_file: Path | None = None
    config: Path | None = None
    args: Mapping[str, Any] = field(default_factory=dict)  # as in EngineOptions
    log_level: str = "info"  # for TensorRT-LLM's own log
    grpc: bool = False
    remote_prefill_endpoint: str | None = None


def run_worker(options: Options) -> None:
    """Serve in this process until SIGINT or SIGTERM."""
    engine_name = choose_engine(options.engine)
    url = options.remote_prefill_endpoint
    context = None if url is None else context_address(url)
    if options.grpc:
        require_extra("grpc", ["grpc", "smg_grpc_proto"], needed_by="--grpc")
        _refuse_registering(options)
    elif engine_name == "trtllm":
        _run_trtllm_server(options)
        return
    # Before the model, so that a port in use does not come to light after a download.
    sockets = listen(options.host, options.port)
    loaded = load_engine(
        EngineOptions(
            engine_name,
            options.model,
            options.host,
            options.config,
            options.args,
            options.log_level,
        )
    )
    name = options.served_model_name or loaded.name
    on_ready = _announcer(options, name, host_port(sockets[0]))
    if options.grpc:
        from disagg_server.worker.frontends.grpc.server import run_grpc

        if loaded.settings.disagg_cluster:
            log.warning("--grpc ignores disagg_cluster: the proxy's workers speak HTTP")
        run_grpc(loaded, sockets, name=name, context=context, on_ready=on_ready)
        return
    registered = _registration(options, loaded.settings, sockets[0], name)

    async def serve() -> None:
        async with loaded.running() as engine:
            app = create_app(engine, loaded.tokenizer, loaded.settings, name, options.server_role)
            await serve_http(app, sockets, on_ready, registered)

    uvloop.run(serve())


def _run_trtllm_server(options: Options) -> None:
    from disagg_server.worker.engines.trtllm.server import run_server

    registers = options.disagg_cluster_uri is not None or options.metadata_server_config_file
    if registers and not options.server_role:
        raise StartupError("a worker that registers needs --server_role context or generation.")
    serving = {name: getattr(options, name) for name in _SERVING}
    run_server(options.model or DEFAULT_MODEL, options.args, options.config, serving)


def _refuse_registering(options: Options) -> None:
    for name in _REGISTRIES:
        if getattr(options, name) is not None:
            raise StartupError(f"--{name} cannot go with --grpc: the proxy's workers speak HTTP.")


def _announcer(options: Options, model: str, address: str) -> Callable[[], None]:
    role = f"{options.server_role} worker" if options.server_role else "worker"
    url = f"{'grpc' if options.grpc else 'http'}://{address}"

    def on_ready() -> None:
        log.info("Serving %s as a %s on %s", model, role, url)
        if options.report_addr:
            report_address(options.report_addr, address)

    return on_ready


def _registration(
    options: Options, settings: Settings, sock: socket.socket, model: str
) -> AbstractAsyncContextManager[None]:
    block, uri = settings.disagg_cluster, options.disagg_cluster_uri
    if not block and uri is None and options.metadata_server_config_file is None:
        return nullcontext()
    from disagg_server.worker.registration import Registration, make_entries

    entries = make_entries(block, uri, options.metadata_server_config_file, model)
    host = settings.kv_transfer.advertise_host
    return Registration(
        entries, options.server_role, sock, host, Labels(options.served_revision)
    ).held()
