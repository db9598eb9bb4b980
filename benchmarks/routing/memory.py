"""The memory that a million indexed blocks take."""

import multiprocessing
import os
import random
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.failures import Failed
from benchmarks.routing.pools import context_pool
from benchmarks.verdict import Verdict
from disagg_server.common.core.kv_events import Label, Stored
from disagg_server.planner.simulator.clock import SimClock
from disagg_server.proxy.routing.prompt import Prompt, block_hashes
from disagg_server.proxy.routing.request import RoutingRequest

_PROMPTS, _BLOCKS, _BLOCK_TOKENS = 4000, 250, 32
_MAX_MB = 200
_CASES = (
    ("routed to 8 workers", 8, None),
    ("routed to 1,000 workers", 1000, None),
    ("from events with 64-bit hashes", 8, int),
    ("from events with SHA-256 hashes", 8, bytes),
)


def memory() -> Iterator[str | Verdict]:
    yield "Resident growth of a fresh process. Blocks in events were routed first, as in service."
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        for name, num_workers, labels in _CASES:
            megabytes = processes.submit(_growth, num_workers, labels).result() / 1e6
            yield Verdict(
                f"{_PROMPTS * _BLOCKS:,} blocks, {name}",
                f"{megabytes:.0f} MB",
                f"under {_MAX_MB} MB",
                megabytes < _MAX_MB,
            )


def _growth(num_workers: int, label_type: type | None) -> int:
    pool, draw = context_pool(num_workers, SimClock())[0], random.Random(0)
    assert pool.index is not None

    def label() -> Label:
        return draw.getrandbits(64) if label_type is int else draw.randbytes(32)

    before = _resident_bytes()
    for number in range(_PROMPTS):
        worker = pool.workers[number % num_workers]
        blocks = [[number * _BLOCKS + block] * _BLOCK_TOKENS for block in range(_BLOCKS)]
        tokens = [token for block in blocks for token in block]
        prompt = Prompt.of_blocks(block_hashes(tokens, _BLOCK_TOKENS), _BLOCK_TOKENS, len(tokens))
        lease = pool.charge(worker, RoutingRequest(len(tokens), prompt))
        if label_type is not None:
            pool.index.apply(worker, Stored(None, [label() for _ in blocks], blocks))
        lease.finish()
    if len(pool.index) != _PROMPTS * _BLOCKS:
        raise Failed(f"the index holds {len(pool.index):,} blocks of {_PROMPTS * _BLOCKS:,}")
    return _resident_bytes() - before


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
