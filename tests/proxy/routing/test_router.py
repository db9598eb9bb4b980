import pytest

from disagg_server.common.config.load import parse_config
from disagg_server.common.config.routers import ROUTER_TYPES
from disagg_server.proxy.routing.registry import POOL_FACTORIES, block_tokens


@pytest.mark.parametrize("kind", ["kv_cache_aware", "conversation"])
def test_the_index_takes_its_block_from_the_router(kind):
    data = {"context_servers": {"router": {"type": kind, "tokens_per_block": 128}}}
    assert block_tokens(parse_config(data, {}).config) == 128


def test_every_router_type_has_a_factory():
    assert POOL_FACTORIES.keys() == ROUTER_TYPES.keys()
