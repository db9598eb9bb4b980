"""`disagg-server check`: validate a config, and say what it means."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from disagg_server.cli.options import config_option, metadata_server_option
from disagg_server.common.core.extras import install_line

if TYPE_CHECKING:
    from disagg_server.common.config.models import Config


@click.command()
@config_option(required=True, help="The YAML config.")
@metadata_server_option("-m", help="Validate this metadata server file too.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def check(config_file: Path, metadata_server_config_file: Path | None, as_json: bool) -> None:
    """Validate a config and print what it means."""
    from disagg_server.common.config.describe import as_data, as_text
    from disagg_server.common.config.load import load_config, load_metadata_server, override
    from disagg_server.proxy.routing.registry import load_all_plugins

    loaded = load_config(config_file)
    load_all_plugins(loaded.config)
    config, file = loaded.config, metadata_server_config_file
    if file:
        config = override(config, metadata_server=load_metadata_server(file))
    warnings = [*loaded.warnings, *_missing_extras(config)]
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)
    if as_json:
        click.echo(json.dumps(as_data(config), indent=2))
    else:
        count = len(warnings)
        but = f", but has {count} warning{'s' * (count > 1)}" if count else ""
        click.echo(f"{config_file} is valid{but}.\n\n{as_text(config)}")


def _missing_extras(config: "Config") -> list[str]:
    """Only warnings, since the file may be meant for another machine."""
    traces = config.otlp_config and config.otlp_config.otlp_traces_endpoint
    needs = [
        ("proxy.shared_state", config.proxy.shared_state, "redis", "redis"),
        ("proxy.kubernetes", config.proxy.kubernetes, "kubernetes_asyncio", "kubernetes"),
        ("otlp_config", traces, "opentelemetry", "otlp"),
    ]
    return [
        f"{key}: needs {module}, which is not installed here. Run {install_line(extra)}."
        for key, value, module, extra in needs
        if value and find_spec(module) is None
    ]
