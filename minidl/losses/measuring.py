"""Running a loss on a batch: from positions to rows, leaving padding out, and deriving what gradient is not written."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minidl.autodiff.boxes import Array, Box, NotDifferentiable, Tape, stop_gradient
from minidl.layers.calls import Call
from minidl.layers.scopes import current
from minidl.support import is_ours, overrides


class Measured(NamedTuple):
    """What a loss makes of some rows."""

    losses: Array
    #: With respect to the outputs.
    grad: Array
    #: If some steps are padding, the part of each row's weight that still counts.
    counted: Array = None


def is_by_position(loss: Any) -> bool:
    """Whether all of its mathematics is in `at_each_position`."""
    return not overrides(loss, "rows", "__call__")


def measure(loss: Any, outputs: Array, targets: Array, shares: Array, weights: Array, real_steps: Array) -> Measured:
    """Each row's loss, and the gradient of their sum when each has its share. With no `shares`, no gradient.

    `weights` has one for each position, and `real_steps` is 0 at padding. Either may be None.
    """
    if real_steps is not None and not is_by_position(loss):
        return _without_padding(loss, outputs, targets, shares, real_steps)
    if overrides(loss, "__call__"):
        return _as_a_whole(loss, outputs, targets, shares)
    losses, grad, counted = by_rows(loss, outputs, targets, shares, weights, real_steps)
    return Measured(losses, None if grad is None else _at_real_steps(grad, real_steps), counted)


def by_rows(
    loss: Any, outputs: Array, targets: Array, shares: Array, weights: Array = None, real_steps: Array = None
) -> Measured:
    """`measure`, for a loss that gives each row its own."""

    def run(outputs: Array) -> Measured:
        if weights is not None or real_steps is not None:
            return over_positions(loss, outputs, targets, weights, real_steps)
        losses, grad = _with_gradient(loss.rows(outputs, targets))
        if (shape := getattr(losses, "shape", () if np.isscalar(losses) else type(losses))) != (len(outputs),):
            raise ValueError(
                f"{loss!r}.rows must give one loss a row, {(len(outputs),)}, but gave {shape}. Sum or average over "
                "the other axes only, as in .sum(axis=1): minidl takes the mean over the rows itself."
            )
        return Measured(losses, grad)

    if shares is None:
        return run(outputs)
    call, (losses, grad, counted) = (None, run(outputs)) if is_ours(type(loss)) else _on_boxes(loss, run, outputs)
    shares = shares if counted is None else shares * counted
    if call:
        derived = call.backward(losses, shares, None, wants_gradient=grad is None)
        if grad is None:
            return Measured(call.opened(losses), derived, counted)
        losses, grad = call.opened(losses), call.opened(grad)
    return Measured(losses, grad * _leading(shares, grad), counted)


def _on_boxes(loss: Any, run: Callable[[Array], Measured], outputs: Array) -> tuple[Call, Measured]:
    """The parameters that it reads go in boxes. So do the outputs, until the class is seen to write its gradient."""
    cls = type(loss)

    def recorded(has_box: bool) -> tuple[Call, Measured]:
        call = Call(loss, len(outputs), current.get(), Tape())
        return call, call.record(run, outputs, has_box)

    try:
        call, found = recorded(has_box=not vars(cls).get("_writes_gradient"))
    except Exception:  # code that writes its gradient may do anything with the outputs
        call, found = recorded(has_box=False)
        if found.grad is None:
            raise
    cls._writes_gradient = found.grad is not None
    return (call, found) if found.grad is not None or isinstance(call.x, Box) else recorded(has_box=True)


def _as_a_whole(loss: Any, outputs: Array, targets: Array, shares: Array) -> Measured:
    call = Call(loss, len(outputs), current.get(), None if shares is None else Tape())
    value, grad = call.record(lambda outputs: loss(outputs, targets), outputs, wants_gradient=False)
    losses = np.full(len(outputs), stop_gradient(value))
    if shares is None:
        return Measured(losses, None)
    total = float(shares.sum(dtype=np.float64))
    total = 1.0 if math.isclose(total, 1, rel_tol=1e-6) else total
    call.backward(value, np.asarray(total), None, wants_gradient=False)
    return Measured(losses, call.opened(grad) * total)


def _without_padding(loss: Any, outputs: Array, targets: Array, shares: Array, real_steps: Array) -> Measured:
    """Nothing is known of how this loss treats steps, so rows that are padded alike go to it without their padding."""
    if not isinstance(real_steps, np.ndarray):
        raise TypeError("rows on padded steps, where at_each_position would do")
    losses, grad = np.zeros(len(outputs), outputs.dtype), np.zeros_like(outputs)
    is_real = real_steps[:, :, 0] > 0
    patterns, groups = np.unique(is_real, axis=0, return_inverse=True)
    for group, steps in enumerate(patterns):
        if steps.any():
            rows = np.flatnonzero(groups == group)
            cut = np.ix_(rows, steps)
            its_targets = targets[cut] if targets.shape[:2] == outputs.shape[:2] else targets[rows]
            found = measure(loss, outputs[cut], its_targets, None if shares is None else shares[rows], None, None)
            losses[rows], grad[cut] = found.losses, 0 if shares is None else found.grad
    return Measured(losses, grad, is_real.any(axis=1).astype(outputs.dtype))


def differentiable(loss: Any, outputs: Array, targets: Array) -> Array:
    """Each row's loss, for outputs that may be in a box. A written gradient serves as the rule wherever it can."""
    scope = current.get()
    real_steps = scope.real_steps_of(outputs) if type(scope) is Call else None
    if overrides(loss, "__call__") or (real_steps is not None and not is_by_position(loss)):
        raise ValueError(f"per_row needs {loss!r} to write at_each_position, or on rows with no padding, rows.")

    def run(outputs: Array) -> tuple[Array, Array]:
        if real_steps is None:
            return _with_gradient(loss.rows(outputs, targets))
        return over_positions(loss, outputs, targets, None, real_steps)[:2]

    if type(outputs) is not Box or type(outputs.value) is Box or type(targets) is Box:
        return run(outputs)[0]
    if not is_ours(type(loss)):
        with contextlib.suppress(NotDifferentiable):
            return run(outputs)[0]
    losses, grad = run(outputs.checked().value)
    if grad is None:
        return run(outputs)[0]
    return outputs.tape.record(losses, (), [(outputs.step, lambda g, _: grad * _leading(g, grad))])


def over_positions(
    loss: Any, outputs: Array, targets: Array, given: Array = None, real_steps: Array = None
) -> Measured:
    """Each row's weighted mean of `at_each_position`, or its sum. The gradient is that of the rows' sum."""
    is_labels = (
        targets.shape == (len(outputs), *loss.position_shape(outputs.shape[1:]), 1) and targets.ndim == outputs.ndim
    )
    if targets.shape != outputs.shape and not is_labels and not overrides(loss, "check_targets"):  # they'd broadcast
        targets = loss.check_targets(targets, outputs.shape[1:])
    losses, grad = _with_gradient(loss.at_each_position(outputs, targets))
    if losses.shape != outputs.shape[: losses.ndim] or not losses.ndim:
        raise ValueError(f"{loss!r} gave losses of shape {losses.shape} for outputs of shape {outputs.shape}.")
    weights = _product(losses, loss.position_weights(outputs, targets), given)
    if weights is None and real_steps is None:
        size = 1 if loss.sums_positions else math.prod(losses.shape[1:])
        if size == 1:
            return Measured(row_sums(losses) if loss.sums_positions else losses.reshape(-1), grad)
        return Measured(row_sums(losses) / size, None if grad is None else grad / size)

    real = _product(losses, weights, None if real_steps is None else real_steps[:, :, 0])
    total = _total(real, losses)
    if loss.sums_positions:
        counted = (total > 0).astype(outputs.dtype)
    else:
        counted = total / np.maximum(math.prod(losses.shape[1:]) if weights is None else _total(weights, losses), 1e-30)
        real = real / _leading(np.maximum(total, 1e-30), real)
    grad = None if grad is None else grad * _leading(real, grad)
    losses = _at_real_steps(losses, real_steps) * real
    return Measured(row_sums(losses), grad, None if real_steps is None else counted.astype(outputs.dtype))


def gain(shares: Array, counted: Array) -> Array:
    """What turns a mean over rows into one over the part of each that is `counted`, the rest being padding."""
    return shares.sum() / np.maximum((shares * counted).sum(), 1e-30)


def _at_real_steps(values: Array, real_steps: Array) -> Array:
    """0 at padded steps, where a loss may not be finite, so that a weight of 0 would not do."""
    return values if real_steps is None else np.where(_leading(real_steps[:, :, 0], values) > 0, values, 0)


def _product(losses: Array, these: Array, those: Array) -> Array:
    """Two sets of weights, of which either may be None, as one that broadcasts against the losses."""
    if these is None or those is None:
        return None if these is those else _leading(those if these is None else these, losses)
    return _leading(these, losses) * _leading(those, losses)


def _total(weights: Array, losses: Array) -> Array:
    return row_sums(weights) * (losses.size // weights.size)


def _leading(values: Array, like: Array) -> Array:
    """`values` with axes added at the end, so that they broadcast along the first axes of `like`."""
    if values.ndim > like.ndim:
        raise ValueError(f"Weights or steps of shape {values.shape} do not fit losses of shape {like.shape}.")
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))


def _with_gradient(given: Any) -> tuple[Array, Array]:
    return (given[0], given[1]) if isinstance(given, tuple | list) and len(given) == 2 else (given, None)


def row_sums(values: Array) -> Array:
    """The sum of each row, whatever its shape."""
    return values.reshape(len(values), -1).sum(axis=-1)
