"""The proxy as a program: its sockets, its signals, and one process or several."""

import asyncio
import logging
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

import uvloop

from disagg_server.common.config.models import Config
from disagg_server.common.config.reload import needing_restart
from disagg_server.common.core.errors import StartupError
from disagg_server.common.net.listener import (
    host_port,
    listen,
    listen_shared,
    report_address,
    server_tls,
)
from disagg_server.proxy.app import ProxyApp
from disagg_server.proxy.http.server.server import ProxyServer
from disagg_server.proxy.membership.coordinator import Coordinator
from disagg_server.proxy.multiprocess.control_plane import SingleProcess
from disagg_server.proxy.multiprocess.supervisor import Supervisor
from disagg_server.proxy.routing.registry import load_all_plugins
from disagg_server.proxy.telemetry.line_writer import check_folder
from disagg_server.proxy.tuning import tune_process

log = logging.getLogger(__name__)

_CHILD_MODULE = "disagg_server.proxy.run_child"


def run(
    config: Config, report_addr: Path | None = None, reread: Callable[[], Config] | None = None
) -> None:
    """Serve until SIGTERM or SIGINT. On SIGHUP, what can be reloaded is taken from `reread`."""
    settings = config.proxy

    async def main() -> None:
        server: Supervisor | ProxyServer
        if config.num_workers > 1:
            # Check these here, or each child would fail on them and be restarted for ever.
            load_all_plugins(config)
            if settings.tls_cert_file:
                server_tls(settings.tls_cert_file, settings.tls_key_file)
            if config.perf_metrics_output_dir:
                check_folder("perf_metrics_output_dir", config.perf_metrics_output_dir)
            if settings.record_dir:
                check_folder("proxy.record_dir", settings.record_dir)
            server = Supervisor(config, _CHILD_MODULE)
            coordinator = server.coordinator
            shares = listen_shared(config.hostname, config.port, config.num_workers)
            sockets, serve = shares[0], partial(server.serve, shares)
        else:
            app = ProxyApp(config)
            assert isinstance(app.control_plane, SingleProcess)
            server, coordinator = app.make_server(), app.control_plane.coordinator
            sockets = listen(config.hostname, config.port)
            serve = partial(app.serve, server, sockets)

        def end(how: Callable[[], None]) -> None:
            coordinator.wind_down()
            how()

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, end, server.drain)
        loop.add_signal_handler(signal.SIGINT, end, server.stop)
        if reread is not None:
            loop.add_signal_handler(signal.SIGHUP, _reload, coordinator, config, reread)
        if report_addr is not None:
            report_address(report_addr, host_port(sockets[0]))
        scheme = "https" if settings.tls_cert_file else "http"
        log.info("Listening on %s://%s", scheme, host_port(sockets[0]))
        tune_process()
        await serve()

    uvloop.run(main())


def _reload(coordinator: Coordinator, running: Config, reread: Callable[[], Config]) -> None:
    try:
        config = reread()
        if running.proxy.tls_cert_file and config.proxy.tls_cert_file:
            server_tls(config.proxy.tls_cert_file, config.proxy.tls_key_file)
        coordinator.reload(config)
    except StartupError as error:
        log.error("The config was not reloaded, and nothing has changed: %s", error)
        return
    log.info("The lists of workers were reloaded, with the other settings that can be")
    if changed := needing_restart(running, config):
        log.warning("These need a restart to take effect: %s", ", ".join(changed))
