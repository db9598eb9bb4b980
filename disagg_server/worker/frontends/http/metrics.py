"""A worker's /metrics, for Prometheus. It is read from the engine when it is scraped."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_LATEST
from prometheus_client.registry import Collector
from starlette.responses import Response

from disagg_server.worker.engine import Engine

PREFIX = "disagg_worker_"
# By their keys in `Engine.stats` and `Load`. An engine that lacks a key has no such metric.
COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens that this worker computed.",
    "prompt_tokens_cached": "Prompt tokens that it found in its prefix cache.",
    "prompt_tokens_received": "Prompt tokens that came with a hand-off.",
    "tokens_generated": "Output tokens.",
    "handoffs_claimed": "Hand-offs that a generation worker claimed.",
    "handoffs_expired": "Hand-offs that nobody claimed in time.",
    "steps": "Forward passes.",
    "preemptions": "Sequences that lost their KV cache because it was full.",
    "kv_ipc_received_bytes": "KV cache copied from context workers by CUDA IPC.",
    "kv_tcp_received_bytes": "KV cache received from context workers over TCP.",
}
GAUGES = {
    "requests_running": "Requests in the batch.",
    "requests_waiting": "Requests that wait for the batch, for KV cache or for a transfer.",
    "kv_blocks_used": "KV cache blocks that requests and hand-offs hold.",
    "kv_blocks": "KV cache blocks in all.",
    "prefix_cache_tokens": "Tokens whose KV cache can be reused.",
    "handoffs_held": "Hand-offs that wait to be claimed.",
}


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        load = self._engine.load()
        # Prometheus keeps the ending `_total` for counters.
        values = {**self._engine.stats(), **asdict(load), "kv_blocks": load.kv_blocks_total}
        for family, described in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
            for key, description in described.items():
                if key in values:
                    yield family(PREFIX + key, description, float(values[key]))


def metrics_response(engine: Engine) -> Response:
    return Response(generate_latest(_EngineCollector(engine)), media_type=CONTENT_TYPE_LATEST)
