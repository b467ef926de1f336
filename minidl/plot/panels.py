"""Where a plot is drawn: in a new figure that pyplot and notebooks can show, or in the user's axes."""

import contextlib
import functools
import io
import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from minidl.support.arguments import Shape

Place = Axes | Iterable[Axes] | None
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a user's "$" is a dollar
MOST_OPEN = 16  # pyplot warns past 20
_opened: list[Figure] = []


class _Figure(Figure):
    """A figure that a notebook can show although pyplot has not set the notebook up."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def given_axes(ax: Place) -> list[Axes]:
    """The user's axes as a flat list, which is empty if there are none."""
    found = [] if ax is None else list(np.array(ax, object).flat)
    if ax is not None and not (found and all(isinstance(each, Axes) for each in found)):
        raise ValueError(f"ax must be a matplotlib Axes or a list of them, as plt.subplots() gives, but it is {ax!r}.")
    return found


def grid(ax: Place, count: int = 1, columns: int = 1, *, size: tuple[float, float]) -> tuple[Figure, list[Any]]:
    """A figure and at most `count` panels: the user's, or new ones of about this width and height in inches."""
    panels: list[Any] = given_axes(ax)[:count]
    if ax is None:
        columns = max(1, min(columns, count))
        rows = math.ceil(count / columns)
        figure = _new_figure(figsize=(max(columns * size[0], 5), rows * size[1] + 0.5), layout="constrained")
        panels = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    else:
        figure = given_axes(ax)[0].figure.figure  # through a subfigure
    vars(figure)["_repr_mimebundle_"] = functools.partial(_show_once, figure)
    return figure, panels


def tiles(
    ax: Place, count: int, columns: int, title: str, *, size: tuple[float, float], filled: float
) -> tuple[Figure, list[Any]]:
    """A `grid` of small pictures under one title. Inside one `Axes`, they take the `filled` share of each row."""
    figure, panels = grid(ax, count, columns, size=size)
    if ax is None:
        figure.suptitle(title)
    elif isinstance(ax, Axes):
        ax.set_title(title)
        ax.set_axis_off()
        shape = (ax.bbox.width / size[0]) / (ax.bbox.height / size[1])
        columns = max(1, min(count, round(math.sqrt(count * shape))))
        rows = math.ceil(count / columns)
        panels = []
        for place in range(count):
            row, column = divmod(place, columns)
            left, bottom = (column + 0.05) / columns, 1 - (row + 1 - (1 - filled) / 3) / rows
            panels.append(ax.inset_axes((left, bottom, 0.9 / columns, filled / rows)))
    else:
        for spare in given_axes(ax)[count:]:
            spare.set_axis_off()
    return figure, panels


def _new_figure(**settings: Any) -> Figure:
    if threading.current_thread() is threading.main_thread():  # elsewhere, a window can crash the program
        with contextlib.suppress(Exception):  # a back end that cannot open windows here still saves files
            figure = pyplot.figure(FigureClass=_Figure, **settings)
            if not _is_notebook():  # which closes its figures after each cell
                _opened.append(figure)
            if len(_opened) > MOST_OPEN:
                pyplot.close(_opened.pop(0))
            return figure
    return _Figure(**settings)


def _is_notebook() -> bool:
    return "inline" in matplotlib.get_backend()


def _show_once(figure: Figure, **_: object) -> dict[str, Any]:
    """A notebook calls this as it shows a cell's value. It would show an open figure again at the cell's end."""
    if _is_notebook():
        pyplot.close(figure)
    return {}


def image_shape(shape: Shape) -> Shape | None:
    """Rows of this shape as `(height, width, channels)`, if they can be read as images."""
    if len(shape) == 1 and shape[0] >= 64 and (side := math.isqrt(shape[0])) ** 2 == shape[0]:
        return side, side, 1
    return (*shape, 1)[:3] if len(shape) in (2, 3) else None


def show_image(axes: Any, image: np.ndarray, colours: str) -> None:
    """Draw values from 0 to 1: three channels as red, green and blue, and any others side by side."""
    pixels = image if image.shape[2] == 3 else np.hstack(list(np.moveaxis(image, 2, 0)))
    axes.imshow(pixels, cmap=colours, vmin=0, vmax=1, interpolation="nearest")
    for edge in range(image.shape[1], pixels.shape[1], image.shape[1]):
        axes.axvline(edge - 0.5, color="black", linewidth=1)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_color("lightgrey")


def legend(axes: Axes, **settings: Any) -> None:
    """A key to all that has a label. Unlike matplotlib's own, it shows a user's "$" and leading "_" as they are."""
    marks = [*axes.lines, *axes.collections]
    labelled = [each for each in marks if not str(each.get_label()).startswith(("_child", "_nolegend"))]
    key = axes.legend(labelled, [""] * len(labelled), **settings)
    for text, each in zip(key.get_texts(), labelled, strict=True):
        text.set(text=each.get_label(), **AS_TEXT)


def class_names(names: Iterable[object] | None, classes: int) -> list[str]:
    """Short labels for at least so many classes: their names, or else their numbers."""
    if isinstance(names, Mapping | str):
        raise ValueError(f"names must be a list with one name for each class, in order, not {names!r}.")
    labels = [str(name) for name in (range(classes) if names is None else names)]
    if len(labels) < classes:
        raise ValueError(f"There are {classes} classes but only {len(labels)} names.")
    return [label if len(label) <= 30 else label[:29] + "…" for label in labels]
