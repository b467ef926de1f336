"""The contract that every layer and loss keeps.

float64 is proven against central differences. float32, which is what the kernels compute and what users run,
is then held against float64 on each back end.
"""

import numpy as np
import pytest
from fixtures.sampling import examples
from hypothesis import given
from hypothesis import strategies as st
from strategies import (
    LAYERS,
    LOSSES,
    assert_close,
    both_passes,
    cases,
    cases_of,
    in_float32,
    instances,
    loss_cases,
    sandwiched,
)

import minidl
from minidl import (
    BatchNorm,
    Conv2D,
    Dense,
    Dropout,
    MaxPool2D,
    QuadraticCost,
    ReLU,
    Residual,
    Sequential,
    Tanh,
    check_gradients,
)
from minidl.engine.filled import OnEntries
from minidl.losses.objective import AsTheyAre, Pursuit
from minidl.losses.several import Several
from minidl.support.configurable import is_ours

FLOAT32 = 2e-5
each_layer = pytest.mark.parametrize("cls", LAYERS)
each_loss = pytest.mark.parametrize("cls", LOSSES)
STACKS = st.lists(st.sampled_from(LAYERS).flatmap(instances), min_size=3, max_size=5)
REUSES = {
    "twice": lambda layer: [layer, Tanh(), layer],
    "nested": lambda layer: [Sequential([Sequential([layer]), Tanh()]), layer],
    "residual": lambda layer: [Residual([layer, Residual([Tanh(), layer])])],
}


def prove(case):
    check_gradients(case.model, case.x, training=case.training, seed=case.seed)


def hold_open_loop_against_float64(case):
    """`both_passes` hands over read-only arrays, so this also shows that inputs are left alone."""
    y, _, grads = both_passes(in_float32(case.model), case.x, case.training, case.seed)
    exact_y, _, exact_grads = both_passes(case.model, case.x, case.training, case.seed)
    assert {array.dtype.name for array in (y, *grads)} == {"float32"}
    assert {array.dtype.name for array in (exact_y, *exact_grads)} == {"float64"}
    assert y.shape[1:] == case.model.output_shape(case.x.shape[1:])
    assert_close([y, *grads], [exact_y, *exact_grads], FLOAT32)


def hold_model_against_open_loop(model, x, y, loss, training=False, sample_weight=None):
    """`predict` and `gradients` rearrange, join and compile the layers, and must change nothing by it."""
    plain = model.copy()
    outputs = plain.forward(x, plain.context())
    ctx = plain.context(training)
    ctx.is_nested = True  # or frozen layers would gather no gradients
    plain.backward(loss(plain.forward(x.astype(float), ctx), y, sample_weight)[1], ctx)
    expected = [outputs, *(parameter.grad for parameter in plain.parameters())]
    for twin, tolerance in ((model, 1e-10), (in_float32(model), FLOAT32)):
        given = x.astype(twin.dtype)
        grads = twin.gradients(given, y, loss=loss, training=training, sample_weight=sample_weight)
        got = [twin.predict(given), *grads]
        assert {array.dtype for array in got} == {twin.dtype}
        assert_close(got, expected, tolerance)
        np.testing.assert_array_equal(given, x.astype(twin.dtype))


def hold_sandwich_against_open_loop(case):
    case = sandwiched(case)
    y = np.random.default_rng(case.seed).standard_normal((len(case.x), 3))
    hold_model_against_open_loop(case.model, case.x, y, QuadraticCost(), case.training)


def test_every_layer_and_loss_without_a_subclass_is_under_contract():
    built_in = [cls for cls in minidl.Layer.registry.values() if is_ours(cls) and cls.__name__[0] != "_"]
    leaves = {cls for cls in built_in if issubclass(cls, minidl.Layer | minidl.Loss)}
    leaves -= {base for cls in built_in for base in cls.__bases__}
    proven_elsewhere = {
        minidl.CrossAttention,  # test_several_arrays.py
        *(minidl.Objective, Pursuit, AsTheyAre),  # test_objectives.py
        Several,  # test_trees.py
        OnEntries,  # test_sparse.py
    }
    assert {Dense, QuadraticCost} <= leaves <= {*LAYERS, *LOSSES, *proven_elsewhere}


@each_layer
@examples(20)
@given(data=st.data())
def test_layer_matches_central_differences(cls, data):
    prove(data.draw(cases_of(cls)))


@each_layer
@examples(20)
@given(data=st.data())
def test_layer_in_float32(cls, backend, data):
    hold_open_loop_against_float64(data.draw(cases_of(cls)))


@each_layer
@examples(8)
@given(data=st.data())
def test_layer_inside_a_model(cls, backend, data):
    hold_sandwich_against_open_loop(data.draw(cases_of(cls, ties=False)))


@examples(30)
@given(cases(STACKS))
def test_stack_matches_central_differences(case):
    prove(case)


@examples(20)
@given(case=cases(STACKS, ties=False))
def test_stack_inside_a_model(backend, case):
    hold_sandwich_against_open_loop(case)


@pytest.mark.parametrize("reuse", REUSES)
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Dense(3), (3,)),
        (lambda: Conv2D(2, (2, 3), padding="same"), (3, 2, 2)),
        (BatchNorm, (3,)),
        (lambda: Dropout(0.4), (5,)),
    ],
    ids=["Dense", "Conv2D", "BatchNorm", "Dropout"],
)
def test_layer_in_two_places(backend, reuse, make, shape):
    x, y = np.random.default_rng(0).standard_normal((2, 4, *shape))
    layers = [minidl.LayerNorm(), *REUSES[reuse](make())]
    model = Sequential(layers, input_shape=shape, dtype="float64", seed=0)
    if backend == "numpy":  # float64 is the same on both
        check_gradients(model, x)
    hold_model_against_open_loop(model, x, y, QuadraticCost(), training=True)


@pytest.mark.parametrize("settings", [{}, {"stride": 1}, {"stride": (2, 1), "padding": "same"}], ids=str)
@pytest.mark.parametrize("relu", [False, True])
def test_tied_maxima_inside_a_model(backend, settings, relu):
    rng = np.random.default_rng(0)
    layers = [Conv2D(2, 1), *[ReLU()] * relu, MaxPool2D((2, 3), **settings)]
    model = Sequential(layers, input_shape=(5, 7, 2), dtype="float64")
    model.set_weights([np.array([[[[1, 1], [1, -1]]]]), np.zeros(2)])  # different pixels give equal sums
    x = rng.integers(2, size=(3, 5, 7, 2)).astype(float)
    hold_model_against_open_loop(model, x, rng.standard_normal(model.predict(x).shape), QuadraticCost())


def test_batch_large_enough_to_be_split(backend):
    rng = np.random.default_rng(0)
    layers = [minidl.RandomShift(1), Conv2D(9, 3), Tanh(), minidl.AvgPool2D(2), minidl.Flatten(), Dropout(0.3)]
    model = Sequential([*layers, Dense(5), minidl.Softmax()], input_shape=(20, 17, 2), dtype="float64", seed=0)
    x, y = rng.standard_normal((301, 20, 17, 2)), rng.integers(5, size=301)
    hold_model_against_open_loop(model, x, y, minidl.CrossEntropy(), True, rng.random(301))


@each_loss
@examples(25)
@given(data=st.data())
def test_loss_matches_central_differences_and_keeps_dtype(cls, data):
    loss, head, scores, targets, weights = data.draw(loss_cases(cls))
    outputs = Sequential(head, dtype="float64").predict(scores / 2)
    outputs.flags.writeable = targets.flags.writeable = False
    check_gradients(loss, outputs, targets)
    exact, rounded = loss(outputs, targets, weights), loss(outputs.astype(np.float32), targets, weights)
    assert (exact[1].dtype, rounded[1].dtype) == (np.float64, np.float32)
    assert_close(rounded, exact, FLOAT32)
    if weights is not None:
        direction = 1e-6 * np.random.default_rng(0).standard_normal(outputs.shape) * outputs * (1 - outputs)
        ahead, behind = (loss(outputs + move, targets, weights)[0] for move in (direction, -direction))
        assert (exact[1] * direction).sum() == pytest.approx((ahead - behind) / 2, rel=1e-5, abs=1e-14)


@each_loss
@examples(20)
@given(data=st.data())
def test_loss_inside_a_model(cls, backend, data):
    loss, head, x, targets, weights = data.draw(loss_cases(cls))
    layers = [Dense(4), Tanh(), Dense(x.shape[1]), *head]
    model = Sequential(layers, input_shape=x.shape[1:], dtype="float64", seed=0)
    hold_model_against_open_loop(model, x, targets, loss, sample_weight=weights)
