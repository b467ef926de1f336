"""Draws the warm-epoch chart."""

import math

from frameworks import FAST, FRAMEWORKS, NUMPY
from matplotlib.figure import Figure
from report import duration
from timing import Row

COLOURS = {FAST: "#0b5cad", NUMPY: "#6db1ee"}
PEER_COLOUR = "#b3b3b3"
COLUMNS = 4


def draw(rows: dict[str, Row]) -> Figure:
    """One panel of bars for each workload, each to its own scale."""
    columns = min(COLUMNS, len(rows))
    lines = math.ceil(len(rows) / columns)
    figure = Figure(figsize=(1.4 + 2.2 * columns, 0.4 + 1.9 * lines), layout="constrained")
    figure.suptitle("Time for one warm epoch (shorter is better)")
    for index, (title, row) in enumerate(rows.items()):
        axes = figure.add_subplot(lines, columns, index + 1)
        times = [0 if entry.note else entry.value() for entry in row.values()]
        # Bars stop at five times the middle one, so that a straggler does not flatten the rest.
        measured = sorted(filter(None, times)) or [1]
        limit = min(measured[-1], 5 * measured[len(measured) // 2])
        bars = axes.barh(
            [FRAMEWORKS[name].label for name in row],
            [min(time, limit) for time in times],
            color=[COLOURS.get(name, PEER_COLOUR) for name in row],
        )
        texts = [
            "→ " * (time > limit) + (entry.note or duration(time))
            for time, entry in zip(times, row.values(), strict=True)
        ]
        axes.bar_label(bars, texts, padding=3, fontsize=8)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xlim=(0, 1.45 * limit), xticks=[])
        axes.invert_yaxis()
        axes.tick_params(left=False, labelleft=index % columns == 0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure
