"""Every figure and gradient of a padded batch is that of its rows without their padding."""

import numpy as np
import pytest
from fixtures.sampling import examples
from hypothesis import given, reject
from hypothesis import strategies as st
from strategies import SEEDS, assert_close, fitted, in_float32, sequence_stacks

import minidl as md

STEPS, WIDTH, WORDS = 9, 3, 50


class Around(md.Layer):
    rowwise = traceable = stepwise = True

    def __init__(self, inner):
        self.inner = inner

    def forward(self, x, ctx):
        for layer in self.inner:
            x = np.tanh(layer(x, ctx))
        return x


class AtEachPosition(md.Loss):
    rowwise = traceable = True

    def at_each_position(self, outputs, targets):
        return np.log1p((outputs - targets) ** 2)


class ByRows(md.Loss):
    rowwise = True

    def rows(self, outputs, targets):
        return ((outputs - targets).mean(axis=1) ** 2).sum(axis=1)


class AsAWhole(md.Loss):
    def __call__(self, outputs, targets, sample_weight=None):
        error = outputs - targets
        return (error**2).mean(), 2 * error / error.size


def numbers(rng, steps):
    return rng.standard_normal((steps, WIDTH))


def labels(rng, steps):
    return rng.integers(WIDTH, size=steps)


def one_hot(rng, steps):
    return np.eye(WIDTH)[labels(rng, steps)]


def flags(rng, steps):
    return rng.integers(2, size=(steps, WIDTH))


#: Each loss, the layers that end its model, and what draws its targets.
LOSSES = {
    "squared": (md.MeanSquaredError(), [], numbers),
    "absolute": (md.MeanAbsoluteError(), [], numbers),
    "huber": (md.Huber(0.5), [], numbers),
    "quadratic": (md.QuadraticCost(), [], numbers),
    "labels": (md.CrossEntropy(), [md.Softmax()], labels),
    "classes": (md.CrossEntropy(from_logits=True, class_weight=[1, 3, 0.5], label_smoothing=0.1), [], one_hot),
    "ignored": (md.CrossEntropy(from_logits=True, ignore=1), [], labels),
    "binary": (md.BinaryCrossEntropy(pos_weight=[1, 2, 3]), [md.Sigmoid()], flags),
    "own positions": (AtEachPosition(), [], numbers),
    "own rows": (ByRows(), [], numbers),
    "own call": (AsAWhole(), [], numbers),
}
STACKS = sequence_stacks(depth=1)


def token_rows(rng, lengths):
    x, words = np.zeros((len(lengths), STEPS)), iter(rng.permutation(np.arange(1, WORDS)))
    for row, length in zip(x, lengths, strict=True):
        start = rng.choice([0, STEPS - length, (STEPS - length) // 2])
        row[start : start + length] = [next(words) for _ in range(length)]
    return x


def unpadded(model, x, loss, draw_targets, rng):
    """Each row's outputs and targets, the loss and the gradients, from a model that knows of no padding."""
    plain = model.copy()
    vars(plain[0])["padding"] = None
    contexts = [plain.context() for _ in x]
    outputs = [plain.forward(row[row > 0][None], ctx)[0] for row, ctx in zip(x, contexts, strict=True)]
    targets = [draw_targets(rng, len(each)) for each in outputs]
    targets[0][0] = 0 if draw_targets is labels else targets[0][0]  # so that not all are ignored
    if isinstance(loss, md.QuadraticCost | ByRows | AsAWhole):  # each row counts once
        values, grads = zip(*[loss(y[None], t[None]) for y, t in zip(outputs, targets, strict=True)], strict=True)
        value, grads = np.mean(values), [grad[0] / len(x) for grad in grads]
    else:
        value, grad = loss(np.concatenate(outputs), np.concatenate(targets))
        grads = np.split(grad, np.cumsum([len(each) for each in outputs])[:-1])
    for grad, ctx in zip(grads, contexts, strict=True):
        plain.backward(grad[None], ctx)
    return outputs, targets, value, [parameter.grad for parameter in plain.parameters()]


def largest_output(y_true, y_pred):
    return y_pred.max()


def metrics_of(loss, outputs, targets):
    """Each metric that suits the loss, with its value on the real steps."""
    true, predicted = np.concatenate(targets), np.concatenate(outputs)
    found = {largest_output: predicted.max()}
    if not isinstance(loss, md.CrossEntropy | md.BinaryCrossEntropy):
        are_alike = len({len(each) for each in outputs}) == 1  # then each step is an output of its own
        return found | {md.metrics.r2: md.metrics.r2(*((targets, outputs) if are_alike else (true, predicted)))}
    chosen = predicted
    if isinstance(loss, md.BinaryCrossEntropy):
        true, predicted, chosen = true.ravel(), predicted.ravel(), predicted.ravel() > 0.5
    elif loss.ignore is not None:
        true, predicted, chosen = (each[true != loss.ignore] for each in (true, predicted, chosen))
    found |= {metric: metric(true, chosen) for metric in md.metrics.OF_CHOICES}
    has_ties = (np.diff(np.sort(predicted, axis=0), axis=0) < 1e-5).any()  # which rounding would break either way
    return found if has_ties else found | {md.metrics.auc: md.metrics.auc(true, predicted)}


def assert_as_if_unpadded(layers, name, lengths, seed, backend):
    (loss, head, draw_targets), rng = LOSSES[name], np.random.default_rng(seed)
    exact = fitted([md.Embedding(WORDS, 4, padding=0), *layers, md.Dense(WIDTH), *head], (STEPS,), rng) or reject()
    x = token_rows(rng, lengths)
    try:
        exact.output_shape((min(lengths),))
    except ValueError:  # too short for a window
        reject()
    outputs, targets, value, grads = unpadded(exact, x, loss, draw_targets, rng)
    exact.forward(x, ctx := exact.context())
    y = np.array([draw_targets(rng, ctx.real_steps.shape[1]) for _ in x])
    y[ctx.real_steps[:, :, 0] > 0] = np.concatenate(targets)

    model, tolerance = (exact.copy(), 1e-9) if backend == "numpy" else (in_float32(exact), 2e-4)
    metrics = metrics_of(loss, outputs, targets)
    expected = {"loss": value} | {metric.__name__: figure for metric, figure in metrics.items()}
    expected = pytest.approx(expected, rel=10 * tolerance, abs=tolerance, nan_ok=True)
    assert model.evaluate(x, y, loss=loss, metrics=[*metrics]) == expected
    assert model.evaluate([(x[:2], y[:2]), (x[2:], y[2:])], loss=loss, metrics=[*metrics]) == expected
    assert_close(model.gradients(x, y, loss=loss), grads, tolerance)

    start = model.get_weights()
    stepped = [parameter.value - grad / 8 for parameter, grad in zip(exact.parameters(), grads, strict=True)]
    model.loss, model.optimizer = loss, md.SGD(1 / 8)
    assert model.train_step(x, y) == pytest.approx(value, rel=tolerance)
    assert_close([parameter.value for parameter in model.parameters()], stepped, tolerance)
    model.set_weights(start)
    history = model.fit(x, y, batch_size=None, metrics=[*metrics], validation_data=(x, y), verbose=False)
    assert_close([parameter.value for parameter in model.parameters()], stepped, tolerance)
    figures = {key: row[0] for key, row in history.items()}
    validated = {key: figures.pop(f"val_{key}") for key in [*figures] if not key.startswith("val_")}
    assert figures == expected
    assert validated == pytest.approx(model.evaluate(x, y), rel=tolerance, nan_ok=True)


@examples(40)
@given(
    layers=STACKS | st.builds(lambda inner, after: [Around(inner), *after], STACKS, STACKS | st.just([])),
    name=st.sampled_from([*LOSSES]),
    lengths=st.lists(st.integers(1, STEPS), min_size=4, max_size=4) | st.integers(1, STEPS).map(lambda n: [n] * 4),
    seed=SEEDS,
)
def test_random_stacks_give_the_figures_and_gradients_of_the_unpadded_rows(backend, layers, name, lengths, seed):
    assert_as_if_unpadded(layers, name, lengths, seed, backend)


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_counts_real_steps_across_lanes(backend, name, monkeypatch):
    for setting in ("CHUNK_VALUES", "REPLAYED_CHUNK_VALUES", "LARGE_ROW", "MOST_CHUNK_VALUES"):
        monkeypatch.setattr(f"minidl.engine.chunks.{setting}", 1)
    assert_as_if_unpadded([], name, [2, 9, 5, 1, 5, 3, 7, 2], 0, backend)


@pytest.mark.parametrize(
    "inner",
    [[md.Conv1D(4, 3)], [md.MaxPool1D(2), md.Conv1D(4, 2, padding="same")], [md.GRU(4, return_sequences=True)]],
    ids=["convolution", "pool", "recurrent"],
)
def test_a_users_stepwise_layer_hands_the_real_steps_through(inner):
    layers = [Around(inner), md.LSTM(4, return_sequences=True, reverse=True)]
    assert_as_if_unpadded(layers, "squared", [4, 9, 5, 6], 0, "numpy")


def test_a_loss_need_not_be_finite_at_padded_steps(backend, own_registry):
    class Cosine(md.Loss):
        rowwise = traceable = True

        def at_each_position(self, outputs, targets):
            return -(outputs * targets).sum(axis=-1) / np.sqrt((targets * targets).sum(axis=-1))

    x, y = np.array([[1, 2, 0, 0], [0, 0, 3, 1]]), np.zeros((2, 4, WIDTH))
    y[x > 0] = numbers(np.random.default_rng(0), 4)
    layers = [md.Embedding(4, 2, padding=0), md.Dense(WIDTH)]
    model = md.Sequential(layers, input_shape=4, seed=0, loss=Cosine(), optimizer=md.SGD(1.0))
    plain = model.copy()
    assert model.train_step(x, y) == pytest.approx(plain.train_step(x[x > 0][None], y[x > 0][None]), rel=1e-5)
    assert_close(model.get_weights(), plain.get_weights(), 1e-6)
