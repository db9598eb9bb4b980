"""Runs TensorRT-LLM's own HTTP server in this process, through the command line that it parses.

The command line is TensorRT-LLM's most stable interface, and it lists the flags of each version.
"""

import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import yaml

from disagg_server.common.config.variables import expand
from disagg_server.common.core.errors import StartupError
from disagg_server.common.core.signing import AUTH_KEY_VARIABLE
from disagg_server.common.net.listener import host_port, listen, report_address
from disagg_server.worker.engines.flags import FLAGS
from disagg_server.worker.engines.trtllm.arguments import EMBEDDED_KEYS, drop_keys, merge_arguments
from disagg_server.worker.engines.trtllm.runtime import count_gpus, explained, load_module

log = logging.getLogger(__name__)

_AUTH_KEY = "internal_request_auth_key"
_TEMPLATES = "allow_request_chat_template"


def run_server(
    model: str, flags: Mapping[str, Any], config: Path | None, serving: Mapping[str, Any]
) -> None:
    """Run the server. `serving` holds the server's flags (host, port...), `flags` the engine's."""
    arguments = merge_arguments(flags, config)
    drop_keys(arguments, EMBEDDED_KEYS, flags, "The trtllm engine")
    if block := arguments.get("disagg_cluster"):
        arguments["disagg_cluster"] = expand(block, os.environ, "disagg_cluster")
    # Bind before the slow import, so that a port in use is reported at once.
    sockets = listen(serving["host"], serving["port"])
    count_gpus()
    # Import the module, because the `trtllm-serve` on the PATH may be our own alias.
    cli = load_module("tensorrt_llm.commands.serve")
    version = f"TensorRT-LLM {load_module('tensorrt_llm').__version__}"
    log.info("Engine: trtllm. Starting the server of %s for %s", version, model)
    _settle_auth_key(arguments, version)

    options = {
        spelling: option
        for option in cli.serve.params
        if isinstance(option, click.Option)
        for spelling in option.opts
    }
    serving = {name: value for name, value in serving.items() if value is not None}
    # Only versions that have --report_addr accept port 0, and they reject both when
    # num_serve_frontends is above 1.
    reports = "--report_addr" in options and arguments.get("num_serve_frontends") in (None, 1)
    if not reports or "report_addr" not in serving:
        serving["port"] = sockets[0].getsockname()[1]
        if path := serving.pop("report_addr", None):
            report_address(path, host_port(sockets[0]))
    if missing := [f"--{name}" for name in serving if f"--{name}" not in options]:
        raise StartupError(f"{version} has no {', '.join(missing)}. Upgrade it.")
    if f"--{_TEMPLATES}" not in options and arguments.get(_TEMPLATES):
        del arguments[_TEMPLATES]  # versions without this flag always allow request templates
    words = _take_flags(arguments, options) + [f"--{k}={v}" for k, v in serving.items()]
    for sock in sockets:
        sock.close()

    # Use an unlinked file, so that the auth key in it is gone however this process ends.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as file:
        yaml.safe_dump(arguments, file)
        file.seek(0)
        path = Path("/dev/fd").resolve() / str(file.fileno())
        _run(cli, ["serve", *words, f"--extra_llm_api_options={path}", "--", model])


def _settle_auth_key(arguments: dict[str, Any], version: str) -> None:
    key = arguments.pop(_AUTH_KEY, None) or os.environ.get(AUTH_KEY_VARIABLE)
    if key and importlib.util.find_spec("tensorrt_llm.serve.disagg_auth"):
        arguments[_AUTH_KEY] = key
    elif key:
        log.warning("%s ignores %s, and takes hand-offs from anyone", version, _AUTH_KEY)


def _take_flags(arguments: dict[str, Any], options: Mapping[str, click.Option]) -> list[str]:
    """Move each argument that has a flag to the command line, since some exist only as flags.

    Each is then given once, so it does not matter whether a version prefers the flag or the file.
    """
    words = []
    for key, value in list(arguments.items()):
        flag = next((flag for flag in FLAGS.get(key, [f"--{key}"]) if flag in options), None)
        if flag is None or not isinstance(value, str | int | float):
            continue
        if not options[flag].is_flag:
            words.append(f"{flag}={arguments.pop(key)}")
        elif value is True:
            words.append(flag)
            del arguments[key]
    return words


def _run(cli: Any, words: list[str]) -> None:
    # TensorRT-LLM reads sys.argv itself, and starts its extra frontend processes from it.
    ours, sys.argv = sys.argv, [cli.__file__, *words]
    try:
        with explained():
            cli.main(prog_name="trtllm-serve")
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        sys.argv = ours
