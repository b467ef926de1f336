"""Programs that are hard on a back end that records: they seldom do the same thing twice. Each yields its outputs."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
from architectures import gpt, resnet
from workloads import SOFTMAX, Layer, dense

LSTM = (("Embedding", 65, 32), ("LSTM", 64, False), *dense(4), SOFTMAX)

rng = np.random.default_rng(0)
tokens, normal = partial(rng.integers, 0, 65), partial(rng.standard_normal, dtype=np.float32)


def model_of(layers: tuple[Layer, ...]):
    from frameworks.with_minidl import make_layer

    import minidl  # here, as the process must choose its back end first

    return minidl.Sequential([*map(make_layer, layers)], seed=0, loss=minidl.CrossEntropy(), optimizer=minidl.Adam())


def predict_each(layers: tuple[Layer, ...], inputs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    return map(model_of(layers).predict, inputs)


def step_on_each(layers: tuple[Layer, ...], inputs: Iterable[np.ndarray]) -> Iterator[float]:
    model = model_of(layers)
    return (model.train_step(x, np.arange(len(x)) % 4) for x in inputs)


def fit_each(networks: Iterable[tuple[Layer, ...]], x: np.ndarray) -> Iterator[list[float]]:
    return (model_of(layers).fit(x, np.arange(len(x)) % 4, verbose=False)["loss"] for layers in networks)


def classifier(*hidden: int) -> tuple[Layer, ...]:
    return *dense(*hidden, 4), SOFTMAX


PROGRAMS: dict[str, Callable[[], Iterator]] = {
    "lstm, `predict` on each length from 1 to 120": lambda: predict_each(LSTM, (tokens((1, n)) for n in range(1, 121))),
    "lstm, a first `fit` on 10,000 steps": lambda: fit_each([LSTM], tokens((4, 10_000))),
    "transformer, `predict` on each length from 1 to 120": lambda: predict_each(
        gpt(2, 64, 4, 120), (tokens((1, n)) for n in range(1, 121))
    ),
    "resnet, `predict` on 60 sizes of picture": lambda: predict_each(
        resnet(16, 32), (normal((1, 16 + n, 75 - n, 3)) for n in range(60))
    ),
    "dense, `predict` on each batch size from 1 to 300": lambda: predict_each(
        classifier(128, 64), (normal((n, 40)) for n in range(1, 301))
    ),
    "dense, `train_step` on each batch size from 1 to 300": lambda: step_on_each(
        classifier(128, 64), (normal((n, 40)) for n in range(1, 301))
    ),
    "dense, 100 models fitted for 8 steps each": lambda: fit_each(
        (classifier(*[8 + n] * (1 + n % 3)) for n in range(100)), normal((256, 20))
    ),
}
