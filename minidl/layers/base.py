"""The layer protocol: `Layer`, the `Parameter` that it learns, and the `Context` of one call."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl import initializers
from minidl.settings import Configurable, Shape, real

T = TypeVar("T")

#: While a file is loading, is told the size of each parameter and output before it exists, and may refuse.
size_guard: ContextVar[Callable[[str, int], None] | None] = ContextVar("size_guard", default=None)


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
        self.value: np.ndarray = np.array(value, np.result_type(np.asarray(value), np.float32), order="C")
        self.grad: np.ndarray = np.zeros(self.value.shape, self.value.dtype)
        self.trainable = trainable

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
        self.value, self.grad = (np.require(array, dtype, ["C", "A", "W", "E"]) for array in (self.value, self.grad))
        if self.value.shape != self.grad.shape:
            raise ValueError(f"A parameter of shape {self.grad.shape} was given a value of shape {self.value.shape}.")

    def stand_in(self, value: Any, grad: Any) -> Parameter:
        """A parameter like this one that uses other arrays."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), value=value, grad=grad)
        return other

    def __setstate__(self, state: dict[str, Any]) -> None:
        # joblib hands large arrays to its workers as read-only memory maps.
        vars(self).update(state, value=np.array(state["value"]), grad=np.array(state["grad"]))

    def __repr__(self) -> str:
        return f"Parameter(shape={self.value.shape}, dtype={self.value.dtype})"


class Parameters(list[Parameter]):
    """A layer's trainable parameters. A parameter's scale depends on the model that it is trained as part of."""

    def __init__(self, owner: Layer) -> None:
        super().__init__(owner.scales())
        self.owner = owner


def scales_of(parameters: Iterable[Parameter]) -> dict[Parameter, float]:
    """What multiplies each parameter's update just now."""
    known = parameters.owner.scales() if isinstance(parameters, Parameters) else {}
    return {each: known.get(each, each.last_scale) if each.trainable else 0.0 for each in parameters}


class Context:
    """What belongs to one call of a layer. `forward` may store anything on it for `backward` to read.

    Args:
        training: Whether to run as in training.
        rng: A generator, or a seed for one.
        uniform: Takes the place of `uniform`'s own draws. Models pass it when they split a batch.

    Attributes:
        training: Whether this is a training step, in which dropout drops and statistics are updated.
        rng: The random generator.
        frozen: Whether the layer, or a container around it, has `lr_scale=0`.
        needs_input_grad: If False, nothing reads what `backward` returns, so it may skip that work.

    Examples:
        >>> import numpy as np
        >>> from minidl import Context, ReLU
        >>> layer, ctx = ReLU(), Context()
        >>> layer.forward(np.array([[-1.0, 2.0]]), ctx)
        array([[0., 2.]])
        >>> layer.backward(np.array([[5.0, 5.0]]), ctx)
        array([[0., 5.]])
    """

    frozen = False
    needs_input_grad = True
    #: False for the context that a user made, whose input has not been checked or converted yet.
    is_nested = False
    #: How many times a model has run forward on this context since its last backward pass.
    forward_passes = 0

    def __init__(
        self,
        training: bool = False,
        rng: np.random.Generator | int | None = None,
        uniform: Callable[[Shape], np.ndarray] | None = None,
    ) -> None:
        self.training = training
        self._rng, self._uniform = ([rng], uniform)  # a list, so that children share the generator once it is made
        self._children: dict[Hashable, Context] = {}

    @property
    def rng(self) -> np.random.Generator:
        self._rng[0] = generator = np.random.default_rng(self._rng[0])
        return generator

    def uniform(self, shape: Shape) -> np.ndarray:
        """Draws of float32 from [0, 1), with the rows first.

        A `rowwise` layer uses this rather than `rng`, so that a row gets the same numbers however the batch
        is split.
        """
        return self._uniform(shape) if self._uniform else self.rng.random(shape, np.float32)

    def child(self, position: Hashable, layer: Layer) -> Context:
        """The context for the `layer` at one position in a container, the same in both passes."""
        child = self._children.get(position)
        if child is None:
            child = self._children[position] = Context(self.training, None, self._uniform)
            child._rng, child.is_nested, child.frozen = self._rng, True, self.frozen or layer.lr_scale == 0
        return child

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


class Layer(Configurable):
    """A function and its derivative. Write `forward` and `backward`, and `build` if there are weights.

    A layer changes neither its input nor the incoming gradient, and keeps nothing of a call on `self`.

    Attributes:
        lr_scale: Multiplies the updates of this layer and of all inside it. 0 freezes them.
        trainable: Whether `lr_scale` is above 0. Assigning False freezes the layer, and True thaws it.
        rowwise: Set it to True if each output row depends on its own input row alone. A batch is split
            into chunks or across threads only when every layer and the loss say so.

    Examples:
        >>> import numpy as np
        >>> from minidl import Layer, check_gradients
        >>> class Cube(Layer):
        ...     def forward(self, x, ctx):
        ...         ctx.x = x
        ...         return x**3
        ...     def backward(self, grad, ctx):
        ...         return 3 * ctx.x**2 * grad
        >>> check_gradients(Cube(), np.array([[0.5, -2.0]]))
    """

    lr_scale: float = 1.0
    rowwise: bool = False
    #: Whether rows are mixed in training unless the layer is frozen, although it is `rowwise` otherwise.
    uses_batch_statistics: ClassVar[bool] = False
    #: Whether the input holds whole numbers, which have no gradient.
    takes_indices: bool = False
    #: The settings that give its weights their shapes.
    fixed_once_built: ClassVar[tuple[str, ...]] = ()
    #: Whether `lr_scale` has been assigned to the layers inside, as a slice's is, and so must not count twice.
    passes_scale_on = False
    built = False
    #: The dtype of the model that this layer is part of, once it is.
    dtype: Any = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls.built_in and vars(cls).keys() & {"forward", "backward"} and "rowwise" not in vars(cls):
            cls.rowwise = False  # the parent's promise says nothing about this code

    def __setattr__(self, name: str, value: Any) -> None:
        if self.built_in and isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter):
            raise ValueError(f"{name} is a Parameter. To give it other numbers, assign to {name}.value.")
        super().__setattr__(name, real(name, value) if name == "lr_scale" else value)
        if name == "lr_scale":
            self.note_scales()

    def _checked(self, name: str, value: Any) -> Any:
        value = super()._checked(name, value)
        if self.built and name in self.fixed_once_built and value != getattr(self, name):
            raise ValueError(f"{self!r} has its weights already, so its {name} cannot change. Make a new layer.")
        return value

    @property
    def trainable(self) -> bool:
        return self.lr_scale != 0

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.lr_scale = (self.lr_scale or 1.0) if trainable else 0.0

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        """Make the `Parameter` attributes. Called once, with the shape of one row of the input."""

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        """The output for a batch `x`."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(self, x, ctx) method.")

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        """Given the gradient of the output, add to each parameter's `.grad` and return the input's."""
        raise NotImplementedError(f"{type(self).__name__} needs a backward(self, grad, ctx) method.")

    def output_shape(self, input_shape: Shape) -> Shape:
        """The shape of one output row. By default it is found by running `forward` on zeros."""
        with np.errstate(all="ignore"):
            zeros = np.zeros((2, *input_shape), self.dtype)
            return np.shape(self.forward(zeros, Context(rng=0).child(0, self)))[1:]

    def check_input(self, x: np.ndarray) -> None:
        """Refuse values that this layer cannot take. A model asks its first layer, before training."""

    def weights_were_set(self) -> None:
        """Called after `set_weights`, for layers that must know that their statistics are now real."""

    def prepare(self, input_shape: Shape, rng: np.random.Generator, dtype: DTypeLike | None = None) -> Shape:
        """Build the layer unless it is built, and return its output shape. Containers call this."""
        if not self.built:
            self.build(input_shape, rng)
            self.built = True
        if dtype is not None:
            self._adopt(np.dtype(dtype))
        shape = self.output_shape(input_shape)
        if guard := size_guard.get():
            guard("output", math.prod(shape))
        return shape

    def _adopt(self, dtype: np.dtype) -> None:
        for layer in self.walk():
            own = [part for _, part in layer.parts() if isinstance(part, Parameter)]
            if own and layer.dtype is not None and layer.dtype != dtype:
                raise ValueError(f'{layer!r} has {layer.dtype} weights: give the model dtype="{layer.dtype}".')
            vars(layer)["dtype"] = dtype
            for part in own:
                part.conform(dtype)

    def parts(self) -> Iterator[tuple[str, Parameter | Layer]]:
        """The parameters and layers among this layer's attributes, also inside lists and dicts, by name."""
        for name, value in vars(self).items():
            if name not in ("_arguments", "history") and not isinstance(value, (int, float, str)):
                yield from _find_parts(name, value)

    def walk(self) -> Iterator[Layer]:
        """This layer, then every layer inside it."""
        yield self
        for _, part in self.parts():
            if isinstance(part, Layer):
                yield from part.walk()

    def named_parts(self, prefix: str = "") -> Iterator[tuple[str, Parameter | Layer]]:
        """Every parameter and layer inside, at any depth, under paths such as `layers.0.weights`."""
        for name, part in self.parts():
            yield prefix + name, part
            if isinstance(part, Layer):
                yield from part.named_parts(f"{prefix}{name}.")

    def state(self) -> list[Parameter]:
        """Every parameter, running statistics included, once each and in layer order."""
        return list(dict.fromkeys(part for _, part in self.named_parts() if isinstance(part, Parameter)))

    def parameters(self) -> list[Parameter]:
        """The trainable parameters, once each and in layer order, for an optimizer's `step`."""
        return Parameters(self)

    def zero_grad(self) -> None:
        """Forget the gradients that backward passes have added up since the last update."""
        for parameter in self.state():
            parameter.grad[...] = 0

    def scales(self, outer: float = 1.0) -> dict[Parameter, float]:
        """For each trainable parameter, the product of the `lr_scale` of its layer and containers."""
        scales: dict[Parameter, float] = {}
        scale = outer * (self.lr_scale != 0 if self.passes_scale_on else self.lr_scale)
        for _, part in self.parts():
            inner = part.scales(scale) if isinstance(part, Layer) else {part: scale} if part.trainable else {}
            for parameter, each in inner.items():
                scales[parameter] = min(each, scales.get(parameter, each))  # frozen anywhere is frozen
        return scales

    def note_scales(self) -> dict[Parameter, float]:
        """Leave `scales` on the parameters, for when users put them in a plain list, and return them."""
        scales = self.scales()
        for parameter, scale in scales.items():
            if parameter.last_scale != scale:
                parameter.last_scale = scale
        return scales


def _find_parts(name: str, value: Any) -> Iterator[tuple[str, Parameter | Layer]]:
    if isinstance(value, (Parameter, Layer)):
        yield name, value
    elif isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(item, (int, float, str)):
                yield from _find_parts(f"{name}.{key}", item)


def substituted(original: T, replacements: dict[Any, Any]) -> T:
    """A deep copy in which certain objects, wherever they appear, are swapped for others."""
    return copy.deepcopy(original, {id(old): new for old, new in replacements.items()})
