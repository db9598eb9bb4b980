import pytest

from tests.proxy.http.page.browser import Page, chromium
from tests.proxy.http.page.gateway import Gateway
from tests.proxy.multiprocess.shared_state.conftest import replicas, store  # noqa: F401


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as driver:
        yield driver


@pytest.fixture
async def gateway():
    gateway = await Gateway().start()
    yield gateway
    await gateway.close()
    assert gateway.crashes == []


@pytest.fixture
def page(driver):
    """After the test, it must have raised nothing and asked no other origin for anything."""
    page = Page(driver)
    yield page
    driver.get("about:blank")
    driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    requested = [url for url in page.requested() if not url.startswith("data:")]
    assert page.complaints() == []
    assert any("/status?" in url for url in requested)
    assert [url for url in requested if not url.startswith(f"{page.origin}/")] == []
