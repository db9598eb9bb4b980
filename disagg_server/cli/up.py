"""`disagg-server up`: a config's workers and the proxy, on this machine."""

import contextlib
from pathlib import Path

import click

from disagg_server.cli.options import (
    config_option,
    engine_option,
    log_format_option,
    log_level_option,
    report_addr_option,
)


@click.command()
@config_option(required=False, help="The YAML config. By default, one worker in each role.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The proxy's port; 0 picks a free one. Overrides port.",
)
@engine_option("Overrides engine.")
@click.option("--model", help="A Hub name or a folder. Overrides model.")
@click.option(
    "--load_format",
    type=click.Choice(["auto", "dummy"], case_sensitive=False),
    help="dummy makes random weights from the model's config.json, for benchmarks.",
)
@click.option("--demo", is_flag=True, help="Stream one answer, and show which worker did what.")
@click.option("--once", is_flag=True, help="As --demo, but stop after that answer.")
@log_level_option("warning")
@log_format_option()
@report_addr_option("once the cluster is ready")
def up(
    config_file: Path | None,
    port: int | None,
    engine: str | None,
    model: str | None,
    load_format: str | None,
    demo: bool,
    once: bool,
    log_level: str,
    report_addr: Path | None,
) -> None:
    """Start workers and the proxy on this machine."""
    from disagg_server.common.config.load import load_config, override
    from disagg_server.common.core.errors import Stopped
    from disagg_server.common.net.listener import report_address
    from disagg_server.common.signals import stop_on_signals
    from disagg_server.launcher.cluster import LocalCluster
    from disagg_server.launcher.console import say
    from disagg_server.launcher.demo import curl_line, show_one_answer
    from disagg_server.launcher.plan import DEFAULT_CONFIG, is_free, plan_workers

    loaded = load_config(config_file or DEFAULT_CONFIG)
    for warning in loaded.warnings:
        say(f"Warning: {warning}")
    config = override(loaded.config, port=port)
    port_was_chosen = config_file is not None or port is not None
    if (demo or once) and not port_was_chosen and not is_free(config.hostname, config.port):
        say(f"Port {config.port} is in use, so the demo picks another.")
        config = override(config, port=0)

    cluster = LocalCluster(
        config, plan_workers(config, engine, model=model, load_format=load_format), log_level
    )
    # Before our signal handlers: native download code would keep them from running.
    cluster.prepare()
    with contextlib.suppress(Stopped), stop_on_signals(), cluster:
        cluster.start()
        if report_addr:
            report_address(report_addr, cluster.url.partition("://")[2])
        click.echo(f"Ready at {cluster.url}")
        if demo or once:
            show_one_answer(cluster)
        click.echo("\nWithout --once it stays up for:" if once else "\nAsk it yourself:")
        click.echo(f"  {curl_line(cluster)}")
        if not once:
            click.echo(f"\nWatch it on the status page:\n  {cluster.url}/")
            click.echo("\nPress Ctrl-C to stop.")
            cluster.watch()
