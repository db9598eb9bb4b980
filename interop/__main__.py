"""`scripts/interop NAME`: one subcommand for each outside program."""

import click

from interop.fuzz import fuzz
from interop.openapi_check import schemathesis
from interop.vllm_check import vllm

interop = click.Group(
    commands=[fuzz, schemathesis, vllm], help="Check the proxy against outside software."
)

if __name__ == "__main__":
    interop(prog_name="scripts/interop")
