"""`Parameter`: an array that a layer learns or keeps."""

import math
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl import initializers
from minidl.autodiff.boxes import Box, refuse
from minidl.layers.deriving.calls import current
from minidl.support.arguments import Shape
from minidl.support.budget import size_guard

_NO_ARRAY = "A Parameter is not an array. Use its .value, as in x @ self.weights.value."


class Parameter:
    """An array that a layer keeps, and the gradient of the loss with respect to it.

    Args:
        value: The starting value. The model converts it to its own dtype.
        trainable: If False, it is saved but no optimizer touches it, as for running statistics.

    Examples:
        >>> from minidl import Parameter
        >>> Parameter([1.0, 2.0]).grad
        array([0., 0.])
    """

    #: Whether `get_weights` and `set_weights` include it.
    is_weight = True
    #: How its layer was scaled in the last backward pass, or by the last assignment to an `lr_scale`.
    last_scale = 1.0

    def __init__(self, value: ArrayLike, *, trainable: bool = True) -> None:
        self.value = np.array(value, np.result_type(np.asarray(value), np.float32), order="C")
        self.grad: np.ndarray = np.zeros(self.value.shape, self.value.dtype)
        self.trainable = trainable

    @property
    def value(self) -> np.ndarray:
        """The array. A `forward` that is being differentiated gets it in a box."""
        value, call = self.__dict__["value"], current.get()
        return value if call is None or not self.trainable else call.read(self, value)

    @value.setter
    def value(self, value: np.ndarray) -> None:
        if type(value) is Box:
            refuse("Assigning to a Parameter's value in forward", "Compute with a local variable")
        self.__dict__["value"] = value

    @classmethod
    def drawn(
        cls, init: initializers.Initializer, shape: Shape, rng: np.random.Generator, *, trainable: bool = True
    ) -> Self:
        """A parameter of this shape, filled by an [initializer][minidl.initializers]."""
        if guard := size_guard.get():
            guard("parameter", math.prod(shape))
            return cls(np.zeros(shape, np.float32), trainable=trainable)  # the file has its values
        return cls(initializers.draw(init, shape, rng), trainable=trainable)

    def _refuse(self, value: object) -> None:
        raise AttributeError("Set a parameter's trainable to False to freeze it, or its layer's lr_scale to scale it.")

    lr_scale = property(lambda self: self.last_scale, _refuse)
    requires_grad = property(lambda self: self.trainable, _refuse)

    def read(self) -> np.ndarray:
        """A copy of the value."""
        return self.value.copy()

    def write(self, array: np.ndarray) -> None:
        """Copy in a value."""
        self.value[...] = array

    def conform(self, dtype: DTypeLike) -> None:
        """Make the value and the gradient, which users may have assigned, plain arrays of this dtype."""
        if self.grad.dtype != dtype and not self.grad.any():
            self.grad = np.zeros(self.grad.shape, dtype)  # unlike a cast, this takes no memory until it is written
        self.value, self.grad = (np.require(array, dtype, ["C", "A", "W", "E"]) for array in (self.value, self.grad))
        if self.value.shape != self.grad.shape:
            raise ValueError(f"A parameter of shape {self.grad.shape} was given a value of shape {self.value.shape}.")

    def stand_in(self, value: Any, grad: Any) -> Parameter:
        """A parameter like this one that uses other arrays."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), value=value, grad=grad)
        return other

    def _forgot_value(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(_NO_ARRAY)

    __array__ = __array_ufunc__ = __getitem__ = __neg__ = __abs__ = __lt__ = __gt__ = _forgot_value
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _forgot_value
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = _forgot_value

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            is_of_arrays = not name.startswith("_") and hasattr(np.ndarray, name)
            raise AttributeError(f"A Parameter has no attribute {name!r}." + f" {_NO_ARRAY}" * is_of_arrays)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # joblib hands large arrays to its workers as read-only memory maps.
        vars(self).update(state, value=np.array(state["value"]), grad=np.array(state["grad"]))

    def __repr__(self) -> str:
        return f"Parameter(shape={self.value.shape}, dtype={self.value.dtype})"
