"""JAX: compiled steps, donated buffers, and data and shuffled order that stay on the device."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from workloads import QUANTILE, Workload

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


def update(workload: Workload, state: Any, x: Array, y: Array) -> Any:
    """One step of training. `state` is the parameters, the optimizer's moments and the count of steps."""
    parameters, moments, steps = state
    grads = jax.grad(loss)(parameters, workload, x, y, Pass(seed=steps.astype(int)))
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
        self.workload, self.x, self.y = workload, jnp.array(x), jnp.array(y)
        self.rng = np.random.default_rng(0)
        parameters = jax.tree.map(jnp.array, initial_parameters(workload.layers, self.x[:1]))
        moment_count = 2 if workload.optimizer == "Adam" else int(workload.momentum > 0)
        moments = [jax.tree.map(jnp.zeros_like, parameters) for _ in range(moment_count)]
        self.state = parameters, moments, jnp.zeros((), jnp.float32)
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
        return np.asarray(self.forward(self.state[0], x))


class ScanTrainer(Trainer):
    """Runs the whole epoch as one compiled loop."""

    def __init__(self, workload: Workload, x: np.ndarray, y: np.ndarray) -> None:
        if workload.batch >= len(x):
            raise Unsupported("an epoch of one step has no loop to compile")
        if any(layer[0].startswith("Conv") for layer in workload.layers):
            raise Unsupported("convolutions are many times slower inside lax.scan than outside it")
        super().__init__(workload, x, y)

    def train(self, batches: Array) -> None:
        self.state = step_each(self.workload, self.state, self.x, self.y, batches)
