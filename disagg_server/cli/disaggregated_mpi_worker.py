"""`disagg-server disaggregated_mpi_worker`: a config's workers, as the ranks of one MPI job."""

from pathlib import Path

import click

from disagg_server.cli.options import (
    config_option,
    engine_option,
    log_format_option,
    log_level_option,
)
from disagg_server.common.logs import configure_logging


@click.command("disaggregated_mpi_worker")
@config_option(required=True, help="The proxy's YAML config. Each section needs its urls.")
@engine_option("Overrides engine. By default, trtllm where it is installed, else cpu.")
@log_level_option("info")
@log_format_option()
def disaggregated_mpi_worker(config_file: Path, engine: str | None, log_level: str) -> None:
    """Run a config's workers under mpirun or srun.

    Start one rank for each GPU that the workers need. The proxy is started apart, with
    `disaggregated` and the same config.
    """
    from disagg_server.launcher.mpi.rank import run_rank

    configure_logging(log_level)
    run_rank(config_file, engine, log_level)
