"""`Parameter`: an array that a layer learns or keeps."""

import math
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl import initializers
from minidl.layers.scopes import current
from minidl.support.arguments import Shape
from minidl.support.budget import size_guard
from minidl.support.configurable import assignments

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
    #: Whether it is known to belong to some model or loss, which trains and saves it.
    is_held = False

    def __init__(self, value: ArrayLike, *, trainable: bool = True) -> None:
        #: Its own arrays, whatever pass is running.
        self.stored: np.ndarray = np.array(value, np.result_type(np.asarray(value), np.float32), order="C")
        self.stored_grad: np.ndarray = np.zeros(self.stored.shape, self.stored.dtype)
        self.trainable = trainable

    @property
    def value(self) -> np.ndarray:
        """The array. Code that is being differentiated or recorded gets a stand-in for it."""
        return current.get().value(self)

    @value.setter
    def value(self, value: np.ndarray) -> None:
        current.get().assign(self, value)

    @property
    def grad(self) -> np.ndarray:
        """The gradient, to which `backward` adds."""
        return current.get().grad(self)

    @grad.setter
    def grad(self, grad: np.ndarray) -> None:
        current.get().assign_grad(self, grad)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if name not in ("value", "grad"):  # which pass it on, if it is more than +=
            assignments.last = object()

    def is_stray(self) -> bool:
        """Whether it is meant to learn, but nothing would train it."""
        return self.trainable and not self.is_held and self.last_scale != 0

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
        if self.stored_grad.dtype != dtype and not self.stored_grad.any():
            self.stored_grad = np.zeros(self.stored_grad.shape, dtype)  # unlike a cast, this takes no memory yet
        plain: Any = ["C", "A", "W", "E"]
        self.stored, self.stored_grad = (
            np.require(self.stored, dtype, plain),
            np.require(self.stored_grad, dtype, plain),
        )
        self.check_shape(self.stored)

    def check_shape(self, value: Any) -> None:
        """Refuse a new value of another shape."""
        if value.shape != self.stored_grad.shape:
            raise ValueError(f"A parameter of shape {self.stored_grad.shape} was given a value of shape {value.shape}.")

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
        vars(self).update(state, stored=np.array(state["stored"]), stored_grad=np.array(state["stored_grad"]))

    def __repr__(self) -> str:
        return f"Parameter(shape={self.stored.shape}, dtype={self.stored.dtype})"
