"""A network and a mount table of our own, in which fixed addresses and paths meet nobody's."""

import asyncio
import ctypes
import os
import shutil
import subprocess
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from benchmarks.failures import Failed
from interop.servers import wait_for

_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
_THREAD_EXIT_SECONDS = 5


def require(**packages: str) -> None:
    """Each keyword is a program, and its value the Debian package that has it."""
    os.environ["PATH"] += os.pathsep + "/usr/sbin"
    for program, package in packages.items():
        if shutil.which(program) is None:
            raise click.ClickException(f"{program} is not installed. On Debian it is in {package}.")


def run_isolated(check: Callable[[], Coroutine[None, None, None]]) -> None:
    with isolated():
        asyncio.run(check())


@contextmanager
def isolated() -> Iterator[None]:
    """Moves this process for good. It has only `lo` there, and an empty /run."""
    # Only a process with one thread may do so, and a thread that was joined may not have left yet.
    if not wait_for(lambda: len(os.listdir("/proc/self/task")) == 1, _THREAD_EXIT_SECONDS):
        raise click.ClickException("cannot make a network namespace: other threads are running.")
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWUSER | _CLONE_NEWNS | _CLONE_NEWNET):
        raise click.ClickException(
            f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}. "
            "This check needs Linux, with user namespaces allowed."
        )
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    try:
        run("mount", "--make-rprivate", "/")
        run("mount", "-t", "tmpfs", "tmpfs", "/run")
        run("ip", "link", "set", "lo", "up")
        yield
    except* Failed as failures:
        raise click.ClickException("; ".join(map(str, failures.exceptions))) from None


def run(*command: str | Path, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    if done.returncode != 0:
        raise Failed(f"`{' '.join(map(str, command))}` failed: {done.stderr.strip()[-2000:]}")
    return done.stdout


def confirm(holds: object, what: str, found: object = "") -> None:
    if not holds:
        raise Failed(f"not so: {what}. {found}")
    click.echo(f"ok  {what}")
