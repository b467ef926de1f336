"""How the loss and the metrics changed from epoch to epoch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from minidl.plot.panels import AS_TEXT, Place, grid, legend

Run = Mapping[str, Sequence[float]]
_SIDES = {"": "training", "val_": "validation"}


def curves(
    history: Run | Mapping[Any, Run] | Sequence[Run], *, metrics: Iterable[str] | None = None, ax: Place = None
) -> Figure:
    """The loss and each metric by epoch, one panel each, with training and validation together.

    Args:
        history: What `fit` returned, or `model.history`. An epoch whose figure is NaN is left as a gap. To
            compare runs, give a dict from a name to each one's history, or a list. Each run then has a colour.
        metrics: The panels to draw, such as `["accuracy"]`. By default all, the loss first.
        ax: An `Axes` for each panel. If there are fewer, the first panels are drawn.

    Examples:
        >>> from minidl import plot
        >>> plot.curves({"loss": [0.9, 0.5, 0.4], "val_loss": [0.8, 0.6, 0.6]}).savefig("curves.png")
        >>> plot.curves({"SGD": {"loss": [0.9, 0.7]}, "Adam": {"loss": [0.8, 0.4]}}).savefig("race.png")
    """
    runs = _runs(history)
    measured = list(dict.fromkeys(key.removeprefix("val_") for run in runs.values() for key in run))
    if isinstance(metrics, str):
        metrics = [metrics]
    asked = measured if metrics is None else list(metrics)
    if not asked or not set(asked) <= set(measured):
        raise ValueError(f"metrics must be some of {measured}, but it is {metrics!r}.")
    figure, panels = grid(ax, len(asked), 2 if len(asked) == 4 else 3, size=(4.4, 3.3))
    for metric, axes in zip(asked, panels, strict=False):
        _draw(axes, runs, metric)
    return figure


def _runs(history: Any) -> dict[str, Run]:
    """Histories by name. A lone one has no name."""
    if isinstance(history, list | tuple):
        history = {f"run {number}": run for number, run in enumerate(history, 1)}
    elif not isinstance(history, Mapping) or all(isinstance(each, Sequence | np.ndarray) for each in history.values()):
        history = {"": history}
    for run in history.values() or [{}]:
        if not isinstance(run, Mapping):
            raise ValueError(f"curves takes a history, such as model.history, not a {type(run).__name__}.")
        if not any(map(len, run.values())):
            raise ValueError("The history has no epochs yet. Call fit first.")
    return {str(name): run for name, run in history.items()}


def _draw(axes: Any, runs: dict[str, Run], metric: str) -> None:
    taken = len(axes.lines)  # colours of an earlier plot in these axes
    for number, (name, run) in enumerate(runs.items()):
        for shade, (prefix, side) in enumerate(_SIDES.items()):
            if prefix + metric in run:
                values = np.ma.masked_invalid(np.asarray(run[prefix + metric], float))
                dots = 4 if len(values) <= 50 or values.count() < len(values) else 0  # a lone point has no line
                line = {"color": f"C{taken + (number if name else shade)}", "ls": "--" if name and prefix else "-"}
                label = f"{name}, {side}" if name else side
                axes.plot(range(1, len(values) + 1), values, marker="o", ms=dots, label=label, **line)
    epochs = max(len(line.get_xdata()) for line in axes.lines)
    axes.set_title(metric, **AS_TEXT)
    axes.set(xlabel="epoch", xlim=(0.5 - epochs / 50, 0.5 + epochs * 1.02))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    legend(axes, frameon=False, fontsize="small" if len(axes.lines) > 4 else None)
