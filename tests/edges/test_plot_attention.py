import pickle
import threading

import numpy as np
import pytest

pytest.importorskip("matplotlib")

from matplotlib import pyplot as plt

import minidl as md

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as a layout that collapses
X = np.random.default_rng(0).standard_normal((2, 5, 4))


@pytest.fixture(autouse=True)
def no_windows(own_registry):
    plt.switch_backend("agg")
    yield
    plt.close("all")


def maps(figure):
    figure.draw_without_rendering()
    return np.array([axes.images[0].get_array() for axes in figure.axes])


def labels(axes):
    return [[text.get_text() for text in axis.get_ticklabels()] for axis in (axes.yaxis, axes.xaxis)]


def by_the_formula(layer, steps):
    q, k, _ = (steps @ layer.weights.value + layer.bias.value).reshape(len(steps), 3, layer.heads, -1).swapaxes(0, 1)
    powers = np.exp(np.einsum("ihd,jhd->hij", q, k) / np.sqrt(q.shape[2]))
    powers = np.tril(powers) if layer.causal else powers
    return powers / powers.sum(axis=2, keepdims=True)


def reader():
    layers = [md.Embedding(9, 4, padding=0, weight_init="normal"), md.Residual([md.SelfAttention(2, rotary=100)])]
    return md.Sequential(layers, input_shape=(5,), seed=0)


def translator():
    class Translator(md.Layer):
        rowwise = traceable = True

        def __init__(self):
            self.words = md.Embedding(9, 4, padding=0, weight_init="normal")
            self.read, self.consult = md.SelfAttention(1), md.CrossAttention(2)

        def forward(self, x, ctx):
            memory = self.read(self.words(x[0], ctx), ctx)
            return self.consult((self.words(x[1], ctx), memory, x[0] != 0), ctx)

    return md.Sequential([Translator()], input_shape=((5,), (3,)), seed=0)


@pytest.mark.parametrize("causal", [False, True])
def test_each_head_is_a_map_of_its_weights_on_the_first_row(causal, backend):
    layer = md.SelfAttention(2, causal=causal, dropout=0.5)
    model = md.Sequential([md.Tanh(), md.Residual([layer])], input_shape=(5, 4), seed=0)
    figure = md.plot.attention(model, X)
    np.testing.assert_allclose(maps(figure), by_the_formula(layer, np.tanh(X[0])), atol=1e-6)
    assert [axes.get_title() for axes in figure.axes] == [f"layers.1.layers.0, head {head}" for head in (0, 1)]


def test_each_call_inside_a_users_layer_is_drawn_with_its_real_input_at_a_new_length():
    class Doubled(md.SelfAttention):
        def forward(self, x, ctx):
            return super().forward(2 * x, ctx)

    class Twice(md.Layer):
        rowwise = True

        def __init__(self):
            self.inner, self.last = Doubled(1), md.SelfAttention(1)

        def forward(self, x, ctx):
            steps = np.cos(x)
            steps += self.last(steps, ctx)
            return steps + self.inner(x, ctx) + self.inner(np.sin(x), ctx)

    model = md.Sequential([Twice()], input_shape=(3, 4), seed=0)
    calls = (model[0].last, np.cos(X[0])), (model[0].inner, 2 * X[0]), (model[0].inner, 2 * np.sin(X[0]))
    expected = [by_the_formula(layer, steps)[0] for layer, steps in calls]
    np.testing.assert_allclose(maps(md.plot.attention(model, X)), expected, atol=1e-5)


@pytest.mark.parametrize("padded", [[3, 1, 4, 0, 0], [0, 3, 1, 4, 0]])
def test_padding_is_left_out(padded):
    figure = md.plot.attention(reader(), [padded], ["$\\nonsense{$", "b", 7])
    np.testing.assert_allclose(maps(figure), maps(md.plot.attention(reader(), [[3, 1, 4]])), atol=1e-6)
    assert labels(figure.axes[1]) == 2 * [["$\\nonsense{$", "b", "7"]]


def test_cross_attention_has_the_real_steps_and_the_labels_of_each_sequence():
    model, padded = translator(), (np.array([[3, 1, 4, 5, 0]]), np.array([[2, 7, 0]]))
    figure = md.plot.attention(model, padded, "xy", "abcd", layer=model[0].consult)
    bare = md.plot.attention(model, (padded[0][:, :4], padded[1][:, :2]), layer=model[0].consult)
    np.testing.assert_allclose(maps(figure), maps(bare), atol=1e-6)
    np.testing.assert_allclose(maps(figure).sum(axis=2), np.ones((2, 2)), atol=1e-6)
    assert labels(figure.axes[0]) == [list("xy"), list("abcd")]
    assert [axes.images[0].get_array().shape for axes in md.plot.attention(model, padded).axes] == [
        (4, 4),
        *2 * [(2, 4)],
    ]
    with pytest.raises(ValueError, match=r"layers.0.read has 4 queries.* 2 labels.*layer="):
        md.plot.attention(model, padded, "xy")


def test_many_heads_and_steps_are_thinned_out():
    model = md.Sequential([md.SelfAttention(4, kv_heads=2)], input_shape=(100, 4), seed=0)
    figure = md.plot.attention(model, np.ones((1, 100, 4)), [f"word {step}" for step in range(100)], count=3)
    assert maps(figure).shape == (3, 100, 100)
    assert figure.get_suptitle() == "Attention of 3 of the 4 heads"
    assert labels(figure.axes[0])[0][:2] == ["word 0", "word 4"]


def test_it_draws_in_the_axes_given():
    figure, axes = plt.subplots(1, 2)
    assert md.plot.attention(reader(), [[3, 1]], ax=axes) is figure
    assert maps(figure).shape == (2, 2, 2)


def test_what_another_thread_predicts_meanwhile_is_not_drawn():
    class Interrupted(md.Layer):
        def forward(self, x, ctx):
            if len(x) == 1:
                other = threading.Thread(target=model.predict, args=[np.ones((3, 2, 4))])
                other.start()
                other.join()
            return x

    model = md.Sequential([Interrupted(), md.SelfAttention(1)], input_shape=(5, 4), seed=0)
    assert maps(md.plot.attention(model, X[:1])).shape == (1, 5, 5)


@pytest.mark.parametrize(
    ("x", "settings", "message"),
    [
        ([[3, 99]], {}, "99"),
        ([[0, 0]], {}, "all padding"),
        ([[3, 1]], {"keys": "abc"}, "has 2 keys"),
        ([[3, 1]], {"layer": md.SelfAttention(2)}, "ran no SelfAttention"),
        ([[3, 1]], {"layer": 1}, "layer"),
        ([[3, 1]], {"count": 0}, "count"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_trace(x, settings, message):
    model = reader()
    with pytest.raises(ValueError, match=message):
        md.plot.attention(model, x, **settings)
    assert not plt.get_fignums()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict([[3, 1]]), reader().predict([[3, 1]]))


def test_a_model_needs_weights_and_attention():
    with pytest.raises(ValueError, match="no weights yet"):
        md.plot.attention(md.Sequential([md.SelfAttention(1)]), X)
    with pytest.raises(ValueError, match="ran no SelfAttention"):
        md.plot.attention(md.Sequential([md.Dense(1)], input_shape=(5, 4)), X)
