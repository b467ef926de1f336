"""Who answers when code reads a parameter.

`Parameter.value` and `.grad` ask the current scope. So the code may reach a parameter in any way, such as through
a closure or another model, and still gets the box, the symbol or the thread's own gradient that this pass is using.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from minidl.autodiff.boxes import Array


class Scope:
    """Gives each parameter's own arrays, as outside any pass."""

    #: False while nothing that learns has been read, so that no gradient need come back this far.
    has_begun = True
    #: Whether a layer's output shape may be the one that it was last seen to give, rather than found afresh.
    recalls_shapes = False
    #: False in a recording, whose arrays are symbols.
    has_values = True

    def value(self, parameter: Any) -> Array:
        return parameter.stored

    def grad(self, parameter: Any) -> Array:
        return parameter.stored_grad

    def assign(self, parameter: Any, value: Array) -> None:
        parameter.stored = value

    def assign_grad(self, parameter: Any, grad: Array) -> None:
        parameter.stored_grad = grad

    def learns(self, parameter: Any) -> bool:
        """Whether its gradient is wanted."""
        return parameter.trainable

    def run(self, layer: Any, layer_pass: Callable[..., Array], x: Array, ctx: Any) -> Array:
        """One of the two passes of a layer."""
        return layer_pass(layer, x, ctx)

    def record_loop(self, step: Callable[..., Any], state: list[Any], sequences: Any, reverse: bool) -> Any:
        """What `looping.scan` gives, if this scope can have it without taking each step; or else None."""

    def note_step_read(self) -> None:
        """Hear that the code has read an optimizer's count, and so may do something else at each step."""


PLAIN = Scope()
current: ContextVar[Scope] = ContextVar("current", default=PLAIN)


class Recalling(Scope):
    """For working out shapes without running anyone's code again."""

    recalls_shapes = True


class StrayParameterError(ValueError):
    """Training read a parameter that no model holds. Its first argument is that parameter."""


class Pass(Scope):
    """One pass over some rows, in a `with` block. What the code assigns takes effect when the block ends.

    Args:
        grads: The array to add to, for each parameter that learns. All others are constants.
    """

    def __init__(self, grads: dict[Any, Array]) -> None:
        self.grads = grads
        self.unwanted: dict[Any, Array] = {}
        self.assigned: dict[Any, Array] = {}

    def __enter__(self) -> Self:
        self.has_begun, self.assigned, self.token = False, {}, current.set(self)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        current.reset(self.token)
        if self.assigned and error is None:
            self.store_assigned()

    def store_assigned(self) -> None:
        """In the parameters' own arrays, of which an optimizer or a recording may hold views."""
        copies = {parameter: np.copy(value) for parameter, value in self.assigned.items()}  # two may have swapped
        for parameter, value in copies.items():
            parameter.check_shape(value)
            self.stored(parameter)[...] = value

    def stored(self, parameter: Any) -> Array:
        """What stands for the parameter's own array."""
        return parameter.stored

    def value(self, parameter: Any) -> Array:
        if parameter in self.grads:
            self.has_begun = True
        elif self.grads and parameter.is_stray():
            raise StrayParameterError(parameter)
        return self.assigned[parameter] if parameter in self.assigned else self.stored(parameter)

    def grad(self, parameter: Any) -> Array:
        if parameter in self.grads:
            return self.grads[parameter]
        if parameter not in self.unwanted:
            self.unwanted[parameter] = np.zeros_like(self.stored(parameter))
        return self.unwanted[parameter]

    def assign(self, parameter: Any, value: Array) -> None:
        if value is self.stored(parameter):  # as after +=
            self.assigned.pop(parameter, None)
        else:
            self.assigned[parameter] = value

    def assign_grad(self, parameter: Any, grad: Array) -> None:
        if grad is not (own := self.grad(parameter)):
            own[...] = grad

    def learns(self, parameter: Any) -> bool:
        return parameter in self.grads


class Fixed(Pass):
    """For layers that stand for a fixed function: they read what `outer` gives, and gather no gradients."""

    def __init__(self, outer: Scope) -> None:
        super().__init__({})
        self.outer, self.has_values = outer, outer.has_values

    def stored(self, parameter: Any) -> Array:
        return self.outer.value(parameter)


class Sandbox(Scope):
    """Gives copies in `dtype`, so that whatever the code does, no parameter changes.

    Args:
        copies_weights: If False, trainable parameters are given as they are.
    """

    recalls_shapes = True

    def __init__(self, dtype: DTypeLike | None = None, copies_weights: bool = True) -> None:
        self.dtype, self.copies_weights = dtype, copies_weights
        #: Of each parameter that has been read.
        self.values: dict[Any, Array] = {}
        self.grads: dict[Any, Array] = {}

    def value(self, parameter: Any) -> Array:
        if parameter not in self.values:
            is_copied = self.copies_weights or not parameter.trainable
            self.values[parameter] = np.array(parameter.stored, self.dtype) if is_copied else parameter.stored
        return self.values[parameter]

    def grad(self, parameter: Any) -> Array:
        if parameter not in self.grads:
            self.grads[parameter] = np.zeros_like(self.value(parameter))
        return self.grads[parameter]

    def assign(self, parameter: Any, value: Array) -> None:
        self.values[parameter] = value

    def assign_grad(self, parameter: Any, grad: Array) -> None:
        self.grads[parameter] = grad
