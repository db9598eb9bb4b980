"""Chooses and loads an engine, for any frontend."""

import gc
import ipaddress
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from disagg_server.common.core.errors import StartupError
from disagg_server.common.net.listener import listen
from disagg_server.common.tokenizer.files import TOKENIZER
from disagg_server.common.tokenizer.load import HubTokenizer, load_tokenizer
from disagg_server.worker.engine import Engine, Tokenizer
from disagg_server.worker.engines.checkpoint import DEFAULT_MODEL
from disagg_server.worker.engines.cpu.download import fetch_model
from disagg_server.worker.engines.embedded.engine import EmbeddedEngine
from disagg_server.worker.engines.flags import choose_engine
from disagg_server.worker.engines.guided import GrammarCompiler
from disagg_server.worker.engines.settings import GEN_ONLY_VARIABLE, Settings, load_settings
from disagg_server.worker.engines.sim.model import SimModel, SimTokenizer
from disagg_server.worker.engines.torch import config as torch_config
from disagg_server.worker.engines.trtllm.load import LlmTokenizer, load_llm
from disagg_server.worker.engines.trtllm.runtime import explained
from disagg_server.worker.kv.signer import HandoffSigner

if TYPE_CHECKING:
    from disagg_server.worker.engines.torch.engine import TorchEngine

log = logging.getLogger(__name__)

# Takes the settings, the KV transfer's endpoint and its signer. It is called in the event loop.
_MakeEngine = Callable[[Settings, str, HandoffSigner | None], "EmbeddedEngine | TorchEngine"]


@dataclass(frozen=True, slots=True)
class EngineOptions:
    """A frontend's choice of engine and model, from its command line."""

    engine: str | None  # None: trtllm where it is installed, else cpu
    model: str | None
    host: str  # where the KV transfer listens
    config: Path | None  # a YAML file, laid over `args`
    # The flags that were given, named and nested as in TensorRT-LLM's LLM API.
    args: Mapping[str, Any] = field(default_factory=dict)
    log_level: str = "info"  # for TensorRT-LLM's own log


@dataclass(frozen=True, slots=True)
class Loaded:
    """An engine that is ready to start, with its settings and tokenizer."""

    settings: Settings
    name: str  # the model's, as clients should see it
    source: str  # the model's folder or Hub name
    tokenizer: Tokenizer
    running: Callable[[], AbstractAsyncContextManager[Engine]]  # enter it once

    @property
    def tokenizer_source(self) -> str:
        return self.settings.tokenizer or self.source


def load_engine(options: EngineOptions) -> Loaded:
    """Blocks while it downloads and loads the model. Raises StartupError."""
    name = choose_engine(options.engine)
    if name == "trtllm":
        return _load_trtllm(options)
    settings = load_settings(options.config, name, os.environ, options.args)
    # Before the model, so that a port in use does not come to light after a download.
    sockets = listen(options.host, settings.kv_transfer.port)
    endpoint = _endpoint(sockets[0], settings.kv_transfer.advertise_host)
    source = options.model or ("sim" if name == "sim" else DEFAULT_MODEL)
    signer = None if settings.internal_request_auth_key else HandoffSigner.of_this_user(os.environ)
    load = {"sim": _load_sim, "cpu": _load_cpu, "torch": _load_torch}[name]
    make_engine, tokenizer = load(source, settings)
    _warn(settings, sockets[0])

    @asynccontextmanager
    async def running() -> AsyncIterator[Engine]:
        engine = make_engine(settings, endpoint, signer)
        async with engine.running(sockets):
            yield engine

    return Loaded(settings, model_name(source), source, tokenizer, running)


def _load_trtllm(options: EngineOptions) -> Loaded:
    source = options.model or DEFAULT_MODEL
    llm, settings = load_llm(source, options.args, options.config, options.log_level)
    try:
        with explained():
            from disagg_server.worker.engines.trtllm.adapter import TrtllmEngine

            engine = TrtllmEngine(llm)
    except StartupError:
        llm.shutdown()
        raise
    return Loaded(settings, model_name(source), source, LlmTokenizer(llm), engine.running)


def _load_sim(source: str, settings: Settings) -> tuple[_MakeEngine, Tokenizer]:
    log.info(
        "Engine: sim. Answers are simulated, at %g prompt and %g output tokens/s",
        settings.sim.prefill_tokens_per_second,
        settings.sim.decode_tokens_per_second,
    )
    return partial(EmbeddedEngine, SimModel(settings.sim, settings.max_seq_len)), SimTokenizer()


def _load_cpu(source: str, settings: Settings) -> tuple[_MakeEngine, Tokenizer]:
    log.info("Engine: cpu. Loading %s", source)
    folder = fetch_model(source, needs_tokenizer=not settings.tokenizer)
    tokenizer = load_tokenizer(settings.tokenizer or str(folder))

    from disagg_server.worker.engines.cpu.runner import CpuModel

    model = CpuModel(folder)
    if (settings.max_seq_len or 0) > model.info.max_seq_len:
        log.warning("max_seq_len is cut to the model's limit of %d", model.info.max_seq_len)
    grammars = _grammars(tokenizer, model.info.vocab_size, model.info.eos_token_ids)
    return partial(EmbeddedEngine, model, grammars=grammars), tokenizer


def _load_torch(source: str, settings: Settings) -> tuple[_MakeEngine, Tokenizer]:
    dummy = settings.load_format == "dummy"
    log.info("Engine: torch. Loading %s", source)
    folder = torch_config.fetch_model(source, needs_tokenizer=not settings.tokenizer, dummy=dummy)
    tokenizer: Tokenizer = SimTokenizer()  # for random weights that come with no tokenizer
    if settings.tokenizer or (folder / TOKENIZER).is_file():
        tokenizer = load_tokenizer(settings.tokenizer or str(folder))
    if dummy:
        log.warning("load_format is dummy: the weights are random, and answers are nonsense")

    from disagg_server.worker.engines.torch.engine import TorchEngine
    from disagg_server.worker.engines.torch.model import load_model
    from disagg_server.worker.engines.torch.runner import Runner

    runner = Runner(load_model(folder, settings), settings)
    # A full collection over all that torch and transformers import would stall every stream.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)  # a step makes thousands of short-lived objects
    grammars = _grammars(tokenizer, runner.info.vocab_size, runner.model.eos_token_ids)
    return partial(TorchEngine, runner, grammars=grammars), tokenizer


def _grammars(
    tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]
) -> GrammarCompiler | None:
    """Guided decoding needs each token's bytes, and an EOS token with which to end."""
    if isinstance(tokenizer, HubTokenizer) and eos_token_ids:
        return GrammarCompiler(tokenizer, vocab_size, eos_token_ids)
    return None


def model_name(source: str) -> str:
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
        log.info("Other workers will look for this one's KV cache at %s", host)
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _warn(settings: Settings, sock: socket.socket) -> None:
    if settings.benchmark_gen_only:
        log.warning("%s=1: no KV cache is pulled, and answers are nonsense", GEN_ONLY_VARIABLE)
    exposed = not ipaddress.ip_address(sock.getsockname()[0]).is_loopback
    if exposed and not settings.internal_request_auth_key:
        log.warning(
            "No internal_request_auth_key is set: "
            "KV cache can be shared only with this user's workers on this machine"
        )
