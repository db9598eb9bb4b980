"""One slice of a trace, simulated and then sent through the real proxy to real `sim` workers."""

from collections.abc import Iterator

from benchmarks.routing.serving import LiveSlice
from benchmarks.verdict import Verdict
from disagg_server.planner.simulator.cluster import Scenario
from disagg_server.planner.simulator.replay import Simulator, percentile
from disagg_server.planner.trace.model import Trace

_MAX_GAP_POINTS = 3


def live(whole: Trace) -> Iterator[str | Verdict]:
    load = LiveSlice(whole)
    trace, speed = load.trace, load.speed
    yield str(load)
    blind = Simulator(Scenario.of(load.config()).with_policy("load_balancing"), trace)
    yield (
        f"For scale: load_balancing would reuse {blind.replay(speed).reused:.1%}, and one "
        f"unlimited cache {trace.reusable_share():.1%}."
    )
    for kv_events in (False, True):
        config = load.config(kv_events=kv_events)
        simulated = Simulator(Scenario.of(config, kv_events=kv_events), trace).replay(speed)
        reused, latencies = load.serve(config, kv_events=kv_events)
        yield (
            f"p90 of a whole reply: {percentile(latencies, 90):.2f} s. Of a simulated first "
            f"token: {percentile(simulated.first_token, 90):.2f} s."
        )
        yield Verdict(
            f"Tokens reused, with {'KV' if kv_events else 'no'} events",
            f"{reused:.1%} served, {simulated.reused:.1%} simulated",
            f"within {_MAX_GAP_POINTS} points",
            100 * abs(reused - simulated.reused) <= _MAX_GAP_POINTS,
        )
