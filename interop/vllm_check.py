"""`scripts/interop vllm`: the same answers from real vLLM, split and unsplit."""

import tempfile
from pathlib import Path

import click
import httpx

from interop.comparison import Comparison, kind_option
from interop.vllm_pair import PairCheck
from interop.vllm_routing import RoutingCheck
from interop.vllm_servers import CONNECTORS, MODEL, VERSIONS, VllmLauncher

# vLLM refuses to stream these.
REFUSED = ("prompt logprobs, streamed", "beam search, streamed")
# With this reasoning parser, vLLM itself streams a tool call as plain text.
UNPROVEN = ("named tool, streamed",)


@click.command()
@kind_option
@click.option("--mode", type=click.Choice(list(CONNECTORS)), help="Only this mode of NIXL.")
@click.option("--version", type=click.Choice(VERSIONS), default=VERSIONS[0], show_default=True)
def vllm(kinds: tuple[str, ...], mode: str | None, version: str) -> None:
    """Compare the proxy over a vLLM prefill and decode server with one plain vLLM server."""
    logs = Path(tempfile.mkdtemp(prefix="interop-vllm-"))
    click.echo(f"vLLM {version}, {MODEL}; logs in {logs}")
    with (
        httpx.Client(timeout=300, trust_env=False) as http,
        VllmLauncher(http, logs, version) as outer,
    ):
        plain = outer.vllm("plain")
        comparison = Comparison(http, plain.url, refused=REFUSED, unproven=UNPROVEN)
        for each in [mode] if mode else CONNECTORS:
            click.echo(f"\n== {CONNECTORS[each]} ==")
            with VllmLauncher(http, logs, version) as launcher:
                pair = launcher.pair(each)
                plain.wait_until_ready()
                PairCheck(comparison, plain, pair, each).run(kinds)
                if each == "pull":
                    RoutingCheck(comparison, pair.prefill, *launcher.second_prefill(pair)).run()
    comparison.finish()
