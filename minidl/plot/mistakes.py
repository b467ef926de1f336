"""What a classifier got wrong."""

import math
from collections.abc import Iterable

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from minidl import metrics
from minidl.plot.panels import AS_TEXT, Place, class_names, grid, image_shape, show_image, tiles
from minidl.support import validation
from minidl.support.arguments import whole


def confusion_matrix(
    y_true: ArrayLike, y_pred: ArrayLike, names: Iterable[object] | None = None, *, ax: Place = None
) -> Figure:
    """How often each class was taken for each other, with the counts written in for up to 20 classes.

    Args:
        y_true: Class numbers `(n,)` or one-hot rows.
        y_pred: Class numbers, or what `predict` returned.
        names: A name for each class, in order.
        ax: An `Axes` to draw in.

    Examples:
        >>> from minidl import plot
        >>> plot.confusion_matrix([0, 0, 1], [0, 1, 1], names=["cat", "dog"]).savefig("confusion.png")
    """
    counts = metrics.confusion_matrix(y_true, y_pred)
    labels = class_names(names, len(counts))
    classes = len(labels)
    counts = np.pad(counts, (0, classes - len(counts)))  # named classes that never occur
    side = min(3 + 0.33 * classes, 10) + 0.06 * max(map(len, labels))
    figure, [axes] = grid(ax, size=(side + 0.8, side))
    shade = PowerNorm(0.4, 0, counts.max())  # so that rare mistakes show beside a full diagonal
    image = axes.imshow(counts, cmap="Blues", norm=shade)
    if classes <= 20:
        for (row, column), count in np.ndenumerate(counts):
            if count:
                colour = "white" if shade(count) > 0.6 else "black"
                axes.text(column, row, str(count), ha="center", va="center", color=colour, size=9)
    else:
        axes.figure.colorbar(image, ax=axes, label="rows", shrink=0.6, ticks=MaxNLocator(integer=True))
    step = 1 if classes <= 40 else 5 * math.ceil(classes / 100)
    ticks, shown = range(0, classes, step), labels[::step]
    slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, shown)) > 2 else {}
    axes.set_xticks(ticks, shown, **slanted, **AS_TEXT)
    axes.set_yticks(ticks, shown, **AS_TEXT)
    right, total = counts.trace(), counts.sum()
    axes.set(xlabel="predicted", ylabel="true", title=f"{right:,} of {total:,} right ({right / total:.2%})")
    return figure


def worst_mistakes(
    x: ArrayLike,
    y_true: ArrayLike,
    y_pred: ArrayLike,
    names: Iterable[object] | None = None,
    count: int = 24,
    *,
    ax: Place = None,
) -> Figure:
    """The images that the model got wrong, starting with the one where it was surest of its answer.

    Args:
        x: Images `(n, height, width)` or `(n, height, width, channels)`, or square ones as flat rows.
        y_true: Class numbers `(n,)` or one-hot rows.
        y_pred: What `predict` returned. Class numbers do too, but then the mistakes come in row order.
        names: A name for each class, in order.
        count: The most images to show.
        ax: An `Axes` to divide among the images, or one for each.

    Examples:
        >>> import numpy as np
        >>> from minidl import plot
        >>> images = np.random.default_rng(0).random((2, 28, 28, 1))
        >>> plot.worst_mistakes(images, [0, 1], [[0.1, 0.9], [0.2, 0.8]]).savefig("mistakes.png")
    """
    counts = metrics.confusion_matrix(y_true, y_pred)  # which also checks both
    labels, images = class_names(names, len(counts)), validation.numeric_array("x", x)
    shape = image_shape(images.shape[1:])
    if shape is None:
        raise ValueError(f"x must hold images, (n, height, width, channels), but its shape is {images.shape}.")
    true, scores = _as_table("y_true", y_true), _as_table("y_pred", y_pred)
    validation.check_same_length("y_true", true, len(images))
    if counts.sum() != len(images):
        raise ValueError(f"Each image must have one class, but y_true has shape {np.shape(y_true)}, as masks have.")
    if scores.shape[1] == 1 and (scores % 1).any() and len(labels) == 2:  # the probability of class 1
        scores = np.hstack([1 - scores, scores])
    actual, guessed = _class_numbers(true, len(labels)), _class_numbers(scores, len(labels))
    has_scores, sureness = scores.shape[1] > 1, scores.max(axis=1)
    has_probabilities = has_scores and scores.min() >= 0 and scores.max() <= 1
    wrong = np.flatnonzero(actual != guessed)
    ranked = wrong[np.argsort(-sureness[wrong], stable=True)] if has_scores else wrong
    worst = ranked[: whole("count", count)]

    width = max(1.3, 0.075 * (max(map(len, labels)) + 11))
    shown = f": the {'worst' if has_scores else 'first'} {len(worst)}" if len(worst) < len(wrong) else ""
    title = f"{len(wrong):,} of {len(images):,} wrong{shown}" if len(wrong) else "No mistakes"
    figure, panels = tiles(ax, len(worst), 8 if width < 1.5 else 6, title, size=(width, 1.9), filled=0.5)
    for row, axes in zip(worst, panels, strict=False):
        points = min(9, 9 * axes.bbox.width / figure.dpi / (0.7 * width))  # smaller text where there is less room
        image = images[row].reshape(shape).astype(float)
        show_image(axes, (image - image.min()) / (np.ptp(image) or 1), "gray_r")
        sure = f" ({sureness[row]:.0%})" if has_probabilities else ""
        axes.set_title(
            f"said {labels[guessed[row]]}{sure}\nis {labels[actual[row]]}", size=points, pad=points / 2, **AS_TEXT
        )
        axes.set_xlabel(f"row {row}", size=0.9 * points, labelpad=points / 3, color="grey")
    return figure


def _as_table(name: str, values: ArrayLike) -> np.ndarray:
    array = validation.numeric_array(name, values)
    return array.reshape(len(array), -1).astype(float)


def _class_numbers(table: np.ndarray, classes: int) -> np.ndarray:
    return table.argmax(axis=1) if table.shape[1] > 1 else np.rint(table[:, 0]).astype(int).clip(0, classes - 1)
