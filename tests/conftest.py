import uvloop


def pytest_asyncio_loop_factories(config, item):
    """Tests run on the event loop that the product runs on."""
    return {"uvloop": uvloop.new_event_loop}
