"""`disagg-server plan`: how many workers of each role a load needs."""

from pathlib import Path

import click


@click.command()
@click.argument("profiles", nargs=-1, required=True, type=click.Path(path_type=Path))
def plan(profiles: tuple[Path, ...]) -> None:
    """Work out how many workers a load needs."""
    raise click.ClickException("plan is not available yet.")
