"""Where a classifier of two features draws the line."""

from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from minidl.plot.panels import AS_TEXT, Place, class_names, grid, legend
from minidl.sequential import Sequential
from minidl.support import validation

POINTS = 200  # along each side of the map
MOST_CLASSES = 20


def decision_boundary(
    model: Any, x: ArrayLike, y: ArrayLike | None = None, names: Iterable[object] | None = None, *, ax: Place = None
) -> Figure:
    """A map of the class that the model gives each point of the plane, with the rows of `x` on it.

    Args:
        model: A `Sequential` with an output for each class or one for the second of two, or a fitted
            scikit-learn classifier or pipeline.
        x: Rows of two features, `(n, 2)`. A DataFrame's column names label the axes.
        y: Their labels, as `fit` took them, which colour the dots.
        names: A name for each class, in order.
        ax: An `Axes` to draw in.

    Examples:
        >>> from minidl import Dense, Sequential, Softmax, Tanh, plot
        >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
        >>> model = Sequential([Dense(8), Tanh(), Dense(2), Softmax()], input_shape=(2,))
        >>> plot.decision_boundary(model, x, y).savefig("boundary.png")
    """
    validation.check_same_order(x=x, y=y)
    rows = validation.numeric_array("x", x).astype(np.float64)
    if rows.shape[1:] != (2,):
        raise ValueError(f"A map needs x of two features, (n, 2), but its shape is {rows.shape}. Train on two columns.")
    validation.finite_range("x", rows, source=x)
    truth = None if y is None else np.asarray(y).reshape(len(np.asarray(y)), -1)
    if truth is not None:
        validation.check_same_length("y", truth, len(rows))
        truth = truth[:, 0] if truth.shape[1] == 1 else truth.argmax(axis=1)

    margin = np.where(np.ptp(rows, axis=0) > 0, np.ptp(rows, axis=0) / 10, 1)
    across, up = np.linspace(rows.min(axis=0) - margin, rows.max(axis=0) + margin, POINTS).T
    plane = np.stack(np.meshgrid(across, up), axis=-1).reshape(-1, 2)
    scores, classes = _scores(model, _like(x, plane), truth)
    if truth is not None and not np.isin(truth, classes).all():
        stray = truth[~np.isin(truth, classes)].tolist()[0]
        raise ValueError(f"The model's classes are {classes.tolist()}, but y has {stray!r}. Give y as fit took it.")
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise ValueError(f"A map shows from 2 to {MOST_CLASSES} classes, but the model has {len(classes)}.")
    labels = class_names(classes.tolist() if names is None else names, len(classes))

    figure, [axes] = grid(ax, size=(5.5, 4.5))
    for number, label in enumerate(classes):
        colour = matplotlib.colormaps["tab20"](2 * (number % 10) + number // 10)
        lead = (scores[:, number] - np.delete(scores, number, axis=1).max(axis=1)).reshape(POINTS, POINTS)
        if lead.max() > 0:
            axes.contourf(across, up, lead, [0, np.inf], colors=[colour], alpha=0.2)
        if lead.min() < 0 < lead.max():
            axes.contour(across, up, lead, [0], colors="dimgrey", linewidths=0.8)
        dots = rows[:0] if truth is None else rows[truth == label]
        axes.scatter(*dots.T, s=24, color=colour, edgecolors="white", linewidths=0.4, zorder=3, label=labels[number])
    if truth is None:
        axes.scatter(*rows.T, s=8, color="dimgrey", zorder=3)
    columns = validation.column_names(x) or ["x[:, 0]", "x[:, 1]"]
    axes.set_xlabel(columns[0], **AS_TEXT)
    axes.set_ylabel(columns[1], **AS_TEXT)
    axes.set(xlim=across[[0, -1]], ylim=up[[0, -1]])
    legend(axes, ncols=1 + len(classes) // 7)
    return figure


def _like(table: Any, points: np.ndarray) -> Any:
    """The points under a DataFrame's column names, so that a model matches them as it would the table."""
    return type(table)(dict(zip(table.columns, points.T, strict=True))) if hasattr(table, "columns") else points


def _scores(model: Any, plane: Any, truth: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """A score for each point and class, of which the highest wins, and the classes' labels."""
    if not isinstance(model, Sequential):
        if not hasattr(model, "classes_"):
            raise ValueError(f"model must be a Sequential or a fitted classifier, but it is {model!r}.")
        classes = np.asarray(model.classes_)
        chosen = model.predict(plane)[:, None] == classes
        shares = model.predict_proba(plane) if hasattr(model, "predict_proba") else chosen
        # Probabilities give a smoother line, but an estimator may decide by a threshold of its own.
        return (shares if (shares.argmax(axis=1) == chosen.argmax(axis=1)).all() else chosen).astype(float), classes
    outputs = model.predict(plane).reshape(POINTS**2, -1).astype(float)
    if outputs.shape[1] > 1:
        return outputs, np.arange(outputs.shape[1])
    # One output: a logit, or else a guess at the label itself, which may be 0 and 1 or -1 and 1.
    classes = np.array([-1, 1] if truth is not None and -1 in truth.tolist() else [0, 1])
    threshold = 0 if getattr(model.loss, "from_logits", False) else classes.mean()
    return np.hstack([np.full_like(outputs, threshold), outputs]), classes
