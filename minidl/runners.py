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

    def inference(self, model: Sequential, data: Data, loss: Loss | None = None, with_outputs: bool = True) -> Runner:
        """The runner for `predict`, or with a loss for `evaluate`."""
        return self._get(model, data, loss, False, with_outputs)

    def training(self, model: Sequential, data: Data, loss: Loss, with_outputs: bool) -> Runner:
        """The runner for `fit` and `train_step`."""
        return self._get(model, data, loss, True, with_outputs)

    def _get(self, model: Sequential, data: Data, loss: Loss | None, training: bool, with_outputs: bool) -> Runner:
        compiled, centred = ops.compiled(model.dtype), data.centring is not None
        key = loss is None, training, with_outputs, compiled, centred
        own = model.layers, model.lr_scale, loss, data.columns
        kept = self.kept.get(key)
        if kept and kept[0] == own and kept[1].matches():
            return kept[2]
        assert model.input_shape is not None
        scales = {parameter: scale for parameter, scale in model.scales().items() if scale and training}
        plan = Plan(
            model,
            model.input_shape,
            loss and loss.for_columns(data.columns),
            learners=list(scales),
            training=training,
            with_outputs=with_outputs,
            centred=centred,
        )
        plan.scales = scales
        runner = Runner(plan, compiled)
        # A user's layer may change in ways that a fingerprint cannot see, such as a list that grows.
        if all(layer.built_in for layer in model.walk()):
            watched = [*itertools.islice(model.walk(), 1, None), *model.state(), *([loss] if loss else [])]
            self.kept[key] = own, Fingerprint(watched), runner
        return runner


def gradients_of(model: Sequential, data: Data, loss: Loss, training: bool) -> list[np.ndarray]:
    """Every parameter's gradient over all the data, found on stand-ins that leave the model alone."""
    assert model.input_shape is not None
    plan = Plan(
        model,
        model.input_shape,
        loss.for_columns(data.columns),
        learners=list(model.parameters()),
        training=training,
        with_outputs=False,
        centred=data.centring is not None,
    )
    plan = plan.with_arrays(lambda parameter: (parameter.value.copy(), np.zeros_like(parameter.grad)))
    rows = np.arange(len(data.x))
    data.weigh_against(rows)
    with ops.single_threaded_blas:
        runner = Runner(plan, ops.compiled(model.dtype))
        runner.accumulate(data, rows, data.shares(rows[None])[0], copy.deepcopy(model.rng), Results(len(rows)))
    return [parameter.grad for parameter in plan.learners]
