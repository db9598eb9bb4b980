"""The reader against real workers, whose own cache hits say what is true."""

import random

import pytest

from tests.support.waiting import until
from tests.support.worker_process import running, sim


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    small = {"tokens_per_block": 4, "max_tokens": 64}
    specs = [
        sim(kv_cache_config=small),
        sim(kv_cache_config=small | {"event_buffer_max_size": 2}),
        sim(),
    ]
    with running(tmp_path_factory.mktemp("events"), *specs) as started:
        yield started


def cached(worker, prompt, salt=None):
    reply = worker.ask({"prompt": prompt, "max_tokens": 1, "cache_salt": salt})
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_the_index_predicts_every_hit_through_evictions(workers, following):
    worker, choose = workers[0], random.Random(0)
    mirror = following("trtllm", worker.url)
    hits = set()
    for _ in range(80):
        whole = [token for _ in range(choose.randint(1, 6)) for token in [choose.randint(1, 2)] * 4]
        salt = choose.choice([None, 'a"b'])
        expected = mirror.match(whole, salt=salt)
        assert cached(worker, [*whole, 0], salt) == expected
        hits.add(expected)
        await until(
            lambda whole=whole, salt=salt: (
                mirror.match(whole, salt=salt) == len(whole) and len(mirror.labels) <= 16
            )
        )
    assert {0, 4, 8, 12} <= hits
    assert (len(mirror.labels), mirror.gaps, mirror.clears) == (16, 0, 0)


async def test_an_overflow_drops_the_claims_that_it_hid_the_end_of(workers, following):
    worker = workers[1]
    mirror = following("trtllm", worker.url)
    cached(worker, [1] * 65)
    await until(lambda: mirror.match([1] * 64) == 64)
    for token in (2, 3, 4):  # these calls block the reader, too
        cached(worker, [token] * 65)
    await until(lambda: mirror.match([4] * 64) == 64)
    assert mirror.match([1] * 64) == 0
    assert mirror.gaps == 1


async def test_a_long_prompt(workers, following):
    prompt = list(range(100_000))
    cached(workers[2], prompt)
    mirror = following("trtllm", workers[2].url)
    await until(lambda: len(mirror.labels) == 3125)
    assert mirror.match(prompt) == 100_000
