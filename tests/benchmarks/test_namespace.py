"""The checks' network namespace. Each test has a process of its own, since entering is for good."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import program

ENTER = """
import socket, threading
from interop import namespace

namespace.require(ip="iproute2")
{before}
with namespace.isolated():
    print(socket.if_nameindex())
"""


def enter(before):
    program("ip")
    command = [program("unshare"), "--user", "--map-root-user", "--net", "--mount", "true"]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("no network namespace can be made here")
    command = [sys.executable, "-c", ENTER.format(before=before)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_a_thread_that_is_about_to_end_is_waited_for():
    done = enter("threading.Timer(0.1, int).start()")
    assert done.returncode == 0, done.stderr
    assert "'lo'" in done.stdout


def test_a_thread_that_stays_is_named_as_the_cause():
    done = enter(
        "namespace._THREAD_EXIT_SECONDS = 0\n"
        "threading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    assert "other threads are running" in done.stderr
