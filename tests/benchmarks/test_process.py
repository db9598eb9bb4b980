import os
import sys
from pathlib import Path

import pytest

from benchmarks.process import Process
from tests.support.waiting import until_sync

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# All the work is done in a child's thread, which has ended by the time that anyone looks.
SERVER = """
import os, socket, threading, time

def burn():
    while time.thread_time() < 0.2:
        pass

if os.fork() == 0:
    thread = threading.Thread(target=burn)
    thread.start()
    thread.join()
    listener = socket.create_server(("127.0.0.1", 0))
    print(os.getpid(), listener.getsockname()[1], flush=True)
time.sleep(60)
"""


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def test_descendants_are_pinned_measured_and_ended(tmp_path):
    core, log = max(os.sched_getaffinity(0)), tmp_path / "log"
    process = Process([sys.executable, "-c", SERVER], core, log)
    try:
        until_sync(lambda: log.read_text().endswith("\n"))
        child, port = map(int, log.read_text().split())
        assert os.sched_getaffinity(child) == {core}
        assert process.cpu_seconds() >= 0.2
        assert [(str(host), number) for host, number in process.listeners()] == [
            ("127.0.0.1", port)
        ]
        assert process.obituary() is None
    finally:
        process.kill()
    until_sync(lambda: has_ended(child))


def test_an_early_exit_is_reported_with_its_output(tmp_path):
    command = [sys.executable, "-c", "raise SystemExit('bad config')"]
    process = Process(command, min(os.sched_getaffinity(0)), tmp_path / "log")
    assert until_sync(process.obituary) == "ended with status 1: bad config"
    process.kill()
