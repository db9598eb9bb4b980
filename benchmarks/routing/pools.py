"""The proxy's own context pool, with workers that are only names."""

from disagg_server.common.clock import Clock
from disagg_server.common.config.load import parse_config
from disagg_server.proxy.routing.prefill_pool import PrefillPool
from disagg_server.proxy.routing.router import make_pool


def context_pool(num_workers: int, clock: Clock, replicas: int = 1) -> PrefillPool:
    settings = {"context_servers": {"router": "kv_cache_aware"}, "proxy": {"replicas": replicas}}
    config = parse_config(settings).config
    urls = [f"http://context-{number}.invalid:1" for number in range(num_workers)]
    pool = make_pool(config, "context", urls, clock)
    assert isinstance(pool, PrefillPool)
    return pool
