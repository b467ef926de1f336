"""Around a layer's `forward`: deriving its `backward`, building the layers that it calls, and finding its shape."""

import functools
import traceback
from typing import Any

import numpy as np

from minidl.autodiff.boxes import Array, Box, Tape, newest_tape
from minidl.layers.calls import Call, LayerPass, OnBoxes, real_steps_in
from minidl.layers.context import Context
from minidl.layers.scopes import Fixed, Recalling, Sandbox, Scope, current
from minidl.support import Shape, Snapshot, is_ours, leaving_no_trace, trees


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
        grad = trees.mapped(lambda _, each: each if hasattr(each, "dtype") else np.asarray(each), call.y, grad)
        shape, wanted = (trees.mapped(lambda each: each.shape, tree) for tree in (grad, call.y))
        if shape != wanted:
            raise ValueError(f"The output has shape {wanted}, so its gradient must too, but has {shape}.")
        return call.backward(call.y, grad, ctx.shares, ctx.needs_input_grad)

    backward.is_derived = True  # type: ignore[attr-defined]
    return backward


def _routed(written: LayerPass, author: type) -> LayerPass:
    """Every `forward` goes through here, so that one with its own `backward` never sees a box."""
    is_built_in = is_ours(author)

    @functools.wraps(written)
    def forward(layer: Any, x: Array, ctx: Context, *args: Any, **kwargs: Any) -> Array:
        scope = current.get()
        boxes = [x] if type(x) is Box else _boxes_in(x) if type(x) in (tuple, dict) else None
        if is_built_in and type(scope) is not Call and not boxes:
            if ctx.real_steps is not None and layer._reads_padding:
                _check_real_steps(layer, x, ctx, "is given")
            return written(layer, x, ctx, *args, **kwargs)
        if type(scope) is OnBoxes:
            return written(layer, x, ctx, *args, **kwargs)

        cls, is_derived = type(layer), author in getattr(layer, "_derived_classes", ())
        if type(scope) is not Call and not boxes:
            return _run_users(lambda x: written(layer, x, ctx, *args, **kwargs), layer, x, ctx, is_derived)
        call = scope if type(scope) is Call else None
        if call and call.owner is layer and is_derived:  # through super()
            return written(layer, x, ctx, *args, **kwargs)
        if not layer.built and ctx._made_for != id(layer) and not (call and call.owner is layer):
            _build_on_first_use(layer, x, ctx)
        if boxes and (tape := newest_tape(boxes)) is not (call and call.tape):  # under `grad`
            if (call and call.tape) or any(type(box.value) is Box or box.tape is not tape for box in boxes):
                ctx.is_nested = True
                with current.set(OnBoxes(scope)):
                    return written(layer, x, ctx, *args, **kwargs)
            call = Call(None, len(trees.first(x)), Fixed(scope), tape)
        assert call is not None
        again = functools.partial(_with_more, forward, args, kwargs) if args or kwargs else forward
        return call.inner(layer, again, cls.backward if is_derived else cls._written_backward, x, ctx)

    forward.is_routed = True  # type: ignore[attr-defined]
    return forward


def _with_more(forward: LayerPass, args: Any, kwargs: Any, *usual: Any) -> Array:
    return forward(*usual, *args, **kwargs)


def _run_users(forward: LayerPass, layer: Any, x: Array, ctx: Context, is_derived: bool) -> Array:
    """Run a `forward` that a user wrote, and see what it does to the shape and to the padding."""
    scope, given = current.get(), ctx.real_steps
    was_padded = given is not None
    if ctx.needs_backward and not scope.has_begun:
        scope.has_begun = any(map(scope.learns, layer.state()))
    if type(scope) is Probe and not has_promised(layer):
        scope.before.append((layer, [*layer.parts()], Snapshot([layer])))
    y = run_derived(forward, layer, x, ctx) if is_derived else forward(x)
    if not all(hasattr(each, "shape") for each in trees.leaves(y)):
        raise TypeError(
            f"{type(layer).__name__}.forward must return one array, or a tuple or a dict of them, but it returned "
            f"{type(y).__name__}."
        )
    layer._minidl.shapes[trees.as_key(trees.mapped(lambda each: np.shape(each)[1:], x))] = trees.row_shapes(y)
    if ctx._shared.carried and not ("state" in vars(ctx) or layer.why_not_causal() is None):
        raise not_causal(layer, "it neither says stepwise = True nor keeps what it needs in ctx.state")
    shape, sums_up = trees.first(y).shape, not getattr(layer, "return_sequences", True)
    if len(shape) != 3 and not sums_up and was_padded and shape[:2] == given.shape[:2]:
        raise ValueError(
            f"{type(layer).__name__} gives rows of shape {shape[1:]}, in which padded steps would count. Give "
            "(n, steps, features), as by x[..., :1] for x[..., 0]. "
            "If it sums the steps up, set return_sequences = False."
        )
    if len(shape) != 3 or sums_up:
        ctx.real_steps = None if len(shape) == 3 else ctx.real_steps
    elif ctx.real_steps is not None:
        _check_real_steps(layer, y, ctx, "gives")
        layer._minidl.gives_padding |= not was_padded
    elif not (was_padded or is_derived) and any(child.real_steps is not None for child in ctx._children.values()):
        raise ValueError(
            f"{type(layer).__name__} calls an Embedding with padding=, and has its own backward, so later layers are "
            "not told which steps are padding. Set ctx.real_steps to that of the Embedding's context."
        )
    return y


def run_derived(forward: LayerPass, layer: Any, x: Array, ctx: Context, wants_gradient: bool = True) -> Array:
    """`forward(x)`, leaving on `ctx` the call from which its gradient is derived."""
    if ctx.needs_backward and not ctx.is_nested and not trees.is_tree(x):
        x = x if hasattr(x, "dtype") else np.asarray(x)
        x = x if x.dtype.kind == "f" or layer.takes_indices else x.astype(layer.dtype or float)
    given = real_steps_in(x, ctx)
    # Where sequences may be padded differently, the tape also shows which of them an array was computed from.
    follows_padding = (wants_gradient or not ctx.needs_backward) and _may_differ_in_padding(layer, x, given)
    call = Call(layer, len(trees.first(x)), current.get(), Tape() if ctx.needs_backward or follows_padding else None)
    ctx._call = call if ctx.needs_backward else None
    has_box = wants_gradient and ((ctx.needs_backward and call.has_begun) or (follows_padding and trees.is_tree(x)))
    y = call.record(forward, x, has_box, given)
    plain = call.opened(y)
    if all(hasattr(each, "ndim") for each in trees.leaves(y)):
        call.hand_on_real_steps(y, plain, ctx, ctx)
    return plain


def _may_differ_in_padding(layer: Any, x: Array, real_steps: list[Any]) -> bool:
    return (trees.is_tree(x) and any(each is not None for each in real_steps)) or _holds_padding(layer)


def _holds_padding(layer: Any) -> bool:
    return any(part._pads or _holds_padding(part) for _, part in layer.parts() if hasattr(part, "_pads"))


def _boxes_in(tree: Any) -> list[Box]:
    return [each for each in trees.leaves(tree) if type(each) is Box]


def not_causal(layer: Any, why: str) -> ValueError:
    """The error for a layer that `advance` cannot run."""
    return ValueError(f"advance cannot give {type(layer).__name__} a sequence in pieces, because {why}.")


def _check_real_steps(layer: Any, x: Array, ctx: Context, verb: str) -> None:
    if (x := trees.first(x)).shape[:2] != ctx.real_steps.shape[:2]:
        raise ValueError(
            f"{type(layer).__name__} {verb} sequences of shape {x.shape}, but which steps are padding is known for "
            f"{ctx.real_steps.shape[:2]}. Where a layer of your own changes the steps, set ctx.real_steps to match. "
            "If it sums them up, set return_sequences = False."
        )


def call_inner(layer: Any, x: Array, ctx: Any) -> Array:
    """`layer(x, ctx)`."""
    name, is_derived = type(layer).__name__, type(current.get()) in (Call, OnBoxes)
    if not hasattr(ctx, "fresh") or not all(hasattr(each, "shape") for each in trees.leaves(x)):
        raise TypeError(
            f"Inside a forward, call {name} with an array, or a tuple or a dict of them, and the context: "
            "layer(x, ctx). For a model's outputs, use model.predict(x)."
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
    caller, shape, probe = getattr(current.get(), "owner", None), trees.row_shapes(x), current_probe()
    dtype = layer.dtype or (trees.first(x).dtype if trees.first(x).dtype.kind == "f" else None)
    if probe and probe.builds_with:
        with current.set(Recalling()):
            layer.prepare(shape, *probe.builds_with)
    elif getattr(caller, "built", False) if caller else ctx.is_nested:  # the model is built: it is too late for weights
        with leaving_no_trace(layer.walk()), current.set(Recalling()):
            layer.prepare(shape, np.random.default_rng(0))
            if layer.state():
                raise ValueError(
                    f"{layer!r} was not called when the model was built, so its weights would never be trained or "
                    "saved. Make it in __init__. If only some inputs reach it, also call its "
                    "prepare(input_shape, rng) in build."
                )
        layer.prepare(shape, np.random.default_rng(0), dtype)
    else:
        with current.set(Scope()):
            layer.prepare(shape, ctx.rng, dtype)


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


def current_probe() -> Probe | None:
    """The scope of the run on zeros that this code is in, if it is in one."""
    scope: Any = current.get()
    while hasattr(scope, "outer"):
        scope = scope.outer
    return scope if type(scope) is Probe else None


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
            zeros = trees.mapped(lambda shape: np.zeros((2, *shape), layer.dtype), input_shape)
            return trees.row_shapes(layer.forward(zeros, ctx.fresh(layer)))
    except (ValueError, IndexError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if type(error) not in (ValueError, IndexError) or str(frame.f_globals.get("__name__")).startswith("minidl."):
            raise  # it says what is wrong already
        raise type(error)(f"{error}\n{layer._why_it_ran_on_zeros()}") from error
    finally:
        probe.undo()
