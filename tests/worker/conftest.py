import pytest

from tests.support.worker_process import running, sim


@pytest.fixture(scope="package")
def sims(tmp_path_factory):
    """Two instant workers, whose blocks differ in size, and a slow one."""
    specs = [
        sim("demo/model", "--server_role", "CONTEXT", max_seq_len=50_000),
        sim(max_seq_len=50_000, kv_cache_config={"tokens_per_block": 5}),
        sim(prefill=1000, decode=50, max_batch_size=2),
    ]
    with running(tmp_path_factory.mktemp("sims"), *specs) as workers:
        yield workers


@pytest.fixture
def context(sims):
    yield from idle_afterwards(sims[0])


@pytest.fixture
def generation(sims):
    yield from idle_afterwards(sims[1])


@pytest.fixture
def worker(context):
    return context


@pytest.fixture
def slow(sims):
    yield from idle_afterwards(sims[2])


def idle_afterwards(worker):
    yield worker
    worker.wait_for(requests_active=0, handoffs_held=0, handoffs_expired=0)
