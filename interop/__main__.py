"""`scripts/interop NAME`: one subcommand for each outside program."""

import click

from interop.agents.command import agents
from interop.aiperf_check import aiperf
from interop.chart_flags_check import chart_flags
from interop.compose_check import compose
from interop.dynamo_check import dynamo
from interop.fuzz import fuzz
from interop.kubernetes_check import kubernetes
from interop.openapi_check import schemathesis
from interop.sglang_check import sglang
from interop.sglang_ranks import sglang_ranks
from interop.smg_check import smg
from interop.vllm_check import vllm
from interop.vllm_connectors import vllm_connectors

interop = click.Group(
    commands=[
        agents,
        aiperf,
        chart_flags,
        compose,
        dynamo,
        fuzz,
        kubernetes,
        schemathesis,
        sglang,
        sglang_ranks,
        smg,
        vllm,
        vllm_connectors,
    ],
    help="Check the proxy and the worker against outside software.",
)

if __name__ == "__main__":
    interop(prog_name="scripts/interop")
