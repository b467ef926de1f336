"""Each compiled kernel against its NumPy form, on awkward shapes and with scratch memory full of garbage."""

import contextlib
from unittest import mock

import numpy as np
import pytest
from fixtures.sampling import examples
from hypothesis import given
from hypothesis import strategies as st

from minidl import ops

pytest.importorskip("minidl.fast", exc_type=ImportError)

from minidl.fast import run_primitive
from minidl.fast.kernels.products import SCRATCH_VALUES
from minidl.fast.passes import memory
from minidl.fast.sharing import Sharing
from minidl.fast.tape import Tape
from minidl.fast.trace import primitives, winograd
from minidl.fast.trace.symbols import Symbol

sizes = st.sampled_from([1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 48, 65, 130, 517])
small = st.integers(1, 4)
pairs = st.tuples(small, small)
densities = st.sampled_from([0.0, 0.03, 0.3, 1.0])
seeds = st.integers(0, 2**32 - 1)
GUARD = 64


def random(seed, *shape, density=1.0):
    rng = np.random.default_rng([seed, *shape])
    return (rng.standard_normal(shape) * (rng.random(shape) < density)).astype(np.float32)


def fenced(values):
    """A copy between two runs of NaN, which show any read beyond it, and the whole for checking writes."""
    whole = np.full(values.size + 2 * GUARD, np.nan, np.float32)
    whole[GUARD:-GUARD] = values.ravel()
    return whole[GUARD:-GUARD].reshape(values.shape), whole


def replayed(function, *arguments):
    tape = Tape()
    returned = function(*[tape.argument(a.shape) if isinstance(a, np.ndarray) else a for a in arguments])
    shapes = [tape.result(each) for each in (returned if isinstance(returned, tuple) else [returned])]
    tape.finish()
    inputs = [fenced(a)[0] for a in arguments if isinstance(a, np.ndarray)]
    outputs = [fenced(np.full(shape, np.nan)) for shape in shapes]
    for workspace in (memory.arenas, memory.scratches):
        workspace.take(4 << 20)[0][:] = 0xFF  # NaN as floats, -1 as offsets
    tape.run(inputs + [output for output, _ in outputs])
    for _, whole in outputs:
        assert np.isnan(whole[:GUARD]).all() and np.isnan(whole[-GUARD:]).all()
    return [output for output, _ in outputs]


@contextlib.contextmanager
def on_threads(count):
    """Have this many threads share every call, however small."""
    always = mock.patch.multiple(Sharing, is_worthwhile=lambda *_: True, run=lambda _, run, __: run(count))
    with always, mock.patch("minidl.fast.passes.encoding.SHARED_CALL", 0):
        yield


def assert_agrees(function, *arguments, tolerance=1e-5):
    """`function` gives the same on the tape in float32 as in NumPy in float64."""
    expected = function(*[a.astype(np.float64) if isinstance(a, np.ndarray) else a for a in arguments])
    expected = expected if isinstance(expected, tuple) else [expected]
    for got, wanted in zip(replayed(function, *arguments), expected, strict=True):
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(got, np.reshape(wanted, got.shape), rtol=0, atol=tolerance * scale)


@examples(500)
@given(sizes, sizes, sizes, densities, st.booleans(), st.booleans(), seeds)
def test_matrix_product(rows, depth, width, density, a_transposed, b_transposed, seed):
    a = random(seed, *((depth, rows) if a_transposed else (rows, depth)), density=density)
    b = random(seed + 1, *((width, depth) if b_transposed else (depth, width)))

    def products(a, b, bias, earlier):
        a, b = a.T if a_transposed else a, b.T if b_transposed else b
        return a @ b, a @ b + bias, earlier + a @ b

    assert_agrees(products, a, b, random(seed, width), random(seed, rows, width))


@pytest.mark.parametrize("density", [0.1, 0.7, 1.0])
@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [(101, 300, 1100), (133, 600, 139), (67, 40, 4500), (3, 800, 601), (1, 701, 640), (37, 700, 901), (29, 7000, 64)],
)
def test_products_that_are_packed_and_cut_into_blocks(rows, depth, width, density):
    a, b = random(0, rows, depth, density=density), random(0, depth, width)
    for threads in (1, 3):
        with on_threads(threads):
            assert_agrees(lambda a, turned, b: (a @ b, turned.T @ b), a, a.T.copy(), b)


@pytest.mark.parametrize("grid", [(7, 5, 7), (16, 1, 9), (5, 2, 3)])
def test_overlapping_windows_add_up_alike_on_any_number_of_threads(grid):
    grad, kernel = random(0, *grid, 40), random(0, 3, 3, 16, 40)
    grad[: grid[0] // 2] *= random(1, *grad.shape[1:]) > 1.5  # so that a thread's own share would look sparse

    def input_grad(grad, kernel):
        return ops.conv2d_input_grad(grad, kernel, (grid[0], grid[1] + 2, grid[2] + 2, 16), (1, 1))

    assert_agrees(input_grad, grad, kernel)
    for threads in (2, 3):
        with on_threads(threads):
            (shared,) = replayed(input_grad, grad, kernel)
        np.testing.assert_array_equal(shared, replayed(input_grad, grad, kernel)[0])


@given(st.sampled_from([0.02, 0.2, 1.0]), seeds)
@examples(40)
def test_skipping_zeros_changes_no_bit(density, seed):
    a, b = random(seed, 64, 700, density=density), random(seed, 700, 130)
    (together,) = replayed(np.matmul, a, b)
    (among_dense_rows,) = replayed(np.matmul, np.vstack([a[:1], random(seed, 63, 700)]), b)
    np.testing.assert_array_equal(together[0], among_dense_rows[0])


@examples(400)
@given(st.integers(1, 9), pairs, pairs, st.tuples(st.integers(0, 9), st.integers(0, 9)), st.data(), densities, seeds)
def test_convolution(n, size, stride, extra, data, density, seed):
    channels, filters = (data.draw(st.sampled_from([1, 2, 3, 6, 16, 17, 40])) for _ in range(2))
    x = random(seed, n, size[0] + extra[0], size[1] + extra[1], channels)
    grad = random(seed, n, extra[0] // stride[0] + 1, extra[1] // stride[1] + 1, filters, density=density)

    def both_passes(x, kernel, bias, grad):
        y, saved = ops.conv2d(x, kernel, bias, stride)
        weight_grads = ops.conv2d_weight_grads(saved, grad, kernel.shape, stride)
        return y, *weight_grads, ops.conv2d_input_grad(grad, kernel, x.shape, stride)

    assert_agrees(both_passes, x, random(seed, *size, channels, filters), random(seed, filters), grad)


@examples(200)
@given(st.sampled_from([1, 2, 8]), pairs, pairs, pairs, st.sampled_from([0, 10**6]), st.data(), seeds)
def test_convolution_with_groups_and_dilation(n, size, stride, dilation, far, data, seed):
    groups, inputs, outputs = (data.draw(st.sampled_from([1, 1, 2, 3, 17])) for _ in range(3))
    extra = [data.draw(st.integers(0, 6)) for _ in range(2)]
    x = random(seed, n, *np.add(ops.taps.spans(size, dilation), extra), groups * inputs)
    grad = random(seed, n, extra[0] // stride[0] + 1, extra[1] // stride[1] + 1, groups * outputs)
    arguments = x, random(seed, *size, inputs, groups * outputs), random(seed, groups * outputs), grad

    def both_passes(x, kernel, bias, grad):
        y, saved = ops.conv2d(x, kernel, bias, stride, dilation)
        weight_grads = ops.conv2d_weight_grads(saved, grad, kernel.shape, stride, dilation)
        return y, *weight_grads, ops.conv2d_input_grad(grad, kernel, x.shape, stride, dilation)

    with mock.patch.object(primitives, "FAR", far):
        assert_agrees(both_passes, *arguments)
        alone = replayed(both_passes, *arguments)
        with on_threads(3):
            np.testing.assert_equal(replayed(both_passes, *arguments), alone)


@examples(40)
@given(st.sampled_from([1, 2, 7, 19, 70]), st.tuples(st.integers(3, 12), st.integers(3, 12)), seeds)
def test_winograds_convolution_on_any_number_of_threads(n, image, seed):
    channels, filters = np.random.default_rng(seed).choice([1, 5, 16, 19, 64, 67, 270], 2).tolist()
    x, grad = random(seed, n, *image, channels), random(seed, n, image[0] - 2, image[1] - 2, filters)
    arguments = x, random(seed, 3, 3, channels, filters), random(seed, filters), grad

    def both_passes(x, kernel, bias, grad):
        y, saved = ops.conv2d(x, kernel, bias, (1, 1))
        weight_grads = ops.conv2d_weight_grads(saved, grad, kernel.shape, (1, 1))
        return y, *weight_grads, ops.conv2d_input_grad(grad, kernel, x.shape, (1, 1))

    with mock.patch.object(winograd, "is_quicker", lambda *_: True):
        assert_agrees(both_passes, *arguments)
        alone = replayed(both_passes, *arguments)
        for threads in 2, 3:
            with on_threads(threads):
                np.testing.assert_equal(replayed(both_passes, *arguments), alone)


def test_a_winograd_output_depends_on_its_window_alone():
    x, kernel = random(0, 4, 21, 20, 64), random(0, 3, 3, 64, 64)
    x[0] = x[0, 0, 0]
    spoiled = x.copy()
    spoiled[1, 7, 8, 0], spoiled[2, 8, 7, 0] = 1e20, np.nan
    assert winograd.is_quicker(x.shape, kernel.shape, (1, 1))
    y, other = (replayed(lambda x: ops.conv2d(x, kernel, np.zeros(64), (1, 1))[0], each)[0] for each in (x, spoiled))
    other[1, 5:8, 6:9], other[2, 6:9, 5:8] = y[1, 5:8, 6:9], y[2, 6:9, 5:8]
    np.testing.assert_array_equal(other, y)
    assert (y[0, :-1] == y[0, 0, 0]).all()  # so a pooling breaks the ties of a plain background as NumPy does


def test_large_arrays_that_follow_from_others_are_not_stored_again_and_keep_their_bits():
    def there_and_back(x, grad, weights):
        centred = x - x.mean(axis=0)
        y = np.maximum(centred, 0)
        z = y @ weights
        masked = grad * (y > 0)
        through_mean, through_variance = masked.mean(axis=0), (masked * centred).mean(axis=0)
        return z, masked - through_mean - centred * through_variance

    def stores():
        tape = Tape()
        for each in there_and_back(*(tape.argument(array.shape) for array in arrays)):
            tape.result(each)
        tape.finish()
        return str(tape).count("store(")

    arrays = random(0, 8192, 32), random(1, 8192, 32), random(2, 32, 32)
    results, fewer = replayed(there_and_back, *arrays), stores()
    with mock.patch("minidl.fast.passes.merging.FAR", np.inf):
        assert fewer < stores()
        np.testing.assert_equal(replayed(there_and_back, *arrays), results)


def test_winograds_terms_fit_the_scratch_memory():
    assert 16 * winograd.TERM <= SCRATCH_VALUES


@given(small, pairs, pairs, st.tuples(st.integers(0, 7), st.integers(0, 7)), st.sampled_from([1, 3, 16, 37]), seeds)
def test_pooling_with_ties(n, size, stride, extra, channels, seed):
    x = random(seed, n, size[0] + extra[0], size[1] + extra[1], channels).round()
    grad = random(seed, n, extra[0] // stride[0] + 1, extra[1] // stride[1] + 1, channels)

    def both_passes(x, grad):
        y = ops.max_pool(x, size, stride)
        means = ops.avg_pool(x, size, stride), ops.avg_pool_grad(grad, x.shape, size, stride)
        return y, ops.max_pool_grad(grad, x, y, size, stride), *means

    assert_agrees(both_passes, x, grad)


@given(
    small, pairs, st.sampled_from([1, 3, 19]), st.tuples(*[st.tuples(st.integers(0, 2), st.integers(0, 2))] * 2), seeds
)
def test_padding_cropping_and_shifting(n, image, channels, margins, seed):
    def moves(x, offsets):
        padded = ops.pad(x, margins, -np.inf)
        return padded, padded[:, margins[0][0] :, : image[1]] * 1, ops.shift(x, offsets)

    assert_agrees(moves, random(seed, n, *image, channels), (2 * random(seed, n, 2)).round())


@given(sizes, sizes, small, seeds)
def test_table_rows(count, width, n, seed):
    indices = np.random.default_rng(seed).integers(count, size=(n, 5)).astype(np.float32)

    def both_ways(table, indices, rows):
        return ops.take_rows(table, indices), ops.add_to_rows(table * 1, indices, rows)

    assert_agrees(both_ways, random(seed, count, width), indices, random(seed, n, 5, width))


@given(sizes, sizes, seeds)
def test_gathering_rows(count, width, seed):
    source, rows = random(seed, count, width), np.random.default_rng(seed).integers(count, size=9, dtype=np.int32)
    tape, got = Tape(), np.empty((9, width), np.float32)
    tape.result(primitives.gather(tape.argument(()), tape.argument((9,)), got.shape))
    tape.finish()
    for wrong in (-1, count):
        with pytest.raises(ValueError, match=f"from 0 to {count - 1}"):
            tape.run([source, np.full(9, wrong, np.int32), got])
    tape.run([source, rows, got])
    np.testing.assert_array_equal(got, source[rows])


@given(sizes, sizes, seeds)
def test_formulas_with_broadcasting_and_sums(rows, width, seed):
    def formulas(x, row, column):
        mixed = np.maximum(x * row - column, -0.5) / np.sqrt(1 + np.abs(np.minimum(x, row)))
        tests = (x > row) * 1.0 + (x >= column) + (np.floor(x) == 0) + np.sign(-x)
        return (
            mixed,
            tests,
            x.max(axis=-1),
            x.sum(axis=-1),
            x.mean(axis=-1),
            ops.feature_sums(x),
            x.T * 1,
            (x * x).sum(),
        )

    assert_agrees(formulas, random(seed, rows, width), random(seed, width), random(seed, rows, 1), tolerance=5e-5)


def test_broadcasting_along_a_middle_axis_and_a_very_long_formula():
    def formula(x, y):
        terms = [x * y + number for number in range(100)]
        return sum(terms[1:], terms[0])

    assert_agrees(formula, random(0, 3, 50, 5), random(0, 3, 1, 5))


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (np.exp, np.linspace(-87, 88, 20_001)),
        (np.tanh, np.concatenate([sign * np.geomspace(1e-30, 1e30, 10_001) for sign in (-1, 1)])),
        (np.log, np.concatenate([np.geomspace(1e-37, 1e38, 10_001), np.linspace(0.5, 2, 10_001)])),
        (np.log1p, np.geomspace(1e-30, 1, 10_001)),
    ],
)
def test_functions_are_right_to_a_few_ulps(function, x):
    x = x.astype(np.float32)
    np.testing.assert_allclose(replayed(function, x)[0], function(x.astype(np.float64)), rtol=6e-7)


def test_extremes_saturate_and_nan_is_passed_on():
    x = np.array([-np.inf, -1000, 1000, np.inf, np.nan], np.float32)
    exp, tanh, relu = replayed(lambda x: (np.exp(x), np.tanh(x), np.maximum(x, 0)), x)
    np.testing.assert_array_equal(exp, [0, 0, np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(tanh, [-1, -1, 1, 1, np.nan])
    np.testing.assert_array_equal(relu, [0, 0, 1000, np.inf, np.nan])


@pytest.mark.parametrize("mistake", [Symbol.__matmul__, Symbol.__add__, lambda a, b: primitives.shift(a, b)])
def test_shapes_that_do_not_fit_never_reach_a_kernel(mistake):
    tape = Tape()
    with pytest.raises(ValueError):
        mistake(tape.argument((2, 3)), tape.argument((4, 5)))


def test_nan_passes_through_every_maximum():
    x = random(0, 4, 6, 6, 19)
    x.ravel()[::53] = np.nan

    def maxima(x):
        return ops.max_pool(x, (2, 3), (2, 1)), x.max(axis=-1), np.maximum(0, x), np.minimum(0, x), np.minimum(x, 0)

    assert_agrees(maxima, x)


@pytest.mark.parametrize("rows", [1, 5, 200])
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_zero_times_nan_is_nan(rows, special):
    a, b = random(0, rows, 300, density=0.02), random(0, 300, 70)
    a[:, -1], b[-1, -1] = 0, special
    with np.errstate(invalid="ignore"):
        assert_agrees(np.matmul, a, b)


@pytest.mark.parametrize(
    ("shape", "total"),
    [
        ((2, 3_000_001), lambda x: x.sum(axis=-1)),
        ((3_000_001, 2), ops.feature_sums),
        ((3_000_001, 1), lambda x: x.sum()),
        ((3_000_001, 2), lambda x: x.T @ (x * 0 + 1)),
        ((1, 1500, 1500, 1), lambda x: ops.conv2d_weight_grads(*_saved_and_ones(x), (1, 1, 1, 1), (1, 1))),
    ],
)
def test_long_sums_stay_accurate(shape, total):
    assert_agrees(total, np.full(shape, 0.1, np.float32))


def _saved_and_ones(x):
    y, saved = ops.conv2d(x, x[:, :1, :1] * 0, x.reshape(-1)[:1] * 0, (1, 1))
    return saved, y + 1


def test_a_large_window_keeps_its_infinity():
    x = random(0, 1, 40, 40, 3)
    x[0, 3, 3] = np.inf, -np.inf, 0
    assert_agrees(lambda x: ops.avg_pool(x, (40, 40), (1, 1)), x)


def test_a_look_up_stays_within_its_table_whatever_the_index():
    table = np.arange(6, dtype=np.float32).reshape(3, 2)
    indices = np.array([np.nan, -np.inf, -1e30, -1, 1.5, 3, 1e30, np.inf, 2], np.float32)
    taken = run_primitive(table, ops.take_rows, indices)
    np.testing.assert_array_equal(taken, [[np.nan] * 2] * 8 + [[4, 5]])
    added = run_primitive(np.zeros_like(table), ops.add_to_rows, indices, np.ones_like(taken))
    np.testing.assert_array_equal(added, [[np.nan] * 2, [0, 0], [1, 1]])
