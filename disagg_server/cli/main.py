"""The `disagg-server` command."""

import importlib
import os
from typing import Any

import click

from disagg_server import __version__
from disagg_server.cli.flag_names import normalize_flag
from disagg_server.common.config.spelling import near_miss
from disagg_server.common.core.errors import StartupError

# Each command is the function `NAME` in the module `cli.NAME`, with `_` for `-`.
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
OPTIONS = ("-h", "--help", "--version")
_SHORTEST_PREFIX = 4


def mistyped(word: str, *more: str) -> str | None:
    """An error message if the first word looks like a misspelt command, not a model's name."""
    names = {name.lstrip("-").replace("-", "_"): name for name in (*COMMANDS, *more, *OPTIONS[1:])}
    if word in names.values() or word.startswith("-") or "/" in word or os.path.isdir(word):
        return None
    begun = (name for name in names if len(word) >= _SHORTEST_PREFIX and name.startswith(word))
    if not (meant := near_miss(word, names) or next(begun, None)):
        return None
    return (
        f"there is no command `{word}`. Did you mean `{names[meant]}`? "
        f"For a model of that name, write `serve {word}`."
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

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if problem := mistyped(args[0]):
            ctx.fail(problem)
        return super().resolve_command(ctx, args if args[0] in COMMANDS else ["serve", *args])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StartupError as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_LazyGroup,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": normalize_flag,
    },
)
@click.version_option(__version__, prog_name="disagg-server")
def main() -> None:
    """An OpenAI-compatible proxy for disaggregated LLM serving.

    A first word that is not a command is a model: `disagg-server MODEL` is `serve MODEL`.
    Every flag may be written with hyphens or with underscores.
    """
