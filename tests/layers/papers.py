"""Layers and losses from papers, each with only its forward pass, and the same in PyTorch's terms.

A layer's `in_torch` takes `torch`, the input and the parameters in order. A loss's takes `torch`, outputs and targets.
"""

import numpy as np

import minidl as md
from minidl.autodiff import stop_gradient


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def log_softmax(x):
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def unit(x):
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


class Mish(md.Layer):
    rowwise = traceable = True
    row = (6,)

    def forward(self, x, ctx):
        return x * np.tanh(np.logaddexp(0, x))

    def in_torch(self, torch, x):
        return torch.nn.functional.mish(x)


class SELU(md.Layer):
    rowwise = traceable = True
    row = (6,)

    def forward(self, x, ctx):
        return 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(np.minimum(x, 0)))

    def in_torch(self, torch, x):
        return torch.selu(x)


class HardSwish(md.Layer):
    rowwise = traceable = True
    row = (6,)

    def forward(self, x, ctx):
        return 3 * x * np.clip(3 * x + 3, 0, 6) / 6

    def in_torch(self, torch, x):
        return torch.nn.functional.hardswish(3 * x)


class PReLU(md.Layer):
    rowwise = traceable = True
    row = (6,)

    def build(self, input_shape, rng):
        self.slope = md.Parameter(np.full(input_shape, 0.25))

    def forward(self, x, ctx):
        return np.maximum(x, 0) + self.slope.value * np.minimum(x, 0)

    def in_torch(self, torch, x, slope):
        return torch.prelu(x, slope)


class Snake(md.Layer):
    rowwise = traceable = True
    row = (6,)

    def build(self, input_shape, rng):
        self.frequency = md.Parameter(1.0)

    def forward(self, x, ctx):
        return x + np.sin(self.frequency.value * x) ** 2 / self.frequency.value

    def in_torch(self, torch, x, a):
        return x + (1 - torch.cos(2 * a * x)) / (2 * a)


class RMSNorm(md.Layer):
    rowwise = traceable = True
    row = (3, 6)

    def build(self, input_shape, rng):
        self.gain = md.Parameter(np.ones(input_shape[-1]))

    def forward(self, x, ctx):
        return x * (np.mean(x**2, axis=-1, keepdims=True) + 1e-6) ** -0.5 * self.gain.value

    def in_torch(self, torch, x, gain):
        return torch.nn.functional.rms_norm(x, gain.shape, gain, 1e-6)


class GroupNorm(md.Layer):
    rowwise = traceable = True
    row = (3, 2, 4)

    def forward(self, x, ctx):
        groups = x.reshape(*x.shape[:3], 2, -1)
        mean, variance = groups.mean(axis=(1, 2, 4), keepdims=True), groups.var(axis=(1, 2, 4), keepdims=True)
        return ((groups - mean) / np.sqrt(variance + 1e-5)).reshape(x.shape)

    def in_torch(self, torch, x):
        return torch.nn.functional.group_norm(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)


class LocalResponseNorm(md.Layer):
    rowwise = traceable = True
    row = (2, 2, 5)

    def forward(self, x, ctx):
        squares = np.pad(x**2, [(0, 0), (0, 0), (0, 0), (1, 1)])
        return x / (2 + sum(squares[..., i : i + x.shape[-1]] for i in range(3)) / 3) ** 0.75

    def in_torch(self, torch, x):
        return torch.nn.functional.local_response_norm(x.permute(0, 3, 1, 2), 3, 1, 0.75, 2).permute(0, 2, 3, 1)


class GLU(md.Layer):
    rowwise = traceable = True
    row = (6,)

    def forward(self, x, ctx):
        value, gate = np.split(x, 2, axis=-1)
        return value * sigmoid(gate)

    def in_torch(self, torch, x):
        return torch.nn.functional.glu(x)


class Maxout(md.Layer):
    rowwise = traceable = True
    row = (6,)

    def __init__(self):
        self.pieces = md.Dense(12)

    def forward(self, x, ctx):
        return self.pieces(x, ctx).reshape(len(x), 4, 3).max(axis=2)

    def in_torch(self, torch, x, w, b):
        return torch.nn.functional.max_pool1d(x @ w + b, 3)


class SqueezeAndExcitation(md.Layer):
    rowwise = traceable = True
    row = (3, 2, 4)

    def build(self, input_shape, rng):
        self.excite = md.Sequential([md.Dense(2), md.ReLU(), md.Dense(input_shape[-1]), md.Sigmoid()])

    def forward(self, x, ctx):
        return x * self.excite(x.mean(axis=(1, 2)), ctx)[:, None, None, :]

    def in_torch(self, torch, x, w1, b1, w2, b2):
        return x * (((x.mean((1, 2)) @ w1 + b1).relu() @ w2 + b2).sigmoid())[:, None, None]


class Highway(md.Layer):
    rowwise = traceable = True
    row = (6,)

    def build(self, input_shape, rng):
        self.transform, self.gate = md.Dense(input_shape[0]), md.Dense(input_shape[0])

    def forward(self, x, ctx):
        gate = sigmoid(self.gate(x, ctx) - 1)
        y = np.tanh(self.transform(x, ctx))
        y *= gate
        y += (1 - gate) * x
        return y

    def in_torch(self, torch, x, w1, b1, w2, b2):
        return torch.lerp(x, (x @ w1 + b1).tanh(), (x @ w2 + b2 - 1).sigmoid())


class WeightNorm(md.Layer):
    rowwise = traceable = True
    row = (6,)

    def build(self, input_shape, rng):
        self.direction, self.length = md.Parameter(rng.normal(size=(*input_shape, 4))), md.Parameter(np.ones(4))

    def forward(self, x, ctx):
        return np.dot(x, self.length.value * self.direction.value / np.linalg.norm(self.direction.value, axis=0))

    def in_torch(self, torch, x, direction, length):
        return x @ (torch.nn.functional.normalize(direction, dim=0) * length)


class RotaryAttention(md.Layer):
    rowwise = traceable = True
    row = (5, 4)

    def build(self, input_shape, rng):
        self.weights = md.Parameter(rng.normal(0, 0.5, (input_shape[-1], 3 * 4)))

    def forward(self, x, ctx):
        angles = (np.arange(x.shape[1])[:, None] / [1, 100]).astype(x.dtype)

        def turned(z):
            a, b, cos, sin = z[..., ::2], z[..., 1::2], np.cos(angles), np.sin(angles)
            return np.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(z.shape)

        q, k, v = np.split(x @ self.weights.value, 3, axis=-1)
        scores = np.where(np.tri(x.shape[1], dtype=bool), turned(q) @ turned(k).transpose(0, 2, 1) / 2, -np.inf)
        return np.exp(log_softmax(scores)) @ v

    def in_torch(self, torch, x, w):
        turn = torch.exp(1j * torch.arange(5, dtype=x.dtype)[:, None] / torch.tensor([1, 100]))
        q, k, v = (x @ w).chunk(3, -1)
        q, k = (torch.view_as_real(torch.view_as_complex(z.unflatten(-1, (2, 2))) * turn).flatten(-2) for z in (q, k))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class PixelShuffle(md.Layer):
    rowwise = traceable = True
    row = (2, 3, 8)

    def forward(self, x, ctx):
        n, height, width, _ = x.shape
        return x.reshape(n, height, width, -1, 2, 2).transpose(0, 1, 4, 2, 5, 3).reshape(n, 2 * height, 2 * width, -1)

    def in_torch(self, torch, x):
        return torch.pixel_shuffle(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)


class MinimalGatedUnit(md.Layer):
    rowwise = traceable = True
    row = (4, 3)

    def __init__(self):
        self.forget, self.propose = md.Dense(5), md.Dense(5)

    def forward(self, x, ctx):
        state, states = np.zeros((len(x), 5), x.dtype), []
        for step in x.swapaxes(0, 1):
            forget = sigmoid(self.forget(np.concatenate([state, step], axis=1), ctx))
            state = (1 - forget) * state + forget * np.tanh(self.propose(np.hstack([forget * state, step]), ctx))
            states.append(state)
        return np.stack(states, axis=1)

    def in_torch(self, torch, x, w1, b1, w2, b2):
        states = [x.new_zeros(len(x), 5)]
        for step in x.unbind(1):
            forget = (states[-1] @ w1[:5] + step @ w1[5:] + b1).sigmoid()
            states.append(states[-1].lerp((forget * states[-1] @ w2[:5] + step @ w2[5:] + b2).tanh(), forget))
        return torch.stack(states[1:], 1)


class Bilinear(md.Layer):
    rowwise = traceable = True
    row = (6,)

    def build(self, input_shape, rng):
        self.weights = md.Parameter(rng.normal(0, 0.3, (4, 3, 3)))

    def forward(self, x, ctx):
        return np.einsum("ni,oij,nj->no", x[:, :3], self.weights.value, x[:, 3:])

    def in_torch(self, torch, x, w):
        return torch.nn.functional.bilinear(x[:, :3], x[:, 3:], w)


class Sparsemax(md.Layer):
    rowwise = traceable = True
    row = (6,)

    def forward(self, x, ctx):
        sums = np.cumsum(np.sort(x, axis=1)[:, ::-1], axis=1) - 1
        return np.maximum(x - (sums / np.arange(1, 7, dtype=x.dtype)).max(axis=1, keepdims=True), 0)

    def in_torch(self, torch, x):
        ranked = x.sort(descending=True).values
        count = (1 + torch.arange(1, 7) * ranked > ranked.cumsum(1)).sum(1, keepdim=True)
        return (x - (ranked.cumsum(1).gather(1, count - 1) - 1) / count).relu()


class MinibatchDeviation(md.Layer):
    traceable = True
    row = (6,)

    def forward(self, x, ctx):
        return np.concatenate([x, np.broadcast_to(x.std(axis=0).mean(), (len(x), 1))], axis=1)

    def in_torch(self, torch, x):
        return torch.cat([x, x.std(0, correction=0).mean().expand(len(x), 1)], 1)


class Focal(md.Loss):
    rowwise = traceable = True

    def rows(self, outputs, targets):
        log_p = (log_softmax(outputs) * targets).sum(axis=1)
        return -((1 - np.exp(log_p)) ** 2) * log_p

    def in_torch(self, torch, y, t):
        surprise = torch.nn.functional.cross_entropy(y, t.argmax(1), reduction="none")
        return ((1 - (-surprise).exp()) ** 2 * surprise).mean()


class Contrastive(md.Loss):
    rowwise = traceable = True

    def rows(self, outputs, targets):
        distance, is_same = np.sqrt(((outputs[:, :3] - outputs[:, 3:]) ** 2).sum(axis=1)), targets[:, 0]
        return is_same * distance**2 + (1 - is_same) * np.maximum(2 - distance, 0) ** 2

    def in_torch(self, torch, y, t):
        distance = torch.pairwise_distance(y[:, :3], y[:, 3:], eps=0)
        return (torch.nn.functional.hinge_embedding_loss(distance, 2 * t[:, 0] - 1, 2, reduction="none") ** 2).mean()


class InfoNCE(md.Loss):
    traceable = True

    def rows(self, outputs, targets):
        return -np.diag(log_softmax(unit(outputs[:, :3]) @ unit(outputs[:, 3:]).T / 0.5))

    def in_torch(self, torch, y, t):
        similarity = torch.cosine_similarity(y[:, None, :3], y[None, :, 3:], dim=-1)
        return torch.nn.functional.cross_entropy(similarity / 0.5, torch.arange(len(y)))


class GaussianLikelihood(md.Loss):
    rowwise = traceable = True

    def rows(self, outputs, targets):
        mean, variance = outputs[:, :3], np.log1p(np.exp(outputs[:, 3:]))
        return 0.5 * np.mean(np.log(variance) + np.square(targets[:, :3] - mean) / variance, axis=1)

    def in_torch(self, torch, y, t):
        return torch.nn.functional.gaussian_nll_loss(y[:, :3], t[:, :3], torch.nn.functional.softplus(y[:, 3:]))


class ArcFace(md.Loss):
    rowwise = traceable = True

    def rows(self, outputs, targets):
        angles = np.arccos(np.clip(unit(outputs), -0.999, 0.999))
        logits = 8 * np.cos(angles + 0.5 * targets)
        top = stop_gradient(logits).max(axis=1)
        return np.log(np.exp(logits - top[:, None]).sum(axis=1)) + top - (logits * targets).sum(axis=1)

    def in_torch(self, torch, y, t):
        angles = torch.nn.functional.normalize(y).clamp(-0.999, 0.999).acos()
        return torch.nn.functional.cross_entropy(8 * (angles + 0.5 * t).cos(), t)
