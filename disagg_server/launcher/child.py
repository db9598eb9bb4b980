"""Runs a worker or the proxy as a child process that exits when the launcher does.

The launcher holds the other end of this process's stdin. The kernel closes that however the
launcher dies, SIGKILL included, and this process then stops too.

    python -m disagg_server.launcher.child serve ARGS...
    python -m disagg_server.launcher.child proxy LOG_LEVEL ADDRESS_FILE < pickled Config
"""

import os
import pickle
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

from disagg_server.common.core.errors import StartupError
from disagg_server.common.logs import configure_logging

GRACE_SECONDS = 3


def _stop_when_orphaned() -> None:
    while os.read(0, 1024):
        pass
    # The launcher made this process a group leader, so this also signals its children.
    os.killpg(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def _tie_to_launcher() -> None:
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()


def _run_proxy(log_level: str, address_file: str) -> None:
    # The config comes down the pipe, which keeps its secrets off the disk and out of `ps`.
    config = pickle.load(sys.stdin.buffer)
    _tie_to_launcher()
    from disagg_server.proxy.run import run

    configure_logging(log_level)
    try:
        run(config, Path(address_file))
    except StartupError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    if sys.argv[1] == "proxy":
        _run_proxy(*sys.argv[2:])
    else:
        _tie_to_launcher()
        runpy.run_module("disagg_server", run_name="__main__")
