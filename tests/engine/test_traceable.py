"""Users' traceable parts are compiled, fall back with one line, and never replay a value that has changed."""

import types

import numpy as np
import pytest
from fixtures.models import Sample, classifier, fit, table

import minidl as md

X, Y = table()
GAIN, CONFIG = 1.0, types.SimpleNamespace(gain=1.0)


@pytest.fixture
def compiled(monkeypatch):
    pytest.importorskip("minidl.fast", exc_type=ImportError)
    monkeypatch.setenv("MINIDL_BACKEND", "numba")


def layer(forward, **attributes):
    return type("Own", (md.Layer,), {"forward": forward, "rowwise": True, "traceable": True} | attributes)()


def last_line_of_summary(model, capsys):
    capsys.readouterr()
    model.summary()
    return capsys.readouterr().out.splitlines()[-1]


def on_both_back_ends(monkeypatch, run):
    results = []
    for backend in ("numpy", "numba"):
        monkeypatch.setenv("MINIDL_BACKEND", backend)
        results.append(run())
    np.testing.assert_allclose(*results, atol=1e-4)


class Adagrad(md.Optimizer):
    slots, traceable, eps = 1, True, 1e-3

    def update(self, weights, grad, state, lr, step):
        state[0] += grad * grad
        weights -= lr * grad / (np.sqrt(state[0]) + self.eps)


class Quartic(md.Loss):
    rowwise = traceable = True

    def rows(self, outputs, targets):
        return ((outputs - targets) ** 4).mean(axis=1)


@pytest.mark.parametrize("chunked", [False, True])
def test_own_layer_loss_and_optimizer_are_replayed_and_agree_with_numpy(compiled, chunked, monkeypatch, capsys):
    def run():
        model = md.Sequential([md.Dense(6), Sample(), md.Dense(4)], seed=0, loss=Quartic(), optimizer=Adagrad(0.05))
        x = table(301)[0]
        history = fit(model, (x, x), epochs=2, batch_size=150, validation_split=0.1, sample_weight=np.arange(301))
        models.append(model)
        return np.hstack([*history.values(), model.predict(x).ravel()])

    models = []
    for name in ("CHUNK_VALUES", "REPLAYED_CHUNK_VALUES") * chunked:
        monkeypatch.setattr(f"minidl.engine.chunks.{name}", 1)
    on_both_back_ends(monkeypatch, run)
    assert "NumPy" not in capsys.readouterr().err and last_line_of_summary(models[1], capsys) == "compiled"
    for cls, name in ((Sample, "forward"), (Quartic, "rows"), (Adagrad, "update")):
        calls, code = [], getattr(cls, name)
        monkeypatch.setattr(cls, name, lambda *args, code=code, calls=calls: calls.append(type(args[1])) or code(*args))
        fit(models[1], (X, X), batch_size=1)
        assert 0 < len(calls) < 20


@pytest.mark.parametrize("rows", [48, 700_000])
def test_an_added_loss_counts_in_evaluate_wherever_the_layer_stands(backend, rows):
    def penalise(self, x, ctx):
        ctx.add_loss(x[:, 0] * 0 + 2)
        return x

    x, whole = np.zeros((rows, 4), np.float32), layer(lambda self, x, ctx: x - x.mean(axis=0), rowwise=False)
    model = md.Sequential([layer(penalise), whole, layer(penalise)], loss=md.Huber())
    assert model.evaluate(x, x) == {"loss": 4} and model.predict(x).shape == x.shape


UNRECORDABLE = {
    "branch": lambda layer, x, ctx: x if x.max() > 0 else -x,
    "rng": lambda self, x, ctx: x * ctx.rng.random(x.shape, np.float32) if ctx.training else x,
}


@pytest.mark.parametrize("forward", UNRECORDABLE.values(), ids=UNRECORDABLE)
def test_what_cannot_be_recorded_runs_on_numpy_with_one_line(compiled, forward, monkeypatch, capsys):
    def run():
        model = classifier(layer(forward, rowwise=False))
        fit(model, epochs=2, validation_split=0.25)
        return model.predict(X)

    on_both_back_ends(monkeypatch, run)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "compiling" not in line]
    assert line.startswith("minidl: running on NumPy, because Own uses")
    assert last_line_of_summary(classifier(layer(forward), input_shape=4), capsys).startswith("not compiled: Own")


def test_an_optimizer_that_cannot_be_recorded_is_named(compiled, monkeypatch, capsys):
    class Warm(md.Optimizer):
        traceable = True

        def update(self, weights, grad, state, lr, step):
            weights -= (lr if step > 2 else 0) * grad

    def run():
        fit(model := classifier(optimizer=Warm(0.5)), epochs=2)
        return model.predict(X)

    on_both_back_ends(monkeypatch, run)
    assert capsys.readouterr().err.count("because Warm") == 1


def test_summary_names_the_layer_that_has_not_promised_and_a_subclass_keeps_the_promise(compiled, capsys):
    class Wide(md.Dense):
        def __init__(self):
            super().__init__(20)

    class Scaled(md.Tanh):
        def forward(self, x, ctx):
            return 2 * np.tanh(x)

    assert last_line_of_summary(classifier(Wide(), input_shape=4), capsys) == "compiled"
    assert "Scaled does not say traceable" in last_line_of_summary(classifier(Wide(), Scaled(), input_shape=4), capsys)


def test_a_base_class_may_promise_for_the_code_that_is_written_under_it():
    def forward(self, x, ctx):
        return x

    promises = {"rowwise": True, "traceable": True}
    for bases in [(type("Base", (md.Layer,), promises),), (type("Mixin", (), promises), md.Layer)]:
        first = type("First", bases, {"forward": forward})
        assert first.rowwise and first.traceable
        assert not type("Second", (first,), {"forward": forward}).traceable
    assert not type("Changed", (type("Base", (md.Tanh,), promises),), {"forward": forward}).rowwise
    assert not type("Changed", (md.layers.activations.ShapeKeeping,), {"forward": forward}).rowwise


def helper(x):
    return x * GAIN


def test_a_replay_never_uses_a_value_that_has_changed(backend, monkeypatch):
    def forward(self, x, ctx):
        return helper(x) * self.factors[0] * self.mask * self.shared * CONFIG.gain * enclosed

    enclosed, own = 1.0, layer(forward, shared=1.0)
    own.factors, own.mask = [1.0], np.ones(1, np.float32)
    model, outputs = md.Sequential([own]), []
    for change in (
        lambda: None,
        lambda: own.factors.insert(0, 2.0),
        lambda: own.mask.fill(2),
        lambda: setattr(type(own), "shared", 2.0),
        lambda: monkeypatch.setitem(globals(), "GAIN", 2.0),
        lambda: monkeypatch.setattr(CONFIG, "gain", 2.0),
    ):
        change()
        outputs.append(model.predict([[1]]).item())
    enclosed = 2.0
    assert [*outputs, model.predict([[1]]).item()] == [1, 2, 4, 8, 16, 32, 64]


def test_a_replay_follows_an_optimizers_attributes(compiled, monkeypatch):
    def run():
        fit(model := classifier(optimizer=Adagrad(0.1)))
        model.optimizer.eps = 1.0
        fit(model)
        return model.predict(X)

    on_both_back_ends(monkeypatch, run)
