"""Groups, dilation and bias; convolution in pieces; and second derivatives through the layers with windows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import SEEDS, both_passes, randomize

import minidl as md
from minidl.autodiff import grad
from minidl.layers.context import Carried

SMALL = st.integers(1, 3)


def built(layers, shape, dtype="float64", seed=0):
    model = md.Sequential(layers, input_shape=shape, dtype=dtype, seed=seed)
    randomize(model, np.random.default_rng(seed))
    return model


def in_float32(model):
    layers = [type(layer)(**layer.settings()) for layer in model]
    single = md.Sequential(layers, input_shape=model.input_shape)
    single.set_weights(model.get_weights())
    return single


@st.composite
def convolutions(draw, classes=(md.Conv1D, md.Conv2D)):
    """A model of one convolution, and a batch for it."""
    cls, groups, seed = draw(st.sampled_from(classes)), draw(SMALL), draw(SEEDS)
    sizes = SMALL if cls is md.Conv1D else st.tuples(SMALL, SMALL)
    padding = draw(st.sampled_from(["valid", "same", 2, "causal" if cls is md.Conv1D else (0, 1)]))
    layer = cls(
        groups * draw(SMALL), draw(sizes),
        stride=draw(sizes), padding=padding, dilation=draw(sizes), groups=groups, bias=draw(st.booleans()),
    )  # fmt: skip
    lengths = [draw(st.integers(7, 9)) for _ in range(1 if cls is md.Conv1D else 2)]
    shape = (*lengths, groups * draw(SMALL))
    return built([layer], shape, seed=seed), np.random.default_rng(seed).normal(size=(2, *shape))


@settings(max_examples=20)
@given(convolutions())
def test_backward_matches_finite_differences(case):
    md.check_gradients(*case)


@settings(max_examples=100)
@given(convolutions())
def test_both_passes_match_pytorch(case):
    torch = pytest.importorskip("torch")
    model, x = case
    layer, functional = model[0], torch.nn.functional
    y, upstream, grads = both_passes(model, x)
    inputs, kernel, *bias = leaves = [torch.tensor(each, requires_grad=True) for each in (x, *model.get_weights())]
    paddings = layer.padding if isinstance(layer.padding, tuple) else [layer.padding] * (x.ndim - 2)
    reaches = np.atleast_1d(np.subtract(layer.kernel_size, 1) * layer.dilation)
    sides = []
    for length, reach, stride, padding in zip(
        x.shape[1:-1], reaches, np.atleast_1d(layer.stride), paddings, strict=True
    ):
        same = max(reach - (length - 1) % stride, 0)
        named = {"valid": [0, 0], "causal": [reach, 0], "same": [same // 2, same - same // 2]}
        sides = named.get(padding, [padding] * 2) + sides
    convolve = functional.conv1d if x.ndim == 3 else functional.conv2d
    expected = convolve(
        functional.pad(inputs.movedim(-1, 1), sides), kernel.movedim((-1, -2), (0, 1)), *bias,
        stride=layer.stride, dilation=layer.dilation, groups=layer.groups,
    ).movedim(1, -1)  # fmt: skip
    expected.backward(torch.tensor(upstream))
    for ours, theirs in zip([y, *grads], [expected.detach(), *(each.grad for each in leaves)], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


@pytest.mark.parametrize("name", ["numpy", "numba"])
@settings(max_examples=20)
@given(convolutions())
def test_training_in_float32_matches_float64(name, case):
    if name == "numba":
        pytest.importorskip("minidl.fast", exc_type=ImportError)
    alone, x = case
    model = built([md.Dense(x.shape[-1]), alone[0], md.Flatten()], x.shape[1:])
    single, targets = in_float32(model), np.cos(model.predict(x))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINIDL_BACKEND", name)
        for each in model, single:
            each.fit(x, targets, loss=md.MeanSquaredError(), optimizer=md.SGD(0.1), verbose=False)
    for ours, expected in zip(single.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_depthwise_recording_does_not_grow_with_the_channels():
    fast = pytest.importorskip("minidl.fast", exc_type=ImportError)

    class Counting(fast.Tape):
        count = 0

        def new(self, *args):
            self.count += 1
            return super().new(*args)

    def arrays_made(channels):
        tape = Counting()
        md.ops.conv2d(*map(tape.argument, [(2, 5, 5, channels), (3, 3, 1, channels), (channels,)]), (1, 1))
        return tape.count

    assert 0 < arrays_made(4) == arrays_made(512)


@pytest.mark.parametrize("cls", [md.Conv1D, md.Conv2D, md.ConvTranspose2D])
def test_no_bias_is_a_bias_of_zeros_that_never_learns(cls, backend, tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 5, 3) if cls is md.Conv1D else (2, 5, 4, 3))
    without, usual = (md.Sequential([cls(2, 2, bias=bias)], input_shape=x.shape[1:], seed=0) for bias in (False, True))
    (y, _, grads), (expected, _, (*expected_grads, _)) = both_passes(without, x), both_passes(usual, x)
    for ours, theirs in zip([y, *grads], [expected, *expected_grads], strict=True):
        np.testing.assert_array_equal(ours, theirs)
    without.save(tmp_path / "model.npz")
    assert md.load(tmp_path / "model.npz")[0].bias is None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: md.Conv2D(4, 3, groups=3), "groups must divide filters, 4"),
        (lambda: md.Conv1D(4, 3, groups=0), "groups must be"),
        (lambda: md.Conv1D(4, 3, dilation=0), "dilation must be"),
        (lambda: md.Conv2D(4, 3, bias="zeros"), "bias must be True or False"),
        (lambda: built([md.Conv1D(4, 3, groups=2)], (5, 3)), "the 3 channels of its input into 2 groups"),
        (lambda: built([md.Conv2D(4, 3, dilation=3)], (6, 6, 1)), "does not fit"),
        (lambda: built([md.Conv2D(4, 3, groups=2)], (3, 3, 4))[0].output_shape((3, 3, 2)), "built for 4 channels"),
        (lambda: setattr(built([md.Conv1D(4, 3)], (5, 4))[0], "groups", 2), "groups cannot change"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_cropping_unread_pixels_keeps_those_that_a_dilated_window_reads():
    model = built([md.Conv2D(2, 3, dilation=(2, 3)), md.MaxPool2D(2)], (11, 11, 1))
    x = np.random.default_rng(0).normal(size=(2, 11, 11, 1))
    np.testing.assert_allclose(model.predict(x), model.forward(x, model.context()))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("padding", ["valid", "same", "causal", 1])
def test_padded_steps_change_nothing(stride, padding, backend):
    convolution = md.Conv1D(4, 3, stride=stride, padding=padding, dilation=2, groups=2)
    model = built([md.Embedding(9, 4, padding=0), convolution, md.GlobalAvgPool1D()], (9,), "float32")
    tokens = [3, 1, 4, 1, 5, 8]
    padded = np.array([[0] * before + tokens + [0] * (3 - before) for before in range(4)])
    np.testing.assert_allclose(model.predict(padded), model.predict([tokens] * 4), atol=1e-6)


@settings(max_examples=25)
@given(SMALL, SMALL, SMALL, st.sets(st.integers(1, 8)), st.sampled_from([None, 0]))
def test_a_sequence_may_come_in_pieces(size, dilation, groups, cuts, padding):
    convolution = md.Conv1D(6, size, padding="causal", dilation=dilation, groups=groups)
    model = built([md.Embedding(9, 6, padding=padding), convolution, md.MaxPool1D(3, stride=1, padding="causal")], (9,))
    x = np.array([[0, 0, 0, 1, 2, 3, 4, 5, 6], [0, 8, 7, 6, 5, 4, 0, 0, 0]], float)
    outputs, state = [], []
    for piece in np.split(x, sorted(cuts), axis=1):
        ctx = md.Context().child(0, model)
        ctx._shared.carried = carried = Carried(16, state)
        outputs.append(model.forward(piece, ctx))
        state = carried.after
    np.testing.assert_allclose(np.concatenate(outputs, axis=1), model.predict(x), atol=1e-12)


def test_which_windows_are_causal():
    for layer in md.Conv1D(1, 1), md.Conv1D(1, 3, padding="causal"), md.MaxPool1D(2, stride=1, padding="causal"):
        assert layer.why_not_causal() is None
    for layer in md.Conv1D(1, 2), md.Conv1D(1, 2, padding="same"), md.Conv1D(1, 3, padding=2):
        assert 'padding="causal"' in layer.why_not_causal()
    assert "stride=1" in md.MaxPool1D(2, padding="causal").why_not_causal()
    assert "whole sequence" in md.GlobalAvgPool1D().why_not_causal()


def assert_differentiates_twice(layer, x):
    def number(x):
        return np.sin(type(layer).forward.__wrapped__(layer, x, md.Context())).sum()

    def penalty(x):
        return np.square(grad(number)(x)).sum()

    step = 1e-6 * np.random.default_rng(1).normal(size=x.shape)
    for f in number, penalty:
        assert np.sum(grad(f)(x) * step) == pytest.approx((f(x + step) - f(x - step)) / 2, rel=1e-5, abs=1e-12)


@settings(max_examples=15)
@given(convolutions())
def test_a_convolution_runs_on_nested_boxes(case):
    assert_differentiates_twice(case[0][0], case[1])


def test_a_batch_of_many_images_through_separable_blocks_matches_finite_differences():
    layers = [md.Conv2D(4, 3, stride=2, padding=1, groups=2), md.BatchNorm(), md.Conv2D(3, 1), md.BatchNorm()]
    md.check_gradients(built(layers, (4, 3, 2)), np.random.default_rng(0).normal(size=(32, 4, 3, 2)))
