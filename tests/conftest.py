import gc
import logging

import pytest
import uvloop
from hypothesis import HealthCheck, settings

from disagg_server.proxy.pipeline import sequential
from tests.support.quick import QuickRun
from tests.support.scripted.server import Server

# A verdict must depend neither on luck nor on how busy the machine is.
settings.register_profile(
    "repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="See tests/support/quick.py.")


def pytest_configure(config):
    if config.getoption("quick"):
        config.pluginmanager.register(QuickRun())


def pytest_collection_finish():
    """A full collection over all that is imported would stall a proxy past a test's limits."""
    gc.collect()
    gc.freeze()


def pytest_asyncio_loop_factories(config, item):
    """Tests run on the event loop that the product runs on."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def log_levels_are_restored():
    """A command that a test runs in this process sets them, and would silence later tests."""
    levels = {log: log.level for log in map(logging.getLogger, (None, "disagg_server"))}
    yield
    for log, level in levels.items():
        log.setLevel(level)


@pytest.fixture(autouse=True)
def every_scripted_handler_runs():
    Server.never_ran.clear()
    yield
    assert Server.never_ran == []


@pytest.fixture(autouse=True)
def short_waits_for_abandoned_legs(monkeypatch):
    """Many tests leave a leg that never ends. Those of the waits themselves set their own."""
    monkeypatch.setattr(sequential, "_TRANSFER_SECONDS", 0.25)
    monkeypatch.setattr(sequential, "_UNSTREAMED_SECONDS", 0)
