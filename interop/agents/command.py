"""The `agents` command line."""

import asyncio
import tempfile
from pathlib import Path

import click
import httpx

from benchmarks.scorecard import Scorecard
from interop.agents import envs
from interop.agents.real import check_up, check_vllm
from interop.agents.scripted import check_scripted
from interop.servers import Launcher
from interop.vllm_servers import VERSIONS, VllmLauncher

_BACKENDS = ("scripted", "up", "vllm")


@click.command()
@click.option(
    "--on",
    "backends",
    type=click.Choice(_BACKENDS),
    multiple=True,
    help="Only on these workers. By default all three, one after another.",
)
def agents(backends: tuple[str, ...]) -> None:
    """Run agent frameworks, SDKs and llm-comply against /v1/responses and /v1/messages."""
    logs, card = Path(tempfile.mkdtemp(prefix="interop-agents-")), Scorecard()
    click.echo(f"{' '.join((*envs.PYTHON_CLIENTS, *envs.NODE_CLIENTS))}; logs in {logs}")
    with httpx.Client(timeout=300, trust_env=False) as http:
        for backend in backends or _BACKENDS:
            click.echo(f"\n== {backend} ==")
            if backend == "vllm":
                # With the launcher's reasoning parser, vLLM streams a tool call as text.
                with VllmLauncher(http, logs, VERSIONS[0], reasoning=False) as vllm:
                    check_vllm(card, vllm)
            elif backend == "up":
                with Launcher(http, logs) as launcher:
                    check_up(card, launcher)
            else:
                with Launcher(http, logs) as launcher:
                    asyncio.run(check_scripted(card, launcher))
    raise SystemExit(bool(card.failures))
