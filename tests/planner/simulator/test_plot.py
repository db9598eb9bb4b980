import math

import pytest

from disagg_server.common.core.errors import StartupError
from disagg_server.planner.simulator.plot import draw, save_plot
from disagg_server.planner.simulator.replay import Outcome
from disagg_server.planner.simulator.study import PolicyResult, Study
from tests.planner.build import cold, scenario, trace

STUDY = Study(scenario(), trace(cold(0, 100)), [])
OUTCOME = Outcome(speed=4, reused=0.25, skipped=0, first_token=[1, 3], inter_token=[])
FINDINGS = [
    PolicyResult("kv_cache_aware", OUTCOME, math.inf, None, [(1, 1)]),
    PolicyResult("round_robin", OUTCOME, 4, OUTCOME, [(1, 1), (4, 2)]),
    PolicyResult("trtllm_new", OUTCOME, 0, None, [(1, 9)]),
]


def test_bars_rank_by_capacity_even_with_none_or_no_limit():
    axes = draw(STUDY, FINDINGS).axes[0]
    none, some, unlimited = (bar.get_width() for bar in axes.patches)
    assert (none, some) == (0, 4)
    assert some < unlimited < axes.get_xlim()[1]
    labels = [text.get_text() for text in axes.texts]
    assert labels == ["0", "4.00x   25% reused, p99 3.0 s", "any speed"]


def test_a_plot_that_cannot_be_written(tmp_path):
    with pytest.raises(StartupError, match=r"cannot write the plot to .*gone"):
        save_plot(STUDY, FINDINGS, tmp_path / "gone" / "plot.svg")
