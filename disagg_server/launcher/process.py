"""One process of a local cluster, as the launcher sees it."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import IO

from disagg_server.launcher import child
from disagg_server.launcher.console import say


class Process:
    """Runs `child.py` with `args`, and shows its output under `name`."""

    def __init__(
        self, name: str, args: Sequence[str], environ: Mapping[str, str], stdin: bytes = b""
    ) -> None:
        self.name = name
        self._ending: str | None = None
        read_end, write_end = os.pipe()
        self._lifeline = os.fdopen(write_end, "wb")
        self._popen = subprocess.Popen(
            # -P: a file in the user's folder must not shadow a module.
            [sys.executable, "-P", "-u", "-m", child.__name__, *args],
            stdin=read_end,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environ,
            start_new_session=True,  # Ctrl-C is for the launcher, which then stops the rest
        )
        os.close(read_end)
        self.pid = self._popen.pid
        self._relay = threading.Thread(target=self._show, args=[self._popen.stdout], daemon=True)
        self._relay.start()
        with contextlib.suppress(BrokenPipeError):  # the child has exited; `ending` reports it
            self._lifeline.write(stdin)
            self._lifeline.flush()

    def ending(self) -> str | None:
        """How the process ended, or None while it runs. Its output has all been shown by then."""
        if self._ending is None and self._popen.poll() is not None:
            self.kill()
        return self._ending

    @property
    def was_killed(self) -> bool:
        return self._popen.returncode == -signal.SIGKILL

    def terminate(self) -> None:
        self._popen.terminate()

    def kill(self) -> None:
        """Kill the process and its whole process group."""
        if self._ending is not None:
            return  # its pid may have been reused
        # macOS refuses to signal a group that holds only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        status = self._popen.wait()
        self._ending = (
            f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        )
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.close()
        self._relay.join(timeout=1)

    def _show(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                say(f"[{self.name}] {line.decode(errors='replace').rstrip()}")


def stop_all(processes: Sequence[Process]) -> None:
    """Send SIGTERM, then SIGKILL after a grace period. A second Ctrl-C skips the wait."""
    try:
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + child.GRACE_SECONDS
        while time.monotonic() < deadline and not all(p.ending() for p in processes):
            time.sleep(0.02)
    finally:
        for process in processes:
            process.kill()
