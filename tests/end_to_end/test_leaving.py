"""Real worker processes hold no KV for clients that left, or for siblings that were cancelled."""

import json
import socket
import time

import httpx
import pytest

from tests.end_to_end.proxy_process import proxy
from tests.support.worker_process import running, sim


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with running(tmp_path_factory.mktemp("workers"), sim(), sim()) as workers:
        yield workers


def leave_early(url, count, **extra):
    host, port = url.removeprefix("http://").split(":")
    body = json.dumps({"prompt": "hi", **extra}).encode()
    for i in range(count):
        with socket.create_connection((host, int(port))) as client:
            head = b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body)
            client.sendall(head + body)
            time.sleep(i % 20 / 5000)


def test_through_the_proxy(tmp_path, workers):
    context, generation = workers
    with proxy(tmp_path, context.url, generation.url) as url, context.counting() as counts:
        leave_early(url, 200)
        with httpx.Client(trust_env=False) as http:
            for _ in range(20):
                reply = http.post(url + "/v1/completions", json={"prompt": ["hi"] * 8 + [""]})
                assert reply.status_code == 400
        context.wait_for(requests_active=0, handoffs_held=0, handoffs_expired=0)
    assert counts["handoffs_claimed"] > 0
