"""One call of code that has no `backward`: it runs on boxes, and their tape is read backwards."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.autodiff.boxes import Array, Box, Tape, newest_tape, refuse
from minidl.layers.scopes import PLAIN, Fixed, Scope, current
from minidl.support import trees

LayerPass = Callable[..., Array]
_NOTHING = np.zeros(())


class OnBoxes(Scope):
    """For a second derivative, every layer's own `forward` runs on boxes, and no written `backward` is used."""

    def __init__(self, outer: Scope) -> None:
        self.outer, self.has_values = outer, outer.has_values

    def value(self, parameter: Any) -> Array:
        return self.outer.value(parameter)

    def assign(self, parameter: Any, value: Array) -> None:
        self.outer.assign(parameter, value)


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
        #: The sequences that it was given, or that inner layers gave, each with its real steps.
        self.sequences: list[tuple[Array, Array]] = []
        self.has_values, self.was_padded = outer.has_values, False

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

    def record(self, code: Callable[[Array], Any], x: Array, wants_gradient: bool, real_steps: Any = ()) -> Any:
        """What `code(x)` gives, with `x` in a box if its gradient is wanted."""
        self.x = trees.mapped(self._watched, x) if self.tape and wants_gradient else x
        self.was_padded = bool(real_steps) and real_steps[0] is not None
        for array, given in zip(trees.leaves(self.x), real_steps, strict=False):
            self._note_real_steps(array, given)
        try:
            with current.set(self):
                self.y = code(self.x)
        finally:
            if self.tape:
                self.tape.is_recording = False
        return self.y

    def _watched(self, x: Array) -> Array:
        return self.tape.watch(x) if self.tape and x.dtype.kind == "f" else x

    def backward(self, y: Array, grad: Array, shares: Array | None, wants_gradient: bool) -> Array:
        """Given the gradient of `y`, add to those of the parameters that were read, and return that of `x`."""
        assert self.tape and self.inner_weights is not None
        seeds = [(end, np.zeros_like(end.value)) for end in self.loose_ends]
        for rows in self.losses:
            seeds.append((rows, np.full_like(rows.value, 1 / self.rows) if shares is None else shares))
        pairs = zip(trees.leaves(y), trees.leaves(grad), strict=True)
        seeds += [(box, its_grad) for box, its_grad in pairs if isinstance(box, Box)]
        inputs = [each for each in trees.leaves(self.x) if wants_gradient and isinstance(each, Box)]
        found = self.tape.backward(seeds, [*self.boxes.values(), self.inner_weights, *inputs])
        for (parameter, _), its_grad in zip(self.boxes, found, strict=False):
            if its_grad is not None:
                parameter.grad += its_grad
        if not wants_gradient:
            return grad
        of_inputs = dict(zip(map(id, inputs), found[len(found) - len(inputs) :], strict=True))
        return trees.mapped(lambda x: np.zeros_like(x) if of_inputs.get(id(x)) is None else of_inputs[id(x)], self.x)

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
        own.is_nested, before = ctx.is_nested, len(losses)
        own.needs_backward |= self.owner is None  # `grad` wants one even in `evaluate`
        self.hand_on_real_steps(x, plain, ctx, own)
        y = _within(self.around_layers, layer, forward, own, plain)
        if getattr(self.owner, "_gives_outputs_to_losses", False):
            backward = functools.partial(_unsaturated, backward)
        for added in losses[before:]:
            self._check_one_a_row(added)
        if any(isinstance(each, Box) for each in trees.leaves(y)):
            refuse(f"Handing {type(layer).__name__} a second array", "Call it on a tuple, as layer((a, b), ctx)")
        if layer is self.owner:
            ctx.real_steps = own.real_steps
        real_steps = real_steps_in(y, own)
        has_box = any(isinstance(each, Box) for each in trees.leaves(x))
        if self.tape and (has_box or self.has_begun or own.real_steps is not None):
            y = self._as_one_step(functools.partial(_within, self.around_layers, layer, backward, own), x, y, own)
            self.loose_ends += [_pinned(trees.first(y))] if len(losses) > before else []
        for array, given in zip(trees.leaves(y), real_steps, strict=True):
            self._note_real_steps(array, given)
        return y

    def _as_one_step(self, backward: Callable[[Array], Array], x: Array, y: Array, ctx: Any) -> Array:
        """`y` in boxes. `backward` runs once, whether the gradient of `x` is wanted, that of the weights, or both."""
        assert self.tape and self.inner_weights is not None
        inputs, outputs = trees.leaves(x), trees.leaves(y)
        arrived: dict[int, Array] = {}
        found: list[Array] = []

        def run(grad: Array, needs_input_grad: bool) -> None:
            if trees.is_tree(y):
                grads = (arrived.pop(i) if i in arrived else np.zeros_like(each) for i, each in enumerate(outputs))
                grad = trees.filled(y, grads)
            ctx.needs_input_grad = needs_input_grad
            found.extend(trees.leaves(backward(grad)))

        def to_input(place: int, grad: Array, *_: Any) -> Array:
            if not found:
                run(grad, needs_input_grad=True)
            return found[place]

        def to_weights(grad: Array, *_: Any) -> Array:
            if not found:
                run(grad, needs_input_grad=False)
            found.clear()
            return _NOTHING

        def to_layer(place: int, grad: Array, *_: Any) -> Array:
            arrived[place] = grad
            return _NOTHING

        boxed = [(place, each) for place, each in enumerate(inputs) if isinstance(each, Box)]
        links: list[Any] = [(each.step, functools.partial(to_input, place)) for place, each in boxed]
        links.append((self.inner_weights.step, to_weights))
        if not trees.is_tree(y):
            return self.tape.record(y, (), links, next((each.memory for _, each in boxed if _is_view(y, each)), None))
        whole = self.tape.record(_NOTHING, (), links)
        boxes = [
            self.tape.record(each, (), [(whole.step, functools.partial(to_layer, i))]) for i, each in enumerate(outputs)
        ]
        return trees.filled(y, boxes)

    def hand_on_real_steps(self, x: Array, plain: Array, ctx: Any, receiver: Any) -> None:
        """Tell a context which steps are real in `x`, whose values are `plain`."""
        if ctx.real_steps is None and not self.sequences:
            return
        found = [self.real_steps_of(array, ctx.real_steps) for array in trees.leaves(x)]
        for array, real_steps in zip(trees.leaves(plain), found, strict=True) if trees.is_tree(x) else ():
            receiver.note_real_steps(array, real_steps)
        receiver.real_steps = found[0]

    def real_steps_of(self, x: Array, told: Array = None) -> Array:
        """Which steps of `x` are real, given what the code was `told` or has set on its context.

        They are those of the sequence of its length that it was computed from, or else of the last such sequence.
        """
        if x.ndim != 3 or (told is None and self.was_padded):  # the code may say that there is no more padding
            return None
        if told is not None and told.shape[1] == x.shape[1] and all(told is not each for _, each in self.sequences):
            return told
        alike = [(array, steps) for array, steps in self.sequences if array.shape[1] == x.shape[1]]
        for array, real_steps in alike:
            if array is x:
                return real_steps
        if self.tape and isinstance(x, Box) and x.tape is self.tape:
            known, waiting, met = (
                {array.step: steps for array, steps in alike if isinstance(array, Box)},
                [x.step],
                set(),
            )
            while waiting and known:
                if (step := waiting.pop()) in known:
                    return known[step]
                waiting += [source for source, _ in reversed(self.tape.steps[step][2]) if source not in met]
                met.update(waiting)
        return next((steps for _, steps in reversed(alike) if steps is not None), None) if alike else told

    def _note_real_steps(self, array: Array, real_steps: Array) -> None:
        if array.ndim == 3 and (real_steps is not None or self.sequences):
            self.sequences.append((_pinned(array) if isinstance(array, Box) else array, real_steps))

    def opened(self, tree: Array) -> Array:
        """The plain values of arrays that may be in boxes."""
        if trees.is_tree(tree):
            return trees.mapped(self.opened, tree)
        if isinstance(tree, Box) and tree.tape is not self.tape:
            newest_tape([tree])  # refuses one from a call that is over
            refuse("Handing an inner layer a second array", "Call it on a tuple, as layer((a, b), ctx)")
        return tree.checked().value if isinstance(tree, Box) else tree

    def _check_one_a_row(self, rows: Array) -> None:
        if getattr(rows, "shape", None) != (self.rows,):
            raise ValueError(
                f"ctx.add_loss in {type(self.owner).__name__} takes one value for each row of the model's input, "
                f"shape {(self.rows,)}, but got {np.shape(rows)}. Sum over the other axes only; for a penalty on "
                "the weights, pass np.broadcast_to(penalty, len(x))."
            )


def real_steps_in(tree: Array, ctx: Any) -> list[Array]:
    """Those of each array that a layer with this context is given, or has given."""
    return [ctx.real_steps, *map(ctx.real_steps_of, trees.leaves(tree)[1:])]


def _is_view(y: Array, x: Box) -> bool:
    return y is x.value or (isinstance(y, np.ndarray) and np.may_share_memory(y, x.value))


def _unsaturated(backward: LayerPass, layer: Any, grad: Array, ctx: Any) -> Array:
    layer._unsaturate(ctx)
    return backward(layer, grad, ctx)


def _within(scope: Scope, layer: Any, layer_pass: LayerPass, ctx: Any, x: Array) -> Array:
    with current.set(scope):
        return scope.run(layer, layer_pass, x, ctx)


def _pinned(box: Box) -> Box:
    """The box as it is now, which a later `+=` would move on."""
    return Box(box.value, box.tape, box.step, box.memory)
