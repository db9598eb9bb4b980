"""The scheduler and the block manager, over a cache in which each slot names its token's prefix."""

import random

import pytest

from disagg_server.worker.cache_events import BlocksRemoved, BlocksStored
from disagg_server.worker.engine import EngineInfo, Request, Sampling, Token
from disagg_server.worker.engines.counters import Counters
from disagg_server.worker.engines.torch.blocks import BlockManager
from disagg_server.worker.engines.torch.scheduler import Scheduler
from disagg_server.worker.engines.torch.sequence import Sequence

SIZE = 4
INFO = EngineInfo("test", False, 10, 1000, 4, SIZE, "")


def sequence_of(prompt, max_tokens):
    return Sequence(Request(prompt, Sampling(max_tokens=max_tokens)), INFO, frozenset())


def slot(sequence, position):
    return sequence.blocks[position // SIZE], position % SIZE


@pytest.mark.parametrize("seed", range(20))
def test_every_step_reads_its_own_prefix_and_events_describe_the_cache(seed):
    rng = random.Random(seed)
    events, cache, announced = [], {}, set()
    blocks = BlockManager(14, SIZE, events.append)
    scheduler = Scheduler(blocks, 4, 9, Counters())
    stems = [rng.choices(range(3), k=24) for _ in range(3)]
    for _ in range(30):
        prompt = rng.choice(stems)[: rng.randrange(1, 25)]
        scheduler.waiting.append(sequence_of(prompt, rng.randrange(1, 25)))

    while chunks := scheduler.schedule():
        assert len(chunks) <= 4
        assert 0 < sum(end - start for _, start, end in chunks) <= 9
        for sequence, start, end in chunks:
            cache |= {slot(sequence, at): sequence.tokens[: at + 1] for at in range(start, end)}
        for sequence, _, end in chunks:
            assert all(cache[slot(sequence, at)] == sequence.tokens[: at + 1] for at in range(end))
            if end == len(sequence.tokens) and sequence.append(Token(0)).finish_reason:
                scheduler.remove(sequence)
                blocks.free(sequence.blocks)
        for event in events:
            if isinstance(event, BlocksStored):
                assert len(event.tokens) == SIZE * len(event.hashes)
                announced |= set(event.hashes)
            elif isinstance(event, BlocksRemoved):
                assert announced >= set(event.hashes)
                announced -= set(event.hashes)
        events.clear()
        assert len(announced) == blocks.num_cached

    assert not scheduler.waiting
    assert not scheduler.running
    assert blocks.num_free == 14
    assert scheduler.num_preemptions > 0


def test_a_long_prompt_leaves_each_running_sequence_its_token():
    scheduler = Scheduler(BlockManager(100, SIZE, lambda event: None), 4, 10, Counters())
    scheduler.waiting.extend([sequence_of([1] * 50, 1), sequence_of([2], 1)])
    ((long, _, _),) = scheduler.schedule()
    scheduler.running.append(received := sequence_of([3], 5))  # as a hand-off does
    assert scheduler.schedule() == [(long, 10, 19), (received, 0, 1)]
