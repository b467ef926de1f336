"""Layers and losses with no `backward`, the layers inside them, and subclasses that override only `forward`."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fixtures.models import Sample
from fixtures.sampling import examples
from hypothesis import given
from hypothesis import strategies as st
from strategies import LAYERS, LOSSES, assert_close, both_passes, cases_of, loss_cases

import minidl as md
from minidl.autodiff import NotDifferentiable, grad, stop_gradient
from minidl.autodiff.boxes import Box

X = np.random.default_rng(0).standard_normal((12, 4))
Y = np.random.default_rng(1).standard_normal((12, 2))
MSE = md.MeanSquaredError()
#: The layers whose forward calls no primitive.
PLAIN = "Dense Sigmoid Softmax Tanh ReLU LeakyReLU GELU Dropout LayerNorm BatchNorm Standardize Flatten Reshape"
PLAIN += " RNN GRU LSTM SelfAttention PositionEmbedding GlobalAvgPool1D Select RandomFlip Upsample2D"


def layer_of(forward, base=md.Layer, **attributes):
    """An instance of a new class with this `forward(self, x, ctx)`, holding these attributes."""
    layer = type("Own", (base,), {"forward": forward})()
    vars(layer).update(attributes)
    return layer


def fitted(layers, x=X, y=Y, **options):
    model = md.Sequential(layers, seed=0, loss=MSE, optimizer=md.SGD(0.1), **options)
    model.fit(x, y, epochs=2, batch_size=5, verbose=False)
    return model


@pytest.mark.parametrize("cls", [each for each in LAYERS if each.__name__ in PLAIN.split()])
@examples(10)
@given(data=st.data())
def test_derived_equals_written_for_layers(cls, data):
    case = data.draw(cases_of(cls, ties=False))
    training = case.training and cls is not md.BatchNorm  # its statistics would need stop_gradient
    twin = case.model.copy()[0]
    y, upstream, expected = both_passes(case.model, case.x, training)
    twin.__class__ = type("Derived", (cls,), {"forward": lambda *arguments: cls.forward.__wrapped__(*arguments)})
    found = [twin.forward(case.x, ctx := md.Context(training, 0).child(0, twin)), twin.backward(upstream, ctx)]
    assert_close([*found, *(each.grad for each in twin.parameters())], [y, *expected], 1e-12)


def test_derived_equals_written_for_batch_statistics():
    def forward(self, x, ctx):
        return (x - x.mean(axis=0)) / np.sqrt(x.var(axis=0) + 1e-5)

    models = [md.Sequential([each], input_shape=4, dtype="float64") for each in (layer_of(forward), md.BatchNorm())]
    derived, written = (both_passes(model, X, True)[2][:1] for model in models)
    assert_close(derived, written, 1e-12)


@pytest.mark.parametrize("cls", LOSSES)
@examples(10)
@given(data=st.data())
def test_derived_equals_written_for_losses(cls, data):
    loss, head, scores, targets, weights = data.draw(loss_cases(cls))
    outputs = md.Sequential(head, dtype="float64").predict(scores)
    derived = type("Derived", (cls,), {"rows": lambda self, *both: cls.rows(self, *both)[0]})(**loss.settings())
    assert_close(derived(outputs, targets, weights), loss(outputs, targets, weights), 1e-10)


class Affine(md.Layer):
    rowwise = traceable = True

    def __init__(self, units):
        self.units = units

    def build(self, input_shape, rng):
        self.weights = md.Parameter.drawn("glorot_uniform", (input_shape[-1], self.units), rng)
        self.bias = md.Parameter(np.zeros(self.units))

    def forward(self, x, ctx):
        return x @ self.weights.value + self.bias.value


class Wrapped(md.Layer):
    rowwise = traceable = True

    def __init__(self, layers):
        self.layers = layers

    def forward(self, x, ctx):
        for layer in self.layers:
            x = layer(x, ctx)
        return x


def test_trains_as_its_built_in_twin(backend):
    ours, theirs = (fitted([kind(3), md.Tanh(), kind(2)]) for kind in (Affine, md.Dense))
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-6)


def test_lanes_and_threads_do_not_meet(backend):
    x, y = np.random.default_rng(0).standard_normal((40_000, 30)), np.zeros((40_000, 2))
    ours, theirs = (md.Sequential([kind(40), md.Tanh(), kind(2)], seed=0, loss=MSE) for kind in (Affine, md.Dense))
    expected = [*theirs.gradients(x, y), theirs.predict(x[:9])]
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: [*ours.gradients(x, y), ours.predict(x[:9])], range(3)):
            assert_close(found, expected, 1e-5)


def test_passes_can_be_called_directly_and_interleaved():
    layer, first, second = layer_of(lambda self, x, ctx: x**3), md.Context(), md.Context()
    assert layer.forward(np.array([[2]]), first).tolist() == [[8]]
    assert type(layer.forward([[3.0]], second)) is np.ndarray
    assert [layer.backward(np.ones((1, 1)), ctx).item() for ctx in (first, second, first)] == [12, 27, 12]
    with pytest.raises(NotImplementedError, match="Call forward on this context first"):
        layer.backward(np.ones((1, 1)), md.Context())
    with pytest.raises(ValueError, match=r"shape \(1, 1\)"):
        layer.backward(np.ones((2, 1)), first)


def test_there_are_boxes_only_where_a_backward_pass_follows():
    def spy(self, x, ctx):
        seen.add((self.place, ctx.training, type(x)))
        return x

    seen = set()
    model = fitted([layer_of(spy, place="front"), md.Dense(2), layer_of(spy, place="behind")])
    model.predict(X), model.evaluate(X, Y), model.activations(X)
    assert [(place, training) for place, training, kind in seen if kind is Box] == [("behind", True)]


def test_output_that_ignores_the_input_has_no_gradient():
    md.check_gradients(layer_of(lambda self, x, ctx: np.ones_like(x)), X)


def test_statistics_are_kept_by_stop_gradient():
    def centre(self, x, ctx):
        if ctx.training:
            self.mean.value += 0.5 * (self.opened(x).mean(axis=0) - self.mean.value)
        return x - self.mean.value

    def layers(opened):
        return [md.Dense(2), layer_of(centre, opened=opened, mean=md.Parameter(np.zeros(2), trainable=False))]

    assert fitted(layers(stop_gradient))[1].mean.value.all()
    with pytest.raises(NotDifferentiable, match="stop_gradient"):
        fitted(layers(lambda x: x))


def test_memory_is_flat_without_the_garbage_collector():
    model = fitted([md.Dense(64), Wrapped([Affine(64), md.Sequential([md.Dense(4), Sample()])])], dtype="float64")
    x, y, used = np.ones((256, 4)), np.ones((256, 2)), []
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(2):
            model.fit(x, y, epochs=20, batch_size=None, verbose=False)
            used.append(tracemalloc.get_traced_memory())
    finally:
        tracemalloc.stop()
        gc.enable()
    one_array = 256 * 64 * 8
    assert used[1][0] - used[0][0] < one_array and used[1][1] < 20 * one_array


# Inner layers


@pytest.mark.parametrize(
    "make",
    [
        lambda: [md.Dense(5), md.BatchNorm(), md.ReLU(), md.Dropout(0.3), md.Dense(2)],
        lambda: [md.Dense(5), md.BatchNorm(lr_scale=0), md.Dense(3, lr_scale=0), md.Dense(2, lr_scale=0.5)],
        lambda: [md.Standardize(), md.Sequential([md.Dense(3), md.BatchNorm()], lr_scale=0), Affine(2)],
        lambda: [md.Reshape((2, 2, 1)), md.Conv2D(3, 2, padding="same"), md.MaxPool2D(), md.Flatten(), md.Dense(2)],
        lambda: [
            md.Reshape((2, 2)),
            md.Residual([md.SelfAttention(1)]),
            md.GRU(3),
            md.Parallel([Affine(1), md.Dense(1)]),
        ],
        lambda: [shared := md.Dense(4), md.Tanh(), shared, Wrapped([md.Dense(4), Sample()])],
    ],
)
def test_inner_layers_train_as_they_do_outside(backend, make, tmp_path):
    inside, outside = fitted([Wrapped(make())]), fitted(make())
    assert_close([*inside.get_weights(), inside.predict(X)], [*outside.get_weights(), outside.predict(X)], 1e-5)
    assert inside.history["loss"] == pytest.approx(outside.history["loss"], rel=1e-5)
    inside.save(tmp_path / "model")
    np.testing.assert_array_equal(md.load(tmp_path / "model").predict(X), inside.predict(X))


def test_inner_embedding(backend):
    x = np.random.default_rng(0).integers(6, size=(12, 3))
    inside = fitted([Wrapped([md.Embedding(6, 2), md.Flatten(), md.Dense(2)])], x)
    outside = fitted([md.Embedding(6, 2), md.Flatten(), md.Dense(2)], x)
    assert_close(inside.get_weights(), outside.get_weights(), 1e-6)
    md.check_gradients(inside, x)
    with pytest.raises(ValueError, match="from 0 to 5"):
        inside.predict(x + 1)


def test_inner_layer_in_a_loop_with_its_weights_also_read_directly():
    def forward(self, x, ctx):
        state = 0 * x
        for _ in range(3):
            state = self.drop(np.tanh(self.cell(state, ctx) + x), ctx)
            state += self.cell.forward(x, ctx)
        return state @ self.cell.weights.value.T + self.places(np.arange(4), ctx).T

    md.check_gradients(layer_of(forward, cell=md.Dense(4), drop=md.Dropout(0.2), places=md.Embedding(4, 1)), X)


def test_calling_an_inner_forward_is_the_same_as_calling_the_layer():
    md.check_gradients(layer_of(lambda self, x, ctx: self.inner.forward(x, ctx), inner=md.Dense(2)), X)


def test_loss_may_run_a_network():
    class Perceptual(md.Loss):
        def rows(self, outputs, targets):
            return ((network(outputs, md.Context()) - network(targets, md.Context())) ** 2).sum(axis=1)

    network = md.Sequential([md.Dense(3), md.Tanh()], input_shape=2, dtype="float64", seed=0)
    md.check_gradients(Perceptual(), 2 * Y, Y)
    assert not any(each.grad.any() for each in network.parameters())


def test_inner_layers_leave_padding_out(backend):
    class Block(Wrapped):
        stepwise = True

    x = np.sort(np.random.default_rng(0).integers(5, size=(12, 4)))
    x[:, -1] = 1
    layers = [md.Embedding(5, 4, padding=0), Block([md.SelfAttention(2), md.GRU(3, return_sequences=True)])]
    model = fitted([*layers, md.GlobalAvgPool1D(), md.Dense(2)], x)
    assert_close([model.predict([[3, 2, 0, 0]])], [model.predict([[3, 2]])], 1e-6)


def test_inner_layer_is_differentiated_by_its_own_backward():
    class Reversal(md.Layer):
        def forward(self, x, ctx):
            return np.asarray(x)

        def backward(self, grad, ctx):
            return -grad

    layer, ctx = Wrapped([Reversal()]), md.Context()
    layer.forward(X, ctx)
    np.testing.assert_array_equal(layer.backward(X, ctx), -X)


class Auxiliary(md.Layer):
    """Has a head that serves only in training, and whose output nothing reads."""

    def __init__(self):
        self.head = md.Sequential([md.Dense(2), md.BatchNorm(), Sample()])

    def forward(self, x, ctx):
        if ctx.training:
            self.head(x, ctx)
        return x


def test_layer_first_used_in_training_is_built_with_the_model(tmp_path):
    model, twin = (md.Sequential([Auxiliary()], input_shape=4, seed=3, dtype="float64") for _ in range(2))
    assert [each.dtype for each in model.get_weights()] == [np.float64] * 6
    assert_close(model.get_weights(), twin.get_weights(), 0)
    assert model[0].head[1].variance.value.tolist() == [1, 1]
    model.save(tmp_path / "model")
    assert_close(md.load(tmp_path / "model").get_weights(), model.get_weights(), 0)
    md.check_gradients(model, X)


@pytest.mark.parametrize(
    "forward", [lambda self, x, ctx: self.rare(x, ctx) if x.any() else x, lambda self, x, ctx: md.Dense(4)(x, ctx)]
)
def test_weights_that_would_go_untrained_are_refused(forward):
    with pytest.raises(ValueError, match="not called when the model was built"):
        fitted([layer_of(forward, rare=md.Dense(4)), md.Dense(2)])


def test_layer_without_weights_may_be_made_on_the_spot():
    md.check_gradients(layer_of(lambda self, x, ctx: md.Softmax()(x, ctx)), X)


def test_array_that_goes_round_an_inner_layers_input_is_refused():
    def sends(self, x, ctx):
        self.inner.extra = x
        return self.inner(x, ctx)

    def keeps(self, x, ctx):
        self.kept = x * x
        return x

    def fetches(self, x, ctx):
        return self.inner(x, ctx) + self.inner.kept

    with pytest.raises(NotDifferentiable, match="second array"):
        md.check_gradients(layer_of(sends, inner=layer_of(lambda self, x, ctx: x * self.extra)), X)
    with pytest.raises(NotDifferentiable, match="kept from another call"):
        md.check_gradients(layer_of(fetches, inner=layer_of(keeps)), X)


def test_own_backward_must_name_the_inner_context():
    class Holder(md.Layer):
        def __init__(self, names_it):
            self.names_it, self.inner = names_it, Affine(2)

        def build(self, input_shape, rng):
            self.inner.prepare(input_shape, rng)

        def forward(self, x, ctx):
            return self.inner(x, ctx.child(0, self.inner) if self.names_it else ctx)

        def backward(self, grad, ctx):
            return self.inner.backward(grad, ctx.child(0, self.inner))

    md.check_gradients(Holder(True), X)
    with pytest.raises(TypeError, match=r"ctx\.child"):
        md.check_gradients(Holder(False), X)
    with pytest.raises(TypeError, match=r"model\.predict\(x\)"):
        md.Sequential([md.Dense(2)])(X)


def test_model_is_a_fixed_function_under_grad():
    model = fitted([md.Dense(3), md.Tanh(), Affine(2)], dtype="float64")
    found = grad(lambda x: model(x, model.context()).sum())(X)
    assert not any(each.grad.any() for each in model.parameters())
    model.forward(X, ctx := model.context())
    np.testing.assert_allclose(found, model.backward(np.ones_like(Y), ctx))


# Added losses and draws


class Penalty(md.Layer):
    rowwise = traceable = True

    def forward(self, x, ctx):
        ctx.add_loss((x**2).mean(axis=1))
        return x


@pytest.mark.parametrize("weights", [None, np.arange(12.0)])
def test_added_loss_counts_as_part_of_the_loss(backend, weights):
    class Both(md.Loss):
        def rows(self, outputs, targets):
            return ((outputs - targets) ** 2 + outputs**2).mean(axis=1)

    def figures(last, loss):
        model = md.Sequential([md.Dense(2), *last], seed=0, loss=loss, optimizer=md.SGD(0.1))
        history = model.fit(X, Y, sample_weight=weights, batch_size=5, verbose=False)
        scored = model.evaluate(X, Y, sample_weight=weights)["loss"]
        return [history["loss"], scored, *model.gradients(X, Y, sample_weight=weights)]

    assert_close(figures([Wrapped([Penalty()])], MSE), figures([], Both()), 1e-5)


def test_open_loop_takes_the_mean_of_added_losses():
    model = md.Sequential([Penalty()], dtype="float64")
    model.forward(X, ctx := model.context())
    assert_close([*ctx.losses, model.backward(0 * X, ctx)], [(X**2).mean(axis=1), 2 * X / X.size], 1e-12)


def test_added_loss_needs_one_value_a_row_and_a_derived_backward():
    class ByHand(Penalty):
        def backward(self, grad, ctx):
            return grad

    with pytest.raises(TypeError, match="no backward"):
        fitted([md.Dense(2), ByHand()])
    with pytest.raises(ValueError, match="one value for each row"):
        fitted([layer_of(lambda self, x, ctx: ctx.add_loss(x.sum()))])
    with pytest.raises(ValueError, match="one value for each row"):
        fitted([layer_of(lambda self, x, ctx: self.inner(x.reshape(-1, 2), ctx), inner=Penalty())])


def test_normal_draws():
    draws = md.Context(rng=0).normal((100_000, 2))
    assert draws.dtype == np.float32
    assert_close([draws.mean(), np.cov(draws.T), (draws**4).mean() / 3], [0, np.eye(2), 1], 0.02)
    assert np.isfinite(md.Context(uniform=np.zeros).normal((1,)))


def test_a_layer_may_keep_anything_under_the_contexts_own_names():
    class Greedy(md.Layer):
        def forward(self, x, ctx):
            ctx.normal = ctx.losses = ctx.shares = 2
            return 2 * x

        def backward(self, grad, ctx):
            return grad * ctx.normal * ctx.losses / ctx.shares

    md.check_gradients(md.Sequential([Penalty(), Greedy(), Wrapped([Greedy(), Penalty()])]), X)


# Subclasses that override only forward


def _doubled_in_place(self, x, ctx):
    y = md.Dense.forward(self, x, ctx)
    y *= 2
    return y


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, ctx: 2 * md.Dense.forward(self, x, ctx),
        lambda self, x, ctx: md.Dense.forward(self, x**2, ctx),
        lambda self, x, ctx: md.Dense.forward(self, x, ctx) * md.Dense.forward(self, -x, ctx),
        lambda self, x, ctx: np.minimum(md.Dense.forward(self, x, ctx), 0.5),
        lambda self, x, ctx: x @ np.tanh(self.weights.value),
        lambda self, x, ctx: ctx.add_loss(x[:, 0] ** 2) or md.Dense.forward(self, x, ctx),
        _doubled_in_place,
    ],
)
def test_subclass_with_other_mathematics_gets_their_gradient(forward):
    md.check_gradients(type("Own", (md.Dense,), {"forward": forward})(3), X)


def test_subclasses_of_containers_and_mixins():
    class Halving:
        def forward(self, x, ctx):
            return super().forward(x, ctx) / 2

    class HalfConv(Halving, md.Conv2D):
        pass

    class Skip(md.Sequential):
        def forward(self, x, ctx):
            return x * super().forward(x, ctx)

    class Squared(Affine):
        def forward(self, x, ctx):
            return super().forward(x, ctx) ** 2

    md.check_gradients(HalfConv(2, 2), X.reshape(3, 2, 2, 4))
    md.check_gradients(Skip([Squared(4), md.Tanh()]), X)


def test_subclass_that_only_watches_trains_as_its_parent(backend):
    class Watched(md.Dropout):
        def forward(self, x, ctx):
            seen.append(float(stop_gradient(x).mean()))
            return super().forward(x, ctx)

    seen = []
    ours, theirs = (fitted([md.Dense(2), kind(0.3)]) for kind in (Watched, md.Dropout))
    assert_close(ours.get_weights(), theirs.get_weights(), 1e-6)
    assert len(seen) >= 6


def test_subclass_that_passes_through_only_at_first():
    class Capped(md.Dense):
        def forward(self, x, ctx):
            y = super().forward(x, ctx)
            return y if y.max() < 50 else np.tanh(y / 100)

    for scale in (1, 100):
        md.check_gradients(Capped(2), X * scale)


def test_subclass_that_passes_through_by_chance():
    class StochasticDepth(md.Residual):
        def forward(self, x, ctx):
            return x if ctx.training and ctx.rng.random() < 0.5 else super().forward(x, ctx)

    first, second = (fitted([md.Dense(2), StochasticDepth([md.Dense(2), md.Dropout(0.2)])]) for _ in range(2))
    assert_close(first.get_weights(), second.get_weights(), 0)


def test_subclass_may_change_the_mode_for_its_parent():
    class AlwaysDropping(md.Dropout):
        def forward(self, x, ctx):
            ctx.training = True
            return super().forward(x, ctx)

    md.check_gradients(AlwaysDropping(0.5), X, training=False)
    assert not md.Sequential([AlwaysDropping(0.5)]).predict(X).all()


def test_subclass_that_fills_ctx_for_its_parent_still_gets_its_own_gradient():
    def filling(function):
        def forward(self, x, ctx):
            ctx.y = function(x)
            return ctx.y

        return forward

    for parent, function in [(md.ReLU, lambda x: np.clip(x, 0, 6)), (md.Tanh, np.sin)]:
        md.check_gradients(layer_of(filling(function), parent), 10 * X)
    with pytest.raises(NotDifferentiable):
        md.check_gradients(layer_of(filling(lambda x: np.tanh(np.asarray(x))), md.Tanh), X)


def test_backward_that_was_chosen_for_a_forward_is_kept():
    class StraightThrough(md.Layer):
        def backward(self, grad, ctx):
            return grad

    class Sign(StraightThrough):
        def forward(self, x, ctx):
            return np.sign(x)

    class Rounded(md.Reshape):
        backward = md.Reshape.backward

        def forward(self, x, ctx):
            return super().forward(x, ctx).round()

    for layer in (Sign(), Rounded(4)):
        layer.forward(X, ctx := md.Context())
        np.testing.assert_array_equal(layer.backward(X, ctx), X)


def test_weights_swapped_for_the_parents_call_are_refused():
    class Swapping(md.Dense):
        def forward(self, x, ctx):
            kept, self.weights.value = self.weights.value, 2 * self.weights.value
            y = super().forward(x, ctx)
            self.weights.value = kept
            return y

    with pytest.raises(NotDifferentiable, match="Assigning to a Parameter"):
        fitted([Swapping(2)])


def test_building_a_model_by_hand_is_explained():
    class Hooked(md.Sequential):
        def build(self, input_shape, rng):
            super().build(input_shape, rng)
            self.width = input_shape[0]

    for arguments in [((None, 4),), ((4,), np.random.default_rng(0))]:
        with pytest.raises(TypeError, match="input_shape="):
            md.Sequential([md.Dense(2)]).build(*arguments)
    assert Hooked([md.Dense(2)], input_shape=4).width == 4
