from tests.proxy.tenants.conftest import shared  # noqa: F401
