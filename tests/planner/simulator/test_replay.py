import pytest

from disagg_server.planner.simulator.replay import Simulator, percentile
from tests.planner.build import chats, cold, request, scenario, trace

CACHE_AWARE = {"router": "kv_cache_aware"}


def replay(scenario, *requests, speed=1):
    return Simulator(scenario, trace(*requests)).replay(speed)


@pytest.mark.parametrize(
    ("workers", "speed", "expected"),
    [(1, 1, [1, 1.1]), (1, 2, [1, 1.3]), (1, 0.1, [0.5, 1]), (2, 1, [0.5, 1])],
)
def test_a_prompt_waits_for_the_one_ahead(workers, speed, expected):
    pool = scenario({"num_instances": workers})
    assert replay(pool, cold(0, 1000), cold(0.4, 500), speed=speed).first_token == pytest.approx(
        expected
    )


def test_a_prompt_reuses_what_was_computed_while_it_waited():
    outcome = replay(scenario(), request(0, [1, 2, 3]), request(0, [1, 2, 4, 5]))
    assert outcome.first_token == pytest.approx([0.3, 0.5])
    assert outcome.reused == 200 / 700


def test_the_last_token_is_always_computed():
    outcome = replay(scenario(), request(0, [1, 2]), request(5, [1, 2]))
    assert outcome.first_token == pytest.approx([0.001, 0.2])
    assert outcome.reused == 199 / 400


@pytest.mark.parametrize(
    ("cache", "reused"),
    [
        ({"max_tokens": 500}, 300),
        ({"max_tokens": 400}, 200),  # the first prompt loses its end, not its start
        ({"max_tokens": 299}, 0),
        ({"enable_block_reuse": False}, 0),
    ],
)
def test_a_full_cache_drops_the_least_recently_used(cache, reused):
    requests = request(0, [1, 2, 3]), request(1, [8, 9]), request(2, [1, 2, 3, 4])
    assert replay(scenario({"kv_cache_config": cache}), *requests).reused == reused / 900


def test_a_token_costs_more_after_a_long_context():
    outcome = replay(scenario(prefill_doubles_at=200), request(0, [1, 2]), request(1, [1, 2, 3, 4]))
    # Each computes 200 tokens, after 100 and 300 others on average.
    assert outcome.first_token == pytest.approx([0.2 * 1.5, 0.2 * 2.5])


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        # The first has 5 steps alone and 5 shared. The second has those 5, then 5 alone.
        ({}, [0.15, 0.15]),
        ({"num_instances": 2}, [0.1, 0.1]),
        ({"max_batch_size": 1}, [0.1, 0.15]),  # the second waits 0.5 s for its place
    ],
)
def test_sequences_in_a_batch_slow_each_other(generation, expected):
    outcome = replay(scenario(generation=generation), cold(0, 100, 11), cold(0.5, 100, 11))
    assert outcome.inter_token == pytest.approx(expected)
    assert outcome.first_token == pytest.approx([0.1, 0.1])


def test_an_answer_of_one_token_has_no_inter_token_time():
    assert replay(scenario(), cold(0, 100, 1), cold(1, 100, 2)).inter_token == pytest.approx([0.1])


@pytest.mark.parametrize("kv_events", [False, True])
@pytest.mark.parametrize(("router", "reused"), [("round_robin", 0), ("kv_cache_aware", 400)])
def test_the_products_router_finds_the_cache(router, reused, kv_events):
    pool = scenario({"num_instances": 2, "router": router}, kv_events=kv_events)
    assert replay(pool, request(0, range(4)), request(1, range(5))).reused == reused / 900


@pytest.mark.parametrize(("kv_events", "reused"), [(False, 0), (True, 400)])
def test_kv_events_alone_fill_the_index(kv_events, reused):
    router = {"type": "kv_cache_aware", "track_routed_blocks": False}
    pool = scenario({"num_instances": 2, "router": router}, kv_events=kv_events)
    assert replay(pool, request(0, range(4)), request(1, range(5))).reused == reused / 900


def conditional(most):
    top = {"conditional_disagg_config": {"max_local_prefill_length": most}}
    return scenario(generation=CACHE_AWARE, top=top)


@pytest.mark.parametrize(
    ("most", "skipped", "first_token"), [(200, 1 / 3, [0.2, 0.3, 5]), (199, 0, [0.3, 4.2, 5])]
)
def test_a_short_follow_up_passes_the_busy_context_worker(most, skipped, first_token):
    outcome = replay(conditional(most), request(0, range(3)), cold(1, 5000), request(2, range(5)))
    assert outcome.skipped == skipped
    assert outcome.first_token == pytest.approx(first_token)


def test_a_short_prompt_with_no_match_is_not_skipped():
    assert replay(conditional(1000), request(0, [1]), request(1, [2])).skipped == 0


def test_a_local_prefill_stalls_the_answers_beside_it():
    outcome = replay(
        conditional(200), request(0, range(3)), cold(1, 100, 11), request(1.5, range(5))
    )
    assert outcome.inter_token == pytest.approx([(10 * 0.1 + 0.2) / 10])


@pytest.mark.parametrize(("overflow", "skipped", "seconds"), [(True, 1, 0.1), (False, 0, 9.1)])
def test_overflow_passes_a_context_pool_that_is_behind(overflow, skipped, seconds):
    pool = scenario(CACHE_AWARE, top={"proxy": {"overflow_prefills": overflow}})
    # These teach the router the worker's speed, and that its prompts wait for each other.
    lessons = cold(0, 1000), cold(2, 1000), cold(4, 1000), cold(4, 1000)
    outcome = replay(pool, *lessons, cold(10, 10_000), cold(11, 100))
    assert outcome.skipped == skipped / 6
    assert outcome.first_token == pytest.approx(sorted([1, 1, 1, 2, 10, seconds]))


def test_every_replay_starts_afresh():
    simulator = Simulator(scenario(CACHE_AWARE | {"num_instances": 2}), chats())
    first = simulator.replay(2)
    assert simulator.replay(5) != first == simulator.replay(2)


def test_percentiles_are_by_nearest_rank():
    assert [percentile(range(1, 11), at) for at in (0, 50, 90, 91, 100)] == [1, 5, 9, 10, 10]
