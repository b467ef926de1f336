"""`Layer`: a function, its derivative and its parameters."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from minidl.layers.context import Context
from minidl.layers.deriving import inner, routing
from minidl.layers.parameter import Parameter
from minidl.support import Configurable, Shape, is_ours, real


class Layer(Configurable):
    """A function and its derivative. Write `forward`, `build` if there are weights, and `backward` if you wish.

    A layer changes neither its input nor the incoming gradient, and keeps nothing of a call on `self`.

    Attributes:
        lr_scale: Multiplies the updates of this layer and of all inside it. 0 freezes them.
        trainable: Whether `lr_scale` is above 0. Assigning False freezes the layer, and True thaws it.
        rowwise: Set it to True if each output row depends on its own input row alone. A batch is split
            into chunks or across threads only when every layer and the loss say so.
        traceable: Set it to True if the layer has no side effects and draws only from `ctx.uniform` and
            `ctx.normal`. It is then compiled as minidl's own layers are.
        stepwise: Set it to True if padded steps cannot affect real ones: the layer treats each step by itself,
            or reads `ctx.real_steps`.

    Examples:
        >>> import numpy as np
        >>> from minidl import Layer, check_gradients
        >>> class Cube(Layer):
        ...     def forward(self, x, ctx):
        ...         ctx.x = x
        ...         return x**3
        ...     def backward(self, grad, ctx):  # derived, if it is left out
        ...         return 3 * ctx.x**2 * grad
        >>> check_gradients(Cube(), np.array([[0.5, -2.0]]))
    """

    lr_scale: float = 1.0
    rowwise: bool = False
    traceable: bool = False
    stepwise: bool = False
    #: Whether rows are mixed in training unless the layer is frozen, although it is `rowwise` otherwise.
    uses_batch_statistics: ClassVar[bool] = False
    #: Whether the input holds whole numbers, which have no gradient.
    takes_indices: bool = False
    #: The settings that give its weights their shapes.
    fixed_once_built: ClassVar[tuple[str, ...]] = ()
    #: Whether `lr_scale` has been assigned to the layers inside, as a slice's is, and so must not count twice.
    passes_scale_on = False
    #: Attributes that are not searched for parameters and layers.
    _not_parts: ClassVar[tuple[str, ...]] = ("_arguments",)
    built = False
    #: The dtype of the model that this layer is part of, once it is.
    dtype: Any = None
    #: The classes whose `forward` is differentiated automatically.
    _derived_classes: ClassVar[tuple[type, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        routing.equip(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if is_ours(type(self)) and isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter):
            raise ValueError(f"{name} is a Parameter. To give it other numbers, assign to {name}.value.")
        if isinstance(value, Parameter) and self.built and self.dtype is not None:
            value.conform(self.dtype)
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

    @routing.missing
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        """The output for a batch `x`."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(self, x, ctx) method.")

    @routing.missing
    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        """Given the gradient of the output, add to each parameter's `.grad` and return the input's.

        If it is left out, it is derived from `forward`.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has nothing to derive a backward pass from. Call forward on this context first; "
            "and in a backward of your own, call super().backward only if the parent wrote one too."
        )

    def __call__(self, x: np.ndarray, ctx: Context | None = None) -> np.ndarray:
        """Run this layer inside another's `forward`. It is built on first use, and may be called many times."""
        return inner.run(self, x, ctx)

    def output_shape(self, input_shape: Shape) -> Shape:
        """The shape of one output row. By default it is found by running `forward` on zeros."""
        return np.shape(inner.on_zeros(self, input_shape, self.dtype, Context(rng=0)))[1:]

    def check_input(self, x: np.ndarray) -> None:
        """Refuse values that this layer cannot take. A model asks its first layer, before training."""

    def prepare(self, input_shape: Shape, rng: np.random.Generator, dtype: DTypeLike | None = None) -> Shape:
        """Build the layer unless it is built, and return its output shape. Containers call this."""
        if not self.built:
            self.build(input_shape, rng)
            self.built = True
        if dtype is not None:
            self._adopt(np.dtype(dtype))
        if self._derived_classes:
            inner.build(self, input_shape, rng, Context(rng=0))
        return self.output_shape(input_shape)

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
            if isinstance(value, _MAY_HOLD_PARTS) and name not in self._not_parts:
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


class Parameters(list[Parameter]):
    """A layer's trainable parameters. A parameter's scale depends on the model that it is trained as part of."""

    def __init__(self, owner: Layer) -> None:
        super().__init__(owner.scales())
        self.owner = owner


def scales_of(parameters: Iterable[Parameter]) -> dict[Parameter, float]:
    """What multiplies each parameter's update just now."""
    known = parameters.owner.scales() if isinstance(parameters, Parameters) else {}
    return {each: known.get(each, each.last_scale) if each.trainable else 0.0 for each in parameters}


_MAY_HOLD_PARTS = Parameter, Layer, list, tuple, dict


def _find_parts(name: str, value: Any) -> Iterator[tuple[str, Parameter | Layer]]:
    if isinstance(value, (Parameter, Layer)):
        yield name, value
    else:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, _MAY_HOLD_PARTS):
                yield from _find_parts(f"{name}.{key}", item)
