"""A study's findings as one figure. Importing this needs the `plot` extra."""

import itertools
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from disagg_server.common.core.errors import StartupError
from disagg_server.planner.simulator.cluster import BASELINES, POLICIES
from disagg_server.planner.simulator.replay import percentile
from disagg_server.planner.simulator.report import capacity_text, describe, load_text, targets_text
from disagg_server.planner.simulator.study import PolicyResult, Study

# The Okabe-Ito palette, whose colours colour-blind readers can tell apart.
_COLOURS = ("#777777", "#56B4E9", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#0072B2")
# A user's own policies are black, and differ in their dashes.
_OWN_DASHES = ("-", ":", "-.", "--")
_TAIL_TICKS = (0, 50, 90, 99, 99.9)
_TAIL_POINTS = 150

Style = dict[str, Any]


def save_plot(study: Study, findings: Sequence[PolicyResult], path: Path) -> None:
    try:
        draw(study, findings).savefig(path, dpi=130)
    except OSError as error:
        raise StartupError(f"cannot write the plot to {path}: {error.strerror}") from error


def draw(study: Study, findings: Sequence[PolicyResult]) -> Figure:
    searched = study.target is not None
    figure = Figure(figsize=(12, 8.5 if searched else 4.8), layout="constrained")
    figure.suptitle("\n".join(describe(study)), x=0.01, ha="left", fontsize=10)
    rows = figure.subplots(2 if searched else 1, 2, squeeze=False)
    styles = _styles([each.policy for each in findings])
    if study.target is not None:
        _capacities(rows[0][0], findings, styles, study)
        _curves(rows[0][1], findings, styles, study, study.target)
    first_token, inter_token = rows[-1]
    for finding in findings:
        if outcome := finding.at_speed:
            style = {"label": finding.policy, **styles[finding.policy]}
            _tail(first_token, outcome.first_token, style)
            _tail(inter_token, [1000 * each for each in outcome.inter_token], style)
    load = load_text(study.speed, study.counts_conversations)
    _finish_tail(first_token, f"First token, all at {load}", "seconds")
    _finish_tail(inter_token, f"Inter-token, all at {load}", "ms, mean of an answer")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *first_token.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=4,
        frameon=False,
        fontsize=9,
    )
    return figure


def _styles(policies: Sequence[str]) -> dict[str, Style]:
    styles, own_dashes = {}, itertools.cycle(_OWN_DASHES)
    for policy in policies:
        if policy in POLICIES:
            colour = _COLOURS[POLICIES.index(policy) % len(_COLOURS)]
            dashes = "--" if policy in BASELINES else "-"
        else:
            colour, dashes = "black", next(own_dashes)
        styles[policy] = {"color": colour, "linestyle": dashes, "linewidth": 1.6}
    return styles


def _capacities(
    axes: Axes, findings: Sequence[PolicyResult], styles: dict[str, Style], study: Study
) -> None:
    ranked = sorted(findings, key=lambda each: each.capacity or 0)
    widest = max((each.at_capacity.speed for each in ranked if each.at_capacity), default=1)
    bars = axes.barh(
        [each.policy for each in ranked],
        # With no limit, a bar is drawn past all the others.
        [min(each.capacity or 0, 1.25 * widest) for each in ranked],
        color=[styles[each.policy]["color"] for each in ranked],
        height=0.65,
    )
    labels = [capacity_text(each.capacity, study.counts_conversations) for each in ranked]
    for number, each in enumerate(ranked):
        if outcome := each.at_capacity:
            p99 = percentile(outcome.first_token, 99)
            labels[number] += f"   {outcome.reused:.0%} reused, p99 {p99:.1f} s"
        elif each.capacity:
            labels[number] += " number" if study.counts_conversations else " speed"
            bars[number].set(hatch="//", alpha=0.5)
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.set_xlim(0, 1.65 * max(bar.get_width() for bar in bars) or 1)
    axes.set_title(textwrap.fill(f"Capacity: {targets_text(study)}", 55), loc="left")
    axes.set_xlabel(_load_label(study))


def _load_label(study: Study) -> str:
    return (
        "conversations at once" if study.counts_conversations else "replay speed (1 = as recorded)"
    )


def _curves(
    axes: Axes,
    findings: Sequence[PolicyResult],
    styles: dict[str, Style],
    study: Study,
    target: float,
) -> None:
    for finding in findings:
        axes.plot(*zip(*finding.curve, strict=True), marker=".", **styles[finding.policy])
    axes.axhline(target, color="black", linewidth=0.8)
    axes.annotate(
        "target", (1, 0.99 * target), xycoords=("axes fraction", "data"), ha="right", va="top"
    )
    # What matters is near the target, unless nothing comes near it.
    lowest = min((p90 for each in findings for _, p90 in each.curve), default=0)
    axes.set(xlim=(0, None), ylim=(0, 2 * max(target, lowest)))
    axes.set(xlabel=_load_label(study), ylabel="seconds")
    axes.set_title(f"First token, p{study.percent:g}, as the load grows", loc="left")
    axes.grid(alpha=0.25)


def _nines(percent: float) -> float:
    """Where a percentile lies on an axis that gives each further nine the same room."""
    return -math.log10(1 - percent / 100)


def _tail(axes: Axes, ordered: Sequence[float], style: Style) -> None:
    if ordered:
        places = [_nines(_TAIL_TICKS[-1]) * n / _TAIL_POINTS for n in range(1, _TAIL_POINTS + 1)]
        values = [percentile(ordered, 100 * (1 - 10**-place)) for place in places]
        axes.plot(places, values, **style)


def _finish_tail(axes: Axes, title: str, unit: str) -> None:
    axes.set_title(title, loc="left")
    axes.set_xticks(list(map(_nines, _TAIL_TICKS)), [f"p{tick:g}" for tick in _TAIL_TICKS])
    axes.set_ylabel(unit)
    axes.grid(alpha=0.25)
    low, high = axes.dataLim.intervaly
    if low > 0 and high > 20 * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.1 * high if high > 0 else 1)
