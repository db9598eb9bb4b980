"""Line charts on logarithmic axes, as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 480, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 466, 12, 254
_COLOURS = ("#2f7ed8", "#e07b00", "#1a9e77", "#c8559b", "#8a6fd1", "#a08c00", "#17a2b8", "#888")
_MOST_TICKS = 7


class _Axis:
    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = math.log10(min(values)), math.log10(max(values))
        margin = max(0.06 * (high - low), (0.4 - (high - low)) / 2)
        self._low, self._high = low - margin, high + margin
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self) -> list[float]:
        decades = range(math.floor(self._low), math.ceil(self._high) + 1)
        for steps in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
            round_ones = (step * math.pow(10, power) for power in decades for step in steps)
            ticks = [tick for tick in round_ones if self._low <= math.log10(tick) <= self._high]
            if len(ticks) <= _MOST_TICKS:
                break
        return ticks[:: math.ceil(len(ticks) / _MOST_TICKS) or 1]


def chart(
    title: str, axes: tuple[str, str], series: Mapping[str, Points], target: float | None = None
) -> str:
    """A `figure`, or nothing if there is no point to draw. `target` is a level on the y axis."""
    lines = {name: sorted(p for p in points if min(p) > 0) for name, points in series.items()}
    every = [point for points in lines.values() for point in points]
    if not every:
        return ""
    x = _Axis([point[0] for point in every], _LEFT, _RIGHT)
    y = _Axis([point[1] for point in every] + ([target] if target else []), _BOTTOM, _TOP)
    parts = []
    for tick in x.ticks():
        parts.append(f'<path class="grid" d="M{x(tick)} {_TOP}V{_BOTTOM}"/>')
        parts.append(_text(x(tick), _BOTTOM + 16, "middle", _number(tick)))
    for tick in y.ticks():
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 6, y(tick) + 4, "end", _short(tick)))
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, "middle", axes[0]))
    upright = _text(-(_TOP + _BOTTOM) / 2, 12, "middle", axes[1])
    parts.append(f'<g transform="rotate(-90)">{upright}</g>')
    if target:
        parts.append(f'<path class="target" d="M{_LEFT} {y(target)}H{_RIGHT}"/>')
        parts.append(_text(_LEFT + 4, y(target) - 4, "start", "target"))
    legend = []
    for number, (name, points) in enumerate(lines.items()):
        colour = _COLOURS[number % len(_COLOURS)]
        path = " ".join(f"{x(a)},{y(b)}" for a, b in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += (
            f'<circle cx="{x(a)}" cy="{y(b)}" r="3" fill="{colour}">'
            f"<title>{escape(name)}: {_number(a)}, {_number(b)}</title></circle>"
            for a, b in points
        )
        legend.append(f'<span><i style="background:{colour}"></i>{escape(name)}</span>')
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f'{"".join(parts)}</svg><div class="legend">{"".join(legend)}</div></figure>'
    )


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _short(tick: float) -> str:
    return (
        f"{tick / 1e6:g}M" if tick >= 1e6 else f"{tick / 1e3:g}k" if tick >= 1e4 else _number(tick)
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
