"""`scripts/interop NAME`: one subcommand for each outside program."""

import click

from interop.compose_check import compose
from interop.fuzz import fuzz
from interop.kubernetes_check import kubernetes
from interop.openapi_check import schemathesis
from interop.vllm_check import vllm

interop = click.Group(
    commands=[compose, fuzz, kubernetes, schemathesis, vllm],
    help="Check the proxy against outside software.",
)

if __name__ == "__main__":
    interop(prog_name="scripts/interop")
