"""Which `backward` serves a layer: its own, one that is derived from its `forward`, or one that it inherits."""

import functools
from typing import Any

import numpy as np

from minidl.autodiff.boxes import Array, Box, Tape
from minidl.layers.deriving import inherited, inner
from minidl.layers.deriving.calls import Call, Pass, RecordedCall, current, within
from minidl.support import is_ours, substituted


def missing[Method: Pass](method: Method) -> Method:
    """Mark a method of `Layer` that does nothing but say that there is none."""
    method.is_missing = True  # type: ignore[attr-defined]
    return method


def equip(cls: Any) -> None:
    """Give a new class of layers a derived `backward` if its `forward` is newer than any that was written for it."""
    author = next(base for base in cls.__mro__ if "backward" in vars(base) and not hasattr(base.backward, "is_derived"))
    newer = [base for base in cls.__mro__[: cls.__mro__.index(author)] if "forward" in vars(base) and not is_ours(base)]
    is_for_subclasses = not is_ours(author) and not any(
        "forward" in vars(base) and not hasattr(base.forward, "is_missing") for base in author.__mro__
    )
    cls._derived_classes, cls._written_backward = () if is_for_subclasses else tuple(newer), author.backward
    cls._inheriting = {}
    if cls._derived_classes:
        cls.backward = _derived_backward(cls)
    for base in cls.__mro__:  # and not only cls, since a mixin is no layer
        if "forward" in vars(base) and not hasattr(base.forward, "is_routed"):
            base.forward = _routed(base.forward, base)


def _routed(written: Pass, owner: type) -> Pass:
    """Every `forward` goes through here, so that one with its own `backward` never sees a box."""

    @functools.wraps(written)
    def forward(layer: Any, x: Array, ctx: Any, *args: Any, **kwargs: Any) -> Array:
        call, is_derived = current.get(), owner in getattr(layer, "_derived_classes", ())
        if call is None and not is_derived and type(x) is not Box:
            return written(layer, x, ctx, *args, **kwargs)
        run = (lambda *usual: written(*usual, *args, **kwargs)) if args or kwargs else written
        cls = type(layer)
        if call is not None and call.layer is layer:  # through super()
            return run(layer, x, ctx) if is_derived else call.inner(layer, run, cls._written_backward, x, ctx)
        if call is not None and not layer.built and ctx._made_for != id(layer):
            return inner.run(layer, x, ctx)
        passes = (functools.partial(_start, run), cls.backward) if is_derived else (run, cls._written_backward)
        if call is not None:
            return call.inner(layer, *passes, x, ctx)
        if type(x) is Box:  # in a loss or under `grad`, where the layer is a fixed function
            twin = substituted(layer, {p: p.stand_in(p.value, np.zeros_like(p.grad)) for p in layer.state()})
            return RecordedCall(None, len(x), x.tape).inner(twin, *passes, x, ctx)
        return _start(run, layer, x, ctx)

    forward.is_routed = True  # type: ignore[attr-defined]
    return forward


def _start(forward: Pass, layer: Any, x: Array, ctx: Any) -> Array:
    ctx._call = None
    if not ctx.needs_backward:
        return _checked(layer, within(Call(layer, len(x)), forward, layer, x, ctx))
    if (
        not hasattr(layer._written_backward, "is_missing")
        and (y := inherited.tried(forward, layer, x, ctx)) is not None
    ):
        return y
    if not ctx.is_nested:
        x = x if hasattr(x, "dtype") else np.asarray(x)
        x = x if x.dtype.kind == "f" or layer.takes_indices else x.astype(layer.dtype or float)
    ctx._call = RecordedCall(layer, len(x), Tape())
    return _checked(layer, ctx._call.forward(forward, x, ctx))


def _checked(layer: Any, y: Array) -> Array:
    if not hasattr(y, "shape"):
        raise TypeError(f"{type(layer).__name__}.forward must return one array, but it returned {type(y).__name__}.")
    return y


def _derived_backward(cls: Any) -> Pass:
    def backward(layer: Any, grad: Array, ctx: Any) -> Array:
        if ctx._call is not None:
            return ctx._call.backward(grad if hasattr(grad, "dtype") else np.asarray(grad), ctx)
        if not ctx.needs_backward:
            raise ValueError("forward kept nothing for backward, since ctx.needs_backward is False.")
        return super(cls, layer).backward(grad, ctx)

    backward.is_derived = True  # type: ignore[attr-defined]
    return backward
