"""Values, gradients and whole trajectories against PyTorch."""

import math

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from strategies import (
    LAYERS,
    LOSSES,
    TAKE_TUPLES,
    assert_close,
    both_passes,
    cases_of,
    in_float32,
    loss_cases,
    public,
    sandwiched,
    tuple_cases,
)

import minidl
from minidl import (
    SGD,
    Adam,
    AdamW,
    BatchNorm,
    Context,
    CosineDecay,
    CrossEntropy,
    Dense,
    OneCycle,
    QuadraticCost,
    RMSprop,
    Sequential,
    Softmax,
    StepDecay,
    Tanh,
)
from minidl.support import trees

torch = pytest.importorskip("torch")
F, schedulers = torch.nn.functional, torch.optim.lr_scheduler


class Twin:
    """A minidl model's arithmetic in PyTorch, in float64. Each method is named after the layer it mirrors."""

    def __init__(self, model, training=False, rng=0):
        self.model, self.training, self.ctx = model, training, Context(training, rng)
        self.tensors = {part: torch.tensor(part.value, requires_grad=part.trainable) for part in model.state()}
        self.parameters = [self.tensors[parameter] for parameter in model.parameters()]

    def __call__(self, x, layer=None, frozen=False):
        layer = self.model if layer is None else layer
        self.frozen = frozen or layer.lr_scale == 0
        own = [self.tensors[part] for _, part in layer.parts() if isinstance(part, minidl.Parameter)]
        return getattr(self, type(layer).__name__)(trees.mapped(torch.as_tensor, x), layer, *own)

    def in_turn(self, x, layers, frozen):
        for inner in layers:
            x = self(x, inner, frozen)
        return x

    def Sequential(self, x, layer):
        return self.in_turn(x, layer.layers, self.frozen)

    def Residual(self, x, layer):
        frozen = self.frozen
        return self.in_turn(x, layer.layers, frozen) + self.in_turn(x, layer.shortcut or [], frozen)

    def Parallel(self, x, layer):
        frozen = self.frozen
        outputs = [self.in_turn(x, branch, frozen) for branch in layer.branches]
        if layer.merge == "concat":
            return torch.cat(outputs, -1)
        return sum(outputs) if layer.merge == "add" else math.prod(outputs)

    def Select(self, x, layer):
        picked = torch.tensor(np.array(np.arange(x.shape[layer.axis])[layer.index]))
        y = x.index_select(layer.axis, picked.reshape(-1))
        return y if picked.ndim else y.squeeze(layer.axis)

    def recurrent(self, kind, x, layer, weights, recurrent_weights, biases, order):
        """`order` is where each of PyTorch's gates is among ours."""
        names = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"]
        theirs = [torch.cat([a.chunk(len(order))[i] for i in order]) for a in (weights.T, recurrent_weights.T, *biases)]
        module, given = kind(len(weights), layer.units, batch_first=True), dict(zip(names, theirs, strict=True))
        x, *start = x if isinstance(x, tuple) else [x]
        start = None if not start else start[0][None] if len(start) == 1 else tuple(each[None] for each in start)
        y, last = torch.func.functional_call(module, given, (x.flip(1) if layer.reverse else x, start))
        y = y[:, -1] if not layer.return_sequences else y.flip(1) if layer.reverse else y
        return (y, *(each[0] for each in trees.leaves(last))) if layer.return_state else y

    def RNN(self, x, layer, weights, recurrent_weights, bias):
        return self.recurrent(torch.nn.RNN, x, layer, weights, recurrent_weights, [bias, 0 * bias], [0])

    def GRU(self, x, layer, weights, recurrent_weights, bias):
        return self.recurrent(torch.nn.GRU, x, layer, weights, recurrent_weights, bias, [1, 0, 2])

    def LSTM(self, x, layer, weights, recurrent_weights, bias):
        return self.recurrent(torch.nn.LSTM, x, layer, weights, recurrent_weights, [bias, 0 * bias], [0, 1, 2, 3])

    def linear(self, x, layer, prefix=""):
        bias = getattr(layer, prefix + "bias")
        return F.linear(x, self.tensors[getattr(layer, prefix + "weights")].T, bias and self.tensors[bias])

    def attention(self, layer, q, k, v, **options):
        if self.training and layer.dropout:  # with the identity for values, PyTorch gives its attention weights
            identity = torch.eye(k.shape[2], dtype=k.dtype).expand(*k.shape[:3], -1)
            weights = F.scaled_dot_product_attention(q, k, identity, enable_gqa=True, **options)
            mixed = self.Dropout(weights, minidl.Dropout(layer.dropout)) @ v.repeat_interleave(
                len(q[0]) // len(v[0]), 1
            )
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
        return self.linear(mixed.transpose(1, 2).flatten(2), layer, "output_")

    def SelfAttention(self, x, layer, *_):
        size, kv_heads = x.shape[2] // layer.heads, layer.kv_heads or layer.heads
        q, k, v = by_head(self.linear(x, layer), size).split([layer.heads, kv_heads, kv_heads], 1)
        if layer.rotary:  # as a product of complex numbers
            speeds = layer.rotary ** -(torch.arange(0, size, 2).double() / size)
            turns = torch.exp(1j * torch.arange(x.shape[1]).double().outer(speeds))
            q, k = (torch.complex(*each.chunk(2, -1)) * turns for each in (q, k))
            q, k = (torch.cat([each.real, each.imag], -1) for each in (q, k))
        return self.attention(layer, q, k, v, is_causal=layer.causal)

    def CrossAttention(self, inputs, layer, *_):
        x, memory, *real = inputs
        size = x.shape[2] // layer.heads
        k, v = by_head(self.linear(memory, layer, "memory_"), size).chunk(2, 1)
        mask = real[0][:, None, None] > 0 if real else None
        return self.attention(layer, by_head(self.linear(x, layer), size), k, v, attn_mask=mask)

    def Unembed(self, x, layer):
        return F.linear(x, self.tensors[layer.embedding.weights])

    def RMSNorm(self, x, layer, scale):
        return F.rms_norm(x, x.shape[-1:], scale, layer.eps)

    def SiLU(self, x, layer):
        return F.silu(x)

    def PositionEmbedding(self, x, layer, weights):
        return x + F.embedding(torch.arange(x.shape[1]), weights)

    def Conv1D(self, x, layer, weights, bias=None):
        x = F.pad(x.mT, margins(x.shape[1], layer.kernel_size, layer.stride, layer.padding, layer.dilation))
        return F.conv1d(x, weights.permute(2, 1, 0), bias, layer.stride, 0, layer.dilation, layer.groups).mT

    def MaxPool1D(self, x, layer):
        x = F.pad(x.mT, margins(x.shape[1], layer.size, layer.stride, layer.padding), value=-math.inf)
        return F.max_pool1d(x, layer.size, layer.stride).mT

    def GlobalAvgPool1D(self, x, layer):
        return F.adaptive_avg_pool1d(x.mT, 1).flatten(1)

    def ConvTranspose2D(self, x, layer, weights, bias=None):
        x, weights = x.movedim(-1, 1), pytorch_kernel(weights)
        if not isinstance(layer.padding, str):
            return F.conv_transpose2d(x, weights, bias, layer.stride, layer.padding).movedim(1, -1)
        edges = []  # Keras's sizes: what the patches overlap by is cut off for "same", and a gap is filled
        for size, stride in zip(layer.size, layer.stride, strict=True):
            overlap = max(size - stride, 0) * (layer.padding == "same")
            edges = [-(overlap // 2), max(stride - size, 0) - (overlap - overlap // 2), *edges]
        return F.pad(F.conv_transpose2d(x, weights, None, layer.stride), edges).movedim(1, -1) + (
            0 if bias is None else bias
        )

    def Upsample2D(self, x, layer):
        return F.interpolate(x.movedim(-1, 1), scale_factor=layer.size).movedim(1, -1)

    def RandomFlip(self, x, layer):
        if not self.training:
            return x
        draws = self.ctx.uniform((len(x),))
        return torch.stack([image.flip(1) if draw < 0.5 else image for image, draw in zip(x, draws, strict=True)])

    def Dense(self, x, layer, weights, bias=None):
        return F.linear(x, weights.T, bias)

    def Conv2D(self, x, layer, weights, bias=None):
        y = F.conv2d(padded(x, layer), pytorch_kernel(weights), bias, layer.stride, 0, layer.dilation, layer.groups)
        return y.movedim(1, -1)

    def MaxPool2D(self, x, layer):
        return F.max_pool2d(padded(x, layer, -math.inf), layer.size, layer.stride).movedim(1, -1)

    def AvgPool2D(self, x, layer):
        total, count = (F.avg_pool2d(padded(a, layer), layer.size, layer.stride) for a in (x, x * 0 + 1))
        return (total / count).movedim(1, -1)

    def GlobalAvgPool2D(self, x, layer):
        return F.adaptive_avg_pool2d(x.movedim(-1, 1), 1).flatten(1)

    def Flatten(self, x, layer):
        return x.reshape(len(x), -1)

    def Reshape(self, x, layer):
        return x.reshape(len(x), *layer.shape)

    def Embedding(self, x, layer, weights):
        if layer.padding is not None:
            reject()  # PyTorch has no such promise. test_padding.py holds padded rows equal to unpadded ones
        return F.embedding(x.long(), weights)

    def BatchNorm(self, x, layer, scale, offset, mean, variance, steps):
        rows, learning = x.reshape(-1, x.shape[-1]), self.training and not self.frozen
        return F.batch_norm(rows, mean, variance, scale, offset, learning, eps=layer.eps).reshape(x.shape)

    def LayerNorm(self, x, layer, scale, offset):
        return F.layer_norm(x, x.shape[-1:], scale, offset, layer.eps)

    def Standardize(self, x, layer, mean, remainder, spread, rows_seen):
        return (x - mean - remainder) / spread

    def Dropout(self, x, layer):
        if not self.training:
            return x
        return x * torch.tensor(self.ctx.uniform(x.shape) >= layer.rate) / (1 - layer.rate)

    def RandomShift(self, x, layer):
        if not self.training:
            return x
        reach, (_, height, width, _) = layer.pixels, x.shape
        corners = 2 * reach - (self.ctx.uniform((len(x), 2)) * (2 * reach + 1)).astype(int)
        framed = F.pad(x, (0, 0, reach, reach, reach, reach))
        return torch.stack([framed[n, i : i + height, j : j + width] for n, (i, j) in enumerate(corners)])

    def Sigmoid(self, x, layer):
        return x.sigmoid()

    def Softmax(self, x, layer):
        return x.softmax(-1)

    def Tanh(self, x, layer):
        return x.tanh()

    def ReLU(self, x, layer):
        return x.relu()

    def LeakyReLU(self, x, layer):
        return F.leaky_relu(x, layer.slope)

    def GELU(self, x, layer):
        return F.gelu(x, approximate="none" if layer.exact else "tanh")


def by_head(x, size):
    return x.unflatten(2, (-1, size)).transpose(1, 2)


def pytorch_kernel(weights):
    return weights.permute(3, 2, 0, 1).clone(memory_format=torch.contiguous_format)


def margins(length, size, stride, padding, dilation=1):
    """With Keras's "same", which PyTorch has only for a stride of 1."""
    size += (size - 1) * (dilation - 1)
    total = max((math.ceil(length / stride) - 1) * stride + size - length, 0)
    named = {"valid": [0, 0], "same": [total // 2, total - total // 2], "causal": [size - 1, 0]}
    return named.get(padding, [padding, padding])


def padded(x, layer, value=0.0):
    """Channels first, and with margins."""
    paddings = layer.padding if isinstance(layer.padding, tuple) else [layer.padding] * 2
    rows, columns = map(margins, x.shape[1:3], layer.size, layer.stride, paddings, layer.dilation, strict=True)
    return F.pad(x.movedim(-1, 1), columns + rows, value=value)


def torch_loss(loss, scores, targets, sample_weight=None):
    """The loss of the scores before any final activation."""
    targets = torch.tensor(targets)
    weights = torch.tensor(np.ones(len(targets)) if sample_weight is None else sample_weight)
    if not isinstance(loss, CrossEntropy):
        targets = targets.double().reshape(scores.shape)
    match type(loss).__name__:
        case "MeanSquaredError":
            losses = F.mse_loss(scores, targets, reduction="none")
        case "QuadraticCost":
            losses = F.mse_loss(scores, targets, reduction="none").sum(1) / 2
        case "MeanAbsoluteError":
            losses = F.l1_loss(scores, targets, reduction="none")
        case "Huber":
            losses = F.huber_loss(scores, targets, reduction="none", delta=loss.delta)
        case "BinaryCrossEntropy":
            positive = scores.new_tensor(loss.pos_weight)
            losses = F.binary_cross_entropy_with_logits(scores, targets, pos_weight=positive, reduction="none")
        case "CrossEntropy":
            rows = F.one_hot(targets, scores.shape[1]).double() if targets.ndim == 1 else targets.double()
            losses = F.cross_entropy(scores, rows, label_smoothing=loss.label_smoothing, reduction="none")
            by_class = [(loss.class_weight or {}).get(c, 1.0) for c in range(scores.shape[1])]
            weights = weights * (rows @ rows.new_tensor(by_class))
    return losses.reshape(len(scores), -1).mean(1) @ weights / weights.sum()


def arrays(tensors):
    return [tensor.detach().numpy() for tensor in tensors]


def gradients(value, tensors):
    return arrays(torch.autograd.grad(value, tensors, materialize_grads=True))


@pytest.mark.parametrize("cls", LAYERS)
@settings(max_examples=20)
@given(data=st.data())
def test_layer_in_float64(cls, data):
    case = data.draw(cases_of(cls))
    twin, x = Twin(case.model, case.training, case.seed), torch.tensor(case.x, requires_grad=True)
    y, upstream, grads = both_passes(case.model, case.x, case.training, case.seed)
    theirs = twin(x)
    expected = gradients((theirs * torch.tensor(upstream)).sum(), [x, *twin.parameters])
    assert_close([y, *grads], [*arrays([theirs]), *expected], 1e-11)


@pytest.mark.parametrize("cls", TAKE_TUPLES)
@settings(max_examples=20)
@given(data=st.data())
def test_layer_of_several_arrays(cls, data):
    case = data.draw(tuple_cases(cls))
    twin = Twin(case.model, case.training, case.seed)
    x = tuple(torch.tensor(each, requires_grad=True) for each in case.x)
    y, upstream, (x_grads, *grads) = both_passes(case.model, case.x, case.training, case.seed)
    theirs = trees.leaves(twin(x))
    total = sum((each * torch.tensor(grad)).sum() for each, grad in zip(theirs, trees.leaves(upstream), strict=True))
    expected = [*arrays(theirs), *gradients(total, [*x, *twin.parameters])]
    assert_close([*trees.leaves(y), *x_grads, *grads], expected, 1e-11)


@pytest.mark.parametrize("cls", LAYERS)
@settings(max_examples=6)
@given(data=st.data())
def test_layer_in_a_float32_model(cls, backend, data):
    case = sandwiched(data.draw(cases_of(cls, ties=False)))
    model, y = in_float32(case.model), np.random.default_rng(case.seed).standard_normal((len(case.x), 3))
    twin = Twin(case.model, case.training, case.model.rng)
    expected = gradients(torch_loss(QuadraticCost(), twin(case.x), y), twin.parameters)
    assert_close(model.gradients(case.x, y, loss=QuadraticCost(), training=case.training), expected, 2e-5)
    assert_close([model.predict(case.x)], arrays([Twin(case.model)(case.x)]), 2e-5)


@pytest.mark.parametrize("cls", LOSSES)
@settings(max_examples=12)
@given(data=st.data())
def test_loss_in_a_model(cls, backend, data):
    loss, head, x, targets, weights = data.draw(loss_cases(cls))
    exact = Sequential([Dense(x.shape[1]), *head], input_shape=x.shape[1:], dtype="float64", seed=0)
    twin = Twin(exact[:1])
    value = torch_loss(loss, twin(x), targets, weights)
    expected = [value.item(), *gradients(value, twin.parameters)]
    assert loss(exact.predict(x), targets, weights)[0] == pytest.approx(value.item(), rel=1e-10)
    for model, tolerance in ((exact, 1e-12), (in_float32(exact), 2e-5)):
        figures = model.evaluate(x, targets, loss=loss, sample_weight=weights)
        grads = model.gradients(x, targets, loss=loss, sample_weight=weights)
        assert_close([figures["loss"], *grads], expected, tolerance)


def test_class_weights_on_labels_are_pytorchs():
    scores, labels, weights = np.random.default_rng(0).standard_normal((5, 3)), [0, 2, 2, 1, 0], [3, 1, 0.5]
    tensor = torch.tensor(scores, requires_grad=True)
    value = F.cross_entropy(tensor, torch.tensor(labels), weight=tensor.new_tensor(weights))
    ours = CrossEntropy(class_weight=weights, from_logits=True)(scores, labels)
    assert_close(ours, [value.item(), *gradients(value, [tensor])], 1e-12)


def test_batch_norm_averages_ten_batches_and_then_follows_pytorch():
    model = Sequential([BatchNorm()], input_shape=(3,), dtype="float64")
    theirs = torch.nn.BatchNorm1d(3, momentum=None).double()  # None is a plain average
    for step, x in enumerate(np.random.default_rng(0).normal(5, 2, (20, 6, 3))):
        theirs.momentum = None if step < 10 else 0.1
        got = [model.forward(x, model.context(training=True)), *model.get_weights()[2:]]
        assert_close(got, arrays([theirs(torch.tensor(x)), theirs.running_mean, theirs.running_var]), 1e-12)


STEPS, BATCH = 20, 8
SCHEDULES = {
    StepDecay(0.05, factor=0.5, steps=6): lambda optimizer: schedulers.StepLR(optimizer, 6, 0.5),
    CosineDecay(0.05, steps=STEPS): lambda optimizer: schedulers.CosineAnnealingLR(optimizer, STEPS),
    OneCycle(0.05, steps=STEPS): lambda optimizer: schedulers.OneCycleLR(optimizer, 0.05, STEPS, cycle_momentum=False),
    OneCycle(0.05, warmup=0.42, steps=STEPS): lambda optimizer: schedulers.OneCycleLR(
        optimizer, 0.05, STEPS, pct_start=0.42, cycle_momentum=False
    ),
}
RECIPES = [
    *((cls, {}) for cls in public(minidl.Optimizer)),
    *((cls, {"lr": 0.02, "weight_decay": 0.1, "clip_norm": 0.5}) for cls in public(minidl.Optimizer)),
    (SGD, {"lr": 0.1, "momentum": 0.9}),
    (SGD, {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.01, "clip_norm": 0.5}),
    (Adam, {"lr": 0.01, "betas": (0.5, 0.9), "eps": 1e-3}),
    (RMSprop, {"alpha": 0.8, "eps": 1e-3}),
    *((AdamW, {"lr": schedule}) for schedule in SCHEDULES),
]
each_recipe = pytest.mark.parametrize(("cls", "options"), RECIPES, ids=[repr(c(**o)) for c, o in RECIPES])


def trajectory(cls, options):
    """An untrained float64 model, its data, and PyTorch's loss before and weights after each step."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((STEPS, BATCH, 5)), rng.integers(3, size=(STEPS, BATCH))
    model = Sequential([Dense(7), Tanh(), Dense(3), Softmax()], input_shape=(5,), dtype="float64", seed=0)
    model.loss, model.optimizer = CrossEntropy(), cls(**options)
    twin, options = Twin(model[:-1]), dict(options)
    clip_norm, schedule = options.pop("clip_norm", None), SCHEDULES.get(options.get("lr"))
    if schedule:
        options["lr"] = options["lr"].lr
    optimizer = getattr(torch.optim, cls.__name__)(twin.parameters, **options)
    scheduler, steps = schedule and schedule(optimizer), []
    for rows, labels in zip(x, y, strict=True):
        optimizer.zero_grad()
        value = F.cross_entropy(twin(rows), torch.tensor(labels))
        value.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(twin.parameters, clip_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
        steps.append([value.item(), *(array.copy() for array in arrays(twin.parameters))])
    return model, x, y, steps


@each_recipe
def test_trajectory_in_float64(cls, options):
    model, x, y, steps = trajectory(cls, options)
    for rows, labels, expected in zip(x, y, steps, strict=True):
        assert_close([model.train_step(rows, labels), *model.get_weights()], expected, 1e-11)


@each_recipe
def test_trajectory_through_float32_fit(cls, options, backend):
    model, x, y, steps = trajectory(cls, options)
    model = in_float32(model)
    history = model.fit(x.reshape(-1, 5), y.ravel(), batch_size=BATCH, shuffle=False, verbose=False)
    expected = [np.mean([step[0] for step in steps]), *steps[-1][1:]]
    assert_close([history["loss"][0], *model.get_weights()], expected, 1e-5)
