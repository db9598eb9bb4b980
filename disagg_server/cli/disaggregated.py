"""`disagg-server disaggregated`: the proxy, with the flags of `trtllm-serve disaggregated`."""

import logging
import signal
from pathlib import Path
from typing import TYPE_CHECKING

import click

from disagg_server.cli.flag_names import RoleChoice
from disagg_server.cli.options import (
    config_option,
    log_format_option,
    log_level_option,
    metadata_server_option,
    report_addr_option,
)
from disagg_server.common.logs import configure_logging

if TYPE_CHECKING:
    from disagg_server.common.config.models import Config

log = logging.getLogger(__name__)

_SECONDS = click.FloatRange(min=0, min_open=True)


@click.command()
@config_option(required=True, help="The YAML config.")
@click.option(
    "-t",
    "--server_start_timeout",
    type=_SECONDS,
    metavar="SECONDS",
    help="How long to wait for the workers. Overrides proxy.server_start_timeout.",
)
@click.option(
    "-r",
    "--request_timeout",
    type=_SECONDS,
    metavar="SECONDS",
    help="The longest wait for a reply, or for a stream to go on. Overrides proxy.request_timeout.",
)
@click.option(
    "-s",
    "--schedule_style",
    type=RoleChoice("context_first", "generation_first"),
    help="Overrides schedule_style.",
)
@click.option(
    "--dialect",
    type=click.Choice(["auto", "trtllm", "vllm", "sglang"], case_sensitive=False),
    help="The workers' engine. Overrides proxy.dialect.",
)
@log_level_option("info")
@log_format_option()
@report_addr_option("once it listens")
@metadata_server_option("-m", help="Take the workers from the etcd that this YAML file names.")
@click.option("--metrics-log-interval", type=int, default=0, help="Accepted, but has no effect.")
def disaggregated(
    config_file: Path,
    server_start_timeout: float | None,
    request_timeout: float | None,
    schedule_style: str | None,
    dialect: str | None,
    log_level: str,
    report_addr: Path | None,
    metadata_server_config_file: Path | None,
    metrics_log_interval: int,
) -> None:
    """Run the proxy in front of running workers."""
    signal.signal(signal.SIGHUP, lambda *_: None)  # ignored until the proxy can reload
    from disagg_server.common.config.config_warnings import no_effect
    from disagg_server.common.config.load import load_config, load_metadata_server, override

    def read() -> "Config":
        loaded = load_config(config_file)
        for warning in loaded.warnings:
            log.warning(warning)
        proxy = override(
            loaded.config.proxy,
            server_start_timeout=server_start_timeout,
            request_timeout=request_timeout,
            dialect=dialect,
        )
        file = metadata_server_config_file
        return override(
            loaded.config,
            proxy=proxy,
            schedule_style=schedule_style,
            metadata_server=load_metadata_server(file) if file else None,
        )

    configure_logging(log_level)
    config = read()
    if metrics_log_interval:
        log.warning(no_effect("--metrics-log-interval"))

    from disagg_server.proxy.run import run

    run(config, report_addr, read)
