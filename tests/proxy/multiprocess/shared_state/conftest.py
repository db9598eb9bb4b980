import logging

import pytest

from disagg_server.proxy.multiprocess import quota_peers
from disagg_server.proxy.multiprocess.shared_state import channel, connection, replica, responses
from tests.proxy.multiprocess.shared_state.replicas import Replicas
from tests.support.harness import Fleet
from tests.support.store import Store


@pytest.fixture
async def store(tmp_path):
    store = Store(tmp_path)
    try:
        await store.start()
        yield store
    finally:
        store.close()


@pytest.fixture
async def replicas(store, tmp_path, caplog, monkeypatch):
    """Starts replicas in front of one fleet. They are patient with a slow machine."""
    caplog.set_level(logging.INFO, "disagg_server")
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(connection, "TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(connection, "EXPIRY_SECONDS", 30)
    monkeypatch.setattr(replica, "_CLAIM_SECONDS", 30)
    monkeypatch.setattr(replica, "_START_SECONDS", 30)
    monkeypatch.setattr(connection, "_GOODBYE_SECONDS", 10)
    monkeypatch.setattr(channel, "_ANSWER_SECONDS", 10)
    monkeypatch.setattr(quota_peers, "_SYNC_SECONDS", 30)
    monkeypatch.setattr(responses, "_PUT_SECONDS", 30)
    started = []

    async def replicas(count=2, context=1, generation=1, headers=None, **settings):
        all = Replicas(store, tmp_path, Fleet("trtllm", context, generation, {}), settings, headers)
        started.append(all)
        await all.start_workers()
        for _ in range(count):
            await all.add()
        await all.connected()
        return all

    yield replicas
    for each in started:
        await each.close()
    logged = caplog.get_records("call") + caplog.records
    assert [record for record in logged if record.levelno >= logging.ERROR] == []
