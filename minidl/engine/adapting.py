"""Showing each `Standardize` of a model the rows that will reach it."""

from collections.abc import Iterable, Iterator

import numpy as np

from minidl.engine.data import Data
from minidl.layers import Context, Layer, Standardize
from minidl.support import substituted, validation


class _Reached(Exception):
    """Carries a layer's input out of the forward pass."""


class _Tap(Layer):
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        raise _Reached(x)


def adapt(model: Layer, data: Data) -> None:
    """Adapt, in order, each `Standardize` that has not learned its statistics yet."""
    for layer in model.walk():
        if isinstance(layer, Standardize) and not layer.adapted:
            tapped = substituted(model, {layer: _Tap()} | {parameter: parameter for parameter in model.state()})
            layer.adapt_to_blocks(_arrivals(tapped, data, data.rows))


def check_adapted(layers: Iterable[object]) -> None:
    """Refuse to train on one batch a model whose `Standardize` needs to see all the data."""
    if any(isinstance(layer, Standardize) and not layer.adapted for layer in layers):
        raise ValueError("Standardize has not seen the data yet: call its .adapt(x) first.")


def _arrivals(tapped: Layer, data: Data, rows: np.ndarray) -> Iterator[np.ndarray]:
    step = max(32, validation.BLOCK_VALUES // data.x[0].size)
    for start in range(0, len(rows), step):
        try:
            tapped.forward(data.for_layers(rows[start : start + step]), Context(rng=0).child(0, tapped))
        except _Reached as reached:
            yield reached.args[0]
