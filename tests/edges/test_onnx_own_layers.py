"""Users' layers in ONNX files: each gives a right file, a file that says which axis is fixed, or a clear refusal."""

import inspect
import math

import numpy as np
import pytest

import minidl as md
from minidl import ops

onnx = pytest.importorskip("onnx")
runner = pytest.importorskip("edges.onnx_runner")
export = pytest.importorskip("minidl.onnx").export
shared = pytest.importorskip("edges.test_onnx")
on_numpy, scrambled, exported = shared.on_numpy, shared.scrambled, shared.exported

MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3) / 10


class Applying(md.Layer):
    traceable = True

    def __init__(self, function):
        self.function = function

    def forward(self, x, ctx):
        return self.function(x, ctx) if "ctx" in inspect.signature(self.function).parameters else self.function(x)


def source(function):
    return inspect.getsource(function).strip().removeprefix("lambda x: ")[:70]


def assert_right(model, folder, *shapes):
    path, rng = exported(model, folder), np.random.default_rng(1)
    for shape in shapes:
        x = rng.normal(size=shape).astype(np.float32)
        found, expected = runner.run(path, x), model.predict(x)
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5)
    return runner.declared_input(path)[1]


def changed_in_place(x):
    y = x * 2
    alias = y
    y += 1
    return alias


def recurring(x):
    h = np.zeros((len(x), 4), x.dtype)
    for t in range(x.shape[1]):
        h = np.tanh(h + x[:, t])
    return h


def in_heads(x):
    n, steps, d = x.shape
    q = x.reshape(n, steps, 2, -1).transpose(0, 2, 1, 3)
    scores = q @ q.mT / math.sqrt(q.shape[-1])
    scores = np.where(np.tril(np.ones_like(scores)) > 0, scores, -np.inf)
    return (ops.softmax(scores) @ q).swapaxes(1, 2).reshape(len(x), -1, d)


UNARY = """negative positive absolute fabs sign exp exp2 expm1 sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh
    arctanh log log2 log10 log1p sqrt cbrt square reciprocal floor ceil trunc rint isnan isinf isfinite logical_not"""
BINARY = """add subtract multiply divide maximum minimum remainder floor_divide hypot logaddexp arctan2 less less_equal
    greater greater_equal equal not_equal logical_and logical_or logical_xor"""

FREE = [
    lambda x: np.stack([getattr(np, name)(0.6 + np.tanh(x) / 3) for name in UNARY.split()], axis=-1),
    lambda x: np.stack([getattr(np, name)(x, x[..., ::-1]) for name in BINARY.split()], axis=-1),
    lambda x: np.stack([getattr(np, name)((3 * x).astype(int), -2) for name in BINARY.split()], axis=-1),
    lambda x: np.hstack([np.trunc(3 * x), np.cbrt(x), x**3, 2**x, abs(x) ** 0.3, np.arccosh(2 + x * x), x.round(1)]),
    lambda x: np.hstack([np.log1p(1e-9 * abs(x)) * 1e9, np.expm1(1e-9 * x) * 1e9, np.logaddexp(200 * x, 0)]),
    lambda x: np.hstack([(x > 0) + (x > 1), (x > 0) * (x < 1), ~(x > 0) ^ (x > 1), np.where(x > 0, x > 1, True)]) * 1.0,
    lambda x: np.hstack(
        [x.clip(-1, 0.5), np.clip(x, None, 0), np.maximum(x, 0), np.where(x, 1, 2), np.where(x > 0, x, 3)]
    ),
    lambda x: np.hstack([f(x, axis=1) for f in (np.sum, np.mean, np.prod, np.max, np.min, np.var, np.std, np.argmax)]),
    lambda x: np.hstack(
        [f(x > 0, axis=1) for f in (np.sum, np.mean, np.max, np.any, np.all, np.argmin, np.count_nonzero)]
    ),
    lambda x: x / np.linalg.norm(x, axis=(1, 2), keepdims=True) + np.logaddexp.reduce(x, axis=1)[:, None],
    lambda x: x - x.mean(axis=0) + x.sum() / len(x) + x.sum(axis=0) / x.shape[0] + x.argmax(),
    lambda x: np.hstack([x.cumsum(axis=1), np.diff(x, axis=1), np.sort(x, axis=1), np.argsort(x, descending=True)]),
    lambda x: x.sum(axis=1) / x.shape[1] + np.sqrt(x.shape[1]) + x.shape[1] // 2 + x.size / len(x),
    lambda x: x.reshape(len(x) * x.shape[1], -1).reshape(x.shape[0], -1, 2).reshape(len(x), -1),
    lambda x: np.moveaxis(np.expand_dims(x, (1, -1)), 2, -1).squeeze(1).T.T + x.flatten()[0],
    lambda x: np.hstack(
        [x[:, 1:], x[:, :-2], x[:, ::2], x[:, ::-1], x[:, -3::-2], x[:, : x.shape[1] // 2], x[:, [0, -1]]]
    ),
    lambda x: x[:, :3].sum(axis=1) / x[:, :3].shape[1] + x[:, x.shape[1] - 1] + x[..., -1, :] + x[:, None][:, 0, 0],
    lambda x: np.hstack([x[:, [0, -1], [1, 2]], x[:, 0, [1, 3]], x[:, 0, MATRIX[:, 0] > 0.4]]),
    lambda x: x[..., None][:, [0, -1], :, [0, 0]].swapaxes(0, 1),
    lambda x: x[np.arange(len(x)), x[:, :, 0].argmax(axis=1)] + np.ones((x.shape[0], 1)),
    lambda x: x + np.broadcast_to(MATRIX[:, 0], (x.shape[0], 1, 4)) + np.full((len(x), 1, 1), 3.0),
    lambda x: np.take_along_axis(x, x.argmin(axis=1, keepdims=True), 1) + np.take(x, [1, 1, 0, 2], axis=2),
    lambda x: np.hstack([np.repeat(x, 2, axis=1), np.tile(x, (3, 1)), np.roll(x, -2, axis=1), np.flip(x, (1, 2))]),
    lambda x: np.repeat(x[:, :1], x.shape[1], axis=1) + np.broadcast_to(x[:, -1:], x.shape),
    lambda x: np.hstack(
        [np.pad(x, [(0, 0), (3, 2), (0, 0)], mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
    ),
    lambda x: np.pad(x, [(0, 0), (1, 0), (2, 1)], constant_values=3),
    lambda x: np.concatenate([*np.split(x, 2, axis=2)[::-1], *np.split(x, [1], axis=2)], axis=-1),
    lambda x: np.hstack(np.array_split(x, 3, axis=1)[::-1]),
    lambda x: x @ MATRIX + np.dot(x, MATRIX) + np.tensordot(x, MATRIX, 1) + (x @ MATRIX[:, 0])[..., None],
    lambda x: np.einsum("...sd,...td->...st", x, x) + np.einsum("nsd,d->ns", x, MATRIX[:, 1])[..., None],
    lambda x: np.triu(x @ x.mT, 1).sum(axis=1) + np.trace(x @ x.mT, 0, 1, 2)[:, None] + np.diagonal(x @ x.mT, 0, 1, 2),
    lambda x: np.full_like(x, 2) + np.zeros_like(x, shape=(len(x), 1, 4)) + x.copy().astype(np.float64),
    lambda x: np.hstack([ops.softmax(x, 1), ops.softmax(x), ops.log_softmax(x, 1), ops.sigmoid(50 * x), ops.erf(x)]),
    lambda x: np.exp(x - x.max(axis=2, keepdims=True)) / np.exp(x - x.max(axis=2, keepdims=True)).sum(1, keepdims=True),
    lambda x: ops.take_rows(MATRIX, (x > 0) * 2) + ops.segment_sum(x, (x[..., 0] > 0) * 1, 3).sum(axis=1),
    lambda x, ctx: md.Softmax()(md.GlobalAvgPool1D()(x, ctx), ctx),
    lambda x, ctx: ctx.add_loss(x.sum(axis=(1, 2))) or (x + ctx.normal(x.shape) if ctx.training else x),
    changed_in_place,
    in_heads,
]


@pytest.mark.parametrize("function", FREE, ids=source)
def test_numpy_means_the_same_at_any_batch_size_and_length(function, tmp_path):
    model = md.Sequential([md.Dense(4), Applying(function)], input_shape=(5, 2), seed=0)
    assert assert_right(model, tmp_path, (1, 1, 2), (3, 2, 2), (2, 8, 2)) == ["batch", "axis_1", 2]


FIXED = [
    lambda x: x + np.arange(x.shape[1])[:, None],
    lambda x: x / math.sqrt(x.shape[1]),
    lambda x: x / len(x[0]),
    lambda x: x if x.shape[1] > 4 else -x,
    lambda x: x * {5: 2}.get(x.shape[1], 3),
    lambda x: x * len(f"{x.shape[1]}"),
    lambda x: np.tril(np.ones((x.shape[1], x.shape[1]))) @ x,
    lambda x: sum(step for step in x.swapaxes(0, 1)),
    recurring,
]


@pytest.mark.parametrize("function", FIXED, ids=source)
def test_a_length_that_is_needed_as_a_plain_number_is_declared_fixed(function, tmp_path, capsys):
    model = md.Sequential([md.Dense(4), Applying(function)], input_shape=(5, 2), seed=0)
    assert assert_right(model, tmp_path, (1, 5, 2), (3, 5, 2)) == ["batch", 5, 2]
    assert "fixes axis 1 of x at 5, since Applying (model.layers.1)" in capsys.readouterr().err


def test_only_the_axis_that_is_needed_is_fixed(tmp_path):
    halves = Applying(lambda x: x[:, : x.shape[1] // 2] * int(x.shape[2]))
    layers = [md.Conv2D(2, 3, stride=2), md.ConvTranspose2D(2, 3, stride=2), md.Upsample2D(), halves]
    declared = assert_right(scrambled(layers, (7, 6, 1)), tmp_path, (2, 4, 6, 1), (1, 11, 6, 1))
    assert declared == ["batch", "axis_1", 6, 1]


def test_a_width_that_looks_like_a_batch_size_is_no_obstacle(tmp_path):
    assert_right(md.Sequential([md.Dense(422), md.Reshape((2, 211))], input_shape=2), tmp_path, (3, 2))


def through_a_view(x):
    y = x * 2
    view = y[:, 0]
    view += 1
    return y


def falling_back(x):
    try:
        return np.fft.fft(x).real
    except ValueError:
        return x


REFUSED = [
    (lambda x: np.linalg.pinv(x), r"np\.linalg\.pinv has no ONNX form"),
    (lambda x: x.sum(axis=1, where=x > 0), r"np\.sum with where= has no ONNX form"),
    (lambda x: np.maximum.accumulate(x, axis=1), r"np\.maximum\.accumulate has no"),
    (lambda x: x.astype(np.float16), "an array of float16"),
    (lambda x: x if x.sum() > 0 else -x, r"bool\(\), as in `if`"),
    (lambda x: np.asarray(x), r"np\.asarray"),
    (lambda x: x + x[x > 0].sum(), "a mask that depends on the values"),
    (lambda x: np.stack([row.T for row in x]), "a loop over the rows"),
    (lambda x: x if x.shape[0] == 32 else -x, "depends on the batch size"),
    (lambda x: x if len(x) == 1 else -x, "something else for a batch of 1 "),
    (lambda x: x * (2 if len(x) > 500 else 3), "something else for a batch of 1024"),
    (lambda x: x / math.sqrt(len(x)), "something else for a batch"),
    (lambda x: x + np.random.default_rng().random(), "draw no random numbers"),
    (lambda x, ctx: x + ctx.normal(x.shape), "draws random numbers when it predicts"),
    (lambda x, ctx: x + ctx.rng.random(), "draws random numbers when it predicts"),
    (lambda x: np.eye(4)[x.argmax(axis=-1)], "indexing a plain array"),
    (through_a_view, "after changing a view"),
    (falling_back, r"np\.fft\.fft has no"),
]


@pytest.mark.parametrize(("function", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_refusal_names_the_layer_and_the_cause_and_keeps_the_earlier_file(function, cause, tmp_path):
    model = md.Sequential([md.Dense(4), md.Sequential([Applying(function)]), md.Tanh()], input_shape=(5, 2))
    (path := tmp_path / "model.onnx").write_bytes(b"earlier")
    with pytest.raises(ValueError, match=rf"Cannot export Applying \(model\.layers\.1\.layers\.0\): .*{cause}"):
        export(model, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


class Counting(md.Layer):
    traceable, calls = True, 0

    def forward(self, x, ctx):
        self.calls += 1
        return x * self.calls


class Keeping(md.Layer):
    traceable = True

    def build(self, input_shape, rng):
        self.total = md.Parameter(np.zeros(input_shape), trainable=False)

    def forward(self, x, ctx):
        self.total.value += x.sum(axis=0)
        return x


@pytest.mark.parametrize(("kind", "cause"), [(Counting, "Counting.calls changes"), (Keeping, "assigns to a parameter")])
def test_a_layer_that_changes_as_it_predicts_is_refused_and_left_as_it_was(kind, cause, tmp_path):
    model = md.Sequential([layer := kind()], input_shape=3)
    before = dict(vars(layer))
    with pytest.raises(ValueError, match=cause):
        export(model, tmp_path / "model.onnx")
    assert vars(layer) == before


def test_a_layer_that_is_not_traceable_is_refused_even_if_a_closure_holds_it(tmp_path):
    cube = shared.Cube()
    with pytest.raises(ValueError, match=r"Applying .*calls Cube\(\), and it is not traceable"):
        export(md.Sequential([Applying(lambda x, ctx: cube(x, ctx))], input_shape=3), tmp_path / "model.onnx")


class Adapted(md.Conv1D):
    traceable = True

    def forward(self, x, ctx):
        return super().forward(x, ctx) * self.bias.value


class Twice(md.Sequential):
    traceable = True

    def forward(self, x, ctx):
        return super().forward(super().forward(x, ctx), ctx)


class Uncentred(md.LayerNorm):
    traceable = True

    def normalize(self, centred, variance, ctx):
        return centred * self.scale.value


class WithBackward(md.Layer):
    traceable = True

    def __init__(self):
        self.inner = md.Tanh()

    def forward(self, x, ctx):
        return 2 * self.inner.forward(x, ctx.child("inner", self.inner))

    def backward(self, grad, ctx):
        return self.inner.backward(2 * grad, ctx.child("inner", self.inner))


def test_parents_inner_layers_and_parameters_are_reached_by_any_route(tmp_path):
    first, table = md.Dense(4), md.Sequential([md.PositionEmbedding(12)], input_shape=(5, 4))
    tied = Applying(lambda x: (x + table[0].weights.value[: x.shape[1]]) @ first.weights.value.T)
    layers = [first, Adapted(4, 3, padding="same"), Twice([md.GRU(4, return_sequences=True)]), Uncentred()]
    model = scrambled([*layers, WithBackward(), tied], (5, 2))
    assert assert_right(model, tmp_path, (1, 1, 2), (3, 9, 2)) == ["batch", "axis_1", 2]
    file = onnx.load(tmp_path / "model.onnx")
    assert [node.op_type for node in file.graph.node].count("GRU") == 2
    assert [tuple(each.dims) for each in file.graph.initializer].count((2, 4)) == 1


class AttentionPool(md.Layer):
    traceable = stepwise = True
    return_sequences = False

    def __init__(self):
        self.score, self.window = md.Dense(1), md.Conv1D(4, 3, padding="same")

    def forward(self, x, ctx):
        scores = self.score(self.window(x, ctx), ctx)
        if ctx.real_steps is not None:
            scores = np.where(ctx.real_steps > 0, scores, -1e9)
        return (ops.softmax(scores, axis=1) * x).sum(axis=1)


def test_a_layer_reads_which_steps_are_real(tmp_path):
    model = scrambled([md.Embedding(9, 4, padding=0), AttentionPool()], (5,))
    declared = shared.assert_matches(model, tmp_path, [[1, 2, 0], [0, 0, 8]], [[0, 4, 5, 6, 7, 8, 0]])
    assert declared == (np.int64, ["batch", "axis_1"])


class Gated(md.Layer):
    rowwise = traceable = stepwise = True

    def __init__(self, hidden, units):
        self.gate, self.up, self.down = (md.Dense(size, bias=False) for size in (hidden, hidden, units))
        self.silu = md.SiLU()

    def forward(self, x, ctx):
        return self.down(self.silu(self.gate(x, ctx), ctx) * self.up(x, ctx), ctx)


@pytest.mark.parametrize("padding", [None, 0])
def test_a_llama_matches_at_any_length(padding, tmp_path):
    layers = [tokens := md.Embedding(9, 16, padding=padding)]
    for _ in range(2):
        attention = md.SelfAttention(4, causal=True, kv_heads=2, rotary=100, bias=False)
        layers += [md.Residual([md.RMSNorm(), attention]), md.Residual([md.RMSNorm(), Gated(24, 16)])]
    model = scrambled([*layers, md.RMSNorm(), md.Unembed(tokens)], (5,))
    declared = shared.assert_matches(model, tmp_path, [[3]], [[0, 0, 1, 2, 3, 4, 5], [8, 7, 6, 5, 4, 3, 0]])
    assert declared == (np.int64, ["batch", "axis_1"])
    assert [tuple(each.dims) for each in onnx.load(tmp_path / "model.onnx").graph.initializer].count((9, 16)) == 1
