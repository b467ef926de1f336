"""A model's cache of runners, each kept for as long as nothing that it depends on is assigned."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl import ops
from minidl.intake import Data
from minidl.losses import Loss
from minidl.plan import Plan
from minidl.runner import Results, Runner

if TYPE_CHECKING:
    from minidl.sequential import Sequential


class Fingerprint:
    """Tells, in a microsecond or two, whether any attribute of some objects has been assigned since."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self.live = [vars(each).values() for each in objects]
        self.then = [*itertools.chain(*self.live)]

    def matches(self) -> bool:
        now = [*itertools.chain(*self.live)]
        return len(now) == len(self.then) and all(map(operator.is_, now, self.then))


class Runners:
    """The runners of one model. A copy or a pickle of it starts empty."""

    def __init__(self) -> None:
        self.kept: dict[tuple[bool, ...], tuple[tuple[Any, ...], Fingerprint, Runner]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Runners, ()

    def inference(self, model: Sequential, loss: Loss | None = None, with_outputs: bool = True) -> Runner:
        """The runner for `predict`, or with a loss for `evaluate`."""
        return self._get(model, loss, False, with_outputs)

    def training(self, model: Sequential, loss: Loss, with_outputs: bool) -> Runner:
        """The runner for `fit` and `train_step`."""
        return self._get(model, loss, True, with_outputs)

    def _get(self, model: Sequential, loss: Loss | None, training: bool, with_outputs: bool) -> Runner:
        compiled = ops.compiled(model.dtype)
        key, own = (loss is None, training, with_outputs, compiled), (model.layers, model.lr_scale, loss)
        kept = self.kept.get(key)
        if kept and kept[0] == own and kept[1].matches():
            return kept[2]
        assert model.input_shape is not None
        parameters = model.parameters()
        learners = [parameter for parameter in parameters if parameter.lr_scale] if training else None
        plan = Plan(model, model.input_shape, loss, learners=learners, training=training, with_outputs=with_outputs)
        runner = Runner(plan, compiled)
        # A user's layer may change in ways that a fingerprint cannot see, such as a list that grows.
        if all(layer.built_in for layer in model.walk()):
            watched = [*itertools.islice(model.walk(), 1, None), *plan.state, *([loss] if loss else [])]
            self.kept[key] = own, Fingerprint(watched), runner
        return runner


def gradients_of(model: Sequential, data: Data, loss: Loss, training: bool) -> list[np.ndarray]:
    """Every parameter's gradient over all the data, found on stand-ins that leave the model alone."""
    assert model.input_shape is not None
    plan = Plan(model, model.input_shape, loss, learners=model.parameters(), training=training, with_outputs=False)
    plan = plan.with_arrays(lambda parameter: (parameter.value.copy(), np.zeros_like(parameter.grad)))
    rows = np.arange(len(data.x))
    with ops.single_threaded_blas:
        runner = Runner(plan, ops.compiled(model.dtype))
        runner.accumulate(data, rows, data.shares(rows[None])[0], copy.deepcopy(model.rng), Results(len(rows)))
    return [parameter.grad for parameter in plan.learners]
