"""`Loss`: how wrong a batch of outputs is, and the gradient of that."""

import copy
import math
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from minidl.layers.deriving import current_probe
from minidl.layers.parameter import Parameter
from minidl.layers.parts import find_parts
from minidl.losses import measuring, weighting
from minidl.support import Configurable, Shape, validation

#: Losses, and the gradient of their sum.
WithGradient = tuple[np.ndarray, np.ndarray]


class Loss(Configurable):
    r"""The weighted mean of a loss for each row: $L = \sum_i w_i \ell_i / \sum_i w_i$.

    A subclass writes `rows` or `at_each_position`. Calling a loss returns `(value, gradient)`. A
    [`Parameter`][minidl.Parameter] among its attributes learns along with the model.

    Attributes:
        rowwise: Set it to True if a row's loss depends on that row alone, so that batches may be split.
        traceable: Set it to True if it has no side effects and draws nothing, so that it may be compiled.

    Examples:
        >>> import numpy as np
        >>> from minidl import Loss
        >>> class Quartic(Loss):
        ...     def rows(self, outputs, targets):
        ...         return ((outputs - targets) ** 4).sum(axis=1)
        >>> Quartic()(np.array([[2.0]]), [0])
        (16.0, array([[32.]]))
    """

    rowwise: bool = False
    traceable: bool = False
    #: Whether a row's loss is the sum over its positions, and not their mean.
    sums_positions: ClassVar[bool] = False

    def rows(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray | WithGradient:
        """Each row's loss, `(n,)`. It may also return the gradient of their sum, which is otherwise derived."""
        losses, grad, _ = measuring.over_positions(self, outputs, targets)
        return losses if grad is None else (losses, grad)

    def at_each_position(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray | WithGradient:
        """In place of `rows`: a loss for each output, step or pixel, `(n, ...)`, whose mean is the row's loss.

        Such a loss takes a weight for each position, and stays compiled on padded steps.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a rows(self, outputs, targets) method.")

    def per_row(self, outputs: Any, targets: Any) -> np.ndarray:
        """Each row's loss, `(n,)`, for use in an [`Objective`][minidl.Objective]. Targets are as `fit` takes them.

        It can be differentiated, and leaves out the padded steps of a model's outputs.
        """
        outputs, targets = (
            each if hasattr(each, "__array_function__") else np.asarray(each) for each in (outputs, targets)
        )
        _check_same_rows(outputs, targets)
        outputs = outputs if outputs.dtype.kind == "f" else outputs.astype(float)
        if current_probe():  # zeros need not be valid targets
            return np.zeros(len(outputs), outputs.dtype)
        loss, targets = self.for_columns(None), self.check_targets(targets, outputs.shape[1:]).astype(outputs.dtype)
        return loss.counted_by_class(measuring.differentiable(loss, outputs, targets), outputs, targets)

    def counted_by_class(self, losses: np.ndarray, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """What `per_row` gives for these rows' losses."""
        return losses

    def position_shape(self, output_shape: Shape) -> Shape:
        """The shape of what `at_each_position` gives for one row."""
        return output_shape

    def position_weights(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
        """A weight for each position that follows from its target, if the loss has such."""
        return None

    def class_weights(self, targets: np.ndarray) -> np.ndarray | None:
        """The same for each row: the total of its positions' weights."""
        return None

    def check_targets(self, targets: np.ndarray, output_shape: Shape) -> np.ndarray:
        """The targets as `rows` takes them, for outputs with rows of this shape. They never broadcast."""
        shape = (len(targets), *output_shape)
        if targets.shape != shape and shape != (*targets.shape, 1) and targets.shape != (*shape, 1):
            labels = math.prod(targets.shape) == len(targets)
            if len(output_shape) > 1 and (labels or targets.shape[1:] == output_shape[-1:]):
                raise one_target_for_many_positions(shape)
            raise ValueError(
                f"The outputs have shape {shape} but the targets have shape {targets.shape}; they must match."
                + labels * " If these are class numbers, pass minidl.data.one_hot(y), or use CrossEntropy()."
            )
        return targets.reshape(shape)

    def but(self, **settings: Any) -> Self:
        """A copy with other settings."""
        other = copy.copy(self)
        vars(other).update(settings)
        return other

    def for_columns(self, columns: list[str] | None) -> Self:
        """This loss with weights that are given by label put in the order of these target columns."""
        return self

    def parameters(self) -> list[Parameter]:
        """Its own parameters, for an optimizer's `step` in a loop of your own."""
        return list(dict.fromkeys(parameters_of(self).values()))

    def __call__(
        self, outputs: ArrayLike, targets: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> tuple[float, np.ndarray]:
        """The loss of a batch, and its gradient with respect to `outputs`.

        If it reads parameters, it adds to their `.grad`.
        """
        validation.check_same_order(outputs=outputs, y=targets, sample_weight=sample_weight)
        table = validation.in_order("y", targets, validation.column_names(outputs))
        self = self.for_columns(validation.column_names(table))
        outputs, targets = validation.numeric_array("outputs", outputs), validation.numeric_array("y", table)
        dtype = np.float32 if outputs.dtype == np.float32 else np.float64
        _check_same_rows(outputs, targets)
        validation.finite_range("y", targets, dtype, table)
        targets = self.check_targets(targets, outputs.shape[1:])
        weights = weighting.checked(self, targets, sample_weight, outputs.shape[1:])
        by_row = np.ones(len(outputs)) if weights.of_rows is None else weights.of_rows
        shares = by_row / by_row.sum()
        by_position = None if weights.of_positions is None else weights.of_positions.astype(dtype)
        arrays = outputs.astype(dtype, copy=False), targets.astype(dtype), shares.astype(dtype)
        losses, grad, _ = measuring.by_rows(self, *arrays, by_position)
        return float(losses @ shares), grad


def _check_same_rows(outputs: np.ndarray, targets: np.ndarray) -> None:
    if len(targets) != len(outputs):
        raise ValueError(f"The outputs have shape {outputs.shape} but the targets have shape {targets.shape}.")


def parameters_of(loss: Loss | None) -> dict[str, Any]:
    """The parameters of a loss and of the losses in it, by name. Those of a layer that it holds are not its own."""
    found: dict[str, Any] = {}
    for name, part in () if loss is None else find_parts(loss, (Parameter, Loss)):
        inner = parameters_of(part) if isinstance(part, Loss) else {"": part}
        found |= {f"{name}.{key}".rstrip("."): parameter for key, parameter in inner.items()}
    return found


def one_target_for_many_positions(shape: Shape) -> ValueError:
    """The error for outputs that are still images or sequences, when each row has a single target."""
    return ValueError(
        f"The outputs have shape {shape}, but there is one target a row. For images, put Flatten() before the first "
        "Dense. For sequences, reduce the steps with GlobalAvgPool1D() or a recurrent layer, or give a target for each."
    )
