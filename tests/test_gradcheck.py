"""The checker fails on every kind of wrong `backward`, and on no right one."""

import re

import numpy as np
import pytest

from minidl import (
    Adam,
    BatchNorm,
    BinaryCrossEntropy,
    Conv2D,
    CrossEntropy,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    Layer,
    Loss,
    MaxPool2D,
    MeanAbsoluteError,
    Parameter,
    ReLU,
    Sequential,
    Softmax,
    check_gradients,
)
from minidl.data import load_mnist_sample

X = np.random.default_rng(0).standard_normal((4, 3))


class Scale(Layer):
    """y = x * gain, with one mistake of the test's choice."""

    def __init__(self, mistake=None):
        self.mistake = mistake

    def build(self, input_shape, rng):
        self.gain = Parameter(np.ones(input_shape))

    def forward(self, x, ctx):
        ctx.x = self.x = x
        if self.mistake == "changes input":
            x += 1
        y = x * self.gain.value
        if self.mistake == "global draws":
            y = y * np.random.random(y.shape)
        return y.astype(np.float32) if self.mistake == "float32" else y

    def backward(self, grad, ctx):
        if self.mistake == "returns early" and not ctx.needs_input_grad:
            return grad
        gain_grad = (grad * (self.x if self.mistake == "reads self" else ctx.x)).sum(axis=0)
        x_grad = grad * self.gain.value
        match self.mistake:
            case "one weight":
                gain_grad[2] *= 2
            case "one input":
                x_grad[1, 2] *= 1.001
            case "nan":
                x_grad[3, 0] = np.nan
            case "overwrites":
                self.gain.grad[...] = 0
            case "changes upstream":
                grad *= 2
            case "forgets gain":
                x_grad = grad
            case "forgets return":
                x_grad = None
            case "transposed":
                x_grad = x_grad.T
            case "averages upstream":
                x_grad = x_grad * 0 + x_grad.mean()
        self.gain.grad += gain_grad
        return x_grad


def test_right_layer_passes():
    check_gradients(Scale(), X)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("one input", r"gradient of input\[1, 2\] is"),
        ("nan", r"input\[3, 0\] is nan"),
        ("overwrites", r"gradient of gain: use \+="),
        ("forgets gain", r"nudged: the gradient of input\[0, 0\]"),
        ("averages upstream", r"input\[0, 0\]"),
        ("forgets return", r"shape \(4, 3\), but has None"),
        ("transposed", r"shape \(4, 3\), but has \(3, 4\)"),
        ("changes input", "forward changed its input"),
        ("changes upstream", "changed the incoming gradient"),
        ("global draws", "ctx.rng"),
        ("float32", "turned float64 into float32"),
        ("reads self", "on ctx, not on self"),
        ("returns early", "needs_input_grad"),
    ],
)
def test_mistake_is_named(mistake, message):
    with pytest.raises(AssertionError, match=message):
        check_gradients(Scale(mistake), X)


def test_failure_names_parameter_index_and_both_values():
    with pytest.raises(AssertionError) as failure:
        check_gradients(Sequential([Dense(3), Sequential([Scale("one weight")])]), X)
    pattern = r"layers\.1\.layers\.0\.gain\[2\] is (\S+), but finite differences give (\S+)\.$"
    claimed, true = map(float, re.search(pattern, str(failure.value)).groups())
    assert claimed == pytest.approx(2 * true) and true != 0


def test_wrong_loss_fails():
    class Quartic(Loss):
        def rows(self, outputs, targets):
            return ((outputs - targets) ** 4).sum(axis=1), 3 * (outputs - targets) ** 3

    with pytest.raises(AssertionError, match=r"outputs\[0, 0\] is 24, but finite differences give 32"):
        check_gradients(Quartic(), [[2.0]], [0])


def test_wrong_slope_fails_even_if_every_input_is_at_the_kink():
    class Halved(ReLU):
        def backward(self, grad, ctx):
            return super().backward(grad, ctx) / 2

    with pytest.raises(AssertionError, match="input"):
        check_gradients(Halved(), np.zeros((2, 3)))


def test_gradient_given_to_every_tied_maximum_fails():
    class RowMax(Layer):
        def forward(self, x, ctx):
            y = x.max(axis=1, keepdims=True)
            ctx.is_max = x == y
            return y

        def backward(self, grad, ctx):
            return grad * ctx.is_max

    with pytest.raises(AssertionError, match="ties stay tied"):
        check_gradients(RowMax(), [[2, 2, 1]])


@pytest.mark.parametrize(("share", "message"), [(0.5, r"weights\[(7|4000), \d\]"), (0, "random direction")])
def test_mistake_in_a_few_rows_of_a_large_table_fails(share, message):
    class Timid(Embedding):
        def backward(self, grad, ctx):
            return super().backward(grad * share, ctx)

    check_gradients(Embedding(5000, 4), [[7, 4000, 7]])
    with pytest.raises(AssertionError, match=message):
        check_gradients(Timid(5000, 4), [[7, 4000, 7]])


def test_layer_with_its_own_statistics_and_generator_passes():
    class Drifting(Layer):
        def __init__(self):
            self.level, self.generator = np.ones(1), np.random.default_rng(0)

        def forward(self, x, ctx):
            ctx.factor = (self.generator.random(x.shape) / self.level).astype(x.dtype)
            self.level += np.abs(x).mean()
            return x * ctx.factor

        def backward(self, grad, ctx):
            return grad * ctx.factor

    layer = Drifting()
    check_gradients(layer, X)
    assert layer.level == 1


def test_many_kinks_at_once_pass():
    """A digit's blank background and zero biases put most units on ReLU's kink and tie most maxima."""
    digits = load_mnist_sample()[0][0][:2, 2:14, 2:14]
    check_gradients(Sequential([Conv2D(3, 3), ReLU(), MaxPool2D(2), Flatten(), Dense(2)]), digits)


def test_trained_float32_model_passes_and_is_left_alone():
    model = Sequential([Dense(4), BatchNorm(), Dropout(0.3), Dense(2), Softmax()], seed=0)
    model.fit(X, [0, 1, 0, 1], loss=CrossEntropy(), optimizer=Adam(), epochs=2, verbose=False)
    twin = model.copy()
    check_gradients(model, X)
    for each in (model, twin):
        each.fit(X, [0, 1, 0, 1], verbose=False)
    for ours, theirs in zip(model.get_weights(), twin.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_inputs_of_any_scale_pass(scale):
    check_gradients(Sequential([Dense(3), ReLU(), Dense(2)]), X * scale)


@pytest.mark.parametrize(
    ("loss", "outputs", "targets"),
    [
        (CrossEntropy(), [[1, 0], [0, 1]], [0, 1]),
        (CrossEntropy(), [[1e-9, 1 - 1e-9]], [0]),
        (BinaryCrossEntropy(), [[0, 1, 1e-12, 0.9999]], [[0, 1, 1, 0]]),
        (CrossEntropy(from_logits=True), [[1000, 0]], [1]),
        (MeanAbsoluteError(), [[1, 2]], [[1, 2]]),
    ],
)
def test_loss_at_an_edge_passes(loss, outputs, targets):
    check_gradients(loss, outputs, targets)


def test_wrong_loss_at_an_edge_fails():
    class Doubled(BinaryCrossEntropy):
        def rows(self, outputs, targets):
            losses, grad = super().rows(outputs, targets)
            return losses, 2 * grad

    with pytest.raises(AssertionError, match=r"outputs\[0, 0\] is 2,"):
        check_gradients(Doubled(), [[0]], [0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((CrossEntropy(), [[0, 1]], [0]), "no finite slope at 0"),
        ((Dense(2), [[np.nan]]), "must be finite"),
        ((CrossEntropy(), [[0.5, 0.5]]), "Write check_gradients"),
        ((Dense(2), X, X), "Write check_gradients"),
        ((ReLU, X), "Write check_gradients"),
    ],
)
def test_what_cannot_be_checked_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        check_gradients(*arguments)


def promising(forward, **flags):
    layer = type("Own", (Layer,), {"forward": forward, **flags})()
    layer.calls, layer.log, layer.generator = 0, [], np.random.default_rng(0)
    layer.level = Parameter([1.0], trainable=False)
    return layer


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, ctx: x - x.mean(axis=0),
        lambda self, x, ctx: x / len(x),
        lambda self, x, ctx: x * ctx.rng.random(x.shape, np.float32),
        lambda self, x, ctx: x * ctx.uniform(x.shape[1:]),
        lambda self, x, ctx: ctx.add_loss((x - x.mean())[:, 0] ** 2) or x,
    ],
)
@pytest.mark.parametrize("rows", [1, 4])
def test_false_rowwise_is_caught(forward, rows):
    check_gradients(promising(forward), X[:rows])
    with pytest.raises(AssertionError, match="rowwise = True"):
        check_gradients(promising(forward, rowwise=True), X[:rows])


@pytest.mark.parametrize(
    ("forward", "named"),
    [
        (lambda self, x, ctx: setattr(self, "calls", self.calls + 1) or x, "changes its calls"),
        (lambda self, x, ctx: self.log.append(len(x)) or x, "changes its log"),
        (lambda self, x, ctx: x * self.generator.random(), "changes its generator"),
        (lambda self, x, ctx: x * ctx.rng.random(), "ctx.rng"),
    ],
)
def test_false_traceable_is_caught(forward, named):
    check_gradients(promising(forward), X)
    with pytest.raises(AssertionError, match=f"traceable = True but .*{named}"):
        check_gradients(promising(forward, traceable=True), X)


def test_true_promises_pass():
    check_gradients(promising(lambda self, x, ctx: x * ctx.normal(x.shape), rowwise=True, traceable=True), X)


@pytest.mark.parametrize("forward", [lambda self, x, ctx: x / np.sqrt(2), lambda self, x, ctx: x + np.ones(3)])
def test_widening_to_float64_is_caught(forward):
    with pytest.raises(AssertionError, match="forward turned float32 into float64"):
        check_gradients(promising(forward), X)


def test_assigned_grad_is_told_to_add():
    class Assigning(Dense):
        def backward(self, grad, ctx):
            self.weights.grad, self.bias.grad = ctx.x.T @ grad, grad.sum(axis=0)
            return grad @ self.weights.value.T

    with pytest.raises(AssertionError, match=r"weights: use \+="):
        check_gradients(Assigning(2), X)


@pytest.mark.parametrize(
    ("rows", "flag", "error", "message"),
    [
        (lambda self, y, t: ((y - y.mean()) ** 2).sum(axis=1), "rowwise", AssertionError, "rowwise = True"),
        (lambda self, y, t: self.log.append(1) or y.sum(axis=1), "traceable", AssertionError, "changes its log"),
        (lambda self, y, t: (y.sum(axis=1), np.ones(y.shape)), "rowwise", AssertionError, "float32 into float64"),
        (lambda self, y, t: ((y - t) ** 2).mean(), "rowwise", ValueError, r"one loss a row.*axis=1"),
        (lambda self, y, t: (float((y**2).sum()), 2 * y), "rowwise", ValueError, "one loss a row"),
    ],
)
def test_mistake_in_a_loss_is_named(rows, flag, error, message):
    loss = type("Own", (Loss,), {"rows": rows, flag: True})()
    loss.log = []
    with pytest.raises(error, match=message):
        check_gradients(loss, X, X)


@pytest.mark.parametrize(
    "code", ["x * w", "w * x", "x @ w", "2 * w", "w.T", "w.shape", "w[0]", "np.exp(w)", "np.sum(w)"]
)
def test_forgotten_value_is_named(code):
    with pytest.raises((TypeError, AttributeError), match=r"Use its \.value"):
        check_gradients(promising(lambda self, x, ctx: eval(code, {"np": np, "x": x, "w": self.level})), X)
