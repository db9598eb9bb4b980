"""`scripts/bench NAME`: one subcommand for each benchmark."""

import click

from benchmarks.bodies.command import bodies
from benchmarks.chaos.command import chaos
from benchmarks.gpu.command import gpu
from benchmarks.overhead.command import overhead
from benchmarks.overload.command import overload
from benchmarks.rebalance.command import rebalance
from benchmarks.routing.command import routing
from benchmarks.scale import scale
from benchmarks.stress import stress

bench = click.Group(
    commands=[overhead, routing, overload, rebalance, chaos, stress, scale, bodies, gpu],
    help="Run a benchmark on this machine.",
)

if __name__ == "__main__":
    bench(prog_name="scripts/bench")
