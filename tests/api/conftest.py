import asyncio

import uvloop


def pytest_asyncio_loop_factories(config, item):
    """An embedded proxy runs on whichever event loop its host has."""
    if item.path.name == "test_embedding.py":
        return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
    return None
