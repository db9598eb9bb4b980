"""What a benchmark needs of the machine."""

import os
import resource
import sys
from pathlib import Path

import click


def two_cores() -> tuple[int, int]:
    """For the load and for the proxy: two that are not hyperthreads of one core, if there are."""
    if sys.platform != "linux":
        raise click.ClickException("this benchmark needs Linux, to pin and to read CPU time")
    first, *others = sorted(os.sched_getaffinity(0))
    if not others:
        raise click.ClickException("this benchmark needs two cores, and may use only one")
    return first, next((core for core in others if _siblings(core) != _siblings(first)), others[0])


def _siblings(core: int) -> str:
    path = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
    return path.read_text() if path.exists() else str(core)


def allow_open_files(needed: int) -> int:
    """Returns how many are allowed."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < needed:
        raise click.ClickException(
            f"these measures need {needed} open files, and `ulimit -Hn` allows {hard}"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard
