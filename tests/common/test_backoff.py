import random

import pytest

from disagg_server.common.backoff import Backoff


@pytest.mark.parametrize(("jitter", "share"), [(min, 0.5), (max, 1)])
def test_delays_double_up_to_the_limit_and_start_again_after_a_reset(monkeypatch, jitter, share):
    monkeypatch.setattr(random, "uniform", jitter)
    backoff = Backoff(1)
    assert [backoff.next_delay(5) / share for _ in range(2000)] == [1, 2, 4] + [5] * 1997
    assert [backoff.next_delay(30) / share for _ in range(3)] == [10, 20, 30]
    assert backoff.next_delay(5) / share == 5
    backoff.reset()
    assert backoff.next_delay(5) / share == 1
