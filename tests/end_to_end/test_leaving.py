"""Real worker processes hold no KV for clients that left, or for siblings that were cancelled."""

import json
import socket

import httpx
import pytest

from tests.end_to_end.proxy_process import proxy
from tests.support.waiting import until_sync
from tests.support.worker_process import running, sim


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with running(tmp_path_factory.mktemp("workers"), sim(), sim()) as workers:
        yield workers


def leave_early(url, context, count):
    """Clients leave in turn at once, and as soon as the context worker has their request."""
    host, port = url.removeprefix("http://").split(":")
    body = json.dumps({"prompt": "hi"}).encode()
    for number in range(count):
        before = context.stats()["prompt_tokens_computed"]
        with socket.create_connection((host, int(port))) as client:
            head = b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body)
            client.sendall(head + body)
            if number % 2:
                until_sync(lambda before=before: context.stats()["prompt_tokens_computed"] > before)


def is_idle(info):
    loads = [load for role in info["in_flight"].values() for load in role.values()]
    return not info["admitted_requests"] and not any(loads)


def test_through_the_proxy(tmp_path, workers):
    context, generation = workers
    with proxy(tmp_path, context.url, generation.url) as url, context.counting() as counts:
        leave_early(url, context, 200)
        with httpx.Client(trust_env=False) as http:
            for _ in range(20):
                reply = http.post(url + "/v1/completions", json={"prompt": ["hi"] * 8 + [""]})
                assert reply.status_code == 400
            # Or the worker might look clean only because the proxy has more to send it.
            until_sync(lambda: is_idle(http.get(url + "/cluster_info").json()))
        context.wait_for(requests_active=0, handoffs_held=0, handoffs_expired=0)
    assert counts["handoffs_claimed"] > 0
