import pytest

from tests.support.worker_process import running, sim
from tests.worker.frontends.grpc.client import Client

KEY = "secret"


@pytest.fixture(scope="package")
def workers(tmp_path_factory):
    """Simulated ones: an HTTP worker, and three gRPC workers."""
    folder = tmp_path_factory.mktemp("grpc")
    shared = {"max_seq_len": 50_000, "internal_request_auth_key": KEY}
    shared["kv_cache_config"] = {"max_tokens": 50_000}  # also the room for hand-offs
    shared["cache_transceiver_config"] = {"kv_transfer_timeout_ms": 600_000}
    first = [
        sim(**shared),
        sim("demo/model", "--grpc", max_body_bytes=6 << 20, **shared),
        sim("--grpc", decode=100, max_batch_size=1),
    ]
    with running(folder, *first) as (context, plain, narrow):
        flags = "--grpc", "--remote-prefill-endpoint", context.url
        with running(folder, sim(*flags, **shared)) as (split,):
            yield {"context": context, "plain": plain, "narrow": narrow, "split": split}


@pytest.fixture
def context(workers):
    yield workers["context"]
    workers["context"].wait_for(requests_active=0, handoffs_held=0, handoffs_expired=0)


@pytest.fixture
def plain(workers):
    with Client(workers["plain"]) as client:
        yield client


@pytest.fixture
def split(workers):
    with Client(workers["split"]) as client:
        yield client


@pytest.fixture
def narrow(workers):
    """It has room for one request, so a second is answered only once the first has left."""
    with Client(workers["narrow"]) as client:
        yield client


@pytest.fixture(params=["plain", "split"])
def client(request, workers, context):
    """Without remote prefill, and with it."""
    with Client(workers[request.param]) as client:
        yield client
