"""A short run of `scripts/bench chaos`, with probes and faults sped up to match."""

import sys

import pytest

from benchmarks.chaos.havoc import Pace
from benchmarks.chaos.run import Plan, run

QUICK = {"health_interval": 0.2, "health_timeout": 1, "unhealthy_threshold": 2}


@pytest.mark.skipif(sys.platform != "linux", reason="it finds its processes in /proc")
async def test_no_answer_is_lost_or_changed(tmp_path):
    settings = {"max_retries": 5, "router": "kv_cache_aware", "proxy": QUICK}
    plan = Plan(400, rate=40, seed=1, pace=Pace(gap=(0.5, 1), freeze=(1, 4)), settings=settings)
    report = await run(plan, tmp_path)
    assert (report.failed, report.wrong, report.left_over) == ([], [], [])
    assert len(report.faults) == 3
    assert report.info["resumed_streams"] > 0
