"""ONNX files with several inputs and outputs."""

import numpy as np
import pytest

import minidl as md
from minidl.support import trees

onnx = pytest.importorskip("onnx")
runner = pytest.importorskip("edges.onnx_runner")
export = pytest.importorskip("minidl.onnx").export
shared = pytest.importorskip("edges.test_onnx")
on_numpy, scrambled, exported = shared.on_numpy, shared.scrambled, shared.exported

TOKENS = np.array([[1, 2, 3, 0, 0, 0], [0, 0, 4, 5, 6, 7], [0, 8, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0]])


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape)


def assert_right(model, folder, output_names, *batches):
    """Returns what the file says of its inputs."""
    declared = runner.declared_inputs(path := exported(model, folder))
    for x in batches:
        pairs = zip(declared.items(), trees.leaves(x), strict=True)
        found = runner.run_named(path, {name: np.asarray(each, dtype) for (name, (dtype, _)), each in pairs})
        assert [*found] == output_names
        for y, expected in zip(found.values(), trees.leaves(model.predict(x)), strict=True):
            assert y.shape == expected.shape
            np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-5)
    return declared


def test_two_inputs_and_two_heads_are_named_by_their_keys(tmp_path):
    photo = [md.Select("photo"), md.Conv2D(4, 3), md.GlobalAvgPool2D()]
    heads = md.Parallel({"kind": [md.Dense(5), md.Softmax()], "price": md.Dense(1)})
    layers = [md.Parallel([photo, [md.Select("facts"), md.Standardize()]]), md.Dense(8), md.ReLU(), heads]
    model = scrambled(layers, {"photo": (6, 6, 3), "facts": (3,)})
    batches = [{"photo": normal(n, *size, 3), "facts": normal(n, 3)} for n, size in [(1, (6, 6)), (4, (3, 9))]]
    assert assert_right(model, tmp_path, ["kind", "price"], *batches) == {
        "photo": (np.float32, ["batch", "photo_axis_1", "photo_axis_2", 3]),
        "facts": (np.float32, ["batch", 3]),
    }


def test_each_input_has_its_own_type_and_nested_outputs_join_their_keys(tmp_path):
    times = 1.7e9 + np.arange(4.0)[:, None]
    words = [md.Select(0), md.Embedding(9, 2, padding=0), md.GlobalAvgPool1D()]
    rest = md.Parallel({"when": [md.Select(1), md.Standardize().adapt(times)], "same": md.Select(2)})
    model = md.Sequential([md.Parallel([words, rest], merge=None)], input_shape=((3,), (1,), (2,)), dtype="float64")
    declared = assert_right(model, tmp_path, ["y_0", "y_1_when", "y_1_same"], (TOKENS, times, normal(4, 2)))
    assert {name: dtype for name, (dtype, _) in declared.items()} == {"x_0": "i8", "x_1": "f8", "x_2": "f4"}


def test_a_name_for_two_arrays_is_refused(tmp_path):
    model = md.Sequential([md.Parallel({"a": [md.Select("a"), md.Tanh()]})], input_shape={"a": (2,)})
    with pytest.raises(ValueError, match="'a' is both"):
        export(model, tmp_path / "model.onnx")
    model = md.Sequential([md.Parallel({"a_0": [], "a": md.Parallel([[]], merge=None)})], input_shape=2)
    with pytest.raises(ValueError, match="a name of its own"):
        export(model, tmp_path / "model.onnx")


@pytest.mark.parametrize("index", [0, -1])
def test_select_finds_the_first_or_last_real_step(index, tmp_path):
    model = scrambled([md.Embedding(9, 4, padding=0), md.Dense(3), md.Select(index, axis=1)], (5,))
    assert assert_right(model, tmp_path, ["y"], TOKENS, TOKENS[:1, :1])["x"] == (np.int64, ["batch", "axis_1"])


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(("kind", "reverse"), [(md.RNN, False), (md.GRU, True), (md.LSTM, False), (md.LSTM, True)])
def test_recurrent_layers_take_and_give_states(kind, reverse, is_padded, tmp_path):
    count = kind.states
    steps = [md.Select(0), md.Embedding(9, 2, padding=0 if is_padded else None)]
    given = md.Parallel([steps, *[md.Select(1 + i) for i in range(count)]], merge=None)
    layer = kind(3, return_sequences=True, return_state=True, reverse=reverse)
    model = scrambled([given, layer], ((5,), *[(3,)] * count))
    state = normal(count, 4, 3)
    assert_right(model, tmp_path, ["y_0", "y_1", "y_2"][: 1 + count], (TOKENS, *state), (TOKENS[:1, :2], *state[:, :1]))


def test_a_memory_and_its_mask_are_free_together(tmp_path):
    model = scrambled([md.CrossAttention(2)], ((5, 4), (5, 3), (5,)))
    declared = assert_right(model, tmp_path, ["y"], (normal(4, 2, 4), normal(4, 6, 3), TOKENS > 0))
    assert [shape[1] for _, shape in declared.values()] == ["x_0_axis_1", "x_1_axis_1", "x_2_axis_1"]


class Translator(md.Layer):
    rowwise = traceable = stepwise = takes_indices = True

    def __init__(self):
        self.source, self.target = md.Embedding(9, 8, padding=0), md.Embedding(9, 8, padding=0)
        self.positions, self.norm = md.PositionEmbedding(12), md.LayerNorm()
        self.encoder = md.Residual([md.LayerNorm(), md.SelfAttention(2)])
        self.decoder, self.across = md.SelfAttention(2, causal=True), md.CrossAttention(2)
        self.scores = md.Unembed(self.target)

    def forward(self, x, ctx):
        source, target = x
        memory = self.encoder(self.positions(self.source(source, ctx), ctx), ctx)
        y = self.positions(self.target(target, ctx), ctx)
        y = y + self.decoder(y, ctx)
        y = y + self.across((self.norm(y, ctx), memory, source != 0), ctx)
        return self.scores(y, ctx)


@pytest.mark.parametrize("lengths", [(5, 5), (6, 4)])
def test_an_encoder_and_decoder_match_at_any_two_lengths(lengths, tmp_path):
    model = scrambled([Translator()], tuple((length,) for length in lengths))
    batches = [(TOKENS, TOKENS[::-1, :3]), (TOKENS, TOKENS[[1, 2, 0, 0]]), (TOKENS[:1, :1], TOKENS[1:2])]
    assert assert_right(model, tmp_path, ["y"], *batches) == {
        "x_0": (np.int64, ["batch", "x_0_axis_1"]),
        "x_1": (np.int64, ["batch", "x_1_axis_1"]),
    }
