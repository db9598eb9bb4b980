"""A plan as one HTML file, which loads nothing and runs nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape

from disagg_server.planner.profile.model import DecodePoint
from disagg_server.planner.simulator.curves import Curves
from disagg_server.planner.sizing import summary
from disagg_server.planner.sizing.caveats import caveats
from disagg_server.planner.sizing.chart import Points, chart
from disagg_server.planner.sizing.outputs import SIGNATURE
from disagg_server.planner.sizing.search import Plan

_HEAD = f"""<!doctype html>
<!-- {SIGNATURE} -->
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Sizing plan</title>
"""
_STYLE = """<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 66rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.15rem; margin-top: 2rem } h1.missed { color: #d43f3a }
p { margin: .3rem 0 }
.table { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; white-space: nowrap; font-variant-numeric: tabular-nums }
th, td { padding: .3rem 1.4rem .3rem 0; text-align: left; border-bottom: 1px solid #8884 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, min(100%, 31rem)); gap: 1.5rem }
figure { margin: 0 } figcaption { font-weight: 600 }
svg text { font-size: 12px; fill: currentColor }
.grid { stroke: #8884 } .target { stroke: #d43f3a; stroke-dasharray: 5 4 }
.legend { font-size: .85rem } .legend span { display: inline-block; margin-right: 1rem }
.legend i { display: inline-block; width: .7em; height: .7em; margin-right: .3em }
</style>
"""


def as_html(plan: Plan, profiles: Sequence[Curves]) -> str:
    parts = [
        f'<h1 class="{"met" if plan.meets else "missed"}">{escape(summary.headline(plan))}</h1>',
        _paragraphs(summary.question(plan)),
        _table(summary.roles_table(plan)),
        _paragraphs(summary.findings(plan)),
    ]
    if notes := caveats(plan):
        parts += ["<h2>Notes</h2>", _paragraphs(notes)]
    parts += [
        "<h2>Latency against load, simulated</h2>",
        _charts(_against_load(plan)),
        "<h2>What each profile would need</h2>",
        _table(summary.options_table(plan)),
        "<h2>The profiles, as measured</h2>",
        _table(_facts(profiles)),
        _paragraphs(f"{each.name}: {note}" for each in profiles for note in each.profile.notes),
        _charts(_measured(plan, profiles)),
    ]
    return _HEAD + _STYLE + "\n".join(parts) + "\n</html>\n"


def _paragraphs(lines: Iterable[str]) -> str:
    return "\n".join(f"<p>{escape(line)}</p>" for line in lines)


def _table(table: summary.Table) -> str:
    rows = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for tag, row in (("td" if number else "th", row) for number, row in enumerate(table))
    )
    return f'<div class="table"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


def _charts(figures: Iterable[str]) -> str:
    return f'<div class="charts">{"".join(figures)}</div>'


def _facts(profiles: Sequence[Curves]) -> summary.Table:
    rows = [["profile", "model", "engine", "layout", "context limit", "KV tokens", "measured"]]
    for each in profiles:
        worker = each.worker
        sizes = (f"{n:,}" if n else "unknown" for n in (worker.context_limit, worker.kv_tokens))
        engine, when = worker.engine or "unknown", (each.profile.measured_at or "unknown")[:10]
        rows.append([each.name, worker.model, engine, worker.layout, *sizes, when])
    return rows


def _against_load(plan: Plan) -> Iterator[str]:
    for phase, role in plan.roles.items():
        trials = role.option.trials
        # Replay at half the load too, so that the chart has a lightly loaded point.
        trials.latency(role.count, min(role.top_speed or 1, 1) / 2)
        points = [
            (speed, 1000 * summary.seconds_of(latency, phase))
            for (count, speed), latency in trials.tried.items()
            if count == role.count
        ]
        measure = f"{summary.MEASURES[phase]} at p{plan.replayer.targets.percentile:g} (ms)"
        series = {f"{role.count} x {role.curves.worker.layout}": points}
        target = 1000 * summary.target_of(plan, phase)
        yield chart(phase.capitalize(), ("times the load", measure), series, target)


def _measured(plan: Plan, profiles: Sequence[Curves]) -> Iterator[str]:
    targets = plan.replayer.targets
    prefills = [(each, each.profile.prefill) for each in profiles if each.profile.prefill]
    yield chart(
        "First token, one uncached prompt",
        ("prompt tokens", "ms"),
        {
            each.name: [(at.prompt_tokens, 1000 * at.first_token_seconds) for at in points]
            for each, points in prefills
        },
        1000 * targets.first_token,
    )
    yield chart(
        "Prefill throughput",
        ("prompt tokens", "tokens/s for each GPU"),
        {
            each.name: [
                (at.prompt_tokens, at.tokens_per_second / each.worker.gpus) for at in points
            ]
            for each, points in prefills
        },
    )
    for each in profiles:
        steps = _sweeps(each, lambda at, _: 1000 * at.inter_token_seconds)
        title = f"Inter-token time: {each.name}"
        yield chart(title, ("concurrency", "ms"), steps, 1000 * targets.inter_token)
        rates = _sweeps(each, lambda at, gpus: at.tokens_per_second / gpus)
        yield chart(
            f"Decode throughput: {each.name}", ("concurrency", "tokens/s for each GPU"), rates
        )


def _sweeps(curves: Curves, value: Callable[[DecodePoint, int], float]) -> dict[str, Points]:
    sweeps: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for point in curves.profile.decode:
        name = f"{point.prompt_tokens:,}-token prompts"
        sweeps[name].append((point.concurrency, value(point, curves.worker.gpus)))
    return dict(sweeps)
