"""A worker's /metrics. The torch engine's own series are read in its tests."""

import subprocess

from tests.support.programs import program
from tests.support.scrape import Scrape
from tests.support.worker_legs import prefilled


def test_metrics_follow_a_handoff(context, generation):
    def read(worker, name):
        return Scrape(worker.http.get("/metrics").text)(f"disagg_worker_{name}")

    before = read(generation, "prompt_tokens_received_total")
    leg = prefilled(context, {"prompt": [1, 2, 3], "max_tokens": 2})
    assert (read(context, "handoffs_held"), read(context, "kv_blocks_used")) == (1, 1)
    generation.ask(leg)
    assert read(context, "handoffs_held") == 0
    assert read(generation, "prompt_tokens_received_total") == before + 3


def test_promtool_finds_no_fault(worker):
    text = worker.http.get("/metrics").text
    assert "disagg_worker_requests_running" in text
    command = [program("promtool"), "check", "metrics"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
