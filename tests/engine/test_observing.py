"""What users' code reads, assigns and keeps means what it would in plain NumPy, compiled or saved."""

import collections
import os
import sys
import traceback
import types
from pathlib import Path

import numpy as np
import pytest
from fixtures.models import fit, table

import minidl as md

pytestmark = pytest.mark.usefixtures("own_registry")
X = table(8)[0]
TOKENS = np.array([[1, 2, 3, 0], [4, 4, 0, 0], [0, 3, 1, 2]])


def layer(forward, **attributes):
    return type("Own", (md.Layer,), {"forward": forward, "rowwise": True, "traceable": True} | attributes)()


def loss(rows, **attributes):
    return type("OwnLoss", (md.Loss,), {"rows": rows, "rowwise": True, "traceable": True} | attributes)()


def squared(outputs, targets):
    return ((outputs - targets) ** 2).mean(axis=1)


def assert_ran_on(backend, model, capsys):
    model.summary()
    printed = capsys.readouterr()
    assert "NumPy" not in printed.err and printed.out.endswith("\ncompiled\n") == (backend == "numba")


@pytest.mark.parametrize("padding", [None, 0])
@pytest.mark.parametrize("is_held", [False, True])
def test_a_head_that_reads_the_embedding_shares_its_gradient(backend, is_held, padding, capsys, tmp_path):
    class Held(md.Layer):
        rowwise = traceable = stepwise = True

        def __init__(self, embedding):
            self.embedding = embedding

        def forward(self, x, ctx):
            return x @ self.embedding.weights.value.T

    embedding = md.Embedding(5, 3, padding=padding, weight_init="he_normal")
    head = Held(embedding) if is_held else layer(lambda self, x, ctx: x @ embedding.weights.value.T, stepwise=True)
    settings = {"loss": md.CrossEntropy(from_logits=True), "optimizer": md.SGD(1.0)}
    model, y = md.Sequential([embedding, head], input_shape=4, seed=0, **settings), TOKENS[:, ::-1]
    is_real = padding != TOKENS
    for _ in range(2):
        words, tokens = embedding.weights.value.copy(), TOKENS[is_real]
        value, grad = model.loss(words[tokens] @ words.T, y[is_real])
        expected = grad.T @ words[tokens]
        np.add.at(expected, tokens, grad @ words)
        assert model.evaluate(TOKENS, y)["loss"] == pytest.approx(value, rel=1e-5)
        model.train_step(TOKENS, y)
        np.testing.assert_allclose(words - embedding.weights.value, expected, atol=1e-5)
    assert_ran_on(backend, model, capsys)
    if is_held:
        model.save(tmp_path / "tied")
        assert (loaded := md.load(tmp_path / "tied"))[1].embedding is loaded[0]
    else:
        with pytest.raises(ValueError, match=r"layers\.0\.weights through a global or a closure"):
            model.save(tmp_path / "tied")


def test_a_penalty_in_a_loss_has_its_gradient(backend, capsys):
    dense = md.Dense(4)
    model = md.Sequential([dense], input_shape=4, seed=0)
    plain, _ = model.gradients(X, X, loss=md.MeanSquaredError())
    model.loss = loss(lambda self, outputs, targets: squared(outputs, targets) + (dense.weights.value**2).sum())
    np.testing.assert_allclose(model.gradients(X, X)[0], plain + 2 * dense.weights.value, atol=1e-5)
    assert_ran_on(backend, model, capsys)


def test_a_parameter_of_a_loss_learns_and_is_saved(backend, capsys, tmp_path):
    class Tempered(md.Loss):
        rowwise = traceable = True

        def __init__(self):
            self.scale = md.Parameter(1.0)

        def rows(self, outputs, targets):
            return squared(self.scale.value * outputs, targets)

    model = md.Sequential([md.Dense(4)], seed=0, loss=Tempered(), optimizer=md.SGD(0.1, momentum=0.5))
    outputs = model.predict(X)
    model.train_step(X, X)
    assert model.loss.scale.value == pytest.approx(1 - 0.1 * (2 * (outputs - X) * outputs).mean(), rel=1e-5)
    model.save(tmp_path / "tempered")
    loaded = md.load(tmp_path / "tempered")
    assert fit(loaded, (X, X), epochs=2) == fit(model, (X, X), epochs=2)
    assert loaded.loss.scale.value == model.loss.scale.value
    assert_ran_on(backend, model, capsys)


def test_a_teachers_new_weights_count_and_it_learns_nothing(backend, capsys):
    teacher, student = (md.Sequential([md.Dense(4)], input_shape=4, seed=seed) for seed in (0, 1))
    student.loss = loss(lambda self, outputs, x: squared(outputs, self.teacher.forward(x, self.teacher.context())))
    student.loss.teacher, student.optimizer = teacher, md.SGD(0.1)
    for gain in (1, 3):
        teacher.set_weights([gain * np.eye(4), np.zeros(4)])
        expected = pytest.approx(squared(student.predict(X), gain * X).mean(), rel=1e-5)
        assert student.evaluate(X, X)["loss"] == expected
        assert student.train_step(X, X) == expected
        np.testing.assert_allclose(teacher.predict(X), gain * X, rtol=1e-6)
    assert_ran_on(backend, student, capsys)


@pytest.mark.parametrize("kind", ["own", "subclass"])
def test_a_loss_that_writes_its_gradient_is_compiled_from_its_first_use(backend, kind, capsys):
    written = loss(lambda self, outputs, targets: (squared(outputs, targets), (outputs - targets) / 2))
    inherited = type("OwnLoss", (md.MeanSquaredError,), {})()
    model = md.Sequential([md.Dense(4)], seed=0, loss=written if kind == "own" else inherited, optimizer=md.SGD(0.1))
    expected = squared(model.predict(X), X).mean()
    assert model.train_step(X, X) == pytest.approx(expected, rel=1e-5)
    assert_ran_on(backend, model, capsys)


def test_a_method_that_is_assigned_to_a_built_in_part_is_asked_again(backend):
    def update(weights, grad, state, lr, step):
        weights += gain

    model = md.Sequential([md.Dense(4)], input_shape=4, loss=md.MeanSquaredError(), optimizer=md.SGD(0.1))
    model.loss.at_each_position = lambda outputs, targets: (0 * outputs + gain, 0 * outputs)
    model.optimizer.update = update
    for gain in (1, 2, 3):
        assert model.train_step(X, X) == gain
    assert model[0].bias.value.tolist() == [6] * 4


def keeps(name, value):
    return lambda self, input_shape, rng: setattr(self, name, value)


def test_a_running_mean_that_is_assigned_moves(backend, capsys):
    def forward(self, x, ctx):
        if ctx.training:
            self.mean.value = 0.9 * self.mean.value + 0.1 * x.mean(axis=0)
        return x - self.mean.value

    centre = layer(forward, rowwise=False, build=keeps("mean", md.Parameter(np.zeros(4), trainable=False)))
    model = md.Sequential([centre, md.Dense(4)], loss=md.MeanSquaredError(), optimizer=md.SGD(0.1))
    fit(model, (X, X), epochs=5)
    np.testing.assert_allclose(centre.mean.value, (1 - 0.9**5) * X.mean(axis=0), atol=1e-6)
    assert_ran_on(backend, model, capsys)


def test_a_layer_that_promised_nothing_runs_once_a_call(backend):
    def forward(self, x, ctx):
        self.total.value += 1
        return x * 0 + self.total.value

    counter = layer(forward, rowwise=False, traceable=False, build=keeps("total", md.Parameter(0, trainable=False)))
    model = md.Sequential([counter], loss=md.MeanSquaredError())
    assert [model.predict([[0]]).item() for _ in range(4)] == [1, 2, 3, 4]
    model.summary()
    assert model.evaluate([[0]], [[0]])["loss"] == 25


Pair = collections.namedtuple("Pair", "scale")
KEPT = dict.fromkeys(["memory", "history", "metrics", "packs"], (lambda array: array, lambda kept: kept))
KEPT["ordered"] = lambda array: collections.OrderedDict(scale=array), lambda kept: kept["scale"]
KEPT["named"] = Pair, lambda kept: kept.scale


@pytest.mark.parametrize("name", KEPT)
def test_what_build_keeps_is_loaded_or_named(name, tmp_path):
    wrap, unwrap = KEPT[name]

    def build(self, input_shape, rng):
        setattr(self, name, wrap(rng.standard_normal(4).astype(np.float32)))

    model = md.Sequential([layer(lambda self, x, ctx: x * unwrap(getattr(self, name)), build=build)], input_shape=4)
    if name in ("ordered", "named"):
        with pytest.raises(ValueError, match=rf"Own\.{name} would not be the same"):
            model.save(tmp_path / "kept")
    else:
        model.save(tmp_path / "kept")
        np.testing.assert_array_equal(md.load(tmp_path / "kept").predict(X), model.predict(X))


def test_what_build_keeps_in_a_slot_is_named(tmp_path):
    def build(self, input_shape, rng):
        self.gain = rng.random()

    model = md.Sequential([layer(lambda self, x, ctx: x * self.gain, build=build, __slots__=["gain"])], input_shape=4)
    with pytest.raises(ValueError, match=r"Own\.gain would not be the same"):
        model.save(tmp_path / "kept")


def test_a_parameter_that_nothing_would_train_is_refused_by_name(backend):
    hidden = types.SimpleNamespace(gain=md.Parameter(np.ones(4)))
    scale = layer(lambda self, x, ctx: x * self.hidden.gain.value, build=keeps("hidden", hidden))
    model = md.Sequential([md.Dense(4), scale], loss=md.MeanSquaredError(), optimizer=md.SGD(0.1))
    with pytest.raises(ValueError, match=r"Own.*hidden"):
        fit(model, (X, X))


def test_a_layer_whose_rows_are_a_graphs_nodes_is_told_what_to_write(backend):
    links = np.eye(8, k=1, dtype=np.float32)
    spread = {"forward": lambda self, x, ctx: links @ x, "rowwise": False, "traceable": False}
    with pytest.raises(ValueError, match=r"two rows of zeros.*output_shape"):
        md.Sequential([md.Dense(4), layer(**spread)]).predict(X)
    model = md.Sequential([md.Dense(4), layer(**spread, output_shape=lambda self, shape: shape)], seed=0)
    history = fit(model, (X, X), batch_size=None, epochs=2, loss=md.MeanSquaredError(), optimizer=md.SGD(0.1))
    assert history["loss"][1] < history["loss"][0]
    np.testing.assert_allclose(model.predict(X), links @ model[:1].predict(X), atol=1e-6)


@pytest.mark.parametrize("what", ["output", "gradient"])
def test_divergence_names_the_first_layer_that_is_not_finite(backend, what):
    entropy = {"output": lambda x: (x > 0) * np.log(x), "gradient": lambda x: np.where(x > 0, x * np.log(x), 0)}[what]
    model = md.Sequential([md.Dense(4), layer(lambda self, x, ctx: entropy(x)), md.Dense(4)], seed=0)
    with pytest.raises(md.DivergenceError, match=rf"step 1.*the {what} of Own \(layers\.1\)") as caught:
        fit(model, (X, X), loss=md.MeanSquaredError(), optimizer=md.SGD(1e-9))
    assert "ower the learning rate" not in str(caught.value)


def test_fit_reaches_a_layers_backward_in_eight_frames(monkeypatch):
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    package, stacks = f"{Path(md.__file__).parent}{os.sep}", []

    def note_stack(frame, event, _):
        if event == "call" and frame.f_code is md.Dense.backward.__code__:
            codes = [each.f_code for each, _ in traceback.walk_stack(frame)]
            stacks.append([code.co_qualname for code in codes if code.co_filename.startswith(package)])

    before = sys.getprofile()
    sys.setprofile(note_stack)
    try:
        fit(md.Sequential([md.Dense(4)]), (X, X), loss=md.MeanSquaredError(), optimizer=md.SGD(0.1))
    finally:
        sys.setprofile(before)
    (stack,) = stacks
    assert stack[-1] == "Sequential.fit" and len(stack) <= 8, stack
