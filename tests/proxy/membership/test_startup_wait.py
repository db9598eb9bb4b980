"""When start-up stops waiting, on a clock that the test sets."""

import pytest

from disagg_server.common.core.errors import StartupError
from disagg_server.proxy.membership.startup import StartupWait


def problems(down):
    keys = [("p1", "context"), ("d1", "generation"), ("d2", "generation")]
    return {key: "refused" if key[0] in down else None for key in keys}


def test_a_complete_fleet_does_not_wait():
    assert StartupWait(180).is_over(problems(""), 0)


def test_the_wait_for_the_rest_begins_when_each_role_has_a_worker():
    wait = StartupWait(180)
    assert not wait.is_over(problems("d1 d2"), 0)
    assert not wait.is_over(problems("d2"), 100)
    assert not wait.is_over(problems("d2"), 104.9)
    assert wait.is_over(problems("d2"), 105)


def test_the_time_limit_cuts_that_wait_short_and_is_no_error():
    wait = StartupWait(1)
    assert not wait.is_over(problems("d2"), 0)
    assert wait.is_over(problems("d2"), 1)


def test_a_role_without_a_worker_is_an_error_at_the_time_limit():
    wait = StartupWait(180)
    assert not wait.is_over(problems("p1"), 0)
    assert not wait.is_over(problems("p1"), 179)
    with pytest.raises(StartupError, match=r"180 s: p1 \(refused\). There is no context worker"):
        wait.is_over(problems("p1"), 180)


def test_a_change_to_the_lists_starts_the_wait_again():
    wait, longer = StartupWait(180), problems("p1") | {("p2", "context"): "refused"}
    assert not wait.is_over(problems("p1"), 0)
    assert not wait.is_over(longer, 170)
    assert not wait.is_over(longer, 349)
    with pytest.raises(StartupError):
        wait.is_over(longer, 350)
