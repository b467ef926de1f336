"""One call of a layer that has no `backward`: its `forward` runs on boxes, and the tape is read backwards."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from minidl.autodiff.boxes import Array, Box, Tape, newest_tape, refuse

Pass = Callable[..., Array]
#: The call whose `forward` this thread is in. It is None in a layer with its own `backward`, even an inner one.
current: ContextVar[Call | None] = ContextVar("current", default=None)
_NOTHING = np.zeros(())


def within(call: Call | None, function: Pass, *args: Any) -> Array:
    """`function(*args)`, with `call` as the current one."""
    token = current.set(call)
    try:
        return function(*args)
    finally:
        current.reset(token)


def _pinned(box: Box) -> Box:
    """The box as it is now, which a later `+=` would move on."""
    return Box(box.value, box.tape, box.step, box.memory)


class Call:
    """A call that no backward pass will follow, and which so records nothing."""

    def __init__(self, layer: Any, rows: int) -> None:
        self.layer, self.rows = layer, rows

    def read(self, parameter: Any, value: Array) -> Array:
        """What `forward` gets as a trainable parameter's value."""
        return value

    def add_loss(self, rows: Array) -> Array:
        """Note an added loss, and give its plain values."""
        if getattr(rows, "shape", None) != (self.rows,):
            raise ValueError(
                f"ctx.add_loss in {type(self.layer).__name__} takes one value for each row of the model's input, "
                f"shape {(self.rows,)}, but got {np.shape(rows)}. Sum over the other axes only; for a penalty on "
                "the weights, pass np.broadcast_to(penalty, len(x))."
            )
        return rows if isinstance(rows, Box) else rows.copy()

    def inner(self, layer: Any, forward: Pass, backward: Pass, x: Array, ctx: Any) -> Array:
        """Run the forward pass of another layer, or of a parent class."""
        before = len(ctx._shared.losses)
        y = within(None, forward, layer, x, ctx)
        for added in ctx._shared.losses[before:]:
            Call.add_loss(self, added)
        return y


class RecordedCall(Call):
    """A call that keeps a tape. A layer inside it is one step, whose rule is that layer's own `backward`."""

    def __init__(self, layer: Any, rows: int, tape: Tape) -> None:
        super().__init__(layer, rows)
        self.tape = tape
        self.boxes: dict[tuple[Any, int], Box] = {}
        self.losses: list[Box] = []
        #: The outputs of inner layers that added a loss, and so need a backward pass even if nothing reads them.
        self.loose_ends: list[Box] = []
        #: Stands for the inner layers' parameters, to which their own `backward` adds.
        self.inner_weights = tape.watch(_NOTHING)

    def forward(self, forward: Pass, x: Array, ctx: Any) -> Array:
        """Record the layer's `forward`, and give its plain output."""
        with self.tape:
            self.x = self.tape.watch(x)
            self.y = within(self, forward, self.layer, self.x if x.dtype.kind == "f" else x, ctx)
        return self._opened(self.y)

    def backward(self, grad: Array, ctx: Any) -> Array:
        """Add to the gradients of the parameters that `forward` read, and return the input's."""
        if grad.shape != self.y.shape:
            raise ValueError(f"The output has shape {self.y.shape}, so its gradient must too, but has {grad.shape}.")
        seeds = [(end, np.zeros_like(end.value)) for end in self.loose_ends]
        for rows in self.losses:
            seeds.append((rows, np.full_like(rows.value, 1 / self.rows) if ctx.shares is None else ctx.shares))
        seeds += [(self.y, grad)] if isinstance(self.y, Box) else []
        found = self.tape.backward(seeds, [*self.boxes.values(), self.inner_weights, *[self.x] * ctx.needs_input_grad])
        for (parameter, _), its_grad in zip(self.boxes, found, strict=False):
            if its_grad is not None:
                parameter.grad += its_grad
        if not ctx.needs_input_grad:
            return grad
        return np.zeros_like(self.x.value) if found[-1] is None else found[-1]

    def read(self, parameter: Any, value: Array) -> Array:
        key = parameter, id(value)  # forward may assign another value
        if key not in self.boxes:
            self.boxes[key] = self.tape.watch(value)
        return self.boxes[key]

    def add_loss(self, rows: Array) -> Array:
        if isinstance(super().add_loss(rows), Box):
            self.losses.append(_pinned(rows))
        return self._opened(rows)

    def inner(self, layer: Any, forward: Pass, backward: Pass, x: Array, ctx: Any) -> Array:
        own, before = ctx.fresh(layer), len(ctx._shared.losses)
        own.is_nested, plain = ctx.is_nested, self._opened(x)
        y = super().inner(layer, forward, backward, plain, own)
        if isinstance(y, Box):
            refuse(f"Handing {type(layer).__name__} a second array", "Join its inputs into one, as by np.concatenate")
        if layer is self.layer:
            ctx.real_steps = own.real_steps
        has_run = [False]

        def to_input(grad: Array, *_: Any) -> Array:
            has_run[0] = own.needs_input_grad = True
            return within(None, backward, layer, grad, own)

        def to_weights(grad: Array, *_: Any) -> Array:
            if not has_run[0]:
                own.needs_input_grad = False
                within(None, backward, layer, grad, own)
            has_run[0] = False
            return _NOTHING

        links: list[Any] = [(x.step, to_input)] if isinstance(x, Box) else []
        is_view = y is plain or (isinstance(y, np.ndarray) and np.may_share_memory(y, plain))
        memory = x.memory if is_view and isinstance(x, Box) else None
        box = self.tape.record(y, (), [*links, (self.inner_weights.step, to_weights)], memory)
        self.loose_ends += [_pinned(box)] if len(ctx._shared.losses) > before else []
        return box

    def _opened(self, array: Array) -> Array:
        if isinstance(array, Box) and array.tape is not self.tape:
            newest_tape([array])  # refuses one from a call that is over
            refuse("Handing an inner layer a second array", "Join its inputs into one, as by np.concatenate")
        return array.checked().value if isinstance(array, Box) else array
