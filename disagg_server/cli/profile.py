"""`disagg-server profile`: measure how fast a worker prefills and decodes."""

import click


@click.command()
@click.option("--url", help="A running worker with the OpenAI API.")
@click.option("--gpus", type=click.IntRange(1), metavar="N", help="The GPUs that it uses.")
def profile(url: str | None, gpus: int | None) -> None:
    """Measure how fast a worker prefills and decodes."""
    raise click.ClickException("profile is not available yet.")
