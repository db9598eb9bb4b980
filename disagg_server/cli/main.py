"""The `disagg-server` command."""

import importlib
from typing import Any

import click

from disagg_server import __version__
from disagg_server.core.errors import StartupError

# Each is the click command of that name in the module of that name, with `_` for `-`.
COMMANDS = (
    "up",
    "disaggregated",
    "serve",
    "disaggregated_mpi_worker",
    "dynamo-worker",
    "check",
    "manifest",
    "simulate",
    "profile",
    "plan",
)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(importlib.import_module(f"disagg_server.cli.{name}"), name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StartupError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="disagg-server")
def main() -> None:
    """An OpenAI-compatible proxy for disaggregated LLM serving."""
