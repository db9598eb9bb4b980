"""A short run of `scripts/bench chaos`, with probes and faults sped up to match."""

import sys

import pytest

from benchmarks.chaos.havoc import Pace
from benchmarks.chaos.run import Plan, run

# Probes are frequent, but their limit and the lease leave room for a healthy worker on a busy
# machine. The longest freezes still outlast two probes.
QUICK = {"health_interval": 0.2, "health_timeout": 1.5, "unhealthy_threshold": 2}
LEASE = 8


@pytest.mark.skipif(sys.platform != "linux", reason="it finds its processes in /proc")
async def test_no_answer_is_lost_changed_or_miscounted(tmp_path):
    settings = {"router": "kv_cache_aware", "proxy": QUICK | {"kv_lease_duration": LEASE}}
    pace = Pace(gap=(0.5, 1), length=(1, 4), recovery=3)
    plan = Plan(400, rate=20, seed=1, pace=pace, settings=settings, lease=LEASE)
    report = await run(plan, tmp_path)
    # At this pace, two unrelated crashes can meet one request, which is then rightly stopped.
    stopped = [line for line in report.failed if "crashed while they had this request" in line]
    assert report.failed == stopped
    assert len(stopped) <= 3
    assert (report.wrong, report.escaped, report.left_over) == ([], [], [])
    assert report.miscounted == []
    assert min(report.usage[kind] for kind in ("cached_tokens", "output_tokens")) > 0
    assert len(report.faults) >= 3
    assert report.info["retries"]
