"""Results as a JSON document, and that document as a Markdown table."""

import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.failures import Failed, PeakTooLow
from benchmarks.overhead.measures import BASELINE, Measure
from benchmarks.overhead.results import Results, Series
from benchmarks.overhead.rounds import Plan
from benchmarks.scorecard import Line
from benchmarks.verdict import Skipped, Verdict

Json = dict[str, Any]


def document(plan: Plan, results: Results) -> Json:
    contenders = {each.name: each for each in plan.contenders}
    return {
        "machine": _machine(),
        "rounds": plan.rounds,
        "slow_rounds": plan.slow_rounds,
        "scale": plan.scale,
        "baseline": BASELINE,
        "contenders": {each.name: {"version": each.version} for each in plan.contenders},
        "measures": {
            measure.name: {
                "title": measure.title,
                "unit": measure.unit,
                "baseline": measure.baseline,
                "max_ratio": measure.max_ratio,
                "max_value": measure.max_value,
                "results": {
                    name: _result(
                        measure,
                        series,
                        None
                        if name == measure.baseline
                        else results[measure.name].get(measure.baseline),
                        measure.limit(contenders[name]),
                    )
                    for name, series in results[measure.name].items()
                },
            }
            for measure in plan.measures
        },
    }


def shortfalls(plan: Plan, results: Results) -> Iterator[Line]:
    """The failures, and the targets that were missed or could not be judged."""
    contenders = {each.name: each for each in plan.contenders}
    measures = {each.name: each for each in plan.measures}
    for key, measure in document(plan, results)["measures"].items():
        for name, result in measure["results"].items():
            what, failure = f"{name}, {key}", results[key][name].failure
            if _fails_the_run(failure, ours=contenders[name].ours):
                yield Failed(f"{what}: {failure}")
            elif limit := measures[key].limit(contenders[name]):
                if result.get("meets_target") is False:
                    figure = result["ratio" if measure["max_ratio"] else "median"]
                    yield Verdict(what, f"{figure:.2f}", f"≤ {limit}", False)
                elif why := failure or result["caveat"]:
                    yield Skipped(f"{what}: {why}")
                elif result["meets_target"] is None:
                    yield Skipped(f"{what}: there is no fair figure for {measure['baseline']}")
    if not any(each.held_to_targets for each in plan.contenders):
        yield Skipped("none of these contenders is held to the targets")


def _fails_the_run(failure: Failed | None, *, ours: bool) -> bool:
    """A peer may refuse a load or be too slow for it. Our proxy may not."""
    if ours:
        return failure is not None and not isinstance(failure, PeakTooLow)
    return type(failure) is Failed


def _result(measure: Measure, series: Series, baseline: Series | None, limit: float | None) -> Json:
    if series.failure:
        return {"status": series.failure.verdict, "reason": str(series.failure)}
    ratio = series.ratio_to(baseline)
    figure = ratio if measure.max_ratio else series.median
    if measure.max_ratio and baseline is not None and baseline.caveat:
        figure = None
    return {
        "status": "ok",
        "median": series.median,
        "ratio": ratio,
        "spread": series.spread_to(baseline),
        "meets_target": figure <= limit if figure is not None and limit else None,
        "caveat": series.caveat,
        "samples": series.values,
    }


def _machine() -> Json:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "kernel": platform.release(),
        "python": platform.python_version(),
    }


def markdown(report: Json) -> str:
    names = list(report["contenders"])
    rows = [["Measure", "Target", *names], ["---", *["---:"] * (len(names) + 1)]]
    notes: list[str] = []
    for measure in report["measures"].values():
        cells = [_cell(name, measure["results"].get(name), notes) for name in names]
        rows.append([f"{measure['title']} ({measure['unit']})", _target(measure), *cells])
    machine, rounds = report["machine"], report["rounds"]
    fewer = (
        f" ({report['slow_rounds']} for httpx, and where each needs a new process)"
        if rounds > 1
        else ""
    )
    lines = [
        *(f"| {' | '.join(row)} |" for row in rows),
        "",
        f"Medians of {rounds} round{'s' * (rounds > 1)}{fewer}. In brackets, the median of "
        f"same-round ratios to {report['baseline']}, and their middle half. "
        f"{machine['cpu']}, Linux {machine['kernel']}, Python {machine['python']}.",
    ]
    if notes:
        lines += ["", *(f"{number}. {note}" for number, note in enumerate(notes, 1))]
    return "\n".join(lines)


def _target(measure: Json) -> str:
    if measure["max_ratio"]:
        return f"≤ {measure['max_ratio']}x"
    return f"≤ {measure['max_value']} {measure['unit']}" if measure["max_value"] else ""


def _cell(name: str, result: Json | None, notes: list[str]) -> str:
    if result is None:
        return ""
    if result["status"] == "ok":
        text, note = _number(result["median"]), result["caveat"]
        if result["ratio"] is not None:
            spread = ", {:.2f} to {:.2f}".format(*result["spread"]) if result["spread"] else ""
            text += f" ({result['ratio']:.2f}x{spread})"
        if result["meets_target"] is not None:
            text += " met" if result["meets_target"] else " **missed**"
    else:
        text, note = result["status"], result["reason"]
    if note is None:
        return text
    note = f"{name}: {note}"
    if note not in notes:
        notes.append(note)
    return f"{text} [{notes.index(note) + 1}]"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
