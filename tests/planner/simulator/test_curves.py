import pytest

from disagg_server.planner.simulator.curves import Curves
from tests.planner.profiles import curves, profile


def attention(tokens):
    return 0.02 + tokens / 10_000 + (tokens / 10_000) ** 2


@pytest.mark.parametrize("tokens", [10, 128, 700, 5000, 30_000, 50_000])
def test_prefill_follows_the_formula_between_and_beyond_its_points(tokens):
    worker = curves(first=attention, lengths=[128 << n for n in range(9)])
    assert worker.prefill_seconds(tokens, 0) == pytest.approx(attention(tokens), rel=0.06)


def test_a_cached_prefix_saves_its_own_time_but_is_still_attended_to():
    worker = curves(first=attention, lengths=[128 << n for n in range(9)])
    expected = attention(16384) - attention(8192) + 0.02
    assert worker.prefill_seconds(16384, 8192) == pytest.approx(expected, rel=0.01)


def test_prompts_that_run_side_by_side_share_the_worker_but_not_the_wait():
    worker = curves(lanes=4, gpus=4, parallelism="dep")
    assert worker.prefill_seconds(1000, 0) == pytest.approx(0.25)
    assert worker.prefill_delay(1000, 0) == pytest.approx(0.75)


@pytest.mark.parametrize(("size", "context"), [(1, 100), (5, 400), (48, 7000), (200, 20_000)])
def test_decode_follows_the_formula_between_and_beyond_its_points(size, context):
    def step(size, context):
        return 0.01 + size * (1e-4 + context * 1e-7)

    assert curves(step=step).step_seconds(size, size * context) == pytest.approx(
        step(size, context)
    )


def test_noise_never_makes_a_larger_batch_faster():
    worker = curves(step=lambda size, _: {1: 0.01, 2: 0.03, 4: 0.02}[size], sizes=(1, 2, 4))
    assert [worker.step_seconds(n, 100) for n in (2, 4, 100)] == pytest.approx([0.025] * 3)


def test_a_sweep_of_one_point_is_not_taken_for_free_batching():
    assert curves(sizes=[1]).step_seconds(8, 800) == pytest.approx(0.08)
    whole = profile(step=lambda size, context: 0.001 * size + context * 1e-5)
    kept = [each for each in whole.decode if each.prompt_tokens < 10_000 or each.concurrency == 1]
    cut = Curves("p", whole.model_copy(update={"decode": kept}))
    assert cut.step_seconds(8, 80_000) == pytest.approx(0.108)


@pytest.mark.parametrize(
    ("limits", "size"), [({}, 10), ({"max_batch_size": 4}, 4), ({"kv_tokens": 3500}, 3)]
)
def test_the_largest_batch_keeps_to_every_limit(limits, size):
    worker = curves(step=lambda size, _: 0.01 + 0.001 * size, **limits)
    expected = size / (0.01 + 0.001 * size)
    assert worker.decode_tokens_per_second(1000, 0.0205) == pytest.approx(expected)
