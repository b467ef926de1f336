"""What a model's first layer has learned."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from minidl.layers import Conv2D, Dense, Reshape
from minidl.layers.containers import Container, Path
from minidl.plot.panels import AS_TEXT, Place, class_names, grid, image_shape, show_image, tiles
from minidl.sequential import Sequential
from minidl.support.arguments import Shape, instance, whole


def first_layer_weights(model: Sequential, count: int = 64, *, ax: Place = None) -> Figure:
    """What each unit of the first `Dense`, or each filter of the first `Conv2D`, responds to.

    Red weights are positive and blue ones negative, each tile on its own scale. Three channels are drawn as
    colours around grey, and others side by side. If the inputs are not images, it draws the matrix.

    Args:
        model: A model that is built.
        count: The most units or filters to show.
        ax: An `Axes` to divide among them, or one for each.

    Examples:
        >>> from minidl import Dense, Flatten, Sequential, plot
        >>> model = Sequential([Flatten(), Dense(30)], input_shape=(28, 28, 1))
        >>> plot.first_layer_weights(model).savefig("weights.png")
    """
    if (rows := instance("model", model, Sequential).input_shape) is None:
        raise ValueError("The model has no weights yet. Give it input_shape=, or call fit or predict first.")
    if (first := next(_weighted(model.layers, rows, rows), None)) is None:
        raise ValueError(f"There are no weights to draw: {model!r} has no Dense or Conv2D.")
    layer, seen = first
    total = layer.weights.value.shape[-1]
    units = np.moveaxis(layer.weights.value, -1, 0)[: whole("count", count)]
    is_table = len(seen) == 1 and (model._minidl.seen.columns is not None or seen != rows)
    shape: Shape | None
    if isinstance(layer, Conv2D):
        kind, shape = "filters of the first Conv2D", units.shape[1:]
    else:
        kind, shape = "units of the first Dense", None if is_table else image_shape(seen)
    some = f"{len(units)} of " if len(units) < total else ""
    title = f"Weights of {some}the {total:,} {kind}"
    if shape is None:
        return _matrix(ax, units, model._minidl.seen.columns if seen == rows else None, title)
    columns = min(len(units), math.ceil(math.sqrt(1.6 * len(units))))
    channels = 1 if shape[2] == 3 else min(shape[2], 4)
    figure, panels = tiles(ax, len(units), math.ceil(columns / channels), title, size=(channels, 1.1), filled=0.9)
    for weights, axes in zip(units, panels, strict=False):
        show_image(axes, 0.5 + 0.5 * weights.reshape(shape) / (np.abs(weights).max() or 1), "RdBu_r")
    return figure


def _weighted(path: Path, shape: Shape, seen: Shape) -> Iterator[tuple[Dense | Conv2D, Shape]]:
    """Each `Dense` and `Conv2D`, and the shape that the inputs of one of its units had before any flattening."""
    for layer in path:
        if isinstance(layer, Dense | Conv2D):
            yield layer, seen if len(shape) == 1 else shape[-1:]
        for inner in layer.paths() if isinstance(layer, Container) else ():
            yield from _weighted(inner, shape, seen)
        shape = layer.output_shape(shape)
        if len(shape) > 1 or not (isinstance(layer, Reshape) or shape == (math.prod(seen),)):
            seen = shape


def _matrix(ax: Place, units: np.ndarray, names: list[str] | None, title: str) -> Figure:
    inputs, limit = units.shape[1], float(np.abs(units).max()) or 1
    figure, [axes] = grid(ax, size=(8, 2 + 0.18 * min(inputs, 40)))
    axes.figure.colorbar(axes.imshow(units.T, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto"), ax=axes)
    step = math.ceil(inputs / 40)
    axes.set_yticks(range(0, inputs, step), class_names(names, inputs)[::step], **AS_TEXT)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="unit", ylabel="input", title=title)
    return figure
