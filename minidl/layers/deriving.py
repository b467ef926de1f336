"""Around a layer's `forward`: deriving its `backward`, building the layers that it calls, and finding its shape."""

import functools
import traceback
from typing import Any

import numpy as np

from minidl.autodiff.boxes import Array, Box, Tape
from minidl.layers.calls import Call, LayerPass, hidden_padding
from minidl.layers.context import Context
from minidl.layers.scopes import Fixed, Recalling, Sandbox, Scope, current
from minidl.support import Shape, Snapshot, is_ours, leaving_no_trace


def missing[Method: LayerPass](method: Method) -> Method:
    """Mark a method of `Layer` that does nothing but say that there is none."""
    method.is_missing = True  # type: ignore[attr-defined]
    return method


def equip(cls: Any) -> None:
    """Give a new class of layers a derived `backward` if its `forward` is newer than any that was written for it."""
    ancestors = cls.__mro__
    author = next(base for base in ancestors if "backward" in vars(base) and not hasattr(base.backward, "is_derived"))
    newer = [base for base in ancestors[: ancestors.index(author)] if "forward" in vars(base) and not is_ours(base)]
    forwards = [base.forward for base in author.__mro__ if "forward" in vars(base)]
    # A user's base class with a backward and no forward can only have meant those of its subclasses.
    is_for_subclasses = not is_ours(author) and all(hasattr(forward, "is_missing") for forward in forwards)
    cls._derived_classes = () if is_for_subclasses else tuple(newer)
    cls._written_backward = author.backward
    if cls._derived_classes:
        cls.backward = _derived_backward(cls)
    for base in ancestors:  # and not only cls, since a mixin is no layer
        if "forward" in vars(base) and not hasattr(base.forward, "is_routed"):
            base.forward = _routed(base.forward, base)


def _derived_backward(cls: Any) -> LayerPass:
    def backward(layer: Any, grad: Array, ctx: Context) -> Array:
        if (call := ctx._call) is None:
            if not ctx.needs_backward:
                raise ValueError("forward kept nothing for backward, since ctx.needs_backward is False.")
            return super(cls, layer).backward(grad, ctx)
        grad = grad if hasattr(grad, "dtype") else np.asarray(grad)
        if grad.shape != call.y.shape:
            raise ValueError(f"The output has shape {call.y.shape}, so its gradient must too, but has {grad.shape}.")
        return call.backward(call.y, grad, ctx.shares, ctx.needs_input_grad)

    backward.is_derived = True  # type: ignore[attr-defined]
    return backward


def _routed(written: LayerPass, author: type) -> LayerPass:
    """Every `forward` goes through here, so that one with its own `backward` never sees a box."""
    is_built_in = is_ours(author)

    @functools.wraps(written)
    def forward(layer: Any, x: Array, ctx: Context, *args: Any, **kwargs: Any) -> Array:
        scope = current.get()
        if is_built_in and type(scope) is not Call and type(x) is not Box:
            if ctx.real_steps is not None and layer._reads_padding:
                _check_real_steps(layer, x, ctx, "is given")
            return written(layer, x, ctx, *args, **kwargs)

        cls, is_derived = type(layer), author in getattr(layer, "_derived_classes", ())
        if type(scope) is not Call and type(x) is not Box:
            return _run_users(lambda x: written(layer, x, ctx, *args, **kwargs), layer, x, ctx, is_derived)
        call = scope if type(scope) is Call else Call(None, len(x), Fixed(scope), x.tape)  # as under `grad`
        if call.owner is layer and is_derived:  # through super()
            return written(layer, x, ctx, *args, **kwargs)
        if not layer.built and call.owner is not layer and ctx._made_for != id(layer):
            _build_on_first_use(layer, x, ctx)
        again = functools.partial(_with_more, forward, args, kwargs) if args or kwargs else forward
        return call.inner(layer, again, cls.backward if is_derived else cls._written_backward, x, ctx)

    forward.is_routed = True  # type: ignore[attr-defined]
    return forward


def _with_more(forward: LayerPass, args: Any, kwargs: Any, *usual: Any) -> Array:
    return forward(*usual, *args, **kwargs)


def _run_users(forward: LayerPass, layer: Any, x: Array, ctx: Context, is_derived: bool) -> Array:
    """Run a `forward` that a user wrote, and see what it does to the shape and to the padding."""
    scope, was_padded = current.get(), ctx.real_steps is not None
    if ctx.needs_backward and not scope.has_begun:
        scope.has_begun = any(map(scope.learns, layer.state()))
    if type(scope) is Probe and not has_promised(layer):
        scope.before.append((layer, [*layer.parts()], Snapshot([layer])))
    y = _run_derived(forward, layer, x, ctx) if is_derived else forward(x)
    if not hasattr(y, "shape"):
        raise TypeError(f"{type(layer).__name__}.forward must return one array, but it returned {type(y).__name__}.")
    layer._minidl.shapes[np.shape(x)[1:]] = y.shape[1:]
    if y.ndim != 3 or not getattr(layer, "return_sequences", True):
        ctx.real_steps = None if y.ndim == 3 else ctx.real_steps
    elif ctx.real_steps is not None:
        _check_real_steps(layer, y, ctx, "gives")
    elif not was_padded and any(child.real_steps is not None for child in ctx._children.values()):
        raise hidden_padding(layer)
    return y


def _run_derived(forward: LayerPass, layer: Any, x: Array, ctx: Context) -> Array:
    if ctx.needs_backward and not ctx.is_nested:
        x = x if hasattr(x, "dtype") else np.asarray(x)
        x = x if x.dtype.kind == "f" or layer.takes_indices else x.astype(layer.dtype or float)
    call = Call(layer, len(x), current.get(), Tape() if ctx.needs_backward else None)
    ctx._call = call if ctx.needs_backward else None
    y = call.opened(call.record(forward, x, ctx.needs_backward and call.has_begun and x.dtype.kind == "f"))
    if getattr(y, "ndim", None) == 3:
        ctx.real_steps = call.real_steps_of(y, ctx)
    return y


def _check_real_steps(layer: Any, x: Array, ctx: Context, verb: str) -> None:
    if x.shape[:2] != ctx.real_steps.shape[:2]:
        raise ValueError(
            f"{type(layer).__name__} {verb} sequences of shape {x.shape}, but which steps are padding is known for "
            f"{ctx.real_steps.shape[:2]}. Where a layer of your own changes the steps, set ctx.real_steps to match. "
            "If it sums them up, set return_sequences = False."
        )


def call_inner(layer: Any, x: Array, ctx: Any) -> Array:
    """`layer(x, ctx)`."""
    name, is_derived = type(layer).__name__, type(current.get()) is Call
    if not hasattr(ctx, "fresh") or not hasattr(x, "shape"):
        raise TypeError(
            f"Inside a forward, call {name} with one array and the context: layer(x, ctx). "
            "For a model's outputs, use model.predict(x)."
        )
    if not is_derived and ctx.is_nested and ctx._made_for != id(layer):
        raise TypeError(
            f"A layer with its own backward cannot reach the context that {name}(x, ctx) makes. Leave its backward "
            "out, or give the inner forward and backward ctx.child(name, layer)."
        )
    if not layer.built:
        _build_on_first_use(layer, x, ctx)
    return layer.forward(x, ctx.fresh(layer) if is_derived else ctx)


def _build_on_first_use(layer: Any, x: Array, ctx: Context) -> None:
    scope = current.get()
    caller, outer = (scope.owner, scope.outer) if type(scope) is Call else (None, scope)
    dtype = layer.dtype or (x.dtype if x.dtype.kind == "f" else None)
    if type(outer) is Probe and outer.builds_with:
        with current.set(Recalling()):
            layer.prepare(x.shape[1:], *outer.builds_with)
    elif getattr(caller, "built", False) if caller else ctx.is_nested:  # the model is built: it is too late for weights
        with leaving_no_trace(layer.walk()), current.set(Recalling()):
            layer.prepare(x.shape[1:], np.random.default_rng(0))
            if layer.state():
                raise ValueError(
                    f"{layer!r} was not called when the model was built, so its weights would never be trained or "
                    "saved. Make it in __init__. If only some inputs reach it, also call its "
                    "prepare(input_shape, rng) in build."
                )
        layer.prepare(x.shape[1:], np.random.default_rng(0), dtype)
    else:
        with current.set(Scope()):
            layer.prepare(x.shape[1:], ctx.rng, dtype)


class Probe(Sandbox):
    """The scope of a run on zeros. With `builds_with`, a generator and a dtype, inner layers are built in it."""

    def __init__(self, layer: Any, builds_with: tuple[Any, Any] | None) -> None:
        super().__init__(copies_weights=not has_promised(layer))
        self.builds_with = builds_with
        #: Each layer that has run and may have changed, with the parts and the attributes that it had.
        self.before: list[tuple[Any, list[Any], Snapshot]] = []

    def undo(self) -> None:
        """Put back the attributes of all layers but those that have made weights at their first call."""
        for layer, parts, attributes in reversed(self.before):
            if parts == [*layer.parts()]:
                attributes.restore()


def has_promised(layer: Any) -> bool:
    """Whether its `forward` is said to change nothing, so that running it once more does no harm."""
    return layer.rowwise or layer.traceable


def build_inner_layers(layer: Any, input_shape: Shape, rng: np.random.Generator) -> None:
    """Build the layers inside by running `forward` on zeros: as in `predict`, then if need be as in training."""
    for training in (False, True):
        if not all(getattr(part, "built", True) for _, part in layer.parts()):
            on_zeros(layer, input_shape, training, (rng, layer.dtype))
            if training:
                layer._minidl.shapes.clear()


def on_zeros(layer: Any, input_shape: Shape, training: bool = False, builds_with: Any = None) -> Shape:
    """The shape of an output row, found by a run on two rows of zeros that leaves no trace in any layer."""
    ctx, probe = Context(training, rng=0), Probe(layer, builds_with)
    ctx.needs_backward = False
    try:
        with np.errstate(all="ignore"), current.set(probe):
            return np.shape(layer.forward(np.zeros((2, *input_shape), layer.dtype), ctx.fresh(layer)))[1:]
    except (ValueError, IndexError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if type(error) not in (ValueError, IndexError) or str(frame.f_globals.get("__name__")).startswith("minidl."):
            raise  # it says what is wrong already
        raise type(error)(
            f"{error}\nThat was in {type(layer).__name__}, which minidl ran on two rows of zeros to find its shape. "
            "If it needs particular rows, such as all of a graph's nodes, give it an output_shape(self, input_shape) "
            "method, call prepare(input_shape, rng) on its inner layers in build, and fit with batch_size=None."
        ) from error
    finally:
        probe.undo()
