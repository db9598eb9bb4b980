import pytest

from tests.proxy.models.conftest import cluster  # noqa: F401
from tests.proxy.tenants.callers import OPERATOR, key, tenants


@pytest.fixture
def shared(start):
    """A fleet with the tenants `a` and `b`. Requests are the operator's unless they have a key."""

    async def shared(engine="vllm", *counts, a=None, b=None, proxy=None, prepare=None, **settings):
        proxy = {"api_keys": [OPERATOR], **tenants(a=a or {}, b=b or {}), **(proxy or {})}
        fleet = await start(engine, *counts, run=False, proxy=proxy, **settings)
        for worker in fleet.workers:
            if prepare:
                prepare(worker)
            await worker.start()
        await fleet.launch().ready()
        fleet.proxy.http.headers.update(key(OPERATOR))
        fleet.check_after = True
        return fleet

    return shared
