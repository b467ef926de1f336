"""Plots of training and of its results. Needs the `plot` extra.

Each function returns a matplotlib `Figure`: call its `savefig`, or leave it as the value of a notebook cell.
None needs a screen or touches pyplot.
"""

import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minidl import metrics
from minidl.layers import Conv2D, Dense, Layer, Reshape
from minidl.layers.containers import Chain
from minidl.sequential import Sequential
from minidl.support import validation
from minidl.support.arguments import Shape, instance, whole
from minidl.support.extras import require

require("matplotlib", "matplotlib")

from matplotlib.colors import PowerNorm  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from matplotlib.ticker import MaxNLocator  # noqa: E402

__all__ = ["confusion_matrix", "curves", "first_layer_weights", "worst_mistakes"]

_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a user's "$" is a dollar


class _Figure(Figure):
    """A figure that a notebook can show although pyplot has not set the notebook up."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def curves(history: Mapping[str, Sequence[float]]) -> Figure:
    """The loss and each metric by epoch, one panel each, with training and validation together.

    Args:
        history: What `fit` returned, or `model.history`. An epoch whose figure is NaN is left as a gap.

    Examples:
        >>> from minidl import plot
        >>> plot.curves({"loss": [0.9, 0.5, 0.4], "val_loss": [0.8, 0.6, 0.6]}).savefig("curves.png")
    """
    if not isinstance(history, Mapping):
        raise ValueError(f"curves takes a history, such as model.history, not a {type(history).__name__}.")
    epochs = max(map(len, history.values()), default=0)
    if not epochs:
        raise ValueError("The history has no epochs yet. Call fit first.")
    names = list(dict.fromkeys(name.removeprefix("val_") for name in history))
    figure, panels = _grid(len(names), columns=2 if len(names) == 4 else 3, panel=(4.4, 3.3))
    for name, axes in zip(names, panels, strict=True):
        for key, label, colour in (name, "training", "C0"), (f"val_{name}", "validation", "C1"):
            if key in history:
                values = np.ma.masked_invalid(np.asarray(history[key], float))
                dots = 4 if epochs <= 50 or values.count() < epochs else 0  # a lone point has no line
                axes.plot(range(1, len(values) + 1), values, "o-", ms=dots, color=colour, label=label)
        axes.set_title(name, **_AS_TEXT)
        axes.set(xlabel="epoch", xlim=(0.5 - epochs / 50, 0.5 + epochs * 1.02))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    return figure


def confusion_matrix(y_true: ArrayLike, y_pred: ArrayLike, names: Iterable[object] | None = None) -> Figure:
    """How often each class was taken for each other, with the counts written in for up to 20 classes.

    Args:
        y_true: Class numbers `(n,)` or one-hot rows.
        y_pred: Class numbers, or what `predict` returned.
        names: A name for each class, in order.

    Examples:
        >>> from minidl import plot
        >>> plot.confusion_matrix([0, 0, 1], [0, 1, 1], names=["cat", "dog"]).savefig("confusion.png")
    """
    counts = metrics.confusion_matrix(y_true, y_pred)
    labels = _class_names(names, len(counts))
    classes = len(labels)
    counts = np.pad(counts, (0, classes - len(counts)))  # named classes that never occur
    side = min(3 + 0.33 * classes, 10) + 0.06 * max(map(len, labels))
    figure, [axes] = _grid(1, columns=1, panel=(side + 0.8, side))
    shade = PowerNorm(0.4, 0, counts.max())  # so that rare mistakes show beside a full diagonal
    image = axes.imshow(counts, cmap="Blues", norm=shade)
    if classes <= 20:
        for (row, column), count in np.ndenumerate(counts):
            if count:
                colour = "white" if shade(count) > 0.6 else "black"
                axes.text(column, row, str(count), ha="center", va="center", color=colour, size=9)
    else:
        figure.colorbar(image, label="rows", shrink=0.6, ticks=MaxNLocator(integer=True))
    step = 1 if classes <= 40 else 5 * math.ceil(classes / 100)
    ticks, shown = range(0, classes, step), labels[::step]
    slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, shown)) > 2 else {}
    axes.set_xticks(ticks, shown, **slanted, **_AS_TEXT)
    axes.set_yticks(ticks, shown, **_AS_TEXT)
    right, total = counts.trace(), counts.sum()
    axes.set(xlabel="predicted", ylabel="true", title=f"{right:,} of {total:,} right ({right / total:.2%})")
    return figure


def worst_mistakes(
    x: ArrayLike, y_true: ArrayLike, y_pred: ArrayLike, names: Iterable[object] | None = None, count: int = 24
) -> Figure:
    """The images that the model got wrong, starting with the one where it was surest of its answer.

    Args:
        x: Images `(n, height, width)` or `(n, height, width, channels)`, or square ones as flat rows.
        y_true: Class numbers `(n,)` or one-hot rows.
        y_pred: What `predict` returned. Class numbers do too, but then the mistakes come in row order.
        names: A name for each class, in order.
        count: The most images to show.

    Examples:
        >>> import numpy as np
        >>> from minidl import plot
        >>> images = np.random.default_rng(0).random((2, 28, 28, 1))
        >>> plot.worst_mistakes(images, [0, 1], [[0.1, 0.9], [0.2, 0.8]]).savefig("mistakes.png")
    """
    labels = _class_names(names, len(metrics.confusion_matrix(y_true, y_pred)))  # which also checks both
    images = validation.numeric_array("x", x)
    shape = _image_shape(images.shape[1:])
    if shape is None:
        raise ValueError(f"x must hold images, (n, height, width, channels), but its shape is {images.shape}.")
    true, scores = (np.asarray(y, float).reshape(len(np.asarray(y)), -1) for y in (y_true, y_pred))
    validation.check_same_length("y_true", true, len(images))
    if scores.shape[1] == 1 and (scores % 1).any() and len(labels) == 2:  # the probability of class 1
        scores = np.hstack([1 - scores, scores])
    actual, guessed = (
        y.argmax(axis=1) if y.shape[1] > 1 else np.rint(y[:, 0]).astype(int).clip(0, len(labels) - 1)
        for y in (true, scores)
    )
    has_scores, sureness = scores.shape[1] > 1, scores.max(axis=1)
    has_probabilities = has_scores and scores.min() >= 0 and scores.max() <= 1
    wrong = np.flatnonzero(actual != guessed)
    ranked = wrong[np.argsort(-sureness[wrong], kind="stable")] if has_scores else wrong
    worst = ranked[: whole("count", count)]

    width = max(1.3, 0.075 * (max(map(len, labels)) + 11))
    figure, panels = _grid(len(worst), columns=8 if width < 1.5 else 6, panel=(width, 1.9))
    for row, axes in zip(worst, panels, strict=True):
        image = images[row].reshape(shape).astype(float)
        _show(axes, (image - image.min()) / (np.ptp(image) or 1), "gray_r")
        sure = f" ({sureness[row]:.0%})" if has_probabilities else ""
        axes.set_title(f"said {labels[guessed[row]]}{sure}\nis {labels[actual[row]]}", size=9, **_AS_TEXT)
        axes.set_xlabel(f"row {row}", size=8, color="grey")
    shown = f": the {'worst' if has_scores else 'first'} {len(worst)}" if len(worst) < len(wrong) else ""
    figure.suptitle(f"{len(wrong):,} of {len(images):,} wrong{shown}" if len(wrong) else "No mistakes")
    return figure


def first_layer_weights(model: Sequential, count: int = 64) -> Figure:
    """What each unit of the first `Dense`, or each filter of the first `Conv2D`, responds to.

    Red weights are positive and blue ones negative, each tile on its own scale. Three channels are drawn as
    colours around grey, and others side by side. If the inputs are not images, it draws the matrix.

    Args:
        model: A model that is built.
        count: The most units or filters to show.

    Examples:
        >>> from minidl import Dense, Flatten, Sequential, plot
        >>> model = Sequential([Flatten(), Dense(30)], input_shape=(28, 28, 1))
        >>> plot.first_layer_weights(model).savefig("weights.png")
    """
    if instance("model", model, Sequential).input_shape is None:
        raise ValueError("The model has no weights yet. Give it input_shape=, or call fit or predict first.")
    layer, seen = _first_weighted(model)
    total = layer.bias.value.size
    units = np.moveaxis(layer.weights.value, -1, 0)[: whole("count", count)]
    is_table = model.seen.columns is not None and len(seen) == 1
    shape = units.shape[1:] if isinstance(layer, Conv2D) else None if is_table else _image_shape(seen)
    if shape is None:
        figure = _matrix(units, model.seen.columns if seen == model.input_shape else None)
    else:
        columns = min(len(units), math.ceil(math.sqrt(1.6 * len(units))))
        channels = 1 if shape[2] == 3 else min(shape[2], 4)
        figure, panels = _grid(len(units), math.ceil(columns / channels), panel=(channels, 1.1))
        for weights, axes in zip(units, panels, strict=True):
            _show(axes, 0.5 + 0.5 * weights.reshape(shape) / (np.abs(weights).max() or 1), "RdBu_r")
    kind = "filters of the first Conv2D" if isinstance(layer, Conv2D) else "units of the first Dense"
    share = f"{len(units)} of the" if len(units) < total else "the"
    figure.suptitle(f"Weights of {share} {total:,} {kind}")
    return figure


def _first_weighted(model: Sequential) -> tuple[Dense | Conv2D, Shape]:
    """The first `Dense` or `Conv2D`, and the shape that its input had before any flattening."""
    shape = seen = model.input_shape or ()
    waiting: list[Layer] = [model]
    while waiting:
        layer = waiting.pop(0)
        if isinstance(layer, Dense | Conv2D):
            return layer, seen
        if isinstance(layer, Chain):
            waiting[:0] = layer.layers
            continue
        shape = layer.output_shape(shape)
        if len(shape) > 1 or not (isinstance(layer, Reshape) or shape == (math.prod(seen),)):
            seen = shape
    raise ValueError(f"There are no weights to draw: {model!r} has no Dense or Conv2D.")


def _matrix(units: np.ndarray, names: list[str] | None) -> Figure:
    inputs, limit = units.shape[1], float(np.abs(units).max()) or 1
    figure, [axes] = _grid(1, columns=1, panel=(8, 2 + 0.18 * min(inputs, 40)))
    figure.colorbar(axes.imshow(units.T, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto"))
    step = math.ceil(inputs / 40)
    axes.set_yticks(range(0, inputs, step), _class_names(names, inputs)[::step], **_AS_TEXT)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="unit", ylabel="input")
    return figure


def _grid(count: int, columns: int, panel: tuple[float, float]) -> tuple[Figure, list[Any]]:
    """A figure of `count` panels, each of about this width and height in inches."""
    columns = max(1, min(columns, count))
    rows = math.ceil(count / columns)
    figure = _Figure(figsize=(max(columns * panel[0], 5), rows * panel[1] + 0.5), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _image_shape(shape: Shape) -> Shape | None:
    """Rows of this shape as `(height, width, channels)`, if they can be read as images."""
    if len(shape) == 1 and shape[0] >= 64 and (side := math.isqrt(shape[0])) ** 2 == shape[0]:
        return side, side, 1
    return (*shape, 1)[:3] if len(shape) in (2, 3) else None


def _show(axes: Any, image: np.ndarray, colours: str) -> None:
    """Draw values from 0 to 1: three channels as red, green and blue, and any others side by side."""
    pixels = image if image.shape[2] == 3 else np.hstack(list(np.moveaxis(image, 2, 0)))
    axes.imshow(pixels, cmap=colours, vmin=0, vmax=1, interpolation="nearest")
    for edge in range(image.shape[1], pixels.shape[1], image.shape[1]):
        axes.axvline(edge - 0.5, color="black", linewidth=1)
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_color("lightgrey")


def _class_names(names: Iterable[object] | None, classes: int) -> list[str]:
    if isinstance(names, Mapping | str):
        raise ValueError(f"names must be a list with one name for each class, in order, not {names!r}.")
    labels = [str(name) for name in (range(classes) if names is None else names)]
    if len(labels) < classes:
        raise ValueError(f"There are {classes} classes but only {len(labels)} names.")
    return [label if len(label) <= 30 else label[:29] + "…" for label in labels]
