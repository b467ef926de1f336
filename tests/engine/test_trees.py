"""Tuples and dicts of arrays as inputs, outputs and targets."""

import numpy as np
import pytest
from fixtures.models import snapshot, weights
from strategies import assert_close

import minidl as md

RNG = np.random.default_rng(0)
X = {"photo": RNG.random((24, 6, 6, 1), np.float32), "facts": RNG.normal(5, 2, (24, 3))}
Y = {"kind": RNG.integers(3, size=24), "price": X["facts"][:, 0]}
TOKENS = RNG.integers(1, 7, (24, 5)) * (np.arange(5) < RNG.integers(1, 6, (24, 1)))


def tower(**settings):
    photo, facts = [md.Select("photo"), md.Conv2D(4, 3), md.GlobalAvgPool2D()], [md.Select("facts"), md.Standardize()]
    heads = md.Parallel({"kind": [md.Dense(3), md.Softmax()], "price": md.Dense(1)})
    losses = {
        "loss": {"price": md.Huber(), "kind": md.CrossEntropy(class_weight={1: 3})},
        "loss_weights": {"price": 0.1},
    }
    layers = [md.Parallel([photo, facts]), md.Dense(8), md.ReLU(), heads]
    return md.Sequential(layers, **{"seed": 0, "optimizer": md.Adam(0.01)} | losses | settings)


def rows(tree, some):
    return {key: array[some] for key, array in tree.items()}


def assert_compiled(model, backend, capsys):
    model.summary()
    printed = capsys.readouterr()
    assert backend == "numpy" or (printed.out.endswith("\ncompiled\n") and "NumPy" not in printed.err)


def test_two_inputs_and_two_heads_go_through_every_interface(backend, tmp_path, capsys):
    model = tower()
    stop = md.EarlyStopping(monitor="val_kind_accuracy")
    options = {"validation_split": 0.25, "metrics": {"price": ["r2"]}, "batch_size": 6, "verbose": False}
    history = model.fit(X, Y, epochs=2, callbacks=[stop], **options)
    assert [*history][:5] == ["loss", "kind_loss", "kind_accuracy", "price_loss", "price_r2"]
    assert_compiled(model, backend, capsys)
    outputs, figures = model.predict(dict(reversed(X.items()))), model.evaluate(X, Y)
    kind, price = (model.loss.losses[key](outputs[key], Y[key])[0] for key in ("kind", "price"))
    assert [figures[name] for name in ("kind_loss", "price_loss", "loss")] == pytest.approx(
        [kind, price, kind + price / 10], rel=1e-5
    )
    batches = [(rows(X, slice(start, start + 12)), rows(Y, slice(start, start + 12))) for start in (0, 12)]
    assert model.evaluate(batches) == pytest.approx(figures, rel=1e-5)
    assert_close([*model.predict(batches).values()], [*outputs.values()], 1e-5)
    assert model.activations(X)[-1].keys() == outputs.keys()

    model.save(tmp_path / "model")
    twin = md.load(tmp_path / "model")
    assert model.train_step(X, Y) == twin.train_step(X, Y) == pytest.approx(figures["loss"], rel=1e-5)
    assert model.fit(batches, verbose=False) == twin.fit(batches, verbose=False) and weights(model) == weights(twin)


@pytest.mark.parametrize("sample_weight", [None, np.arange(24.0)])
def test_several_losses_have_the_gradient_of_their_weighted_sum(backend, sample_weight):
    model = tower()
    found = model.gradients(X, Y, sample_weight=sample_weight)
    ctx = model.context()
    model.backward(model.loss(model.forward(X, ctx), Y, sample_weight)[1], ctx)
    assert_close(found, [each.grad for each in model.parameters()], 1e-5)
    md.check_gradients(model, rows(X, slice(3)))


def test_each_head_is_a_mean_over_its_own_real_steps(backend, capsys):
    def new(*heads):
        body = [md.Embedding(7, 4, padding=0), md.GRU(4, return_sequences=True)]
        branches = [[md.Select(-1, axis=1), md.Dense(1)], md.Dense(1)]
        return md.Sequential([*body, md.Parallel(branches, merge=None)], seed=0, loss=heads, optimizer=md.SGD())

    whole, each_step = TOKENS[:, 0] / 7, TOKENS / 7
    both, first, second = new(md.Huber(), md.Huber()), new(md.Huber(), None), new(None, md.Huber())
    found = both.gradients(TOKENS, (whole, each_step))
    alone = (
        md.Sequential([*both[:2], *both[2][1]], loss=md.Huber()),
        md.Sequential([*both[:2], *both[2][0]], loss=md.Huber()),
    )
    assert_close([found[0]], [alone[0].gradients(TOKENS, each_step)[0] + alone[1].gradients(TOKENS, whole)[0]], 1e-5)
    assert both.evaluate(TOKENS, (whole, each_step))["output_1_loss"] == pytest.approx(
        alone[0].evaluate(TOKENS, each_step)["loss"]
    )
    assert first.evaluate(TOKENS, (whole, None))["loss"] + second.evaluate(TOKENS, (None, each_step))[
        "loss"
    ] == pytest.approx(both.train_step(TOKENS, (whole, each_step)), rel=1e-5)
    assert_compiled(both, backend, capsys)


@pytest.mark.parametrize("index", [0, -1])
def test_select_finds_the_first_and_the_last_real_step(backend, index):
    model = md.Sequential([md.Embedding(7, 3, padding=0), md.Select(index, axis=1), md.Flatten()], seed=0)
    assert_close([model.predict([[0, 4, 2, 0], [4, 2, 0, 0]])], [model.predict([[4, 2]] * 2)], 1e-7)
    md.check_gradients(model, TOKENS[:3])


class Translator(md.Layer):
    rowwise = traceable = True

    def __init__(self):
        self.source, self.target = md.Embedding(7, 4, padding=0), md.Embedding(7, 4, padding=0)
        self.encode, self.decode, self.cross = md.SelfAttention(2), md.SelfAttention(2), md.CrossAttention(2)
        self.gru, self.last = md.GRU(4, return_state=True), md.GRU(4, return_sequences=True)

    def forward(self, x, ctx):
        memory, y = 2 * self.source(x[0], ctx), 2 * self.target(x[1], ctx)
        memory = memory + self.encode(memory, ctx)
        y = y + self.decode(y, ctx)
        y = y + self.cross((y, memory, x[0] != 0), ctx)
        return y + self.last((y, self.gru(memory, ctx)[1]), ctx)


def test_each_sequence_in_a_users_layer_keeps_its_own_padding(backend, capsys):
    model = md.Sequential(
        [Translator(), md.Dense(7), md.Softmax()], seed=0, loss=md.CrossEntropy(), optimizer=md.Adam()
    )
    source, target = TOKENS[:4], TOKENS[4:8]
    model.fit((source, target), target, verbose=False)
    alone = [((a[a > 0][None], b[b > 0][None]), b[b > 0][None]) for a, b in zip(source, target, strict=True)]
    assert model.evaluate((source, target), target) == pytest.approx(model.evaluate(alone), rel=1e-5)
    assert_compiled(model, backend, capsys)
    with pytest.raises(ValueError, match="Flatten would"):
        md.Sequential([Translator(), md.Flatten()], input_shape=((5,), (5,)))


@pytest.mark.slow
def test_a_users_layer_on_two_padded_sequences_has_its_true_gradient():
    md.check_gradients(md.Sequential([Translator(), md.Dense(7)], seed=0), (TOKENS[:4], TOKENS[4:8]))


def test_tables_in_a_dict_are_matched_by_column(tmp_path):
    table = pytest.importorskip("pandas").DataFrame(X["facts"], columns=list("abc"))
    model = tower()
    model.fit(X | {"facts": table}, Y, verbose=False), model.save(tmp_path / "model")
    found = md.load(tmp_path / "model").predict(X | {"facts": table[list("cab")]})
    np.testing.assert_array_equal(found["price"], model.predict(X)["price"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.fit(X | {"facts": X["facts"][:5]}, Y), r"x\['photo'\] has 24 rows but x\['facts'\] has 5"),
        (lambda m: m.fit(X, Y | {"kind": Y["kind"][:5]}), r"y\['kind'\] has 5"),
        (lambda m: m.predict({"photo": X["photo"]}), "lacks 'facts'"),
        (lambda m: m.predict(X | {"more": X["facts"]}), "has 'more'"),
        (lambda m: m.predict(X["photo"]), "a dict with the keys"),
        (lambda m: m.fit(X, {"kind": Y["kind"]}), r"see y\['price'\]"),
        (lambda m: m.fit(X, Y | {"kind": Y["kind"] + 1}), r"For y\['kind'\].*0 to 2"),
        (lambda m: m.fit(X, Y, loss=m.loss.losses | {"age": md.Huber()}), "loss has 'age'"),
        (lambda m: m.fit(X, Y, loss=md.Huber()), "loss is a single loss"),
        (lambda m: m.fit(X, Y, loss_weights={"age": 1}), "loss_weights has 'age'"),
        (lambda m: m.fit(X, Y, metrics={"age": "r2"}), "metrics for 'age'"),
        (lambda m: md.Sequential([md.Dense(2)]).predict((X["facts"], X["facts"])), "takes one array.*Select"),
        (lambda m: md.Sequential([md.Select("fact")]).predict(X), "picks no member"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(call, message):
    model = tower(input_shape={"photo": (6, 6, 1), "facts": 3})
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        call(model)
    assert snapshot(model) == before


class Adapted(md.Layer):
    rowwise = traceable = stepwise = True

    def __init__(self, base):
        self.base, self.extra = base, md.Dense(base.units, weight_init="zeros")

    def forward(self, x, ctx):
        return self.base(x, ctx) + self.extra(x, ctx)


def test_a_replacement_may_hold_the_old_layer_and_learns_in_a_frozen_model(backend, tmp_path):
    model = md.Sequential(
        [md.Dense(4), md.Residual([md.Tanh(), md.Dense(4)])], seed=0, loss=md.Huber(), optimizer=md.SGD(1)
    )
    x, y, old = X["facts"], np.ones((24, 4)), model[1][1]
    outputs, before = model.predict(x), weights(old)
    with pytest.raises(ValueError, match="keep the shape"):
        model.replace(old, md.Dense(5))
    model.trainable = False
    model.replace(old, Adapted(old))
    assert_close([model.predict(x)], [outputs], 1e-6)
    model.save(tmp_path / "model")
    for each in (model, md.load(tmp_path / "model")):
        each.train_step(x, y)
        assert weights(each[1][1].base) == before and each[1][1].extra.bias.value.any()
