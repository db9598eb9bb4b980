"""The CPU time that `local_prefill: auto` takes to choose a request's workers, by fleet size."""

import random
import statistics
import time
from collections import deque
from collections.abc import Iterator

from disagg_server.common.config.load import parse_config
from disagg_server.common.core.roles import ROLES
from disagg_server.planner.simulator.clock import SimClock
from disagg_server.proxy.routing.lease import Lease
from disagg_server.proxy.routing.prompt import Prompt, block_hashes
from disagg_server.proxy.routing.registry import make_pool
from disagg_server.proxy.routing.request import RoutingRequest
from disagg_server.proxy.routing.router import Router
from disagg_server.proxy.tuning import tune_process

_FLEETS = ((2, 12), (20, 80), (200, 800))
_BLOCKS, _SHARED_BLOCKS, _BLOCK_TOKENS = 128, 2, 256  # as 32k tokens of text are indexed
_CONVERSATIONS_PER_WORKER, _TURN_SECONDS, _SAMPLES = 4, 20, 1000


def placement_cost() -> Iterator[str]:
    tune_process()
    yield "\nWith local_prefill: auto, choosing both workers for 32k tokens of text:\n"
    yield "| Workers | New conversation (ms) | Next turn (ms) |"
    for counts in _FLEETS:
        new, later = _medians(counts)
        yield f"| {counts[0]} + {counts[1]} | {new:.2f} | {later:.2f} |"


def _medians(counts: tuple[int, int]) -> list[float]:
    """Each conversation has two turns, and each generation worker decodes one at a time."""
    config, clock = parse_config({"proxy": {"local_prefill": "auto"}}).config, SimClock()
    context, generation = (
        make_pool(config, role, [f"http://{role}-{n}.invalid:1" for n in range(count)], clock)
        for role, count in zip(ROLES, counts, strict=True)
    )
    router, draw = Router(config, context, generation, clock), random.Random(0)
    live = _CONVERSATIONS_PER_WORKER * counts[1]
    paused, decoding = deque[Prompt](), deque[Lease]()
    new, later = list[float](), list[float]()

    def route(prompt: Prompt) -> float:
        clock.run(clock.time() + _TURN_SECONDS / live / 2)
        start = time.thread_time()
        lease, skip_prefill = router.reserve(RoutingRequest(4 * prompt.tokens, prompt))
        prefill = None if skip_prefill else context.lease(RoutingRequest(4 * prompt.tokens, prompt))
        spent = time.thread_time() - start
        if prefill is not None:
            prefill.release()
        decoding.append(lease)
        if len(decoding) > counts[1]:
            decoding.popleft().finish()
        return 1000 * spent

    while len(later) < _SAMPLES:
        own = (draw.getrandbits(31) for _ in range(_BLOCKS - _SHARED_BLOCKS))
        hashes = block_hashes([*range(_SHARED_BLOCKS), *own], 1)
        paused.append(Prompt.of_blocks(hashes, _BLOCK_TOKENS, _BLOCKS * _BLOCK_TOKENS + 1))
        new.append(route(paused[-1]))
        if len(paused) > live:
            later.append(route(paused.popleft()))
    return [statistics.median(each[-_SAMPLES:]) for each in (new, later)]
