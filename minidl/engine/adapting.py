"""Showing each `Standardize` of a model the rows that will reach it."""

from collections.abc import Iterator

import numpy as np

from minidl.engine.streams import Source, Stream
from minidl.layers import Context, Layer, Standardize
from minidl.support import substituted, validation


class _Reached(Exception):
    """Carries a layer's input out of the forward pass."""


class _Tap(Layer):
    built = stepwise = True

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        raise _Reached(x)


def adapt(model: Layer, source: Source) -> None:
    """Adapt, in order, each `Standardize` that has not learned its statistics yet."""
    for layer in model.walk():
        if isinstance(layer, Standardize) and not layer.adapted:
            if isinstance(source, Stream):
                source.needs_restart("Standardize to learn from", "Or call the layer's .adapt(x) first.")
            tapped = substituted(model, {layer: _Tap()} | {parameter: parameter for parameter in model.state()})
            layer.adapt_to_blocks(_arrivals(tapped, source))


def _arrivals(tapped: Layer, source: Source) -> Iterator[np.ndarray]:
    for data in source.pieces():
        rows, step = data.rows, max(32, validation.BLOCK_VALUES * len(data.x) // data.x.size)
        for start in range(0, len(rows), step):
            ctx = Context(rng=0).child(0, tapped)
            ctx.needs_backward = False
            try:
                tapped.forward(data.for_layers(rows[start : start + step]), ctx)
            except _Reached as reached:
                yield reached.args[0]
