"""A model's two passes as users call them in a loop of their own, on input that has not been checked."""

from typing import Any

import numpy as np

from minidl.engine import intake
from minidl.engine.model import Model
from minidl.layers import Context, Layer
from minidl.layers.activations import Sigmoid, Softmax, inside
from minidl.layers.containers import Chain
from minidl.support.threads import blas_threads_for


def forward(model: Model, x: Any, ctx: Context) -> np.ndarray:
    """The outputs."""
    data = intake.inputs(model, x)
    ctx.forward_passes, ctx.real_steps = ctx.forward_passes + 1, None
    ctx.largest_product = len(data) * max((np.size(each.value) for each in model.state()), default=0)
    with blas_threads_for(ctx.largest_product):
        return Chain.forward(model, data.for_layers(), ctx)


def backward(model: Model, grad: np.ndarray, ctx: Context) -> np.ndarray:
    """The input's gradient. Frozen parameters gather none."""
    if ctx.forward_passes > 1:
        raise ValueError(
            f"This context has been through {ctx.forward_passes} forward passes, and keeps only the last. "
            "Give each forward pass a context of its own: ctx = model.context()."
        )
    ctx.forward_passes = 0
    _unsaturate(model, ctx)
    scales = model.note_scales()
    frozen = {each: each.grad.copy() for each in model.state() if not scales.get(each)}
    with blas_threads_for(getattr(ctx, "largest_product", 0)):
        input_grad = Chain.backward(model, grad, ctx)
    for parameter, before in frozen.items():
        parameter.grad[...] = before
    return input_grad


def _unsaturate(last: Layer, ctx: Context) -> None:
    """Move final probabilities off 0 and 1 as the loss did, or the outputs that are most wrong would teach nothing."""
    while isinstance(last, Model) and last.layers:
        ctx, last = ctx.child(len(last.layers) - 1, last.layers[-1]), last.layers[-1]
    if type(last) in (Sigmoid, Softmax) and hasattr(ctx, "y"):
        ctx.y = inside(ctx.y)
