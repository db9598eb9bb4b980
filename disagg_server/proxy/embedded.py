"""The proxy as a part of another program, whose ASGI server it uses."""

import asyncio
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

from starlette.types import ASGIApp, Receive, Scope, Send

from disagg_server.common.config.errors import ConfigError
from disagg_server.common.config.load import Loaded, load_config, parse_config
from disagg_server.common.config.models import Config
from disagg_server.common.core.errors import ApiError, StartupError
from disagg_server.proxy.app import ProxyApp
from disagg_server.proxy.http.errors import error_response

log = logging.getLogger(__name__)

_NOT_RUNNING = "The proxy is not running. It runs only inside `async with proxy:`."

# Settings that only the proxy's own server applies, and what to do instead. They are refused, so
# that nobody relies on a guard that is not there.
_SERVER_SETTINGS = {
    "num_workers": "run several processes of your server, joined by proxy.shared_state",
    "server_keep_alive_timeout": "set your server's keep-alive timeout",
    "proxy.tls_cert_file": "give the certificate to your server",
    "proxy.tls_key_file": "give the key to your server",
    "proxy.root_path": "mount the proxy under that prefix",
    "proxy.max_header_bytes": "limit the size of headers in your server or load balancer",
    "proxy.receive_timeout": "limit slow senders in your server or load balancer",
    "proxy.min_receive_rate": "limit slow senders in your server or load balancer",
    "proxy.send_timeout": "limit slow readers in your server or load balancer",
    "proxy.shutdown_grace": "delay your server's shutdown, as a preStop hook does",
}


def config_from_dict(data: Mapping[str, Any]) -> Config:
    """Build a config from what a YAML config file would hold. Raises `ConfigError`.

    As with a file, `${NAME}` is read from the environment, and warnings are logged.
    """
    if not isinstance(data, Mapping):
        raise TypeError(
            f"config_from_dict takes a dict, not a {type(data).__name__}. "
            "To read a file, use Proxy.from_file(path)."
        )
    return _log_warnings(parse_config(dict(data), os.environ))


class Proxy:
    """A proxy inside your own application. Mount `asgi`, and run it with `async with proxy:`.

    It opens no port, and leaves signals, logging and the process's limits to you.
    """

    def __init__(self, config: Config) -> None:
        """Raises `ConfigError` if `config` has a setting that an embedded proxy cannot apply."""
        if not isinstance(config, Config):
            raise TypeError(
                f"Proxy takes a Config, not a {type(config).__name__}. "
                "Use Proxy(config_from_dict(data)) or Proxy.from_file(path)."
            )
        if problems := list(_server_settings_in(config)):
            raise ConfigError("\n  ".join(problems))
        self._config = config
        self._run: _Run | None = None

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a YAML config file, and log its warnings. Raises `ConfigError`."""
        config = _log_warnings(load_config(Path(path)))
        try:
            return cls(config)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None

    async def __aenter__(self) -> Self:
        """Start looking for the workers, without waiting for them. Raises `StartupError`."""
        if self._run is not None:
            raise RuntimeError("This proxy is already running.")
        run = _Run(ProxyApp(self._config))
        await run.start()
        self._run = run
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        """Refuse new requests, give the others `proxy.drain_timeout`, and close everything."""
        run, self._run = self._run, None
        if run is not None:
            await run.stop()

    @property
    def is_ready(self) -> bool:
        """Whether the proxy is running, and each role has enough healthy workers."""
        run = self._run
        return run is not None and not run.control.done() and not run.app.readiness.problem

    async def wait_ready(self) -> None:
        """Wait until `is_ready`. Raises `StartupError` if the proxy has failed to start."""
        if (run := self._run) is None:
            raise RuntimeError(_NOT_RUNNING)
        ready = asyncio.create_task(run.app.readiness.wait())
        try:
            await asyncio.wait([ready, run.control], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ready.cancel()
        if run.control.cancelled():
            raise RuntimeError("The proxy was stopped before it became ready.")
        if run.control.done():
            run.control.result()

    @property
    def asgi(self) -> ASGIApp:
        """The proxy's routes, to mount under any prefix. Each is a 503 while it is not running."""
        return self._serve

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] != "http":
            return  # `async with` runs the proxy, not the ASGI lifespan
        elif (run := self._run) is None or run.control.done():
            message = _NOT_RUNNING if run is None else "The proxy failed; its log has the cause."
            await error_response(ApiError(503, message, code="not_ready"), scope)(
                scope, receive, send
            )
        else:
            run.requests += 1
            try:
                await run.app.asgi(scope, receive, send)
            finally:
                run.requests -= 1


class _Run:
    """One `async with` of a proxy. Each has new parts, since these belong to an event loop."""

    control: asyncio.Task[None]

    def __init__(self, app: ProxyApp) -> None:
        self.app = app
        self.requests = 0
        self._running = AsyncExitStack()

    async def start(self) -> None:
        self.control = await self._running.enter_async_context(self.app.running())
        self.control.add_done_callback(_log_failure)

    async def stop(self) -> None:
        async with self._running:
            try:
                await self.app.handler.drain(lambda: self.requests > 0)
            finally:
                self.app.handler.end_requests()  # in case the drain was cancelled


def _log_failure(control: asyncio.Task[None]) -> None:
    if not control.cancelled() and (error := control.exception()):
        traceback = None if isinstance(error, StartupError) else error
        log.error("The proxy has failed, and answers only 503: %s", error, exc_info=traceback)


def _log_warnings(loaded: Loaded) -> Config:
    for warning in loaded.warnings:
        log.warning("%s", warning)
    return loaded.config


def _server_settings_in(config: Config) -> Iterator[str]:
    defaults = Config()
    for key, instead in _SERVER_SETTINGS.items():
        if attrgetter(key)(config) != attrgetter(key)(defaults):
            yield f"{key}: does not apply to an embedded proxy. Remove it, and {instead}."
