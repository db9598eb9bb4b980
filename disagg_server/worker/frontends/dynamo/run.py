"""From the flags of `dynamo-worker` to a running worker."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvloop

from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.extras import require_extra
from disagg_server.common.tokenizer.files import local_folder
from disagg_server.worker.engines.checkpoint import DEFAULT_MODEL
from disagg_server.worker.engines.flags import choose_engine, overlay
from disagg_server.worker.engines.load import EngineOptions, Loaded, load_engine
from disagg_server.worker.engines.settings import read_worker_file
from disagg_server.worker.engines.trtllm.arguments import needed_for_handoffs

if TYPE_CHECKING:
    from disagg_server.worker.frontends.dynamo.server import Role

log = logging.getLogger(__name__)

EVENT_BUFFER_SIZE = 1024


@dataclass(frozen=True, slots=True)
class Options:
    """The command-line options of a Dynamo worker."""

    task: str = "prefill_and_decode"
    endpoint: str | None = None
    remote_prefill_endpoint: str | None = None
    model_path: str | None = None
    model_name: str | None = None
    engine: str | None = None
    tensor_parallel_size: int | None = None
    kv_block_size: int | None = None
    context_length: int | None = None
    extra_engine_args: Path | None = None
    publish_events_and_metrics: bool = False
    host: str = "localhost"
    log_level: str = "info"


def run_dynamo_worker(options: Options) -> None:
    loaded, role = load_worker(options)
    from disagg_server.worker.frontends.dynamo.server import serve_until_signalled

    uvloop.run(serve_until_signalled(loaded, role))


def load_worker(options: Options) -> tuple[Loaded, "Role"]:
    endpoint, prefill_endpoint = _endpoints(options, os.environ)
    publishes = options.publish_events_and_metrics
    if publishes and options.task == "prefill":
        log.warning(
            "--publish-events-and-metrics has no effect on a prefill worker, "
            "which the router never chooses"
        )
        publishes = False
    require_extra("dynamo", ["dynamo"], needed_by="dynamo-worker")
    from disagg_server.worker.frontends.dynamo.server import Role

    # Even the sim engine needs a real model's name: the frontend loads its tokenizer.
    model = options.model_path or DEFAULT_MODEL
    engine = choose_engine(options.engine)
    file, args = options.extra_engine_args, _engine_args(options, engine)
    written = read_worker_file(file) if file else {}
    if options.task != "prefill" and engine != "sim":
        _check_tokenizer(written.get("tokenizer"), file)
    if publishes:
        file, args = _with_events(file, written, args)
    loaded = load_engine(EngineOptions(engine, model, options.host, file, args, options.log_level))
    name = options.model_name or loaded.name
    return loaded, Role(options.task, endpoint, prefill_endpoint, name, publishes)


def _endpoints(options: Options, environ: Mapping[str, str]) -> tuple[str, str | None]:
    """What the worker serves, and where it has its prompts computed."""
    namespace = environ.get("DYN_NAMESPACE") or "dynamo"
    usual_prefill = _endpoint(f"{namespace}.prefill.generate", "DYN_NAMESPACE")
    served = _endpoint(options.endpoint or f"{namespace}.backend.generate", "--endpoint")
    given = options.remote_prefill_endpoint
    prefill = _endpoint(given, "--remote-prefill-endpoint") if given else usual_prefill
    if options.task == "prefill":
        if prefill != usual_prefill:
            raise StartupError(
                f"--remote-prefill-endpoint: is for decode workers. A prefill worker serves "
                f"{usual_prefill}, in the namespace that DYN_NAMESPACE names."
            )
        if options.endpoint and served != prefill:
            log.warning("--endpoint has no effect: a prefill worker serves %s", prefill)
        return prefill, None
    if options.task != "decode":
        if given:
            log.warning("--remote-prefill-endpoint has no effect without --task decode")
        return served, None
    if served == prefill:
        raise StartupError(f"--endpoint: is {served}, which is where prefill workers serve.")
    return served, prefill


def _endpoint(name: str, source: str) -> str:
    path = name.removeprefix("dyn://")
    if not re.fullmatch(r"[\w-]+\.[\w-]+\.[\w-]+", path, re.ASCII):
        raise StartupError(
            f"{source}: {name!r} is not dyn://NAMESPACE.COMPONENT.ENDPOINT, "
            "with letters, digits, - and _ in each of the three."
        )
    return f"dyn://{path}"


def _engine_args(options: Options, engine: str) -> dict[str, Any]:
    args: dict[str, object] = {
        "tensor_parallel_size": options.tensor_parallel_size,
        "max_seq_len": options.context_length,
        "kv_cache_config": options.kv_block_size and {"tokens_per_block": options.kv_block_size},
    }
    if engine == "trtllm" and options.task != "prefill_and_decode":
        args |= needed_for_handoffs(prefills=options.task == "prefill")
    return {key: value for key, value in args.items() if value}


def _check_tokenizer(tokenizer: object, file: Path | None) -> None:
    """It is registered in the model's place, and the frontend reads all from that one place."""
    folder = local_folder(tokenizer) if tokenizer and isinstance(tokenizer, str) else None
    if folder and not (folder / "config.json").is_file():
        raise StartupError(
            f"{file}: tokenizer: Dynamo's frontend needs a config.json in {tokenizer}. "
            "Copy the model's there."
        )


def _with_events(
    file: Path | None, written: Mapping[str, Any], args: dict[str, Any]
) -> tuple[Path | None, dict[str, Any]]:
    """The file and the arguments of an engine that keeps KV events."""
    if written.get("backend") not in (None, "pytorch"):
        raise StartupError(
            f"{file}: backend: must be pytorch for --publish-events-and-metrics, "
            "since no other gives KV events."
        )
    events = {"kv_cache_config": {"event_buffer_max_size": EVENT_BUFFER_SIZE}}
    cache = written.get("kv_cache_config")
    if isinstance(cache, dict) and cache.get("event_buffer_max_size") in (0, "0"):
        return None, overlay(overlay(args, written), events)  # the file would have the last word
    return file, overlay(args, events)
