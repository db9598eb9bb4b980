"""The sweep over the real sim engine, on a clock that no load on this machine can upset."""

import asyncio
import random
import selectors
from types import SimpleNamespace

import msgspec
import pytest

from disagg_server.planner.profile.client import Answer, Refused, Tick
from disagg_server.planner.profile.model import WorkerFacts
from disagg_server.planner.profile.sweep import Limits, Sweep
from disagg_server.planner.sizing.fit import sim_settings
from disagg_server.worker.engine import Request, Sampling
from disagg_server.worker.engines.embedded.engine import EmbeddedEngine
from disagg_server.worker.engines.settings import Settings
from disagg_server.worker.engines.sim import model as sim

PLAIN = {"prefill_tokens_per_second": 4000, "decode_tokens_per_second": 50}
SLOWING = PLAIN | {
    "prefill_doubles_at": 8000,
    "decode_doubles_at": 16,
    "decode_doubles_at_tokens": 10_000,
}


class Leaping(selectors.SelectSelector):
    """Where a loop would wait for its next timer, time leaps there."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


class Worker:
    def __init__(self, settings, clock, limit):
        self.engine = EmbeddedEngine(sim.SimModel(settings.sim, None), settings, "unused", None)
        self._clock, self._limit = clock, limit

    async def complete(self, seed, prompt_tokens, max_tokens):
        if prompt_tokens > self._limit:
            raise Refused("too long")
        prompt = list(random.Random(seed).randbytes(prompt_tokens))
        request = Request(prompt, Sampling(max_tokens=max_tokens, ignore_eos=True))
        sent_at, ticks = self._clock(), []
        async for _ in self.engine.generate(request):
            ticks.append(Tick(self._clock(), len(ticks) + 1))
        return Answer(sent_at, prompt_tokens, ticks)


@pytest.fixture
def measure(monkeypatch):
    selector = Leaping()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    monkeypatch.setattr(sim, "time", SimpleNamespace(monotonic=loop.time))

    def measure(settings, limits, refuses_over=10**6, **told):
        worker = Worker(msgspec.convert(settings, Settings), loop.time, refuses_over)
        facts = WorkerFacts(model="sim", simulated=True, gpus=1, parallelism="tp", **told)
        profile = loop.run_until_complete(Sweep(worker, facts, limits, lambda *_: None).run())
        return profile, worker.engine.stats()

    yield measure
    loop.close()


def sweeps(profile):
    found = {}
    for point in profile.decode:
        found.setdefault(point.prompt_tokens, []).append(point.concurrency)
    return found


@pytest.mark.parametrize("speeds", [PLAIN, SLOWING], ids=["plain", "slowing"])
def test_the_set_speeds_are_recovered(measure, speeds):
    profile, _ = measure({"sim": speeds}, Limits(max_prompt_tokens=2048), kv_tokens=6000)
    assert sim_settings(profile) == pytest.approx(speeds, rel=0.03)
    assert sweeps(profile) == {128: [1, 2, 4, 8, 16, 28], 512: [1, 2, 4, 10], 2048: [1, 2]}
    assert profile.complete
    assert not profile.notes


def test_no_prompt_that_is_timed_for_prefill_is_in_the_cache(measure):
    profile, stats = measure({"sim": PLAIN}, Limits(["prefill"]), context_limit=1024)
    assert stats["prompt_tokens_cached"] == 0
    assert [point.prompt_tokens for point in profile.prefill] == [128, 256, 512, 952]
    assert [point.tokens_per_second for point in profile.prefill] == pytest.approx([4000] * 4)
    assert not profile.decode


def test_a_batch_limit_that_nobody_told_is_found(measure):
    profile, _ = measure({"sim": PLAIN, "max_batch_size": 3}, Limits(["decode"], 128))
    assert sweeps(profile)[128] == [1, 2, 3]
    assert [each.inter_token_seconds for each in profile.decode] == pytest.approx([0.02] * 6)
    assert profile.notes == ("With prompts of 32 tokens, 4 answers did not run at once.",)
    assert profile.worker.max_batch_size == 3


def test_without_a_prefix_cache_answers_grow_until_they_overlap(measure):
    settings = {"sim": PLAIN, "kv_cache_config": {"enable_block_reuse": False}}
    profile, _ = measure(settings, Limits(["decode"], 2048, max_concurrency=4))
    assert sweeps(profile)[2048] == [1, 2, 4]


def test_prompts_stop_where_they_are_refused_or_slow(measure):
    refused, _ = measure({"sim": PLAIN}, Limits(["prefill"]), refuses_over=300)
    assert refused.notes == ("Prompts of 512 tokens were refused: too long",)
    assert refused.worker.context_limit is None
    slow, _ = measure({"sim": {"prefill_tokens_per_second": 100}}, Limits(["prefill"]))
    assert slow.prefill[-1].prompt_tokens == 512
    assert "which took 5.1 s" in slow.notes[0]
