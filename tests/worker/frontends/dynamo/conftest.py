import asyncio
import itertools
import sys

import pytest
import yaml

from disagg_server.worker.frontends.dynamo.run import Options, load_worker
from tests.support.waiting import until
from tests.support.worker_process import INSTANT
from tests.worker.frontends.dynamo import standin
from tests.worker.frontends.dynamo.workers import Worker


@pytest.fixture(autouse=True)
def runtime(monkeypatch, tmp_path):
    for name in ("dynamo", "dynamo.llm", "dynamo.llm.exceptions", "dynamo.runtime"):
        monkeypatch.setitem(sys.modules, name, standin)
    monkeypatch.setattr(standin.DistributedRuntime, "joined", [], raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name in ("DYN_NAMESPACE", "DYN_DISCOVERY_BACKEND", "DYN_REQUEST_PLANE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
async def start(tmp_path):
    """Starts a sim worker. `flags` are its Options, and other keywords go into its YAML file."""
    from disagg_server.worker.frontends.dynamo.server import serve

    workers, numbers = [], itertools.count()

    async def start(task="prefill_and_decode", prefill=INSTANT, decode=INSTANT, flags=(), **args):
        file = tmp_path / f"{next(numbers)}.yaml"
        speeds = {"prefill_tokens_per_second": prefill, "decode_tokens_per_second": decode}
        file.write_text(yaml.safe_dump({"sim": speeds, **args}))
        given = {"engine": "sim", "host": "127.0.0.1", "extra_engine_args": file, **dict(flags)}
        loaded, role = load_worker(Options(task, **given))
        stop, joined = asyncio.Event(), standin.DistributedRuntime.joined
        number = len(joined)
        serving = asyncio.create_task(serve(loaded, role, stop, on_ready=lambda: None))

        def is_listed():
            if serving.done():
                serving.result()
            return len(joined) > number and joined[number].endpoint(role.endpoint).listed

        await until(is_listed)
        workers.append(Worker(joined[number].endpoint(role.endpoint), serving, stop))
        return workers[-1]

    yield start
    for worker in reversed(workers):
        if not worker.serving.done():
            await worker.until(requests_active=0, handoffs_held=0, handoffs_expired=0)
            await worker.stop()
