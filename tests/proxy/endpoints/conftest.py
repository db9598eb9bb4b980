import pytest


@pytest.fixture
async def connect():
    """Makes an agent of one of the two classes, and closes it after the test."""
    agents = []

    def connect(api, fleet, key="none"):
        agents.append(api(str(fleet.proxy.http.base_url).rstrip("/"), key))
        return agents[-1]

    yield connect
    for agent in agents:
        await agent.sdk.close()
