"""`Layer`: a function, its derivative and its parameters."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from minidl.layers import deriving
from minidl.layers.context import Context, is_frozen
from minidl.layers.parameter import Parameter
from minidl.layers.parts import find_parts
from minidl.layers.scopes import Recalling, current
from minidl.support import Books, Configurable, Shape, is_ours, real, trees
from minidl.support.configurable import assignments


class LayerBooks(Books):
    """What minidl notes on a layer."""

    #: False once a container around it has been frozen, and True once it has been thawed itself. The later counts.
    is_thawed: bool | None = None
    #: Whether `lr_scale` has been assigned to the layers inside, as a slice's is, and so must not count twice.
    passes_scale_on = False
    #: What has been seen of the training data by a model, or by one that began with this layer.
    seen: Any = None

    #: Whether a user's layer has been seen to give padded steps where it was given none.
    gives_padding = False

    def __init__(self) -> None:
        #: The shape of an output row that a user's `forward` last gave, for each shape of input row.
        self.shapes: dict[Shape, Shape] = {}


class Layer(Configurable):
    """A function and its derivative. Write `forward`, `build` if there are weights, and `backward` if you wish.

    A layer changes neither its input nor the incoming gradient, and keeps nothing of a call on `self`.

    Attributes:
        lr_scale: Multiplies the updates of this layer and of all inside it. 0 freezes them.
        trainable: Whether anything in it learns. Assigning False freezes it with all inside it, and True thaws
            them. The last assignment wins, at any depth.
        rowwise: Set it to True if each output row depends on its own input row alone. A batch is split
            into chunks or across threads only when every layer and the loss say so.
        traceable: Set it to True if the layer changes nothing but parameters and draws only from `ctx.uniform`
            and `ctx.normal`. It is then compiled as minidl's own layers are.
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
    built = False
    #: The dtype of the model that this layer is part of, once it is.
    dtype: Any = None
    #: The classes whose `forward` is differentiated automatically.
    _derived_classes: ClassVar[tuple[type, ...]] = ()
    _reads_padding: ClassVar[bool] = False
    _takes_trees: ClassVar[bool] = False
    #: Whether padded steps begin here.
    _pads: Any = False
    _kind_of_books = LayerBooks

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        deriving.equip(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        if is_ours(type(self)) and isinstance(vars(self).get(name), Parameter) and not isinstance(value, Parameter):
            raise ValueError(f"{name} is a Parameter. To give it other numbers, assign to {name}.value.")
        if isinstance(value, Parameter) and self.built and self.dtype is not None:
            value.conform(self.dtype)
        super().__setattr__(name, real(name, value) if name == "lr_scale" else value)
        if name == "lr_scale":
            self._note_switch(is_on=value != 0)

    def _note_switch(self, is_on: bool) -> None:
        """What a constructor freezes stays free to learn in other models. An assignment reaches the layers inside."""
        is_assigned = not self._minidl.is_new
        if is_assigned and is_on:
            if not self._minidl.passes_scale_on:  # or it has just thawed them, for the model that it is a slice of
                self._release()
            self._minidl.is_thawed = True
        for layer in () if is_on else self.walk():
            if is_assigned or layer._minidl.is_thawed:
                layer._minidl.is_thawed = False if is_assigned else None
        self.note_scales()
        assignments.last = object()

    def _release(self) -> None:
        """Let the layers inside follow this one again, but for those that have `lr_scale=0` themselves."""
        for _, part in self.parts():
            if isinstance(part, Layer) and part.lr_scale != 0:
                part._minidl.is_thawed = None
                part._release()

    def _checked(self, name: str, value: Any) -> Any:
        value = super()._checked(name, value)
        if self.built and name in self.fixed_once_built and value != getattr(self, name):
            raise ValueError(f"{self!r} has its weights already, so its {name} cannot change. Make a new layer.")
        return value

    @property
    def trainable(self) -> bool:
        scales = self.scales()
        return any(scales.values()) if scales else not is_frozen(self)

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        for layer in self.walk() if trainable else ():
            if layer.lr_scale == 0:
                layer.lr_scale = 1.0
        self.lr_scale = self.lr_scale if trainable else 0.0

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        """Make the `Parameter` attributes. Called once, with the shape of one row of the input."""

    @deriving.missing
    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        """The output for a batch `x`."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(self, x, ctx) method.")

    @deriving.missing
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
        return deriving.call_inner(self, x, ctx)

    def output_shape(self, input_shape: Shape) -> Shape:
        """The shape of one output row. By default it is found by running `forward` on zeros."""
        if current.get().recalls_shapes and (key := trees.as_key(input_shape)) in self._minidl.shapes:
            return self._minidl.shapes[key]
        return deriving.on_zeros(self, input_shape)

    def fewest_rows(self, row_values: int, is_compiled: bool) -> float:
        """How many rows a chunk of a batch needs for this layer to be quick, if each has so many values in all."""
        return 0

    def _why_it_ran_on_zeros(self) -> str:
        return (
            f"That was in {type(self).__name__}, which minidl ran on two rows of zeros to find its shape. "
            "If it needs particular rows, such as all of a graph's nodes, give it an output_shape(self, input_shape) "
            "method, call prepare(input_shape, rng) on its inner layers in build, and fit with batch_size=None."
        )

    def _unsaturate(self, ctx: Context) -> None:
        """Move final probabilities off 0 and 1 as a loss does, or the outputs that are most wrong teach nothing."""

    def why_not_causal(self) -> str | None:
        """Why it could not give the same outputs for a sequence that came in pieces, if it could not."""
        return None if self.stepwise else "it does not treat each step by itself"

    def check_input(self, x: np.ndarray) -> None:
        """Refuse values that this layer cannot take. A model asks its first layer, before training."""

    def prepare(self, input_shape: Shape, rng: np.random.Generator, dtype: DTypeLike | None = None) -> Shape:
        """Build the layer unless it is built, and return its output shape. Containers call this."""
        if trees.is_tree(input_shape) and is_ours(type(self)) and not self._takes_trees:
            raise ValueError(
                f"{self!r} takes one array, but is given several, with rows of shapes {input_shape}. Pick one with "
                "Select(key), or join them with Parallel."
            )
        is_outermost = not current.get().recalls_shapes
        with current.set(Recalling()):
            self._minidl.shapes.pop(trees.as_key(input_shape), None)
            self._build_all(input_shape, rng, dtype)
            self.built = True
            if dtype is not None:
                self._adopt(np.dtype(dtype))
            if self._derived_classes:
                deriving.build_inner_layers(self, input_shape, rng)
            output_shape = self.output_shape(input_shape)
        for parameter in self.state() if is_outermost else ():
            parameter.is_held = True
        return output_shape

    def _build_all(self, input_shape: Shape, rng: np.random.Generator, dtype: DTypeLike | None) -> None:
        if not self.built:
            self.build(input_shape, rng)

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
        return find_parts(self, (Parameter, Layer))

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
            parameter.stored_grad[...] = 0

    def scales(self, outer: float = 1.0, outer_is_frozen: bool = False) -> dict[Parameter, float]:
        """For each trainable parameter, 0 if it is frozen, or else the product of its layers' `lr_scale`."""
        frozen = is_frozen(self, outer_is_frozen)
        scale = outer if self._minidl.passes_scale_on else outer * (self.lr_scale or 1.0)
        scales: dict[Parameter, float] = {}
        for _, part in self.parts():
            if isinstance(part, Layer):
                for parameter, each in part.scales(scale, frozen).items():
                    scales[parameter] = min(each, scales.get(parameter, each))  # frozen anywhere is frozen
            elif part.trainable:
                scales[part] = 0.0 if frozen else min(scale, scales.get(part, scale))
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
