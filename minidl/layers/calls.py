"""One call of code that has no `backward`: it runs on boxes, and their tape is read backwards."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.autodiff.boxes import Array, Box, Tape, newest_tape, refuse
from minidl.layers.scopes import PLAIN, Fixed, Scope, current

LayerPass = Callable[..., Array]
_NOTHING = np.zeros(())


class Call(Scope):
    """The scope of one call of a user's `forward` or loss, inside the `outer` scope of the whole pass.

    Given a tape, it puts each parameter that learns in a box. A layer that is called in it is one step on that tape,
    whose rule is that layer's own `backward`.
    """

    def __init__(self, owner: Any, rows: int, outer: Scope, tape: Tape | None) -> None:
        self.owner, self.rows, self.outer, self.tape = owner, rows, outer, tape
        #: The scope of the layers that it calls. Outside a model's pass, those of a loss are fixed functions.
        self.around_layers = Fixed(outer) if outer is PLAIN and not hasattr(owner, "forward") else outer
        self.boxes: dict[tuple[Any, int], Box] = {}
        self.losses: list[Box] = []
        #: The outputs of inner layers that added a loss, and so need a backward pass even if nothing reads them.
        self.loose_ends: list[Box] = []
        #: Stands for the inner layers' parameters, to which their own `backward` adds.
        self.inner_weights = tape.watch(_NOTHING) if tape else None
        #: Which steps are real, for each length of sequence that an inner layer has given.
        self.real_steps: dict[int, Array] = {}

    @property
    def has_begun(self) -> bool:  # type: ignore[override]
        return self.outer.has_begun

    def grad(self, parameter: Any) -> Array:
        return self.outer.grad(parameter)

    def assign_grad(self, parameter: Any, grad: Array) -> None:
        self.outer.assign_grad(parameter, grad)

    def note_step_read(self) -> None:
        self.outer.note_step_read()

    def value(self, parameter: Any) -> Array:
        value = self.outer.value(parameter)
        if self.tape is None or not self.outer.learns(parameter):
            return value
        key = parameter, id(value)  # the code may assign another value
        if key not in self.boxes:
            self.boxes[key] = self.tape.watch(value)
        return self.boxes[key]

    def assign(self, parameter: Any, value: Array) -> None:
        if type(value) is Box:
            refuse("Assigning to a Parameter's value in forward", "Compute with a local variable")
        self.outer.assign(parameter, value)

    def record(self, code: Callable[[Array], Any], x: Array, wants_gradient: bool) -> Any:
        """What `code(x)` gives, with `x` in a box if its gradient is wanted."""
        self.x = self.tape.watch(x) if self.tape and wants_gradient else x
        try:
            with current.set(self):
                self.y = code(self.x)
        finally:
            if self.tape:
                self.tape.is_recording = False
        return self.y

    def backward(self, y: Array, grad: Array, shares: Array | None, wants_gradient: bool) -> Array:
        """Given the gradient of `y`, add to those of the parameters that were read, and return that of `x`."""
        assert self.tape and self.inner_weights is not None
        seeds = [(end, np.zeros_like(end.value)) for end in self.loose_ends]
        for rows in self.losses:
            seeds.append((rows, np.full_like(rows.value, 1 / self.rows) if shares is None else shares))
        if isinstance(y, Box):
            seeds.append((y, grad))
        inputs = [self.x] if wants_gradient and isinstance(self.x, Box) else []
        found = self.tape.backward(seeds, [*self.boxes.values(), self.inner_weights, *inputs])
        for (parameter, _), its_grad in zip(self.boxes, found, strict=False):
            if its_grad is not None:
                parameter.grad += its_grad
        if not wants_gradient:
            return grad
        return found[-1] if inputs and found[-1] is not None else np.zeros_like(self.x)

    def add_loss(self, rows: Array) -> Array:
        """Note an added loss, and give its plain values."""
        self._check_one_a_row(rows)
        if not isinstance(rows, Box):
            return rows.copy()
        self.losses.append(_pinned(rows))
        return self.opened(rows)

    def inner(self, layer: Any, forward: LayerPass, backward: LayerPass, x: Array, ctx: Any) -> Array:
        """Run the forward pass of another layer, or of a parent class."""
        own, plain, losses = ctx.fresh(layer), self.opened(x), ctx._shared.losses
        own.is_nested, own.real_steps, before = ctx.is_nested, self.real_steps_of(plain, ctx), len(losses)
        was_padded = own.real_steps is not None
        y = _within(self.around_layers, layer, forward, own, plain)
        for added in losses[before:]:
            self._check_one_a_row(added)
        if isinstance(y, Box):
            refuse(f"Handing {type(layer).__name__} a second array", "Join its inputs into one, as by np.concatenate")
        if layer is self.owner:
            ctx.real_steps = own.real_steps
        elif own.real_steps is not None and y.ndim == 3:
            self._note_real_steps(own.real_steps, was_padded)
        if self.tape is None or not (isinstance(x, Box) or self.has_begun):
            return y
        box = self._as_one_step(functools.partial(_within, self.around_layers, layer, backward, own), x, y, own)
        if len(losses) > before:
            self.loose_ends.append(_pinned(box))
        return box

    def _as_one_step(self, backward: Callable[[Array], Array], x: Array, y: Array, ctx: Any) -> Box:
        """`y` in a box. `backward` runs once, whether the gradient of `x` is wanted, that of the weights, or both."""
        assert self.tape and self.inner_weights is not None
        has_run = False

        def to_input(grad: Array, *_: Any) -> Array:
            nonlocal has_run
            has_run = ctx.needs_input_grad = True
            return backward(grad)

        def to_weights(grad: Array, *_: Any) -> Array:
            nonlocal has_run
            if not has_run:
                ctx.needs_input_grad = False
                backward(grad)
            has_run = False
            return _NOTHING

        links: list[Any] = [(self.inner_weights.step, to_weights)]
        if not isinstance(x, Box):
            return self.tape.record(y, (), links)
        is_view = y is x.value or (isinstance(y, np.ndarray) and np.may_share_memory(y, x.value))
        return self.tape.record(y, (), [(x.step, to_input), *links], x.memory if is_view else None)

    def real_steps_of(self, x: Array, ctx: Any) -> Array | None:
        """Which steps of `x` are real: as `ctx` says or, if the length differs, as an inner layer has said."""
        if x.ndim != 3 or ctx.real_steps is None:
            return None
        self.real_steps[ctx.real_steps.shape[1]] = ctx.real_steps
        return self.real_steps.get(x.shape[1], ctx.real_steps)

    def _note_real_steps(self, real_steps: Array, was_padded: bool) -> None:
        if not was_padded:
            raise hidden_padding(self.owner)
        known: Array = self.real_steps.setdefault(real_steps.shape[1], real_steps)
        if known is not real_steps:  # as for the branches of a Parallel, a step is real if it is in each
            self.real_steps[real_steps.shape[1]] = np.minimum(known, real_steps)

    def opened(self, array: Array) -> Array:
        """The plain values of an array that may be in a box."""
        if isinstance(array, Box) and array.tape is not self.tape:
            newest_tape([array])  # refuses one from a call that is over
            refuse("Handing an inner layer a second array", "Join its inputs into one, as by np.concatenate")
        return array.checked().value if isinstance(array, Box) else array

    def _check_one_a_row(self, rows: Array) -> None:
        if getattr(rows, "shape", None) != (self.rows,):
            raise ValueError(
                f"ctx.add_loss in {type(self.owner).__name__} takes one value for each row of the model's input, "
                f"shape {(self.rows,)}, but got {np.shape(rows)}. Sum over the other axes only; for a penalty on "
                "the weights, pass np.broadcast_to(penalty, len(x))."
            )


def hidden_padding(owner: object) -> ValueError:
    """The error for padded steps that begin inside a layer of a user's."""
    return ValueError(
        f"{type(owner).__name__} calls an Embedding with padding=, but only minidl's containers tell later "
        "layers which steps are padding. Put the Embedding in a Sequential with all that read its steps."
    )


def _within(scope: Scope, layer: Any, layer_pass: LayerPass, ctx: Any, x: Array) -> Array:
    with current.set(scope):
        return scope.run(layer, layer_pass, x, ctx)


def _pinned(box: Box) -> Box:
    """The box as it is now, which a later `+=` would move on."""
    return Box(box.value, box.tape, box.step, box.memory)
