"""The proxy as its users run it: a process of its own, started from the command line."""

import json
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.waiting import until_sync


@contextmanager
def proxy(folder, context, generation, *flags, **settings):
    """Yields its URL once it is ready."""
    with proxy_process(folder, context, generation, *flags, **settings) as (url, process, _):
        yield url
        process.send_signal(signal.SIGINT)  # SIGTERM would have it serve on for a while


@contextmanager
def proxy_process(folder, context, generation, *flags, **settings):
    """Yields its URL, its process and a reader of its log. The block must tell it to stop."""
    folder = Path(tempfile.mkdtemp(prefix="proxy-", dir=folder))
    sections = {
        "context_servers": {"urls": [context]},
        "generation_servers": {"urls": [generation]},
    }
    (folder / "config.yaml").write_text(json.dumps({"port": 0, **sections, **settings}))
    command = [sys.executable, "-m", "disagg_server", "disaggregated", "-c", "config.yaml"]
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            [*command, "--report_addr", "address", *flags], cwd=folder, stdout=log, stderr=log
        )
    read_log = (folder / "log").read_text
    try:
        until_sync((folder / "address").exists, read_log)
        url = "http://" + (folder / "address").read_text().strip()
        with httpx.Client(trust_env=False) as http:
            until_sync(lambda: http.get(url + "/health").status_code == 200, read_log)
        yield url, process, read_log
        assert process.wait(60) == 0
        assert "Traceback" not in read_log(), read_log()
    finally:
        process.kill()
        process.wait()
