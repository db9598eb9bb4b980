"""A results document as a chart of ratios to the baseline. Importing this needs matplotlib."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.overhead.report import Json

# The httpx transport would need an axis several times as long, and is left to the table.
_SHOWN = {
    "fast-vllm": ("disagg-server, vLLM dialect", "#0072B2"),
    "fast-trtllm": ("disagg-server, TensorRT-LLM dialect", "#56B4E9"),
    "smg": ("smg", "#E69F00"),
    "nginx": ("nginx, one hop", "#999999"),
}
_LONGEST = 2.5  # a bar is cut here, and its label still gives the figure
_OVER_LINES = {"color": "white", "pad": 0}


def draw(report: Json) -> Figure:
    measures = [
        each
        for each in report["measures"].values()
        if each["max_ratio"] and each["baseline"] == report["baseline"]
    ]
    names = [name for name in _SHOWN if name in report["contenders"]]
    figure = Figure(figsize=(9, 1.3 + 0.2 * len(measures) * (len(names) + 1)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / max(len(names), 1)
    for place, name in enumerate(names):
        ratios = {
            row - 0.4 + (place + 0.5) * height: ratio
            for row, measure in enumerate(measures)
            if (ratio := measure["results"].get(name, {}).get("ratio"))
        }
        label, colour = _SHOWN[name]
        lengths = [min(ratio, _LONGEST) for ratio in ratios.values()]
        bars = axes.barh(list(ratios), lengths, height, color=colour, label=label)
        figures = [f"{ratio:.2f}" for ratio in ratios.values()]
        axes.bar_label(bars, figures, padding=2, fontsize=8, bbox=_OVER_LINES)
    rows = range(len(measures))
    targets = [measure["max_ratio"] for measure in measures]
    tops, bottoms = [row - 0.48 for row in rows], [row - 0.36 + height for row in rows]
    axes.vlines(targets, tops, bottoms, color="#D55E00", linewidth=2, label="target")
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(rows, [measure["title"] for measure in measures], fontsize=9)
    axes.set_xlabel(f"Ratio to {report['baseline']}; shorter is better")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=8)
    return figure


def save_chart(report: Json, path: Path) -> None:
    draw(report).savefig(path, dpi=110)
