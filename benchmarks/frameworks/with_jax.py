"""JAX: compiled steps, donated buffers, and data and shuffled order that stay on the device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from arrays import as_array
from jax import Array, lax
from workloads import QUANTILE, Layer, Workload

from frameworks import Unsupported
from frameworks.jax_layers import Pass, forward, initial_parameters

LOSSES = {
    "CrossEntropy": lambda z, y: -(jax.nn.log_softmax(z) * jax.nn.one_hot(y, z.shape[-1])).sum() / y.size,
    "BinaryCrossEntropy": lambda z, y: (jax.nn.softplus(z) - y * z).mean(),
    "MeanSquaredError": lambda outputs, y: ((outputs - y) ** 2).mean(),
    "QuadraticCost": lambda outputs, y: ((outputs - y) ** 2).sum() / (2 * len(y)),
    "Quantile": lambda outputs, y: jnp.maximum(QUANTILE * (y - outputs), (QUANTILE - 1) * (y - outputs)).mean(),
}


def loss(parameters: list, workload: Workload, x: Array, y: Array, this_pass: Pass) -> Array:
    outputs = forward(workload.logit_layers, parameters, x, this_pass)
    return LOSSES[workload.loss](outputs, y) + sum(this_pass.losses)


def initial_state(workload: Workload, layers: tuple[Layer, ...], x: np.ndarray) -> Any:
    """The parameters, the optimizer's moments and the count of steps."""
    parameters = jax.tree.map(jnp.array, initial_parameters(layers, x[:1]))
    moment_count = 2 if workload.optimizer == "Adam" else int(workload.momentum > 0)
    moments = [jax.tree.map(jnp.zeros_like, parameters) for _ in range(moment_count)]
    return parameters, moments, jnp.zeros((), jnp.float32)


def update(workload: Workload, state: Any, x: Array, y: Array, length: Array | None = None) -> Any:
    parameters, _, steps = state
    return descend(workload, state, jax.grad(loss)(parameters, workload, x, y, Pass(steps.astype(int), length)))


def descend(workload: Workload, state: Any, grads: Any) -> Any:
    parameters, moments, steps = state
    steps += 1
    if workload.optimizer == "Adam":
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], grads)
        square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, moments[1], grads)
        unbias_mean, unbias_square = 1 / (1 - 0.9**steps), 1 / (1 - 0.999**steps)
        moments = [mean, square]
        grads = jax.tree.map(lambda m, v: m * unbias_mean / (jnp.sqrt(v * unbias_square) + 1e-8), *moments)
    elif workload.momentum:
        grads = jax.tree.map(lambda m, g: workload.momentum * m + g, moments[0], grads)
        moments = [grads]
    return jax.tree.map(lambda p, g: p - workload.lr * g, parameters, grads), moments, steps


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def step_all(workload: Workload, state: Any, x: Array, y: Array) -> Any:
    return update(workload, state, x, y)


@partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def step_next(workload: Workload, state: Any, index: Array, x: Array, y: Array, batches: Array) -> Any:
    return update(workload, state, x[batches[index]], y[batches[index]]), index + 1


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def step_each(workload: Workload, state: Any, x: Array, y: Array, batches: Array) -> Any:
    return lax.scan(lambda state, rows: (update(workload, state, x[rows], y[rows]), None), state, batches)[0]


class Trainer:
    """Steps from Python."""

    def __init__(self, workload: Workload, x: np.ndarray, y: np.ndarray) -> None:
        self.workload, self.x, self.y = workload, jnp.array(as_array(x)), jnp.array(y)
        self.rng, self.state = np.random.default_rng(0), initial_state(workload, workload.layers, self.x)
        self.forward = jax.jit(lambda parameters, x: forward(workload.layers, parameters, x, Pass()))

    def train(self, batches: Array) -> None:
        index = jnp.zeros((), jnp.int32)
        for _ in range(len(batches)):
            self.state, index = step_next(self.workload, self.state, index, self.x, self.y, batches)

    def epoch(self) -> None:
        rows, batch = len(self.x), self.workload.batch
        if batch >= rows:
            self.state = step_all(self.workload, self.state, self.x, self.y)
        else:
            whole, rest = np.split(self.rng.permutation(rows).astype(np.int32), [rows - rows % batch])
            self.train(jax.device_put(whole.reshape(-1, batch)))
            if len(rest):
                self.train(jax.device_put(rest[None]))
        jax.block_until_ready(self.state)

    def predict(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.forward(self.state[0], as_array(x)))


class ScanTrainer(Trainer):
    """Runs the whole epoch as one compiled loop."""

    def __init__(self, workload: Workload, x: np.ndarray, y: np.ndarray) -> None:
        if workload.batch >= len(y):
            raise Unsupported("an epoch of one step has no loop to compile")
        if any("Conv" in layer[0] for layer in workload.layers):
            raise Unsupported("convolutions are many times slower inside lax.scan than outside it")
        super().__init__(workload, x, y)

    def train(self, batches: Array) -> None:
        self.state = step_each(self.workload, self.state, self.x, self.y, batches)


class PaddingTrainer(Trainer):
    """Pads every batch to the greatest length and masks the padding, so that a new model is compiled just once."""

    def first_epoch(self, batches: list[tuple[np.ndarray, np.ndarray]]) -> None:
        step = jax.jit(partial(update, self.workload), donate_argnums=0)
        for x, y in batches:
            self.state = step(self.state, np.pad(x, [(0, 0), (0, self.x.shape[1] - x.shape[1])]), y, x.shape[1])
        jax.block_until_ready(self.state)


class Rivals:
    """Each network has a compiled step of its own."""

    def __init__(self, workload: Workload, x: np.ndarray, y: np.ndarray) -> None:
        self.generator = initial_state(workload, workload.layers, x)
        self.judge = initial_state(workload, workload.judge, y)
        draw, score = (partial(forward, layers, this_pass=Pass()) for layers in (workload.layers, workload.judge))

        def fooling(generator: list, judge: list, codes: Array) -> Array:
            return jax.nn.softplus(-score(judge, draw(generator, codes))).mean()

        def judging(judge: list, generator: list, codes: Array, real: Array) -> Array:
            of_real, of_drawn = jnp.split(score(judge, jnp.concatenate([real, draw(generator, codes)])), 2)
            return (jax.nn.softplus(-of_real) + jax.nn.softplus(of_drawn)).mean()

        def step(objective: Callable[..., Array], state: Any, *others: Any) -> tuple[Any, Array]:
            value, grads = jax.value_and_grad(objective)(state[0], *others)
            return descend(workload, state, grads), value

        self.fool, self.discern = (jax.jit(partial(step, each), donate_argnums=0) for each in (fooling, judging))

    def compete(self, batches: list[tuple[np.ndarray, np.ndarray]]) -> list[tuple[float, float]]:
        losses = []
        for codes, real in batches:
            self.judge, judged = self.discern(self.judge, self.generator[0], codes, real)
            self.generator, fooled = self.fool(self.generator, self.judge[0], codes)
            losses.append((float(judged), float(fooled)))
        return losses
