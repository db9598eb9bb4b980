import logging

import pytest

from disagg_server.proxy.dialects.sglang import Sglang
from tests.proxy.models.fleets import Cluster
from tests.support.scripted.sglang import HEALTH_SECONDS
from tests.support.waiting import until


@pytest.fixture
async def cluster(caplog, monkeypatch):
    """Starts groups of workers and their proxy. `later` are started but not listed."""
    monkeypatch.setattr(Sglang, "health_seconds", HEALTH_SECONDS)
    groups, clusters = [], []

    async def start(*listed, later=(), down=(), **settings):
        groups.extend((*listed, *later))
        for worker in (worker for group in groups for worker in group.workers):
            if worker not in down:
                await worker.start()
        clusters.append(started := Cluster(listed, settings))
        started.groups = groups
        if not down:
            await started.proxy.ready()
        return started

    yield start
    try:
        for each in clusters:
            await until(lambda each=each: each.proxy.in_flight() == 0)
        assert [misuse for group in groups for misuse in group.kv.misuses] == []
        assert [crash for g in groups for worker in g.workers for crash in worker.crashes] == []
        logged = caplog.get_records("call") + caplog.records
        assert [record for record in logged if record.levelno >= logging.ERROR] == []
    finally:
        for worker in (worker for group in groups for worker in group.workers):
            await worker.close()
        for each in clusters:
            await each.proxy.close()
