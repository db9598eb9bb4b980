"""Which departures of clients count as an overload."""

import random

import pytest

from disagg_server.common.core.tenant import NO_TENANT
from disagg_server.proxy.scheduling.overload import Overload


def is_noticed(share_leaving, age, wait):
    """For a minute, ten requests end each second. Some leave at `age`, and the rest get answers."""
    draw, overload = random.Random(0), Overload(180, mid_stream=False)
    for _ in range(16):
        overload.answered(NO_TENANT, 0, 0.2, 0.2)
    for tick in range(100, 700):
        if draw.random() < share_leaving:
            overload.abandoned(NO_TENANT, tick / 10, draw.uniform(*age))
        else:
            overload.answered(NO_TENANT, tick / 10, wait, wait)
    return overload.active


@pytest.mark.parametrize(
    ("share_leaving", "age", "wait", "noticed"),
    [
        pytest.param(0.3, (10, 10.1), 9.5, True, id="a timeout"),
        pytest.param(0.9, (5, 15), 9, True, id="nearly all leave"),
        pytest.param(0.2, (1, 10), 9, False, id="some press stop"),
        pytest.param(0.3, (2, 2.01), 9, False, id="most wait far longer"),
    ],
)
def test_only_a_timeout_or_a_collapse_is_an_overload(share_leaving, age, wait, noticed):
    assert is_noticed(share_leaving, age, wait) is noticed
