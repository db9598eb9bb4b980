"""As much of ai-dynamo-runtime 1.6.1 as the worker uses, in one process.

The real one pins pydantic, so it stays out of this environment; `scripts/interop dynamo` runs it.
Like the real one, this takes only the documented arguments, and carries only JSON.
"""

import asyncio
import enum
import itertools
import json
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

ModelInput = enum.Enum("ModelInput", "Text Tokens")
ModelType = enum.Flag("ModelType", "Chat Completions Prefill")
WorkerType = enum.Enum("WorkerType", "Aggregated Prefill Decode")


class InvalidArgument(Exception):
    pass


class EngineShutdown(Exception):
    pass


class HttpError(Exception):
    def __init__(self, code, message):
        super().__init__(f"HTTP {code}: {message}")
        self.code = code


def over_the_wire(value):
    return json.loads(json.dumps(value, allow_nan=False))


@dataclass(slots=True)
class ModelRuntimeConfig:
    context_length: int | None = None
    total_kv_blocks: int | None = None
    max_num_seqs: int | None = None
    enable_local_indexer: bool = True
    kv_event_publishing_enabled: bool | None = None


class Context:
    def __init__(self):
        self._stopped = asyncio.Event()

    def id(self):
        return f"request-{id(self):x}"

    def is_stopped(self):
        return self._stopped.is_set()

    def stop_generating(self):
        self._stopped.set()

    def async_killed_or_stopped(self):
        return asyncio.ensure_future(self._stopped.wait())


class DistributedRuntime:
    joined: list  # every runtime of the test in hand

    def __init__(self, event_loop, discovery_backend, request_plane):
        if discovery_backend not in ("kubernetes", "etcd", "file", "mem"):
            raise Exception(f"Unknown key-value store type '{discovery_backend}'")
        assert request_plane in ("tcp", "nats")
        self.endpoints, self.routes, self.down = {}, {}, asyncio.Event()
        self.joined.append(self)

    def endpoint(self, path):
        _, _, _ = path.removeprefix("dyn://").split(".")
        return self.endpoints.setdefault(path, Endpoint(self, path))

    def register_engine_route(self, route_name, callback):
        self.routes[route_name] = callback

    def shutdown(self):
        self.down.set()


@dataclass(eq=False)
class Endpoint:
    runtime: DistributedRuntime
    path: str
    handler: object = None
    listed: bool = False
    model: SimpleNamespace | None = None
    blocks: Counter = field(default_factory=Counter)  # the router's view: it counts stores
    stores: list = field(default_factory=list)
    loads: list = field(default_factory=list)

    def connection_id(self):
        return id(self)

    async def serve_endpoint(self, handler):
        self.handler, self.listed = handler, True
        await self.runtime.down.wait()

    async def unregister_endpoint_instance(self):
        self.listed = False

    async def client(self):
        return Client(self.runtime.joined, self.path)

    async def call(self, request, context):
        async for chunk in self.handler(over_the_wire(request), context=context):
            yield over_the_wire(chunk)


class Client:
    def __init__(self, runtimes, path):
        self._runtimes, self._path, self._turns = runtimes, path, itertools.count()

    def _instances(self):
        found = (runtime.endpoints.get(self._path) for runtime in self._runtimes)
        return [endpoint for endpoint in found if endpoint and endpoint.listed]

    def instance_ids(self):
        return [endpoint.connection_id() for endpoint in self._instances()]

    async def round_robin(self, request, annotated=True, context=None):
        instances = self._instances()
        chunks = instances[next(self._turns) % len(instances)].call(request, context or Context())
        return (SimpleNamespace(data=lambda chunk=chunk: chunk) async for chunk in chunks)


async def register_model(
    model_input,
    model_type,
    endpoint,
    model_path,
    model_name=None,
    *,
    worker_type,
    kv_cache_block_size=None,
    runtime_config=None,
    ignore_weights=False,
):
    endpoint.model = SimpleNamespace(**locals())


class KvEventPublisher:
    def __init__(self, endpoint, *, kv_block_size, enable_local_indexer=False):
        self._endpoint, self._size = endpoint, kv_block_size

    def publish_stored(
        self, token_ids, num_block_tokens, block_hashes, parent_hash=None, *, cache_salt=None
    ):
        assert isinstance(token_ids, list)
        assert len(token_ids) == sum(num_block_tokens)
        assert num_block_tokens == [self._size] * len(block_hashes)
        assert all(-(2**63) <= each < 2**63 for each in block_hashes)
        assert parent_hash is None or self._endpoint.blocks[parent_hash]
        self._endpoint.blocks.update(block_hashes)
        self._endpoint.stores.append((token_ids, cache_salt))

    def publish_removed(self, block_hashes):
        assert all(self._endpoint.blocks[each] for each in block_hashes)
        self._endpoint.blocks -= Counter(block_hashes)

    def shutdown(self):
        self._endpoint = None


class WorkerMetricsPublisher:
    async def create_endpoint(self, endpoint):
        self._endpoint = endpoint

    def publish(self, dp_rank=None, active_decode_blocks=None, kv_used_blocks=None):
        self._endpoint.loads.append(kv_used_blocks)
