"""Puts a worker together and runs it."""

import ipaddress
import logging
import os
import socket
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import uvloop

from disagg_server.core.errors import StartupError
from disagg_server.listener import host_port, listen, report_address
from disagg_server.tokenizer.hub_tokenizer import HubTokenizer
from disagg_server.worker.download import DEFAULT_MODEL, fetch_model
from disagg_server.worker.embedded import EmbeddedEngine
from disagg_server.worker.engine import Tokenizer
from disagg_server.worker.http.app import create_app, serve_http
from disagg_server.worker.model import Model
from disagg_server.worker.seal import Seal
from disagg_server.worker.settings import GEN_ONLY_VARIABLE, Settings, load_settings
from disagg_server.worker.sim import SimModel, SimTokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Options:
    model: str | None
    engine: str
    host: str
    port: int
    report_addr: Path | None
    served_model_name: str | None
    server_role: str | None
    disagg_cluster_uri: str | None
    metadata_server_config_file: Path | None
    config: Path | None


def run_worker(options: Options) -> None:
    settings = load_settings(options.config, options.engine, os.environ)
    # Before the model, so that a port in use does not come to light after a download.
    sockets = listen(options.host, options.port)
    transfer_sockets = listen(options.host, settings.kv_transfer.port)
    endpoint = _endpoint(transfer_sockets[0], settings.kv_transfer.advertise_host)
    source = options.model or ("sim" if options.engine == "sim" else DEFAULT_MODEL)
    name = options.served_model_name or _model_name(source)
    registered = _registration(options, settings, sockets[0], name)
    model, tokenizer = (
        _load_sim(settings) if options.engine == "sim" else _load_cpu(source, settings)
    )
    seal = None if settings.internal_request_auth_key else Seal.of_this_user(os.environ)
    _warn(settings, sockets[0])

    def on_ready() -> None:
        role = f"{options.server_role} worker" if options.server_role else "worker"
        logger.info("Serving %s as a %s on http://%s", name, role, host_port(sockets[0]))
        if options.report_addr:
            report_address(options.report_addr, sockets[0])

    async def serve() -> None:
        engine = EmbeddedEngine(model, settings, endpoint, seal)
        app = create_app(engine, tokenizer, settings, name, options.server_role)
        async with engine.transferring(transfer_sockets):
            await serve_http(app, sockets, on_ready, registered)

    uvloop.run(serve())


def _registration(
    options: Options, settings: Settings, sock: socket.socket, model: str
) -> AbstractAsyncContextManager[None]:
    block, uri = settings.disagg_cluster, options.disagg_cluster_uri
    if not block and uri is None and options.metadata_server_config_file is None:
        return nullcontext()
    from disagg_server.worker.registration import Registration, make_entries

    entries = make_entries(block, uri, options.metadata_server_config_file, model)
    host = settings.kv_transfer.advertise_host
    return Registration(entries, options.server_role, sock, host).held()


def _load_sim(settings: Settings) -> tuple[Model, Tokenizer]:
    logger.info(
        "Engine: sim. Answers are simulated, at %g prompt and %g output tokens/s",
        settings.sim.prefill_tokens_per_second,
        settings.sim.decode_tokens_per_second,
    )
    return SimModel(settings.sim, settings.max_seq_len), SimTokenizer()


def _load_cpu(source: str, settings: Settings) -> tuple[Model, Tokenizer]:
    logger.info("Engine: cpu. Loading %s", source)
    folder = fetch_model(source)

    from disagg_server.worker.cpu.runner import CpuModel

    model = CpuModel(folder)
    if (settings.max_seq_len or 0) > model.info.max_seq_len:
        logger.warning("max_seq_len is cut to the model's limit of %d", model.info.max_seq_len)
    return model, HubTokenizer(folder)


def _model_name(source: str) -> str:
    folder = Path(source).expanduser()
    return os.path.basename(os.path.abspath(folder)) if folder.is_dir() else source


def _endpoint(sock: socket.socket, advertise_host: str | None) -> str:
    """Where other workers come for our KV cache."""
    host, port = sock.getsockname()[:2]
    if advertise_host:
        host = advertise_host.strip("[]")
    elif ipaddress.ip_address(host).is_unspecified:
        try:
            host = socket.getaddrinfo(socket.gethostname(), None, sock.family)[0][4][0]
        except OSError as error:
            raise StartupError(
                "cannot find this machine's address. Give it as --host, "
                "or as kv_transfer.advertise_host in the worker's config."
            ) from error
        logger.info("Other workers will look for this one's KV cache at %s", host)
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _warn(settings: Settings, sock: socket.socket) -> None:
    if settings.benchmark_gen_only:
        logger.warning("%s=1: no KV cache is pulled, and answers are nonsense", GEN_ONLY_VARIABLE)
    exposed = not ipaddress.ip_address(sock.getsockname()[0]).is_loopback
    if exposed and not settings.internal_request_auth_key:
        logger.warning(
            "No internal_request_auth_key is set: "
            "KV cache can be shared only with this user's workers on this machine"
        )
