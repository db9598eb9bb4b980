"""From samples to demand, and what a `Balance` remembers between moves."""

import pytest

from disagg_server.common.config.errors import ConfigError
from disagg_server.common.config.load import parse_config
from disagg_server.proxy.rebalancing.balance import Balance
from disagg_server.proxy.rebalancing.decode_curve import DecodeCurve
from disagg_server.proxy.rebalancing.demand import LoadHistory
from disagg_server.proxy.rebalancing.samples import Report, Sample, merged

# Two ranks of each role. Ten requests a second take 0.1 s of prefill, and 100 tokens at 20 ms.
STEADY = Sample(
    1.0,
    arrivals=10,
    prefills=10,
    prefilled_tokens=10_000,
    busy_seconds=1.0,
    answers=10,
    output_tokens=1000,
    decode_seconds=20.0,
    decoding=20,
    context_ranks=2,
    generation_ranks=2,
    batch_size=10,
)


def config(**proxy):
    return parse_config({"proxy": proxy}).config


def demand_after(*samples, legs_overlap=False, **proxy):
    history = LoadHistory(config(**proxy).proxy, legs_overlap=legs_overlap)
    for sample in samples:
        for _ in range(30):
            history.add(sample)
    return history.demand(30)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (1, 2)),
        ({"arrivals": 30}, (3, 6)),  # two in three are refused
        ({"waiting": 600}, (2, 4)),  # ten a second would clear it in a dwell time
        ({"arrivals": 0, "decoding": 0}, (0, 0)),
    ],
)
def test_demand_counts_what_was_not_served(changes, expected):
    assert demand_after(STEADY._replace(**changes)) == pytest.approx(expected)


def test_a_queue_at_the_generation_workers_is_demand():
    """Twice as many come as end, so after a minute 600 wait for a place."""
    history = LoadHistory(config().proxy, legs_overlap=False)
    for second in range(-30, 61):
        queue = max(10 * second, 0)
        load = {"arrivals": 20, "decoding": 20 + queue, "decode_seconds": 20 + queue / 2}
        history.add(STEADY._replace(**load) if queue else STEADY)
    assert history.demand(30) == pytest.approx((2, 6), rel=0.15)


def test_costs_are_remembered_while_nothing_ends():
    stuck = STEADY._replace(answers=0, output_tokens=0, decode_seconds=0.0)
    assert demand_after(stuck) is None
    assert demand_after(STEADY, stuck) == pytest.approx((1, 2))


def test_other_replicas_are_taken_to_send_as_much():
    assert demand_after(STEADY._replace(batch_size=20), replicas=2) == pytest.approx((2, 2))


def test_prefills_that_wait_for_a_full_decode_pool_are_not_prefill_demand():
    light = STEADY._replace(batch_size=1000)
    blocked = light._replace(arrivals=15, busy_seconds=2.0)
    assert demand_after(light, blocked, legs_overlap=True) == pytest.approx((1.5, 3))
    assert demand_after(light, blocked).context == pytest.approx(3)
    longer = blocked._replace(prefills=5, answers=5, output_tokens=500, decode_seconds=10.0)
    assert demand_after(light, longer._replace(decoding=10), legs_overlap=True).context == 6


@pytest.mark.parametrize(
    ("itl_by_load", "target", "batch_size", "expected"),
    [
        ({10: 0.01, 20: 0.01}, None, 1000, 3000),  # no slower so far: a little beyond
        ({10: 0.01, 20: 0.01}, None, 24, 2400),
        ({10: 0.01, 20: 0.01, 40: 0.021}, None, 1000, 2000),  # the batch is full at 20
        ({10: 0.01, 20: 0.015, 40: 0.025, 80: 0.045}, None, 1000, 1600),
        ({10: 0.01, 20: 0.015, 40: 0.025, 80: 0.045}, 0.015, 1000, 1333),
        ({10: 0.05, 20: 0.09, 40: 0.15}, None, 1000, 222),  # a slow model
        ({10: 0.05, 20: 0.09}, 0.001, 1000, 200),  # a target that cannot be met
        ({10: 0.01, 40: 0.02, 20: 0.04}, None, 1000, 500),  # the requests became harder
    ],
)
def test_decode_capacity(itl_by_load, target, batch_size, expected):
    curve = DecodeCurve(target, 600)
    for load, itl in itl_by_load.items():
        curve.add(0, load, Sample(1, answers=10, output_tokens=10_000, decode_seconds=10_000 * itl))
    assert curve.capacity(batch_size).tokens_per_second == pytest.approx(expected, rel=0.01)


def test_processes_add_their_requests_but_share_the_workers():
    one = Report(STEADY, {("p", "context"): 2}, {"p": 5}, {"p": 100})
    both = merged([one, one])
    assert (both.sample.arrivals, both.sample.decoding, both.cache_hits) == (20, 40, {"p": 10})
    assert (both.sample.seconds, both.sample.busy_seconds, both.sample.context_ranks) == (1, 1, 2)
    assert both.cache_sizes == {"p": 100}


class Pool:
    """Ten context workers with little to do, and two generation workers with far too much."""

    def __init__(self, arrivals=40, **caches):
        self.arrivals = arrivals
        self.balance = Balance(config(rebalance=True), legs_overlap=False)
        self.roles = {f"p{n}": "context" for n in range(10)} | dict.fromkeys("de", "generation")
        self.caches = caches

    def moves_after(self, seconds):
        for _ in range(seconds):
            sample = STEADY._replace(arrivals=self.arrivals, busy_seconds=0.1)
            self.balance.add(Report(sample, dict.fromkeys(self.roles.items(), 1), **self.caches))
        return [move.url for move in self.balance.moves(lambda _: True)]


def test_workers_move_together_only_once_a_move_has_worked():
    pool = Pool()
    assert pool.moves_after(5) == []
    assert pool.moves_after(1) == ["p0"]
    assert pool.moves_after(1) == []
    pool.balance.ended("p0", worked=True)
    pool.roles["p0"] = "generation"
    assert pool.moves_after(1) == ["p1", "p2", "p3"]


def test_a_role_that_is_busy_but_keeps_up_waits_for_the_whole_window():
    pool = Pool(arrivals=9)
    assert pool.moves_after(29) == []
    assert pool.moves_after(1) == ["p0"]


def test_after_a_failure_the_pool_waits_and_then_tries_another():
    pool = Pool()
    assert pool.moves_after(30) == ["p0"]
    pool.balance.ended("p0", worked=False)
    assert pool.moves_after(59) == []
    assert pool.moves_after(1) == ["p1"]


def test_a_cache_costs_its_hits_but_at_most_its_size():
    hits = {f"p{n}": 1000 for n in range(10)}
    sizes = dict.fromkeys(hits, 1_000_000)
    assert Pool(cache_hits=hits | {"p4": 10}, cache_sizes=sizes).moves_after(30) == ["p4"]
    assert Pool(cache_hits=hits, cache_sizes=sizes | {"p7": 500}).moves_after(30) == ["p7"]


def test_replicas_may_not_rebalance():
    with pytest.raises(ConfigError, match="rebalance with replicas above 1"):
        config(rebalance=True, replicas=2)
