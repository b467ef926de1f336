"""Layers that bring features to mean 0 and variance 1. The features, or channels, are the last axis."""

from collections.abc import Iterable
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl import ops
from minidl.autodiff import stop_gradient
from minidl.initializers import Initializer, checked
from minidl.layers.base import Layer
from minidl.layers.context import Context, is_frozen
from minidl.layers.parameter import Parameter
from minidl.ops.images import is_by_pixel
from minidl.support import Shape, overrides, real, validation


class Counter(Parameter):
    """How much data a layer has seen. It is saved with the model, but is not one of its weights."""

    is_weight = False

    def __init__(self) -> None:
        super().__init__(np.zeros(1), trainable=False)


class Mean(Parameter):
    """A value with more digits than its dtype has: what rounding takes from it is kept in `remainder`."""

    remainder: Parameter

    def read(self) -> np.ndarray:
        return self.value.astype(np.float64) + self.remainder.value

    def write(self, array: np.ndarray) -> None:
        self.value[...] = array
        self.remainder.value[...] = array - self.value

    def conform(self, dtype: DTypeLike) -> None:
        exact = self.read() if self.stored_grad.dtype != dtype else None
        super().conform(dtype)
        if exact is not None:
            self.write(exact)


def _features(layer: Layer, input_shape: Shape, built_for: Parameter | None = None) -> Shape:
    if not input_shape:
        raise ValueError(f"{layer!r} takes (rows, features). Pass x[None] for one sample, x[:, None] for one feature.")
    if built_for and built_for.value.shape != input_shape[-1:]:
        raise ValueError(f"{layer!r} was built for {built_for.value.size} features but gets {input_shape[-1]}.")
    return input_shape[-1:]


def _sums_of_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each feature. Many images that are stored by pixel need no array of the products."""
    if is_by_pixel(a) and is_by_pixel(b) and len(a) >= 32:
        return ops.feature_sums(np.vecdot(np.moveaxis(a, 0, -1), np.moveaxis(b, 0, -1)))
    return ops.feature_sums(a * b)


class Normalization(Layer):
    """Normalising, then a learned scale and offset. Subclasses choose what the statistics are taken over."""

    rowwise = traceable = stepwise = True

    def __init__(
        self,
        *,
        eps: float = 1e-5,
        scale_init: Initializer = "ones",
        offset_init: Initializer = "zeros",
        lr_scale: float = 1.0,
    ) -> None:
        self.eps, self.lr_scale = real("eps", eps, positive=True), real("lr_scale", lr_scale)
        self.scale_init, self.offset_init = checked(scale_init), checked(offset_init)

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        self.scale = Parameter.drawn(self.scale_init, _features(self, input_shape), rng)
        self.offset = Parameter.drawn(self.offset_init, _features(self, input_shape), rng)

    def normalize(self, centred: np.ndarray, variance: np.ndarray, ctx: Context) -> np.ndarray:
        """The output, given $x - \\mu$ and the variance."""
        ctx.precision = 1 / np.sqrt(variance + self.eps)
        ctx.standard = centred * ops.matching(ctx.precision, centred)
        return ctx.standard * ops.matching(self.scale.value, centred) + ops.matching(self.offset.value, centred)

    def learn(self, grad: np.ndarray, ctx: Context) -> tuple[np.ndarray, np.ndarray]:
        """Add to the gradients of the scale and the offset, and return what was added."""
        scale_grad, offset_grad = _sums_of_products(grad, ctx.standard), ops.feature_sums(grad)
        self.scale.grad += scale_grad
        self.offset.grad += offset_grad
        return scale_grad, offset_grad

    def output_shape(self, input_shape: Shape) -> Shape:
        _features(self, input_shape, self.scale)
        return input_shape


class BatchNorm(Normalization):
    r"""$y = \gamma \, (x - \mu) / \sqrt{\sigma^2 + \epsilon} + \beta$, with each feature's mean and variance.

    Keeps the shape, `(n, ..., features)`. Training uses the batch's statistics, and at step $t$ moves the
    stored ones towards them at the rate $\max(0.1, 1/t)$, so they are sound from the first step.
    Predictions, and a frozen layer, use the stored ones. The weights are scale, offset, mean and variance.

    Args:
        eps: $\epsilon$, which keeps a constant feature from dividing by zero.
        scale_init: The [initializer][minidl.initializers] of $\gamma$.
        offset_init: The initializer of $\beta$.
        lr_scale: Multiplies this layer's updates. 0 freezes it, statistics and all.

    Examples:
        >>> from minidl import BatchNorm, Sequential
        >>> [w.tolist() for w in Sequential([BatchNorm()], input_shape=(1,)).get_weights()]
        [[1.0], [0.0], [0.0], [1.0]]
    """

    uses_batch_statistics = True

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        super().build(input_shape, rng)
        self.mean = Parameter.drawn("zeros", input_shape[-1:], rng, trainable=False)
        self.variance = Parameter.drawn("ones", input_shape[-1:], rng, trainable=False)
        self.steps = Counter()

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.from_batch = ctx.training and not is_frozen(self, ctx.frozen)
        if not ctx.from_batch:
            return self.normalize(x - ops.matching(self.mean.value, x), self.variance.value, ctx)
        if ctx.real_steps is not None:  # it was frozen when the model was built
            raise ValueError("BatchNorm would learn from padded steps: freeze it with lr_scale=0, or use LayerNorm().")
        ctx.count = count = x.size // x.shape[-1]
        if count < 2:
            raise ValueError("BatchNorm cannot learn from one row: use batches of at least 2, or LayerNorm().")
        mean = ops.feature_sums(x) / count
        centred = x - ops.matching(mean, x)
        variance = _sums_of_products(centred, centred) / count
        self.steps.value += 1
        rate = np.maximum(1 / self.steps.value, 0.1)
        self.mean.value += rate * (stop_gradient(mean) - self.mean.value)
        self.variance.value += rate * (stop_gradient(variance) * (count / (count - 1)) - self.variance.value)
        return self.normalize(centred, variance, ctx)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        scale_grad, offset_grad = self.learn(grad, ctx)
        gain = ops.matching(self.scale.value * ctx.precision, grad)
        if not ctx.from_batch:
            return grad * gain
        # Each input also moves the mean and the variance, and through them every other row.
        through_mean, through_variance = (ops.matching(each / ctx.count, grad) for each in (offset_grad, scale_grad))
        return (grad - through_mean - ctx.standard * through_variance) * gain

    def weights_were_set(self) -> None:
        if self.mean.value.any() or (self.variance.value != 1).any():
            np.maximum(self.steps.value, 10, out=self.steps.value)  # or the next batch would replace them


class LayerNorm(Normalization):
    r"""$y = \gamma \, (x - \mu) / \sqrt{\sigma^2 + \epsilon} + \beta$, with statistics along the last axis.

    Keeps the shape, `(n, ..., features)`, and is the same in training and prediction. Its arguments are
    those of `BatchNorm`.

    Examples:
        >>> from minidl import LayerNorm, Sequential
        >>> Sequential([LayerNorm()]).predict([[100, 300]]).round(3).tolist()
        [[-1.0, 1.0]]
    """

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        centred = x - ops.mean_across(x)
        return self.normalize(centred, ops.mean_across(centred * centred), ctx)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        self.learn(grad, ctx)
        grad = grad * self.scale.value
        through_mean, through_variance = ops.mean_across(grad), ops.mean_across(grad * ctx.standard)
        return (grad - through_mean - ctx.standard * through_variance) * ctx.precision


class RMSNorm(Layer):
    r"""$y = \gamma \, x / \sqrt{\text{mean}(x^2) + \epsilon}$ along the last axis: `LayerNorm` with no centring.

    Keeps the shape, `(n, ..., features)`. Its one weight is the scale $\gamma$, and its arguments are as for
    `BatchNorm`.

    Examples:
        >>> from minidl import RMSNorm, Sequential
        >>> Sequential([RMSNorm()]).predict([[0, 0, 0, 300]]).round(3).tolist()
        [[0.0, 0.0, 0.0, 2.0]]
    """

    rowwise = traceable = stepwise = True

    def __init__(self, *, eps: float = 1e-6, scale_init: Initializer = "ones", lr_scale: float = 1.0) -> None:
        self.eps, self.lr_scale = real("eps", eps, positive=True), real("lr_scale", lr_scale)
        self.scale_init = checked(scale_init)

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        self.scale = Parameter.drawn(self.scale_init, _features(self, input_shape), rng)

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.precision = 1 / np.sqrt(ops.mean_across(x * x) + self.eps)
        ctx.standard = x * ctx.precision
        return ctx.standard * self.scale.value

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        self.scale.grad += ops.feature_sums(grad * ctx.standard)
        grad = grad * self.scale.value
        return (grad - ctx.standard * ops.mean_across(grad * ctx.standard)) * ctx.precision

    def output_shape(self, input_shape: Shape) -> Shape:
        _features(self, input_shape, self.scale)
        return input_shape


class Standardize(Layer):
    r"""$y = (x - \mu) / \sigma$, with each feature's mean and spread learned once and then fixed.

    Keeps the shape, `(n, ..., features)`. It learns from the training rows of the first `fit`, or from
    `adapt`. A constant feature gets a spread of 1. The weights are mean (in float64) and spread. First in a
    model, it subtracts the mean before the input is narrowed to float32, so Unix times keep their digits.

    Examples:
        >>> from minidl import Sequential, Standardize
        >>> Sequential([Standardize().adapt([[10, 5], [30, 5]])]).predict([[30, 5]]).tolist()
        [[1.0, 0.0]]
    """

    rowwise = traceable = True
    #: The column names of the table that it was adapted to.
    columns: list[str] | None = None

    def build(self, input_shape: Shape, rng: np.random.Generator) -> None:
        self.mean = Mean.drawn("zeros", _features(self, input_shape), rng, trainable=False)
        self.remainder = self.mean.remainder = Parameter.drawn("zeros", input_shape[-1:], rng, trainable=False)
        self.remainder.is_weight = False
        self.spread = Parameter.drawn("ones", _features(self, input_shape), rng, trainable=False)
        self.rows_seen = Counter()

    @property
    def adapted(self) -> bool:
        """Whether the mean and spread have been learned or set."""
        return self.built and bool(self.rows_seen.stored[0])

    def adapt(self, x: ArrayLike) -> Self:
        """Learn the mean and spread of `x`, replacing any learned before, and return the layer."""
        x = validation.in_order("x", x, self.columns)
        array = validation.numeric_array("x", x)
        validation.finite_range("x", array, source=x)
        self.prepare(array.shape[1:], np.random.default_rng(0))
        self.adapt_to_blocks(array[rows] for rows in validation.blocks(array))
        self.columns = validation.column_names(x) or self.columns
        return self

    def adapt_to_blocks(self, blocks: Iterable[np.ndarray]) -> None:
        """`adapt` for data that comes a few rows at a time."""
        count = 0
        origin, total, squares = np.zeros((3, self.mean.value.size))
        for block in blocks:
            noise = np.finfo(np.float32).eps if block.dtype == np.float32 else 2.0**-44
            rows = np.ascontiguousarray(block, np.float64).reshape(-1, len(total))
            origin = origin if count else rows[0]
            rows = rows - origin  # a large mean then costs no precision, and a constant is exactly 0
            count, total, squares = count + len(rows), total + rows.sum(0), squares + (rows * rows).sum(0)
        mean = origin + total / count
        spread = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
        self.mean.write(mean)
        self.spread.write(np.where(spread <= np.abs(mean) * noise, 1, spread))
        self.rows_seen.value[...] = count

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        return self.scaled((x - self.mean.value).astype(self.mean.value.dtype))  # x may be wider

    def scaled(self, centred: np.ndarray) -> np.ndarray:
        """The output, given an input that has had `mean` taken off."""
        return (centred - self.remainder.value) / self.spread.value

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return grad / self.spread.value

    def why_not_causal(self) -> str | None:
        # Only learning from padded steps keeps it from being `stepwise`.
        return super().why_not_causal() if overrides(self, "forward", "scaled") else None

    def weights_were_set(self) -> None:
        if self.mean.value.any() or (self.spread.value != 1).any():
            np.maximum(self.rows_seen.value, 1, out=self.rows_seen.value)

    def output_shape(self, input_shape: Shape) -> Shape:
        _features(self, input_shape, self.mean)
        return input_shape
