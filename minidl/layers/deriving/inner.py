"""Layers that a `forward` calls as `layer(x, ctx)`, and building them."""

import copy
from typing import Any

import numpy as np

from minidl.autodiff.boxes import Array
from minidl.layers.deriving.calls import current, within
from minidl.support import Shape


def run(layer: Any, x: Array, ctx: Any) -> Array:
    """`layer(x, ctx)`."""
    name, call = type(layer).__name__, current.get()
    if not hasattr(ctx, "fresh") or not hasattr(x, "shape"):
        raise TypeError(
            f"Inside a forward, call {name} with one array and the context: layer(x, ctx). "
            "For a model's outputs, use model.predict(x)."
        )
    if call is None and ctx.is_nested and ctx._made_for != id(layer):
        raise TypeError(
            f"A layer with its own backward cannot reach the context that {name}(x, ctx) makes. Leave its backward "
            "out, or give the inner forward and backward ctx.child(name, layer)."
        )
    if not layer.built:
        is_late = ctx._builds_with is None and (call.layer.built if call else ctx.is_nested)
        rng, dtype = ctx._builds_with or (ctx.rng, layer.dtype or (x.dtype if x.dtype.kind == "f" else None))
        if is_late:
            _check_has_no_weights(layer, x.shape[1:])
        within(None, layer.prepare, x.shape[1:], np.random.default_rng(0) if is_late else rng, dtype)
    own = ctx if call is None else ctx.fresh(layer)
    own.training &= ctx._builds_with is None  # zeros must not become anyone's statistics
    return layer.forward(x, own)


def _check_has_no_weights(layer: Any, input_shape: Shape) -> None:
    twin = copy.deepcopy(layer)
    within(None, twin.prepare, input_shape, np.random.default_rng(0))
    if twin.state():
        raise ValueError(
            f"{layer!r} was not called when the model was built, so its weights would never be trained or saved. "
            "Make it in __init__. If only some inputs reach it, also call its prepare(input_shape, rng) in build."
        )


def build(layer: Any, input_shape: Shape, rng: np.random.Generator, scratch: Any) -> None:
    """Build the layers inside by running `forward` on zeros: as in `predict`, then if need be as in training."""
    for training in (False, True):
        inside = [part for _, part in layer.parts() if hasattr(part, "built")]
        if all(part.built for part in inside):
            return
        # In training it may keep statistics, so a copy runs, around the real inner layers.
        caller = copy.deepcopy(layer, {id(part): part for part in inside}) if training else layer
        scratch.training, scratch._builds_with = training, (rng, layer.dtype)
        on_zeros(caller, input_shape, layer.dtype, scratch)


def on_zeros(layer: Any, input_shape: Shape, dtype: Any, scratch: Any) -> Array:
    """The output for two rows of zeros, on a context whose random numbers are not the model's."""
    scratch.needs_backward = False
    with np.errstate(all="ignore"):
        return within(None, layer.forward, np.zeros((2, *input_shape), dtype), scratch.fresh(layer))
