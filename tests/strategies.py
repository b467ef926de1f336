"""Random layers, losses and arrays, found and configured without a list of classes.

Settings are drawn by the name of the constructor's argument, and a fitting input is found by trying.
"""

import inspect
import itertools
from dataclasses import dataclass

import numpy as np
from hypothesis import reject
from hypothesis import strategies as st

import minidl
from minidl import Conv2D, Dense, Flatten, Layer, Loss, Sequential, Tanh
from minidl.layers.containers import Container, only_moves_values
from minidl.layers.padding import ends_padded
from minidl.support import trees


def public(base):
    """Every subclass of `base` that `minidl` exports."""
    exported = [getattr(minidl, name) for name in minidl.__all__]
    return [each for each in exported if inspect.isclass(each) and issubclass(each, base) and each is not base]


#: The layers that take one array. test_several_arrays.py has the same contract for those that take a tuple.
LAYERS = [cls for cls in public(Layer) if cls is not minidl.CrossAttention]
LOSSES = [cls for cls in public(Loss) if cls is not minidl.Objective]
TAKE_TUPLES = [minidl.CrossAttention, minidl.RNN, minidl.GRU, minidl.LSTM]
SEEDS = st.integers(0, 2**32 - 1)
SIZES = st.integers(1, 5) | st.sampled_from([8, 9, 17])  # to both sides of a vector register's width
PAIRS = st.integers(1, 3) | st.tuples(st.integers(1, 4), st.integers(1, 4))
ANY_LAYER = st.deferred(lambda: st.sampled_from(LAYERS).flatmap(instances))
#: Any two of these give outputs that can be joined. Random layers seldom do.
SHAPE_KEEPING = st.deferred(lambda: st.sampled_from([Tanh, minidl.LayerNorm, minidl.Dropout]).flatmap(instances))
BRANCHES = SHAPE_KEEPING | st.lists(SHAPE_KEEPING, max_size=2) | ANY_LAYER
#: By the name of an argument, or by `Class.name` where a class gives it another meaning.
BY_NAME = {
    "units": SIZES,
    "filters": SIZES,
    "count": st.integers(1, 6),
    "kernel_size": PAIRS,
    "size": PAIRS,
    "stride": PAIRS,
    "padding": st.sampled_from(["valid", "same", 1, (0, 2)]),
    "Conv1D.padding": st.sampled_from(["valid", "same", "causal", 1, 3]),
    "MaxPool1D.padding": st.sampled_from(["valid", "same", "causal", 1]),
    "dilation": st.just(1) | PAIRS,
    "Conv1D.dilation": st.sampled_from([1, 1, 2]),
    "groups": st.sampled_from([1, 1, 2, 3]),
    "Embedding.padding": st.sampled_from([None, None, 0, 1]),
    "Embedding.size": SIZES,
    **dict.fromkeys(["Conv1D.kernel_size", "Conv1D.stride", "MaxPool1D.size", "MaxPool1D.stride"], st.integers(1, 4)),
    **dict.fromkeys(["return_sequences", "reverse", "causal", "bias", "exact"], st.booleans()),
    "heads": st.integers(1, 4),
    "kv_heads": st.sampled_from([None, None, 1, 2]),
    "rotary": st.sampled_from([None, 10.0]),
    "embedding": st.builds(minidl.Embedding, st.integers(2, 6), SIZES, padding=st.sampled_from([None, 0])),
    "dropout": st.sampled_from([0.0, 0.3]),
    "length": st.integers(5, 9),
    "index": st.sampled_from([0, -1, slice(1, None), slice(None, None, -2), [0], [1, 0, -1, 1]]),
    "axis": st.sampled_from([-1, 1, 2]),
    "branches": st.lists(BRANCHES, min_size=1, max_size=3),
    "merge": st.sampled_from(["concat", "add", "multiply"]),
    "shortcut": st.none() | BRANCHES,
    "shape": st.sampled_from([-1, (-1, 1), (2, -1), (1, -1, 2)]),
    "pixels": st.integers(0, 2),
    "rate": st.sampled_from([0.3, 0.0, 0.6]),
    "slope": st.sampled_from([0.2, 0.0, 0.01]),
    "eps": st.sampled_from([1e-2, 0.5]),
    "lr_scale": st.sampled_from([1.0, 0.5, 0.0]),
    "layers": st.lists(SHAPE_KEEPING | ANY_LAYER, min_size=1, max_size=2),
    "delta": st.sampled_from([0.3, 1.0, 2.5]),
    "label_smoothing": st.sampled_from([0.0, 0.2]),
    "class_weight": st.sampled_from([None, {0: 3.0}, {0: 0.5, 1: 2.0}]),
    "pos_weight": st.sampled_from([1.0, 2.5]),
    "from_logits": st.booleans(),
}


@st.composite
def instances(draw, cls):
    """An instance of a layer or loss class, with random settings."""
    settings = {}
    for name, argument in inspect.signature(cls).parameters.items():
        if (values := BY_NAME.get(f"{cls.__name__}.{name}", BY_NAME.get(name))) is not None:
            settings[name] = draw(values)
        else:
            assert argument.default is not argument.empty, f"Add {name!r}, of {cls.__name__}, to BY_NAME."
    if "groups" in settings:
        settings["filters"] *= settings["groups"]
    try:
        return cls(**settings)
    except ValueError:  # settings that do not go together, such as a pool's size and a margin as wide
        reject()


def randomize(layer, rng):
    """Move every weight and running statistic off its starting value, at which mistakes can hide."""
    for part in layer.state():
        if part.trainable:
            part.value += rng.normal(0, 0.2, part.value.shape)
        else:
            part.value += rng.uniform(0.1, 1, part.value.shape)


def takes_indices_from_input(layer):
    """Whether no Embedding inside is given numbers that other layers have computed."""
    if not isinstance(layer, Container):
        return True
    for path in layer.paths():
        first, *later = [*itertools.dropwhile(only_moves_values, path)] or [None]
        if any(each.takes_indices for each in later) or not takes_indices_from_input(first):
            return False
    return True


def fitted(layers, shape, rng):
    """A float64 model of copies of these layers with random weights, or None if they refuse the shape."""
    model = Sequential(layers, dtype="float64", seed=int(rng.integers(2**32))).copy()
    try:
        model.build_for(shape)
    except ValueError:
        return None
    if not takes_indices_from_input(model):  # indices can only come from the input: no layer gives whole numbers
        return None
    randomize(model, rng)
    return model


def in_float32(model):
    """A float32 model with the same layers, weights and random state."""
    twin = model.copy()
    for layer in twin.walk():
        vars(layer)["dtype"] = None
    twin.prepare(twin.input_shape, twin.rng, np.float32)
    return twin


def indices_for(model, shape, rng):
    """Indices that each table of the model has, with some padding at the ends of the rows if it has any."""
    tables = [layer for layer in model.walk() if isinstance(layer, minidl.Embedding)]
    paddings = sorted({table.padding for table in tables} - {None})
    x = rng.choice(sorted(set(range(min(table.count for table in tables))) - set(paddings)) or paddings, shape)
    for row in x.reshape(len(x), -1) if paddings else ():
        start, stop = np.sort(rng.integers(len(row) + 1, size=2))
        row[:start] = row[stop:] = paddings[0]
    try:
        model.check_input(x)
    except ValueError:  # such as padding that a Select has put in the middle
        reject()
    return x


@dataclass
class Case:
    """A built float64 model, a batch that it takes, and the mode to run it in."""

    model: Sequential
    x: np.ndarray
    training: bool
    seed: int

    def __repr__(self):
        shape = trees.mapped(np.shape, self.x)
        return f"Case({self.model!r}, x of shape {shape}, training={self.training}, seed={self.seed})"


@st.composite
def cases(draw, stacks, ties=True):
    """A `Case` of the layers that `stacks` draws, less any that cannot follow those before it."""
    layers, seed = draw(stacks), draw(SEEDS)
    rng = np.random.default_rng(seed)
    height, width, channels = draw(st.integers(1, 7)), draw(st.integers(1, 7)), draw(SIZES)
    match layers[0]:  # few widths suit these
        case minidl.Unembed(embedding=table):
            channels = table.size
        case minidl.SelfAttention(heads=heads, rotary=rotary):
            channels = heads * draw(st.integers(1, 3)) * (2 if rotary else 1)
        case Conv2D(groups=groups) | minidl.Conv1D(groups=groups):
            channels *= groups
    shapes = draw(st.permutations([(height, width, channels), (width, channels), (channels,)]))
    model, kept = None, []
    for layer in layers:
        if longer := next(filter(None, (fitted([*kept, layer], shape, rng) for shape in shapes)), None):
            model, kept = longer, [*kept, layer]
    if model is None:
        reject()
    shape = (draw(st.integers(3, 6)), *model.input_shape)
    if model.takes_indices:
        x = indices_for(model, shape, rng)
    elif ties and draw(st.booleans()):
        x = rng.integers(-1, 3, shape)  # tied maxima, and zeros for ReLU's kink
    else:
        x = rng.standard_normal(shape)
    return Case(model, x.astype(np.float32).astype(np.float64), draw(st.booleans()), seed)


def cases_of(cls, ties=True):
    """Cases of one layer of this class."""
    return cases(instances(cls).map(lambda layer: [layer]), ties)


@st.composite
def tuple_cases(draw, cls):
    """A `Case` of one built layer of this class, by itself, with a tuple of arrays."""
    layer, seed, n, steps = draw(instances(cls)), draw(SEEDS), draw(st.integers(1, 4)), draw(st.integers(1, 9))
    rng, layer.lr_scale = np.random.default_rng(seed), 1.0
    if cls is minidl.CrossAttention:
        shapes = [(draw(st.integers(1, 4)), layer.heads * draw(st.integers(1, 3))), (steps, draw(SIZES))]
        masks = [rng.integers(2, size=(n, steps)).astype(float)] * draw(st.booleans())
    else:
        layer.return_state = draw(st.booleans())
        shapes, masks = [(steps, draw(SIZES)), *[(layer.units,)] * layer.states], []
    x = (*(rng.standard_normal((n, *shape)).astype(np.float32).astype(float) for shape in shapes), *masks)
    layer.prepare(trees.row_shapes(x), rng, np.float64)
    randomize(layer, rng)
    return Case(layer, x, draw(st.booleans()), seed)


def sandwiched(case):
    """The case between learning layers, so that its input's gradient reaches a weight."""
    shape, rng = case.model.input_shape, np.random.default_rng(case.seed)
    if case.model.takes_indices:
        before = []
    elif len(shape) == 3:
        before = [Conv2D(shape[-1], 2, padding="same")]
    else:
        before = [Flatten(), Dense(int(np.prod(shape))), minidl.Reshape(shape)]
    summary = minidl.GlobalAvgPool1D() if ends_padded(case.model) else Flatten()
    layers = [*before, *case.model, summary, Dense(4), Tanh(), Dense(3)]
    model = Sequential(layers, input_shape=shape, dtype="float64", seed=case.seed)
    for layer in before:
        randomize(layer, rng)
    return Case(model, case.x, case.training, case.seed)


@st.composite
def loss_cases(draw, cls):
    """A loss, the layers that a model must end in to suit it, and scores and targets that it takes."""
    loss, rng = draw(instances(cls)), np.random.default_rng(draw(SEEDS))
    rows, width = draw(st.integers(1, 6)), draw(SIZES)
    scores = 2 * rng.standard_normal((rows, width))
    head = [] if getattr(loss, "from_logits", True) else [loss.activation()]
    candidates = [
        rng.standard_normal((rows, width)),
        rng.random((rows, width)),
        rng.integers(2, size=(rows, width)),
        rng.dirichlet(np.ones(width), rows),
        rng.integers(width, size=rows),
    ]
    for i in draw(st.permutations(range(len(candidates)))):
        try:
            loss.check_targets(candidates[i], (width,))
        except ValueError:
            continue
        return loss, head, scores, candidates[i], draw(st.sampled_from([None, rng.uniform(0.1, 2, rows)]))
    reject()


def both_passes(model, x, training=False, seed=0):
    """The outputs, the upstream gradient, and the gradients of the input and parameters, by the open loop."""
    ctx = minidl.Context(training, seed).child(0, model)
    rng = np.random.default_rng(seed)

    def read_only(array):
        array = array.astype(model.dtype)
        array.flags.writeable = False
        return array

    y = model.forward(trees.mapped(read_only, x), ctx)
    upstream = trees.mapped(lambda each: read_only(rng.standard_normal(each.shape)), y)
    return y, upstream, [model.backward(upstream, ctx), *(each.grad for each in model.parameters())]


def assert_close(got, expected, tolerance):
    """Each array has the expected shape, and is within `tolerance` of its largest value, or of 1."""
    assert len(got) == len(expected)
    for i, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        assert np.shape(ours) == np.shape(theirs)
        atol = tolerance * max(1, np.abs(theirs).max())
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol, equal_nan=False, err_msg=f"array {i}")


@st.composite
def sequence_stacks(draw, *, summarised=False, keeps_steps=False, causal=False, depth=0):
    """Layers that take sequences of four features to others, or if `summarised` to one vector each."""
    keeps_steps, small = keeps_steps or causal, st.integers(1, 4)
    reverse, recurrent = st.just(False) if causal else st.booleans(), [minidl.RNN, minidl.GRU, minidl.LSTM]
    paddings = ["causal"] if causal else ["same", "causal"] if keeps_steps else ["same", "causal", "valid", 0, 1]
    window = {"stride": st.just(1) if keeps_steps else st.integers(1, 3), "padding": st.sampled_from(paddings)}
    four, yes, one_or_two = st.just(4), st.just(True), st.sampled_from([1, 2])
    attention = {"kv_heads": st.sampled_from([None, 1]), "rotary": BY_NAME["rotary"], "bias": st.booleans()}
    kinds = [
        st.builds(minidl.Conv1D, four, small, dilation=one_or_two, groups=one_or_two, bias=st.booleans(), **window),
        st.builds(minidl.MaxPool1D, st.integers(2, 3), **window),
        st.builds(minidl.SelfAttention, one_or_two, causal=yes if causal else st.booleans(), **attention),
        st.one_of(st.builds(cls, four, return_sequences=yes, reverse=reverse) for cls in recurrent),
        st.builds(minidl.PositionEmbedding, st.just(20)),
        st.builds(Dense, four) | st.builds(minidl.LayerNorm, eps=st.just(0.1)) | st.builds(Tanh),
        st.builds(minidl.RMSNorm, eps=st.just(0.1)) | st.builds(minidl.SiLU),
    ]
    if depth < 2:
        inner = sequence_stacks(keeps_steps=True, causal=causal, depth=depth + 1)
        kinds += [
            st.builds(
                Sequential, sequence_stacks(keeps_steps=keeps_steps, causal=causal, depth=2), dtype=st.just("float64")
            ),
            st.builds(minidl.Residual, inner, shortcut=st.none() | inner),
            st.builds(minidl.Parallel, st.tuples(inner, inner | st.just([])), merge=st.just("multiply")),
        ]
    layers = draw(st.lists(st.sampled_from(kinds).flatmap(lambda kind: kind), min_size=1, max_size=2 if depth else 3))
    if summarised:
        last = st.builds(minidl.GlobalAvgPool1D) | st.one_of(
            st.builds(cls, small, reverse=reverse) for cls in recurrent
        )
        layers.append(draw(last | st.builds(minidl.Parallel, st.tuples(last, last))))
    return layers
