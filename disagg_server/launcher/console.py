"""Prints progress and child processes' logs to stderr. Stdout is kept for results."""

import contextlib
import sys


def say(line: str) -> None:
    # A terminal that has gone away must not keep the cluster from being stopped.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"{line}\n")
        sys.stderr.flush()
