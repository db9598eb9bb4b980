from tests.support.worker_legs import prefilled
from tests.support.worker_process import running, sim


def cached(worker, prompt, **extra):
    reply = worker.ask({"prompt": prompt, "max_tokens": 1, **extra})
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_whole_blocks_of_a_shared_prefix_are_reused(worker):
    body = {"prompt": "A" * 32 + "B" * 32 + "C" * 32}
    cold = worker.ask(body)
    with worker.counting() as change:
        assert worker.ask(body)["choices"] == cold["choices"]
    # Not the last block: its last token has to be computed to get the first new one.
    assert (change["prompt_tokens_cached"], change["prompt_tokens_computed"]) == (64, 32)
    assert cached(worker, "A" * 32 + "B" * 31 + "xx") == 32
    assert cached(worker, "B" * 32 + "C" * 33) == 0  # the same blocks, after other text


def test_salts_keep_caches_apart(worker):
    salts = [None, "a", "b", "", "a", None]
    assert [cached(worker, "S" * 40, cache_salt=salt) for salt in salts] == [0, 0, 0, 0, 32, 32]


def test_a_generation_worker_remembers_what_it_received_and_generated(context, generation):
    reply = generation.ask(prefilled(context, {"prompt": "R" * 12, "max_tokens": 9}))
    follow_up = {"prompt": "R" * 12 + reply["choices"][0]["text"] + "And then?"}
    warm = generation.ask(follow_up)
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 20
    assert warm["choices"] == context.ask(follow_up)["choices"]


def test_the_cache_is_bounded_and_can_be_switched_off(tmp_path):
    small = sim(kv_cache_config={"tokens_per_block": 4, "max_tokens": 16})
    off = sim(kv_cache_config={"enable_block_reuse": False})
    with running(tmp_path, small, off) as (worker, forgetful):
        assert [cached(worker, letter * 9) for letter in "aba"] == [0, 0, 8]
        assert cached(worker, "c" * 5) == 0  # evicts the end of the least recently used chain
        assert [cached(worker, letter * 9) for letter in "ab"] == [8, 4]
        assert [cached(worker, "d" * 100) for _ in range(2)] == [0, 16]
        assert worker.stats()["prefix_cache_tokens"] == 16
        assert [cached(forgetful, "a" * 100) for _ in range(2)] == [0, 0]
