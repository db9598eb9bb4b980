"""A child process, pinned to a core if asked, and what Linux knows of it and its descendants."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1
_TCP_LISTEN = "0A"


def free_ports(count: int) -> list[int]:
    """For servers that cannot report their port. Check `Process.listeners` before using one."""
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [sock.getsockname()[1] for sock in sockets]
    for sock in sockets:
        sock.close()
    return ports


class Process:
    """Runs in a session of its own, which is how its descendants are found and ended."""

    def __init__(
        self,
        command: Sequence[str],
        core: int | None,
        log: Path,
        extra_env: Mapping[str, str] | None = None,
    ) -> None:
        prctl = ctypes.CDLL(None).prctl

        def prepare() -> None:
            # Before exec, so that a runtime sizes its thread pool for one core.
            if core is not None:
                os.sched_setaffinity(0, {core})
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

        # With HTTP_PROXY set, a client library would send our load somewhere else.
        env = {key: value for key, value in os.environ.items() if key[-6:].lower() != "_proxy"}
        env.update(extra_env or {})
        self._log = log
        with log.open("wb") as output:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=log.parent,
                env=env,
                start_new_session=True,
                preexec_fn=prepare,
            )

    def obituary(self) -> str | None:
        """How it ended, or None while it runs."""
        # WNOWAIT keeps the id ours until `kill`, which can then never hit a stranger.
        ended = os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        how = "status" if ended.si_code == os.CLD_EXITED else "signal"
        last_words = " ".join(self._log.read_text(errors="replace").split())[-300:]
        return f"ended with {how} {ended.si_status}: {last_words}"

    def kill(self) -> None:
        if self._child.returncode is None:
            self.signal(signal.SIGKILL)
            self._child.wait()

    def signal(self, number: int) -> None:
        self._each(lambda pid: os.kill(pid, number))

    def cpu_seconds(self) -> float:
        """User and system time of every thread and process, finished ones included."""
        return sum(self._each(_cpu_seconds))

    def thread_seconds(self) -> dict[int, float]:
        """The CPU time of each live thread, by its id."""
        return {tid: cpu for found in self._each(_thread_seconds) for tid, cpu in found.items()}

    def resident_bytes(self) -> int:
        return sum(self._each(_resident_bytes))

    def peak_bytes(self) -> int:
        """The most that has been resident at once."""
        return sum(self._each(_peak_bytes))

    def num_open_files(self) -> int:
        return sum(self._each(lambda pid: len(os.listdir(f"/proc/{pid}/fd"))))

    def listeners(self) -> set[tuple[IPv4Address | IPv6Address, int]]:
        """The TCP addresses on which it listens."""
        files = set().union(*self._each(_open_files))
        found = set()
        for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")):
            for line in table.read_text().splitlines()[1:] if table.exists() else ():
                fields = line.split()
                if fields[3] == _TCP_LISTEN and f"socket:[{fields[9]}]" in files:
                    host, port = fields[1].split(":")
                    found.add((_address(host), int(port, 16)))
        return found

    def _each(self, action: Callable[[int], T]) -> list[T]:
        results = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):  # It has just exited.
                if os.getsid(pid) == self._child.pid:
                    results.append(action(pid))
        return results


def _cpu_seconds(pid: int) -> float:
    # The id that clock_getcpuclockid(3) gives. It counts nanoseconds; /proc counts 10 ms ticks.
    own = time.clock_gettime((~pid << 3) | 2)
    stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    reaped_children = (int(stat[13]) + int(stat[14])) / os.sysconf("SC_CLK_TCK")
    return own + reaped_children


def _thread_seconds(pid: int) -> dict[int, float]:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return {
        int(task.name): int((task / "schedstat").read_text().split()[0]) / 1e9 for task in tasks
    }


def _resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def _open_files(pid: int) -> set[str]:
    files = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            files.add(os.readlink(descriptor))
    return files


def _address(text: str) -> IPv4Address | IPv6Address:
    words = (int(text[start : start + 8], 16) for start in range(0, len(text), 8))
    return ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
