"""The proxy's own context pool and its queue, with workers that are only names."""

from disagg_server.common.clock import Clock
from disagg_server.common.config.load import parse_config
from disagg_server.proxy.routing.pool import Pool
from disagg_server.proxy.routing.prefill_queue import PrefillQueue
from disagg_server.proxy.routing.registry import make_pool
from disagg_server.proxy.routing.router import Router


def context_pool(num_workers: int, clock: Clock, replicas: int = 1) -> tuple[Pool, PrefillQueue]:
    settings = {"context_servers": {"router": "kv_cache_aware"}, "proxy": {"replicas": replicas}}
    config = parse_config(settings).config
    urls = [f"http://context-{number}.invalid:1" for number in range(num_workers)]
    pool = make_pool(config, "context", urls, clock)
    queue = Router(config, pool, make_pool(config, "generation", (), clock), clock).queue
    assert queue is not None
    return pool, queue
