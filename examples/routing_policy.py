"""A routing policy of one's own: a filter that isolates tenants, and a scorer that likes hits.

routing_policy.yaml names these two classes. To serve with them:

    PYTHONPATH=examples disagg-server disaggregated -c examples/routing_policy.yaml

Running this file needs no workers. It compares the scorer with round robin in the simulator:

    python examples/routing_policy.py
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from disagg_server.api import RequestView, WorkerView


class TenantWorkers:
    """A filter: a tenant may use only its own workers, and an unknown tenant gets a 503."""

    headers = ("x-tenant",)

    def __init__(self, tenants: dict[str, list[str]]) -> None:
        self.urls = {tenant: set(urls) for tenant, urls in tenants.items()}

    def keep(self, request: RequestView, workers: Sequence[WorkerView]) -> list[WorkerView]:
        allowed = self.urls.get(request.headers.get("x-tenant", ""), set())
        return [worker for worker in workers if worker.url in allowed]


class LeastPrefill:
    """A scorer: the tokens that a worker would compute, plus a price for each request it has."""

    def __init__(self, tokens_per_request: float = 2000) -> None:
        self.price = tokens_per_request

    def costs(self, request: RequestView, workers: Sequence[WorkerView]) -> list[float]:
        return [
            request.prompt_tokens - worker.cached_tokens + self.price * worker.requests_in_flight
            for worker in workers
        ]


def write_trace(path: Path) -> None:
    """Sixty conversations of two tenants. Each turn adds a block of 512 tokens to its prompt."""
    draw, turns = random.Random(0), [0] * 60
    with path.open("w") as file:
        for number in range(300):
            chat = draw.randrange(len(turns))
            turns[chat] += 1
            blocks = [1000 * chat + block for block in range(8 + turns[chat])]
            row = {
                "timestamp": 100 * number,
                "input_length": 512 * len(blocks),
                "output_length": 50,
                "hash_ids": blocks,
                "x-tenant": ("red", "blue")[chat % 2],
            }
            print(json.dumps(row), file=file)


def main() -> None:
    here = Path(__file__).resolve()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.jsonl"
        write_trace(trace)
        command = [sys.executable, "-m", "disagg_server", "simulate", "--trace", str(trace)]
        command += ["-c", str(here.with_suffix(".yaml")), "--policies", "round_robin,config"]
        command += ["--no_capacity", "--no_plot"]
        path = os.pathsep.join([str(here.parent), *sys.path])
        subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)


if __name__ == "__main__":
    main()
