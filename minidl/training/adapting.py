"""Showing each `Standardize` of a model the rows that will reach it."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from minidl.engine.data import Data
from minidl.engine.streams import Source, Stream
from minidl.layers import Context, Layer, Standardize
from minidl.layers.scopes import Sandbox, current
from minidl.losses.objective import Pursuit
from minidl.support import is_ours, leaving_no_trace, trees
from minidl.support.snapshots import patched


class _Reached(Exception):
    """Carries a layer's input out of the forward pass."""


def _stop(x: np.ndarray, ctx: Context) -> NoReturn:
    raise _Reached(x)


def adapt(model: Layer, source: Source) -> None:
    """Adapt, in order, each `Standardize` that has not learned its statistics yet."""
    for layer in model.walk():
        if isinstance(layer, Standardize) and not layer.adapted:
            rows = source
            if isinstance(source, Stream):
                source.needs_restart("Standardize to learn from", "Or call the layer's .adapt(x) first.")
                rows = dataclasses.replace(source) if source.steps else source  # so that training misses no batch
            with patched(layer, "forward", _stop):
                layer.adapt_to_blocks(_arrivals(model, rows))


def _inputs(model: Layer, data: Data, rows: np.ndarray) -> Any:
    if not isinstance(model, Pursuit):
        return data.for_layers(rows)
    targets = [] if data.output_shape is None else [trees.gathered("targets", data.output_shape, data.batch(rows))]
    return data.for_layers(rows), *targets


def _arrivals(model: Layer, source: Source) -> Iterator[np.ndarray]:
    users_layers = [layer for layer in model.walk() if not is_ours(type(layer))]
    for data in source.pieces():
        rows = data.rows
        for block in data.blocks(fewest=32):
            ctx = Context(rng=0).child(0, model)
            ctx.needs_backward = False
            try:
                with leaving_no_trace(users_layers), current.set(Sandbox(copies_weights=False)):
                    model.forward(_inputs(model, data, rows[block]), ctx)
            except _Reached as reached:
                yield reached.args[0]
